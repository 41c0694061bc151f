"""Reading of files, directories and archives. The type of a file is detected from its content."""

import io
import json
import os
import re
import shutil
import sys
import tarfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, Self, TextIO, cast
from zipfile import ZipFile

from spurious.transcripts import limits, parsers, tables
from spurious.transcripts.compression import BUFFER_SIZE, READ_ERRORS, open_decompressed, open_zip_member
from spurious.transcripts.encoding import NOT_UTF8, has_other_encoding, is_valid_utf8
from spurious.transcripts.formats import detect_format, detect_text_format
from spurious.transcripts.formats.format import Format, Json
from spurious.transcripts.limits import DecompressionLimit, ParseError
from spurious.transcripts.records import EMPTY, UNKNOWN_FORMAT, FileLocation, RawConversation, find_conversations
from spurious.transcripts.transcript import Skipped

STDIN = "-"

_IGNORED_NAMES = {".git", ".gitignore", ".DS_Store", ".venv", "__MACOSX", "__pycache__", "node_modules"}
_EVENT_FILE = re.compile(r"(\d+|event-\d+-[\w-]+)\.json")
_JSON_START = re.compile(r'\s*(\{|\[\s*([][{"\d]|$))')
_HEAD_SIZE = 1 << 20
_NOT_A_FILE = "the path is not a regular file"
_UNKNOWN_FILE_TYPE = "the file is not JSON, nor a table with a messages column or with prompt and response columns"
# A file with one of these extensions may be a damaged log, or a log in an unsupported format.
_DATA_FILE = re.compile(
    r"\.(jsonl?|ndjson|[ct]sv|eval|traj|parquet|arrow|xlsx?|xml|zip|tar|t?gz|bz2|xz|zst|7z)\b", re.I
)
# Index and metadata files that Inspect, Scout and Claude Code write beside their logs.
_METADATA_FILE = re.compile(r"(logs|listing|eval-set|sessions-index|agent-\w+\.meta)\.json|(index|_manifest)_.*\.idx")

_EXPORT_MEMBER = re.compile(r"(^|/)conversations(-\d+)?\.json$")
_INSPECT_SAMPLE_MEMBER = re.compile(r"samples/.*_epoch_\d+(/sample)?\.json$")


def read_path(path: str) -> Iterator[RawConversation | Skipped]:
    """Yield the conversations and skips of the file or directory at `path`, or of standard input for "-"."""
    if path == STDIN:
        return _read_file(FileLocation("standard input", "stdin"), sys.stdin.fileno())
    if Path(path).is_dir():
        return _read_directory(path, "", set())
    return _read_file(FileLocation(path, Path(path).name))


def _read_directory(path: str, prefix: str, visited: set[str]) -> Iterator[RawConversation | Skipped]:
    if (real_path := os.path.realpath(path)) in visited:  # Links can form a loop.
        return
    visited.add(real_path)
    try:
        entries = sorted(
            (entry for entry in os.scandir(path) if not _is_ignored(entry.name)), key=lambda entry: entry.name
        )
    except OSError as error:
        yield Skipped(path, _describe_error(error), has_unknown_count=True)
        return
    if Path(real_path).name == "events" and (
        events := [entry.path for entry in entries if _EVENT_FILE.fullmatch(entry.name)]
    ):
        # OpenHands saves each event of a conversation as a file.
        records = enumerate(map(_read_event_file, sorted(events, key=_make_natural_sort_key)), 1)
        yield from find_conversations(records, FileLocation(path, prefix.rstrip("/") or "events", "event"))
        return
    for entry in entries:
        try:
            is_directory, is_file = entry.is_dir(), entry.is_file()
        except OSError:
            is_directory = is_file = False
        if is_directory:
            yield from _read_directory(entry.path, f"{prefix}{entry.name}/", visited)
        elif is_file:
            yield from _mark_non_log(_read_file(FileLocation(entry.path, prefix + entry.name)), entry.name)
        else:
            # A broken link may have pointed to logs.
            is_special_file = os.access(entry.path, os.F_OK) and not _DATA_FILE.search(entry.name)
            yield Skipped(entry.path, _NOT_A_FILE, is_deliberate=is_special_file)


