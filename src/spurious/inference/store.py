"""A run directory's `run.sqlite`: settings, transcripts, responses and attempts."""

import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from spurious.errors import InputError, Stopped
from spurious.inference.batch_encoding import (
    DECODING_ERRORS,
    decode_cells,
    decode_distributions,
    encode_cells,
    encode_distributions,
    is_distribution,
)
from spurious.inference.migration import FORMAT_1_DIGESTS, migrate_from_format_1
from spurious.models.protocol import RETRYABLE_REASONS, Cell, Missing, Reading, Usage
from spurious.transcripts.transcript import Message, Transcript

FORMAT_VERSION = 3
FILE_NAME = "run.sqlite"

# A row of `readings` holds one response. A row of this table holds the distributions of one call of many cells.
_BATCH_TABLE = """TABLE batches (
    model TEXT NOT NULL, transcript TEXT NOT NULL, cells BLOB NOT NULL, header BLOB NOT NULL, data BLOB NOT NULL
)"""
_FORMAT_3_ADDITIONS = f"""
CREATE {_BATCH_TABLE};
CREATE INDEX batch_keys ON batches (model, transcript);
PRAGMA user_version = {FORMAT_VERSION};
"""
_SCHEMA = f"""
BEGIN;
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE transcripts (digest TEXT PRIMARY KEY, transcript TEXT NOT NULL);
CREATE TABLE readings (
    model TEXT NOT NULL, transcript TEXT NOT NULL, question TEXT NOT NULL, draw INTEGER NOT NULL, opening TEXT NOT NULL,
    reply TEXT, continuations TEXT, unseen REAL, missing TEXT, detail TEXT, dollars REAL,
    UNIQUE (model, transcript, question, draw, opening)
);
CREATE INDEX missing_readings ON readings (missing) WHERE missing IS NOT NULL;
CREATE TABLE attempts (
    id INTEGER PRIMARY KEY, job TEXT NOT NULL, started REAL NOT NULL, transcript TEXT NOT NULL, cells INTEGER NOT NULL,
    outcome TEXT NOT NULL, dollars REAL, served_by TEXT,
    prompt_tokens INTEGER, cached_tokens INTEGER, written_tokens INTEGER, output_tokens INTEGER
);
{_FORMAT_3_ADDITIONS}
COMMIT;
"""
_TRANSCRIPT = TypeAdapter(Transcript)
_TOP_LOGPROBS = TypeAdapter(tuple[tuple[str, float], ...])
_RESPONSE_COLUMNS = TypeAdapter(tuple[str | None, str | None, float | None, Missing | None, str | None])
_get_adapter = cache(TypeAdapter)


class DamagedRowError(sqlite3.DatabaseError):
    """A row does not hold what was written. `open_store` turns it into an `InputError`."""

    def __init__(self, row_name: str, remedy: str = "Restore the file from a backup, or use a new --out") -> None:
        super().__init__(f"{row_name} is damaged. {remedy}")


@dataclass(frozen=True)
class JobUsage:
    """The total of one job's attempts, over all its resumes."""

    cost_usd: float | None  # None if the price is unknown
    prompt_tokens: int
    cached_tokens: int


