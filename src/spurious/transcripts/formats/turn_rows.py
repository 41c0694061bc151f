"""Tables and logs with one turn per row."""

import math
from collections.abc import Set
from contextlib import suppress
from datetime import datetime
from itertools import groupby, pairwise
from typing import Any

from dateutil.parser import parse as parse_date

from spurious.transcripts.formats.cells import decode_turn_parts
from spurious.transcripts.formats.format import (
    Format,
    Json,
    ParsedConversation,
    get_first_value,
    omit_keys,
    trace_branch,
)
from spurious.transcripts.formats.messages import SESSION_ID_KEYS, TEXT_KEYS, parse_turns
from spurious.transcripts.limits import ParseError

_SESSION_KEYS = (
    *SESSION_ID_KEYS,
    *(f"{name}{suffix}" for name in ("conversation", "session", "chat", "thread") for suffix in ("Id", "id", "")),
    *("conv_id", "convo_id", "dialog_id", "dialogue_id", "message_tree_id"),
)
# Without one of those, these identify a conversation together.
_RUN_KEYS = ("episode_id", "trajectory_id", "rollout_id", "run_id", "sample_id")
_TASK_KEYS = ("episode", "task_id", "instance_id", "problem_id", "question_id", "example_id")  # unless there is an `id`
_ROLE_KEYS = ("role", "from", "speaker")
_INDEX_KEYS = ("turn_number", "turn_index", "turn_idx", "message_index", "turn", "turn_id", "position", "seq")
_TIME_KEYS = ("timestamp", "created_at", "time")


def _parse_rows(rows: list[Json]) -> ParsedConversation:
    rows = _select_branch(rows) if "message_tree_id" in rows[0] else _sort_rows(rows)
    # SWE-chat marks injected text, reasoning and continuation summaries.
    visible_rows = [
        {**row, "role": "reasoning"} if row.get("turn_type") == "assistant_thinking" else decode_turn_parts(row)
        for row in rows
        if row.get("turn_type") != "system_injected" and not row.get("is_continuation")
    ]
    session_id = next((value for row in rows if (value := get_session_id(row)) is not None), None)
    return ParsedConversation(parse_turns(visible_rows), session_id, fields=_get_constant_columns(rows))


def _select_branch(rows: list[Json]) -> list[Json]:
    """Return the branch of an OpenAssistant tree that ends at its last row."""
    rows_by_id = {row["message_id"]: row for row in rows}
    parents = {message_id: row["parent_id"] for message_id, row in rows_by_id.items()}
    return [rows_by_id[message_id] for message_id in trace_branch(parents, rows[-1]["message_id"])]


def _require_one_conversation(rows: list[Json], index_key: str) -> None:
    """Raise `ParseError` if an index recurs after others, each time with a user's turn."""
    runs = groupby(rows, key=lambda row: row[index_key])
    indices = [index for index, run in runs if any(row.get("role") == "user" for row in run)]
    if len(set(indices)) < len(indices):
        raise ParseError(f"{index_key} repeats, so the rows hold several conversations: give each a conversation_id")


def _sort_rows(rows: list[Json]) -> list[Json]:
    """Return `rows` by turn index, or else in file order, unless their times show that it is not chronological."""
    for key in (key for key in _INDEX_KEYS if key in rows[0]):
        try:
            indices = [float(row[key]) for row in rows]
        except KeyError, TypeError, ValueError:
            continue
        if all(map(math.isfinite, indices)):
            _require_one_conversation(rows, key)
            return sorted(rows, key=lambda row: float(row[key]))
    if get_first_value(rows[0], _TIME_KEYS) is not None:
        # A date can be misread, as with 01/02, so rows from a prompt to a reply are never reversed.
        is_in_order = rows[0].get("role") in ("system", "user") and rows[-1].get("role") == "assistant"
        with suppress(TypeError, ValueError, OverflowError):
            times = [_parse_time(get_first_value(row, _TIME_KEYS)) for row in rows]
            if not is_in_order and times[0] > times[-1] and times == sorted(times, reverse=True):
                return rows[::-1]
            # Clocks can disagree, so times overrule the file only where they make the speakers alternate more.
            by_time = [rows[index] for index in sorted(range(len(rows)), key=times.__getitem__)]
            return max(rows, by_time, key=_count_speaker_changes)
    return rows


def _count_speaker_changes(rows: list[Json]) -> int:
    return sum(first != second for first, second in pairwise(get_first_value(row, _ROLE_KEYS) for row in rows))


def _parse_time(value: Any) -> float:
    with suppress(TypeError, ValueError):
        return float(value)
    try:
        return datetime.fromisoformat(str(value)).timestamp()
    except ValueError:  # A spreadsheet saves dates in its locale's form, for which this is slower.
        return float(parse_date(str(value), ignoretz=True).timestamp())


def group_by_repeated_id(rows: list[Json]) -> list[list[Json]]:
    """Group `rows` by `id` if that names conversations. It names messages unless one id has several roles."""
    groups: dict[str, list[Json]] = {}
    for row in rows:
        groups.setdefault(str(row.get("id")), []).append(row)
    role_sets = ({str(get_first_value(row, _ROLE_KEYS)) for row in group} for group in groups.values())
    if "None" in groups or all(len(roles) == 1 for roles in role_sets):
        return [rows]
    return [[{**row, "conversation_id": row["id"]} for row in group] for group in groups.values()]


def _get_constant_columns(rows: list[Json]) -> Json:
    """Return the columns that have one value. A reward is often in the last row only."""
    values: Json = {}
    varying_keys = set(TEXT_KEYS)
    for row in rows:
        for key, value in row.items():
            if value not in (None, "") and values.setdefault(key, value) != value:
                varying_keys.add(key)
    return omit_keys(values, varying_keys)


def get_session_id(row: Json) -> object:
    if (session_id := get_first_value(row, _SESSION_KEYS)) is not None:
        return session_id
    values = [value for key in _RUN_KEYS if (value := row.get(key)) not in (None, "")]
    if "id" not in row:
        values += [value for key in _TASK_KEYS if (value := row.get(key)) not in (None, "")]
        values = values or list(filter(None, [row.get("trace_id")]))
    return ":".join(map(str, [*values, row["epoch"]] if "epoch" in row else values)) if values else None


def _matches_keys(keys: Set[str]) -> bool:
    # A "conversation" beside a role is a conversation id, so only "messages" indicates a list of messages.
    return "messages" not in keys and not keys.isdisjoint(_ROLE_KEYS) and not keys.isdisjoint(TEXT_KEYS)


TURN_ROWS = Format("messages", _matches_keys, _parse_rows, priority=160, get_session_id=get_session_id)