def _mark_non_log(entries: Iterable[RawConversation | Skipped], file_name: str) -> Iterator[RawConversation | Skipped]:
    """Mark a skipped member of a directory or archive as deliberate if its content and `file_name` are not a log's."""
    for index, entry in enumerate(entries):
        if index == 0 and isinstance(entry, Skipped):
            if _METADATA_FILE.fullmatch(file_name):
                entry = replace(entry, is_deliberate=entry.reason.startswith(UNKNOWN_FORMAT))
            elif entry.reason in (_UNKNOWN_FILE_TYPE, EMPTY) and not _DATA_FILE.search(file_name):
                entry = replace(entry, is_deliberate=True)
        yield entry


def _read_event_file(path: str) -> Any:
    try:
        with Path(path).open(encoding="utf-8-sig", errors="surrogateescape") as file:
            return next((record for _, record in parsers.JsonDocumentReader(file, "")), ParseError(EMPTY))
    except OSError as error:
        return ParseError(_describe_error(error))


def _read_file(location: FileLocation, descriptor: int | None = None) -> Iterator[RawConversation | Skipped]:
    try:
        with io.BufferedReader(
            io.FileIO(location.path if descriptor is None else os.dup(descriptor)), BUFFER_SIZE
        ) as file:
            yield from _read_stream(
                file, location, DecompressionLimit.from_file_size(os.fstat(file.fileno()).st_size), 0
            )
    except READ_ERRORS as error:
        yield Skipped(location.path, _describe_error(error), has_unknown_count=True)


def _describe_error(error: Exception) -> str:
    match error:
        case ParseError():
            return str(error)
        case RecursionError():
            return limits.TOO_DEEP
        case UnicodeError():
            return NOT_UTF8
        case OSError(strerror=str(cause)):
            return f"the path cannot be read ({cause.lower()})"
        case _:
            return "the archive is damaged, incomplete or encrypted"


def _read_stream(
    stream: IO[bytes], location: FileLocation, decompression_limit: DecompressionLimit, depth: int
) -> Iterator[RawConversation | Skipped]:
    if depth > limits.MAX_ARCHIVE_DEPTH:
        raise ParseError(f"the file has archives nested more than {limits.MAX_ARCHIVE_DEPTH} deep")
    head = cast(io.BufferedReader, stream).peek(tarfile.BLOCKSIZE)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06", b"PAR1")):
        if not stream.seekable():
            raise ParseError("a zip, .eval, Excel or Parquet file cannot be read from a pipe: pass its path")
        if head.startswith(b"PK"):
            return _read_zip(stream, location, decompression_limit, depth)
        rows = parsers.parse_parquet_rows(stream, decompression_limit)
        return find_conversations(rows, replace(location, unit="row"))
    if _is_tar_header(head):
        return _read_tar(stream, location, decompression_limit, depth)
    if decompressed := open_decompressed(stream, head, decompression_limit):
        return _read_stream(decompressed, location, decompression_limit, depth + 1)
    encoding = json.detect_encoding(head[:4])
    is_misencoded = encoding.startswith("utf-8") and stream.seekable() and _is_misencoded(stream)
    conversations = _read_text(io.TextIOWrapper(stream, encoding, "surrogateescape"), location)
    if is_misencoded:  # Raised only now, so that a file that is no log, such as an image, is reported as that.
        raise ParseError(NOT_UTF8)
    return conversations


def _is_tar_header(head: bytes) -> bool:
    if b"\0" not in head[: tarfile.BLOCKSIZE]:
        return False
    try:
        return bool(tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "surrogateescape"))
    except tarfile.HeaderError:
        return False


def _is_misencoded(stream: IO[bytes]) -> bool:
    """Scan all of `stream` first, since the ASCII records of a file in another encoding are a biased part of it."""
    start = stream.tell()
    try:
        return has_other_encoding(stream)
    except READ_ERRORS:  # The second pass reads up to the same error, and reports it.
        return False
    finally:
        stream.seek(start)