class Store:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def get_setting[Value](self, name: str, value_type: type[Value]) -> Value | None:
        row = self._database.execute("SELECT value FROM settings WHERE name = ?", [name]).fetchone()
        try:
            return None if row is None else _get_adapter(value_type).validate_json(row[0])  # type: ignore[arg-type]
        except ValidationError:
            raise DamagedRowError(f'the setting "{name}"') from None

    def set_setting(self, name: str, value: object) -> None:
        with self._database:
            self._database.execute("REPLACE INTO settings VALUES (?, ?)", [name, to_json(value).decode()])

    def list_settings(self, prefix: str) -> list[str]:
        """Return the names that start with `prefix`, the most recently written last."""
        query = "SELECT name FROM settings WHERE instr(name, ?) = 1 ORDER BY rowid"
        return [name for (name,) in self._database.execute(query, [prefix])]

    def load_transcript(self, digest: str) -> Transcript:
        """Return the row of `digest`. Only its messages are shared facts: a screen record holds the rest."""
        row = self._database.execute("SELECT transcript FROM transcripts WHERE digest = ?", [digest]).fetchone()
        try:
            if row and (transcript := _TRANSCRIPT.validate_json(row[0])).digest == digest:
                return transcript
        except ValidationError:
            pass
        raise DamagedRowError(f"transcript {digest}", "Run the same screen command again to rewrite it")

    def list_format_1_digests(self) -> set[str]:
        """Return the transcripts that were stored in format 1, whether or not the file has been migrated."""
        if self._database.execute("PRAGMA user_version").fetchone()[0] == 1:
            return {digest for (digest,) in self._database.execute("SELECT digest FROM transcripts")}
        return self.get_setting(FORMAT_1_DIGESTS, set[str]) or set()

    def save_messages(self, conversations: Iterable[tuple[Message, ...]]) -> None:
        transcripts = (Transcript("", messages) for messages in conversations)
        rows = (
            (transcript.digest, _TRANSCRIPT.dump_json(transcript, exclude={"fields"}).decode())
            for transcript in transcripts
        )
        with self._database:
            self._database.executemany("REPLACE INTO transcripts VALUES (?, ?)", rows)

    def get_query_costs(self, model_key: str, transcript_key: str) -> dict[Cell, float | None]:
        """Return the cost in USD of each stored query of a transcript, or None for a failure that a rerun retries."""
        query = "SELECT question, draw, opening, dollars, missing FROM readings WHERE model = ? AND transcript = ?"
        costs = {
            Cell(*cell): None if missing in RETRYABLE_REASONS else cost_usd or 0.0
            for *cell, cost_usd, missing in self._database.execute(query, [model_key, transcript_key])
        }
        with self._select_batches("cells", model_key, transcript_key) as rows:
            for (cells,) in rows:
                costs |= dict.fromkeys(decode_cells(cells), 0.0)
        return costs

    def has_responses(self, model_key: str, excluded_transcript_key: str) -> bool:
        query = "SELECT 1 FROM {} WHERE model = ? AND transcript != ? LIMIT 1"
        keys = model_key, excluded_transcript_key
        return any(self._database.execute(query.format(table), keys).fetchone() for table in ("readings", "batches"))

    def load_responses(
        self, model_key: str, transcript_key: str, cells: Iterable[Cell]
    ) -> Iterator[tuple[Cell, Reading]]:
        query = """SELECT reply, continuations, unseen, missing, detail FROM readings
                   WHERE model = ? AND transcript = ? AND question = ? AND draw = ? AND opening = ?"""
        cells, batched = list(cells), dict[Cell, Reading]()
        requested = set(cells)
        with self._select_batches("cells, header, data", model_key, transcript_key) as rows:
            for encoded_cells, header, data in rows:
                if not requested.isdisjoint(batch_cells := decode_cells(encoded_cells)):
                    batched.update(decode_distributions(batch_cells, header, data, requested))
                    requested.difference_update(batch_cells)
        for cell in cells:
            if cell in batched:
                yield cell, batched[cell]
            elif row := self._database.execute(query, (model_key, transcript_key, *cell)).fetchone():
                try:
                    reply, encoded, residual, missing, detail = _RESPONSE_COLUMNS.validate_python(row)
                    top_logprobs = _TOP_LOGPROBS.validate_json(encoded) if encoded else ()
                except ValidationError:
                    raise DamagedRowError(f'the response to "{cell.question}" after {transcript_key}') from None
                yield cell, Reading(reply, top_logprobs, residual or 0.0, missing, detail or "")

    def save_responses(self, model_key: str, transcript_key: str, responses: Iterable[tuple[Cell, Reading]]) -> None:
        def build_row(cell: Cell, response: Reading) -> Sequence[object]:
            encoded = to_json(response.top_logprobs).decode() if response.top_logprobs else None
            cost_usd = response.usage.dollars if response.usage else 0.0
            outcome = (
                response.reply,
                encoded,
                response.residual_probability,
                response.missing,
                response.detail,
                cost_usd,
            )
            return model_key, transcript_key, *cell, *outcome

        pairs = list(responses)
        if len(pairs) > 1 and all(is_distribution(response) for _, response in pairs):
            cells, distributions = zip(*pairs, strict=True)
            row = model_key, transcript_key, encode_cells(cells), *encode_distributions(distributions)
            self._database.execute("INSERT INTO batches VALUES (?, ?, ?, ?, ?)", row)
        else:
            query = "INSERT OR IGNORE INTO readings VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
            self._database.executemany(query, (build_row(*pair) for pair in pairs))

    @contextmanager
    def _select_batches(self, columns: str, model_key: str, transcript_key: str) -> Iterator[sqlite3.Cursor]:
        query = f"SELECT {columns} FROM batches WHERE model = ? AND transcript = ? ORDER BY rowid"
        try:
            yield self._database.execute(query, [model_key, transcript_key])
        except DECODING_ERRORS:
            raise DamagedRowError(f"a batch of responses after {transcript_key}") from None

    def delete_failed_responses(self) -> None:
        """Delete the retryable failures. Their attempts stay on record."""
        with self._database:
            self._database.executemany("DELETE FROM readings WHERE missing = ?", [[kind] for kind in RETRYABLE_REASONS])

    def commit(self) -> None:
        """Commit pending attempts and responses, so that a call's cost and its responses are saved together."""
        self._database.commit()

    def begin_attempt(self, job: str, digest: str, cell_count: int, reserved_usd: float | None) -> int:
        """Insert an attempt. Commit before sending it, so that a killed process cannot lose what it may have spent."""
        query = (
            "INSERT INTO attempts (job, started, transcript, cells, outcome, dollars) VALUES (?, ?, ?, ?, 'sent', ?)"
        )
        return self._database.execute(query, [job, time.time(), digest, cell_count, reserved_usd]).lastrowid or 0

    def end_attempt(self, attempt_id: int, outcome: str, usage: Usage) -> None:
        tokens = usage.prompt_tokens, usage.cached_tokens, usage.written_tokens, usage.output_tokens
        self._database.execute(
            """UPDATE attempts SET outcome = ?, dollars = ?, served_by = ?,
               prompt_tokens = ?, cached_tokens = ?, written_tokens = ?, output_tokens = ? WHERE id = ?""",
            [outcome, usage.dollars, usage.served_by, *tokens, attempt_id],
        )

    def get_usage(self, job: str) -> JobUsage:
        """Return the total of the attempts since `job` last completed."""
        cost_usd, unpriced_count, *tokens = self._database.execute(
            """SELECT total(dollars), count(*) - count(dollars), total(prompt_tokens), total(cached_tokens)
               FROM attempts WHERE job = ? AND id > ?""",
            [job, self.get_setting(f"{job} completed through", int) or 0],
        ).fetchone()
        return JobUsage(None if unpriced_count and not cost_usd else cost_usd, *map(int, tokens))

    def complete_job(self, job: str) -> None:
        """End `job`, so that the next job of that name starts with nothing spent and no agreed cap."""
        (last_attempt_id,) = self._database.execute("SELECT coalesce(max(id), 0) FROM attempts").fetchone()
        self._database.execute("DELETE FROM settings WHERE name = ?", [f"{job} cap"])
        self.set_setting(f"{job} completed through", last_attempt_id)


