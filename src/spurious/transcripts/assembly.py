"""Conversations that are not one to a record: records that hold many, and those that span records or files."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from spurious.transcripts.codex_history import HistoryResolver
from spurious.transcripts.formats.calls import Call
from spurious.transcripts.formats.codex import CODEX
from spurious.transcripts.formats.cursor import CURSOR
from spurious.transcripts.formats.format import SUBAGENT_LOG
from spurious.transcripts.records import PARSE_ERRORS, RawConversation
from spurious.transcripts.traces import CallMerger
from spurious.transcripts.transcript import Skipped


def assemble_conversations(
    entries: Iterable[RawConversation | Skipped], source_path: str = ""
) -> Iterator[RawConversation | Skipped]:
    """Yield the whole conversations of one source. Those of traces come last, once every call has been read."""
    resolver, merger = HistoryResolver(Path(source_path).absolute()), None
    first_without_calls: dict[str, str] = {}  # by format name; "" once that format has had a call
    with ExitStack() as stack:
        for raw in entries:
            if not isinstance(raw, RawConversation):
                yield raw
            elif (format := raw.format).split_record is not None:
                first_without_calls.setdefault(format.name, raw.location.path)
                for part in _split_record(raw):
                    first_without_calls[format.name] = ""
                    if isinstance(part, RawConversation) and isinstance(part.record, Call):
                        merger = merger or stack.enter_context(closing(CallMerger()))
                        if skipped := merger.add_call(part, part.record):
                            yield skipped
                    else:
                        yield part
            elif format is CODEX and source_path:
                yield from resolver.resolve_history(raw)
            elif format is CURSOR and Path(raw.location.path).parent.name == "subagents":
                yield Skipped(raw.where, SUBAGENT_LOG, is_deliberate=True)
            else:
                yield raw
        if merger:
            yield from merger.iter_conversations()
    for name, path in first_without_calls.items():
        if path:
            yield Skipped(path, f"the {name} records hold no model call")


def _split_record(raw: RawConversation) -> Iterator[RawConversation | Skipped]:
    assert raw.format.split_record is not None
    try:
        parts = list(raw.format.split_record(raw.record))
    except PARSE_ERRORS as error:
        yield raw.make_skip(error)
        return
    if len(parts) == 1:
        yield raw._replace(record=parts[0])
        return
    name = f"{raw.location.name}:{raw.ordinal}" if raw.ordinal > 1 else raw.location.name
    location = replace(raw.location, path=raw.where, name=name, unit="call")
    for number, part in enumerate(parts, 1):
        yield RawConversation(raw.format, part, location, number, number)