def _read_zip(
    stream: IO[bytes], location: FileLocation, decompression_limit: DecompressionLimit, depth: int
) -> Iterator[RawConversation | Skipped]:
    with ZipFile(stream) as archive:
        names = _select_members(archive)
        decompression_limit.consume(sum(archive.getinfo(name).file_size for name in names))
        if "xl/workbook.xml" in names:
            stream.seek(0)
            yield from _read_workbook(stream, location)
            return

        def read_member(name: str, member_location: FileLocation) -> Iterator[RawConversation | Skipped]:
            if _INSPECT_SAMPLE_MEMBER.match(name):
                member_location = replace(member_location, name=location.name)
                if name.endswith("/sample.json"):
                    sample = _load_chunked_sample(archive, name, decompression_limit)
                    yield from find_conversations([(0, sample)], member_location)
                    return
            with open_zip_member(archive, name) as member:
                yield from _read_stream(member, member_location, decompression_limit, depth + 1)

        for name in names:
            yield from _read_member(partial(read_member, name), name, location, decompression_limit)


class _StrictTarInfo(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # the archive's end marker; the class is not public
                raise
            raise tarfile.ReadError from error


def _read_tar(
    stream: IO[bytes], location: FileLocation, decompression_limit: DecompressionLimit, depth: int
) -> Iterator[RawConversation | Skipped]:
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictTarInfo, stream=True) as archive:  # type: ignore[call-overload]

        def read_member(info: tarfile.TarInfo, member_location: FileLocation) -> Iterator[RawConversation | Skipped]:
            if not info.isfile():
                yield Skipped(member_location.path, _NOT_A_FILE, is_deliberate=not _DATA_FILE.search(info.name))
                return
            decompression_limit.consume(info.size if info.issparse() else 0)
            # A member is read twice, and seeking backwards would decompress the archive from its start.
            with SpooledTemporaryFile(limits.MAX_SPOOL_MEMORY) as spool:
                shutil.copyfileobj(cast(IO[bytes], archive.extractfile(info)), spool)
                spool.seek(0)
                member = io.BufferedReader(cast(io.RawIOBase, spool), BUFFER_SIZE)
                yield from _read_stream(member, member_location, decompression_limit, depth + 1)

        for info in archive:
            name = info.name.removeprefix("./")
            if not info.isdir() and not _is_ignored(name):
                yield from _read_member(partial(read_member, info), name, location, decompression_limit)


def _is_ignored(path: str) -> bool:
    """Return whether `path` is in a tool's directory, or holds the extended attributes of a macOS file."""
    return any(name in _IGNORED_NAMES or name.startswith("._") for name in path.split("/"))


def _read_member(
    read: Callable[[FileLocation], Iterator[RawConversation | Skipped]],
    name: str,
    archive_location: FileLocation,
    decompression_limit: DecompressionLimit,
) -> Iterator[RawConversation | Skipped]:
    location = FileLocation(f"{archive_location.path}/{name}", f"{archive_location.name}/{name}")
    directory, _, file_name = name.rpartition("/")
    try:
        if directory.rpartition("/")[2] == "events" and _EVENT_FILE.fullmatch(file_name):
            raise ParseError("the file is one event of an OpenHands conversation: unpack the archive")
        yield from _mark_non_log(read(location), file_name)
    except READ_ERRORS as error:
        if decompression_limit.remaining_bytes < 0:
            raise
        skipped = Skipped(location.path, _describe_error(error), has_unknown_count=True)
        yield from _mark_non_log([skipped], file_name)


def _read_workbook(stream: IO[bytes], location: FileLocation) -> Iterator[RawConversation | Skipped]:
    for index, (name, rows) in enumerate(tables.read_sheets(stream, detect_format)):
        path = f"{location.path}, sheet {name}"
        if rows is None:
            yield Skipped(path, "the sheet has no messages column, nor prompt and response columns")
        else:
            sheet_name = f"{location.name}/{name}" if index else location.name
            yield from find_conversations(rows, FileLocation(path, sheet_name, "row", delimiter=","))


