"""A trace's calls in temporary files, so that memory is flat whatever their number, order and files."""

import pickle
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from tempfile import TemporaryFile
from typing import NamedTuple

import orjson

from spurious.errors import InputError
from spurious.transcripts.compression import BUFFER_SIZE
from spurious.transcripts.formats.calls import Call
from spurious.transcripts.formats.format import Format
from spurious.transcripts.records import PARSE_ERRORS, FileLocation, RawConversation
from spurious.transcripts.transcript import Skipped

_SCHEMA = """
CREATE TABLE calls (
    number INTEGER PRIMARY KEY, history_key INTEGER, reply_key INTEGER, exchange_key INTEGER, message_count INTEGER,
    link_id TEXT, previous_link_id TEXT, offset INTEGER, size INTEGER
);
CREATE INDEX exchanges ON calls (exchange_key, message_count DESC) WHERE exchange_key IS NOT NULL;
CREATE INDEX links ON calls (link_id) WHERE link_id IS NOT NULL;
CREATE TABLE repeated (key INTEGER);
"""
# Nested spans log one call several times, and the outer ones may have fewer of its messages.
_FINAL_CALLS = """
WITH matched AS MATERIALIZED (
    SELECT key FROM repeated WHERE key IN (
        SELECT history_key FROM calls UNION ALL SELECT reply_key FROM calls UNION ALL SELECT exchange_key FROM calls
    )
)
SELECT offset, size FROM calls AS call
WHERE (history_key IS NULL OR history_key NOT IN matched) AND (reply_key IS NULL OR reply_key NOT IN matched)
    AND (
        exchange_key IS NULL OR exchange_key NOT IN matched AND number = (
            SELECT number FROM calls WHERE exchange_key = call.exchange_key ORDER BY message_count DESC, number LIMIT 1
        )
    )
    AND (
        link_id IS NULL OR link_id = previous_link_id
        OR link_id NOT IN (SELECT previous_link_id FROM calls WHERE previous_link_id IS NOT NULL)
    )
ORDER BY number
"""
_LINKED_CALL = "SELECT offset, size FROM calls WHERE link_id = ?"
_MISSING_LINK = "the call continues an earlier response that is not in the source"
_BATCH_SIZE = 64
_get_location_values = attrgetter(*FileLocation.__match_args__)  # A dataclass is slow to pickle.


class CallKeys(NamedTuple):
    number: int  # in the order of the source
    history_key: int | None  # A call is left out if any of its three keys is repeated.
    reply_key: int | None
    exchange_key: int | None  # Of the calls with one key, the first with the most messages is kept.
    message_count: int


class CallStore:
    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # an unnamed file, deleted on closing
        self._database.executescript(_SCHEMA)
        self._file = TemporaryFile(buffering=BUFFER_SIZE)  # noqa: SIM115 (`close` closes it.)
        self._pickler = pickle.Pickler(self._file)
        self._pickler.fast = True  # Records have no cycles, so they need no memo.
        self._formats: dict[str, Format] = {}
        self._rows: list[tuple[object, ...]] = []
        self._repeated_keys: list[int] = []

    def close(self) -> None:
        self._database.close()
        with suppress(OSError):  # A failed write has been reported.
            self._file.close()

    def add_call(
        self, keys: CallKeys, repeated_keys: Sequence[int], raw: RawConversation | None, ranking_text: str | None
    ) -> Skipped | None:
        """Store a call, or return a skip. `raw` may be None if `history_key` is repeated and the call has no link."""
        link_ids: list[str | None] = [None, None]
        offset = self._file.tell()
        if raw is not None:
            call, self._formats[raw.format.name] = raw.record, raw.format
            link_ids = [ascii(link_id) if link_id else None for link_id in (call.link_id, call.previous_link_id)]
            position = (_get_location_values(raw.location), raw.number, raw.ordinal)
            try:
                self._pickler.dump((raw.format.name, tuple(call), *position, ranking_text))
            except (*PARSE_ERRORS, pickle.PicklingError) as error:
                return raw.make_skip(error)
            except OSError as error:
                raise _build_write_error(error) from None
        self._rows.append((*keys, *link_ids, offset, self._file.tell() - offset))
        self._repeated_keys += repeated_keys
        if len(self._rows) == _BATCH_SIZE:
            self._write_batch()
        return None

    def iter_conversations(self) -> Iterator[RawConversation | Skipped]:
        self._write_batch()
        for extent in self._database.execute(_FINAL_CALLS):
            raw = self._load_call(*extent)
            calls, link_ids = raw.record, set()
            while link_id := calls[-1].previous_link_id and ascii(calls[-1].previous_link_id):
                row = self._database.execute(_LINKED_CALL, (link_id,)).fetchone()
                if row is None or link_id in link_ids:
                    yield Skipped(raw.where, _MISSING_LINK)
                    break
                link_ids.add(link_id)
                calls += self._load_call(*row).record
            else:
                calls.reverse()
                yield raw

    def _write_batch(self) -> None:
        keys = orjson.dumps(self._repeated_keys).decode()
        try:
            self._file.flush()
            self._database.executemany("INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", self._rows)
            self._database.execute("INSERT INTO repeated SELECT value FROM json_each(?)", (keys,))
        except (OSError, sqlite3.OperationalError) as error:
            raise _build_write_error(error) from None
        self._rows, self._repeated_keys = [], []

    def _load_call(self, offset: int, size: int) -> RawConversation:
        self._file.seek(offset)
        format_name, call, location, *rest = pickle.loads(self._file.read(size))
        return RawConversation(self._formats[format_name], [Call(*call)], FileLocation(*location), *rest)


def _build_write_error(error: Exception) -> InputError:
    return InputError(f"Cannot write a trace's calls to a temporary file: {error}. Set TMPDIR.")
