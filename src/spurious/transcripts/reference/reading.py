"""From a cached origin file to its conversations. The checksum has been verified, so the layout is known."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterator
from functools import reduce
from typing import Any

from spurious.transcripts.files import read_path
from spurious.transcripts.formats.format import Json
from spurious.transcripts.formats.message_lists import MESSAGES
from spurious.transcripts.records import FileLocation, RawConversation
from spurious.transcripts.reference.download import get_cache_path
from spurious.transcripts.reference.manifest import ColumnMapping, OriginFile, ReferenceSource


def iter_conversations(source: ReferenceSource, file: OriginFile) -> Iterator[RawConversation]:
    if source.columns:
        rows = _map_columns(source.columns, file)
    elif source.turn_pattern:
        rows = iter([{"messages": list(_match_turns(source.turn_pattern, _read_text(file)))}])
    else:
        return (raw for raw in read_path(str(get_cache_path(file))) if isinstance(raw, RawConversation))
    return (RawConversation(MESSAGES, row, FileLocation(file.path, source.name)) for row in rows)


def _map_columns(columns: ColumnMapping, file: OriginFile) -> Iterator[Json]:
    rows = _load_table(file)
    if columns.records:
        rows = _get_value(rows, columns.records)
    if columns.joined_file:
        rows = [row | {"joined": other} for row, other in zip(rows, _load_table(columns.joined_file), strict=True)]
    for row in rows:
        texts = [_get_value(row, path) for path in columns.turns]
        if columns.messages:
            yield {"messages": _get_value(row, columns.messages), "response": "".join(texts)}
        else:
            roles = ("user", "assistant")
            yield {"messages": [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]}


def _load_table(file: OriginFile) -> Any:
    text = _read_text(file)
    if file.path.endswith(".csv"):
        return list(csv.DictReader(io.StringIO(text)))
    return list(map(json.loads, io.StringIO(text))) if file.path.endswith(".jsonl") else json.loads(text)


def _read_text(file: OriginFile) -> str:
    return get_cache_path(file).read_text(encoding="utf-8-sig")


def _get_value(record: Any, path: str) -> Any:
    return reduce(lambda value, key: value[int(key) if isinstance(value, list) else key], path.split("."), record)


def _match_turns(pattern: re.Pattern[str], text: str) -> Iterator[Json]:
    for match in pattern.finditer(text):
        groups = {name: value for name, value in match.groupdict().items() if value is not None}
        tool_calls = ast.literal_eval(groups.pop("tool_calls", "[]"))
        yield from (
            {"role": role, "content": value.strip(), "tool_calls": tool_calls} for role, value in groups.items()
        )
