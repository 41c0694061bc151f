"""Streaming parsers from JSON Lines, JSON and Parquet to numbered records."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, Any, TextIO

import orjson
from pydantic_core import from_json

from spurious.transcripts import limits
from spurious.transcripts.encoding import NOT_UTF8, is_valid_utf8
from spurious.transcripts.limits import ParseError

_INVALID_JSON = "the text is not valid JSON"

_DECODER = json.JSONDecoder(strict=False)
_WHITESPACE = re.compile(r"\s*")
_CHUNK_SIZE = 1 << 20


def is_json_lines_record(line: str, previous_line: str) -> bool:
    """Return whether `line` is a top-level value. Within a document, a value follows a bracket, comma or colon."""
    line = line.strip()
    return line[:1] + line[-1:] in ("{}", "[]") and not previous_line.rstrip().endswith(("[", ",", ":"))


def parse_json_lines[Line: (str, bytes)](head: Sequence[Line], stream: IO[Line]) -> Iterator[tuple[int, Any]]:
    """Yield a record for each line. `head` holds the lines that were already read from `stream`."""
    max_size = limits.MAX_RECORD_SIZE
    for number, line in enumerate(chain(head, iter(partial(stream.readline, max_size), stream.read(0))), 1):
        if len(line) >= max_size:
            yield number, ParseError(limits.TOO_LARGE)
            while line and _decode_line(line[-1:]) != "\n":
                line = stream.readline(_CHUNK_SIZE)
            continue
        try:
            record = orjson.loads(line)
        except orjson.JSONDecodeError:
            if not (text := _decode_line(line)).strip().strip("\ufeff"):
                continue
            record = _parse_leniently(text)
        yield number, record


def _decode_line(line: str | bytes) -> str:
    return line if isinstance(line, str) else line.decode(errors="surrogateescape")


def _parse_leniently(line: str) -> Any:
    """Parse a line that orjson rejects. Loggers write NaN and lone surrogates."""
    try:
        line.encode()
        return _DECODER.decode(line.lstrip("\ufeff"))  # Concatenated files contain byte order marks.
    except RecursionError:
        return ParseError(limits.TOO_DEEP)
    except ValueError as error:
        if not line.endswith("\n") and line.startswith(("{", "[")):
            return ParseError(
                f"{_describe_json_error(error)}: the file ends in mid-record, and may still be being written"
            )
        return ParseError(_describe_json_error(error))


def _describe_json_error(error: ValueError) -> str:
    return NOT_UTF8 if isinstance(error, UnicodeError) else _INVALID_JSON


@dataclass
class JsonDocumentReader:
    """Iterates over concatenated JSON values. A top-level array is yielded as an iterator of its items.

    ijson is not used, because it cannot continue after NaN, a control character or invalid UTF-8 in one item.
    """

    stream: TextIO
    buffer: str
    position: int = 0
    consumed_line_count: int = 0
    has_failed: bool = False

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        if len(self.buffer) < _CHUNK_SIZE:
            self._fill_buffer()
        if len(self.buffer) < _CHUNK_SIZE and self.buffer.startswith(("{", "[")):
            with suppress(ValueError):  # Most files are one small, valid document, which this parses in half the time.
                document = from_json(self.buffer.encode())
                return iter([(1, iter(document)) if isinstance(document, list) else (0, document)])
        return self._iter_values()

    def _iter_values(self) -> Iterator[tuple[int, Any]]:
        while not self.has_failed and (first_character := self._peek_character()):
            line = self._get_line_number(self.position)
            if first_character == "[":
                items = self._iter_items()
                yield line, items
                self.has_failed |= (
                    next(items, None) is not None
                )  # The caller stopped early, so the array's end is unknown.
            else:
                record = self._parse_value()
                yield 0 if line == 1 or self.has_failed else line, record

    def _iter_items(self) -> Iterator[Any]:
        self.position += 1
        while not self.has_failed and self._peek_character() != "]":
            yield self._parse_value()
            if self._peek_character() == ",":
                self.position += 1
        self.position += 1

    def _parse_value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.position)
            except RecursionError:
                return self._abort(limits.TOO_DEEP)
            except ValueError as error:
                error_position = getattr(error, "pos", self.position)
                is_truncated = error_position > len(self.buffer) - 10 or "Unterminated" in str(error)
                if is_truncated and len(self.buffer) - self.position >= limits.MAX_RECORD_SIZE:
                    return self._abort(limits.TOO_LARGE)
                if is_truncated and self._fill_buffer():
                    continue
                detail = (
                    "the file ends in mid-record"
                    if is_truncated
                    else f"see line {self._get_line_number(error_position)}"
                )
                return self._abort(f"{_INVALID_JSON}: {detail}")
            start, self.position = self.position, end
            return value if is_valid_utf8(self.buffer[start:end]) else ParseError(NOT_UTF8)

    def _abort(self, reason: str) -> ParseError:
        self.has_failed = True
        return limits.AbortedParse(reason)

    def _get_line_number(self, position: int) -> int:
        return self.consumed_line_count + self.buffer.count("\n", 0, position) + 1

    def _peek_character(self) -> str:
        while True:
            whitespace = _WHITESPACE.match(self.buffer, self.position)
            self.position = whitespace.end() if whitespace else self.position
            if self.position < len(self.buffer) or not self._fill_buffer():
                return self.buffer[self.position : self.position + 1]

    def _fill_buffer(self) -> bool:
        """Read a multiple of the unparsed size, so that a large value is reparsed only a few times."""
        pending_size = len(self.buffer) - self.position
        chunk = self.stream.read(max(_CHUNK_SIZE, min(7 * pending_size, limits.MAX_RECORD_SIZE - pending_size)))
        if chunk:
            self.consumed_line_count += self.buffer.count("\n", 0, self.position)
            self.buffer, self.position = self.buffer[self.position :] + chunk, 0
        return bool(chunk)


def parse_parquet_rows(stream: IO[bytes], decompression_limit: limits.DecompressionLimit) -> Iterator[tuple[int, Any]]:
    """Yield each row of `stream` with its number."""
    from arro3.io import read_parquet

    row_count = 0
    try:
        for batch in read_parquet(stream, batch_size=64):
            decompression_limit.consume(batch.nbytes)
            yield from enumerate(batch.to_struct_array().to_pylist(), row_count + 1)
            row_count += batch.num_rows
    except ParseError:
        raise
    except Exception as error:  # arro3 raises the base class.
        raise ParseError("the Parquet file is damaged") from error