def _read_text(stream: io.TextIOWrapper[Any], location: FileLocation) -> Iterator[RawConversation | Skipped]:
    start = stream.buffer.tell() if stream.seekable() else 0
    head, is_json_lines = _read_head(stream)
    starts_as_json = _JSON_START.match(next((line for line in head if not line.isspace()), "["))
    if not starts_as_json and (format := detect_text_format(head)):
        return _split_text(format, chain(head, iter(partial(stream.readline, limits.MAX_RECORD_SIZE), "")), location)
    if not starts_as_json and (header := tables.find_csv_header(head, detect_format)):
        remaining_lines = chain(head[header.line :], iter(partial(stream.readline, limits.MAX_RECORD_SIZE), ""))
        return find_conversations(
            tables.parse_csv_rows(remaining_lines, header), replace(location, delimiter=header.delimiter)
        )
    if is_json_lines and stream.encoding == "utf-8" and stream.seekable() and stream.newlines in ("\n", "\r\n"):
        (binary := stream.detach()).seek(start)  # orjson parses bytes in about half the time that text takes.
        return find_conversations(parsers.parse_json_lines([], binary), location)
    if is_json_lines:
        return find_conversations(parsers.parse_json_lines(head, stream), location)
    if starts_as_json:
        return find_conversations(parsers.JsonDocumentReader(stream, "".join(head)), location)
    raise ParseError(_UNKNOWN_FILE_TYPE)


def _split_text(format: Format, lines: Iterable[str], location: FileLocation) -> Iterator[RawConversation | Skipped]:
    assert format.text_layout is not None
    for ordinal, (number, record) in enumerate(format.text_layout.split_lines(lines), 1):
        if all(map(is_valid_utf8, record)):
            yield RawConversation(format, record, location, number, number and ordinal)
        else:
            yield Skipped(location.format_position(number), NOT_UTF8)


def _read_head(stream: TextIO) -> tuple[list[str], bool]:
    """Return enough lines to distinguish JSON Lines, JSON and CSV, and whether they are JSON Lines."""
    head: list[str] = []
    previous_line = ""
    while len(head) < tables.HEAD_LINE_COUNT and (line := stream.readline(_HEAD_SIZE)):
        if len(line) == _HEAD_SIZE and not line.endswith("\n"):
            if not previous_line and line.lstrip().startswith("["):  # An export is one line of any length.
                return [*head, line], False
            line += stream.readline(limits.MAX_RECORD_SIZE - _HEAD_SIZE)
        head.append(line)
        if head == ["{\n"]:  # an indented document
            break
        if len(line) >= limits.MAX_RECORD_SIZE:
            return head, line.startswith("{")
        if parsers.is_json_lines_record(line, previous_line):
            return head, True
        previous_line = previous_line if line.isspace() else line
    return head, False


def _select_members(archive: ZipFile) -> list[str]:
    """Return the members to read: an Inspect log's samples, or else all files but the extra ones of an export."""
    names = sorted({name for name in archive.namelist() if not name.endswith("/")}, key=_make_natural_sort_key)
    names = [name for name in names if not _is_ignored(name)]
    if "header.json" in names or "_journal/start.json" in names:
        if not (samples := list(filter(_INSPECT_SAMPLE_MEMBER.match, names))):
            raise ParseError("the Inspect log has no samples")
        return samples
    if not names:
        raise ParseError(EMPTY)
    # An export's other files are its metadata and attachments.
    directories = tuple({name[: match.end(1)] for name in names if (match := _EXPORT_MEMBER.search(name))})
    return [name for name in names if _EXPORT_MEMBER.search(name) or not name.startswith(directories)]


def _load_chunked_sample(archive: ZipFile, name: str, decompression_limit: DecompressionLimit) -> Json:
    """Load a large Inspect sample, whose messages and attachments are stored in numbered chunks."""

    def load_member(member: str) -> Any:
        size = archive.getinfo(member).file_size
        decompression_limit.consume(size)
        if size > limits.MAX_RECORD_SIZE:
            raise ParseError(limits.TOO_LARGE)
        return json.load(open_zip_member(archive, member))

    def iter_chunk_items(field_name: str) -> Iterator[Any]:
        prefix = name.removesuffix("sample.json") + field_name + "/"
        for chunk in sorted(
            (other for other in archive.namelist() if other.startswith(prefix)), key=_make_natural_sort_key
        ):
            yield from load_member(chunk)

    try:
        sample, pool = cast(Json, load_member(name)), list(iter_chunk_items("messages"))
        messages = [message for start, end in sample["message_refs"] for message in pool[start:end]]
        return {
            **sample,
            "messages": messages,
            "attachments": {str(index): attachment for index, attachment in enumerate(iter_chunk_items("attachments"))},
        }
    except (KeyError, TypeError) as error:
        raise ParseError("the file is not a sample of an Inspect log") from error


def _make_natural_sort_key(name: str) -> str:
    """Return a key that sorts "2" before "10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