@contextmanager
def open_store(directory: Path, *, read_only: bool = False) -> Iterator[Store]:
    """Open a run directory.

    For writing, it is created or migrated if necessary, and locked. Read-only, a directory with no run is empty.
    """
    with (_open_read_only if read_only else _open_writable)(directory / FILE_NAME) as database:
        yield Store(database)


@contextmanager
def _open_writable(path: Path) -> Iterator[sqlite3.Connection]:
    directory = path.parent
    with ExitStack() as stack:
        try:
            if not path.exists():
                _create_directory(directory)
            stack.enter_context(FileLock(directory / "run.lock", blocking=False, mode=0o600))
        except Timeout:
            raise InputError(f"Another process is using {directory}. Wait for it, or choose another --out.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {directory}: {error.strerror}.") from None
        database = stack.enter_context(_connect(path, str(path)))
        version = _read_version(database, path)
        if version == 0:
            database.executescript(_SCHEMA)
        if version == 1:
            migrate_from_format_1(database, directory)
        if version in (1, 2):
            database.executescript(f"BEGIN; {_FORMAT_3_ADDITIONS} COMMIT;")
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        yield database
        # Out of WAL mode, a finished run is one file that opens on a read-only disk.
        database.execute("PRAGMA busy_timeout = 0")
        try:
            database.execute("PRAGMA journal_mode = DELETE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise


@contextmanager
def _open_read_only(path: Path) -> Iterator[sqlite3.Connection]:
    if path.is_file():
        with _connect(path, f"{path.resolve().as_uri()}?mode=ro") as database:
            if version := _read_version(database, path):
                if version < FORMAT_VERSION:
                    database.execute(f"CREATE TEMPORARY {_BATCH_TABLE}")
                yield database
                return
    with _connect(path, ":memory:") as database:
        database.executescript(_SCHEMA)
        yield database


def _create_directory(directory: Path) -> None:
    remedy = "Choose a new or empty directory for --out."
    if directory.is_dir() and any(not path.name.startswith((".", "run.")) for path in directory.iterdir()):
        raise InputError(f"{directory} holds other files and is not a run directory. {remedy}")
    if (directory / ".git").exists():
        raise InputError(f"{directory} is a git repository. {remedy}")
    directory.mkdir(parents=True, exist_ok=True)
    directory.chmod(0o700)
    (directory / ".gitignore").write_text("*\n")
    (directory / FILE_NAME).touch(0o600)


def _read_version(database: sqlite3.Connection, path: Path) -> int:
    """Return the format version, or 0 for an empty database."""
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, and this spurious reads up to {FORMAT_VERSION}. Upgrade it.")
    if not version and database.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise InputError(f"{path} is another program's database.")
    return version


@contextmanager
def _connect(path: Path, address: str) -> Iterator[sqlite3.Connection]:
    with ExitStack() as stack:
        try:
            # The scheduler's thread and the caller's never use the connection at the same time.
            database = sqlite3.connect(address, uri=address.startswith("file:"), check_same_thread=False)
            stack.callback(database.close)
            yield database
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise Stopped(
                    f"Cannot write to {path}: {error}. What was saved is intact: free disk space, and run again."
                ) from None
            raise InputError(f"Cannot use {path}: {error}.") from None
