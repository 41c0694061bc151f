"""Migrating `run.sqlite` from format 1. The tables are the same; `screening.migration` converts the finished screen."""

import json
import sqlite3
from pathlib import Path

FORMAT_1_SCREEN = "finished screen"
FORMAT_1_DIGESTS = "format 1 transcripts"
MIXED_RESPONSES = "mixed responses"


def migrate_from_format_1(database: sqlite3.Connection, directory: Path) -> None:
    """Add the settings that format 2 expects, in one transaction. No row is changed or deleted."""
    with database:
        database.execute("BEGIN")
        database.execute(
            "INSERT INTO settings SELECT ?, json_group_array(digest) FROM transcripts",
            [FORMAT_1_DIGESTS],
        )
        # In format 1, score went on saving responses after it had detected another model.
        database.execute(
            "INSERT INTO settings SELECT ?, 'true' FROM settings WHERE name LIKE 'drifted from %' LIMIT 1",
            [MIXED_RESPONSES],
        )
        _complete_job(database, "screen", _read_saved_cost(database, FORMAT_1_SCREEN, "$.result.dollars"))
        for study in ("audit", "track", "toy"):
            _complete_job(database, study, _read_saved_cost(database, f"study {study} %", "$.dollars"))
        # Each set of score inputs had a job name of its own. Only the latest can be waiting to resume.
        query = "SELECT job FROM attempts WHERE job LIKE 'score %' ORDER BY id DESC LIMIT 1"
        for (job,) in database.execute(query).fetchall():
            _carry_over_cost(database, job, "score", _read_scores_cost(directory / "scores.json"))
        database.execute("PRAGMA user_version = 2")


def _complete_job(database: sqlite3.Connection, job: str, completed_usd: float | None) -> None:
    if completed_usd is not None:
        query = "INSERT INTO settings SELECT ?, coalesce(max(id), 0) FROM attempts"
        database.execute(query, [f"{job} completed through"])
        _carry_over_cost(database, job, job, completed_usd)


def _carry_over_cost(database: sqlite3.Connection, old_job: str, new_job: str, completed_usd: float) -> None:
    """Charge `new_job` for what `old_job` spent after it last completed, when its total was `completed_usd`."""
    (total_usd,) = database.execute("SELECT total(dollars) FROM attempts WHERE job = ?", [old_job]).fetchone()
    if total_usd - completed_usd > 1e-9:
        database.execute(
            """INSERT INTO attempts (job, started, transcript, cells, outcome, dollars)
               VALUES (?, 0, '', 0, 'carried over', ?)""",
            [new_job, total_usd - completed_usd],
        )


def _read_saved_cost(database: sqlite3.Connection, name_pattern: str, json_path: str) -> float | None:
    query = "SELECT max(json_extract(value, ?) + 0) FROM settings WHERE name LIKE ? AND json_valid(value)"
    cost_usd: float | None = database.execute(query, [json_path, name_pattern]).fetchone()[0]
    return cost_usd


def _read_scores_cost(path: Path) -> float:
    try:
        return float(json.loads(path.read_bytes())["dollars"])
    except OSError, ValueError, KeyError, TypeError:  # The job never completed, or its price is unknown.
        return 0.0
