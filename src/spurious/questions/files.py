"""Question files: plain text, YAML, JSON, JSON Lines, CSV and Excel."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from spurious.transcripts import tables
from spurious.transcripts.encoding import NOT_UTF8
from spurious.transcripts.formats.format import UnknownShape, get_first_value
from spurious.transcripts.limits import ParseError
from spurious.transcripts.parsers import JsonDocumentReader

_LIST_KEYS = ("probes", "questions", "prompts")
_TEXT_KEYS = ("question_text", "question", "text", "prompt", "probe")
_LIST_MARKER = re.compile(r"^(?:[-*+•\u2013]\s+|\(?\d+[.)](?:\s+|$|(?=[^\W\d])))")
_JSON_START = re.compile(r"""\s*(?:\{\s*"|\[\s*["{\]])""")
_YAML_LINE = re.compile(r"^(?:(?:probes|questions):\s*(?:\[|$)|\s*- (?:id|text|question): )", re.MULTILINE)
_SENTENCE = re.compile(r"\w \w+[ :].*, ")  # "Pick one: image, text, audio" is no header.
_FENCE_LINE = re.compile(r"^```\w*$", re.MULTILINE)  # around a list that was copied from a chat
_QUOTED_CELL = re.compile(r'"[^"]*"?')
_UNKNOWN_HEADER = re.compile(r"[,;|](?! )|\t|^[A-Za-z_]+$")  # several columns, or one name
_OTHER_LAYOUT = re.compile(r"""^\| ?:?-{3}|\A\s*\[\s*'|\A\s*["'].*["'],\n""", re.MULTILINE)
_NO_COLUMN = 'the table has no column named "question" or "text"'


def parse_question_file(data: bytes, suffix: str) -> Iterator[str]:
    """Yield the questions in `data`, by its content and the file's `suffix`. Raise `ParseError` if any is invalid."""
    if data.startswith(b"PK\x03\x04"):
        sheets = [rows for _, rows in tables.read_sheets(io.BytesIO(data), _has_text_column) if rows]
        if not sheets:
            raise ParseError(_NO_COLUMN)
        return _parse_rows(row for rows in sheets for row in rows)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read().replace("\ufeff", "")
    except UnicodeError:
        raise ParseError(NOT_UTF8) from None
    if "\0" in text:
        raise ParseError(NOT_UTF8)
    text = _FENCE_LINE.sub("", text)
    if suffix in (".yaml", ".yml") or (suffix not in (".csv", ".tsv") and _YAML_LINE.search(text)):
        return _parse_documents(_load_yaml(text))
    if suffix in (".json", ".jsonl") or _JSON_START.match(text):
        return _parse_documents(document for _, document in JsonDocumentReader(io.StringIO(text), ""))
    lines = io.StringIO(text).readlines()
    head = ["" if _SENTENCE.search(line[:200]) else line for line in lines[: tables.HEAD_LINE_COUNT]]
    header = tables.find_csv_header(head, _has_text_column)
    if suffix in (".csv", ".tsv") and (header is None or len(header.columns) == 1):
        return _parse_column(lines[header.line if header else 0 :], has_header=header is not None)
    is_table = header and (suffix in (".csv", ".tsv") or header.delimiter == "\t" or "id" in header.columns)
    if header and len(header.columns) > 1 and (is_table or " " not in lines[header.line - 1].strip()):
        return _parse_rows(tables.parse_csv_rows(lines[header.line :], header))
    if _OTHER_LAYOUT.search(text):
        raise ParseError("the text is a Markdown table or a Python list: put one question on each line")
    return (_LIST_MARKER.sub("", line.strip()) for line in lines)


def _has_text_column(columns: tuple[str, ...]) -> bool:
    return not set(columns).isdisjoint((*_TEXT_KEYS, *_LIST_KEYS))


def _load_yaml(text: str) -> list[Any]:
    import yaml

    try:
        documents = list(filter(None, yaml.load_all(text, yaml.CBaseLoader)))  # It makes no objects but containers.
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise ParseError(f"the text is not valid YAML{f': see line {mark.line + 1}' if mark else ''}") from None
    if any(isinstance(document, str) for document in documents):  # YAML joins plain lines into one string.
        raise ParseError('the YAML is not a list: start each question with "- "')
    if len(documents) == 1 and isinstance(documents[0], dict):
        names = [name for name, value in _normalize_keys(documents[0]).items() if isinstance(value, list)]
        if names and set(names).isdisjoint(_LIST_KEYS):
            raise ParseError(f'the list is named {names[0][:30]!r}, not "probes" or "questions"')
    return documents


def _parse_documents(documents: Iterable[Any]) -> Iterator[str]:
    number = 0
    for document in documents:
        if isinstance(document, dict):
            document = _normalize_keys(document)
            document = next((document[key] for key in _LIST_KEYS if isinstance(document.get(key), list)), [document])
        for item in document if isinstance(document, list | Iterator) else [document]:
            number += 1
            if isinstance(item, ParseError):
                raise item
            text = get_first_value(_normalize_keys(item), _TEXT_KEYS) if isinstance(item, dict) else item
            if not isinstance(text, str) or text in ("null", "~"):  # YAML is loaded without types.
                raise UnknownShape(f'item {number} is neither a string nor an object with "text" or "question"', item)
            yield text


def _normalize_keys(item: dict[Any, Any]) -> dict[str, Any]:
    return {tables.normalize_column_name(key): value for key, value in item.items()}


def _parse_rows(rows: Iterable[tuple[int, Any]]) -> Iterator[str]:
    for number, row in rows:
        if isinstance(row, ParseError):
            raise ParseError(f"in row {number}, {row}")
        if (text := next((row[key] for key in (*_TEXT_KEYS, *_LIST_KEYS) if key in row), "")).isdigit():
            raise ParseError(f"in row {number}, the question is a number, or {_NO_COLUMN}")
        yield text


def _parse_column(lines: list[str], has_header: bool) -> Iterator[str]:
    """Parse a table of one column, in which a typed question may have an unquoted comma."""
    rows = [row for row in csv.reader(lines) if any(row)]
    first_line = next((line for line in lines if line.strip()), "")
    if not has_header and _UNKNOWN_HEADER.search(_QUOTED_CELL.sub("?", first_line).strip(",;\t\n")):
        raise ParseError(_NO_COLUMN)
    texts = [",".join(row).strip(",;") for row in rows]
    is_sentence = [text.rstrip().endswith((".", "?", "!", ":")) for text in texts]
    if not has_header and texts[1:] and len(texts[0].split()) < 3 and not is_sentence[0] and all(is_sentence[1:]):
        raise ParseError(_NO_COLUMN)  # The first line is a header.
    return iter(texts)
