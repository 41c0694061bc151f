"""Cursor's agent transcripts: lines of `{role, message}`, with tool calls and without their results."""

import re
from collections.abc import Set
from dataclasses import replace

from spurious.transcripts.formats.format import (
    Format,
    Json,
    ParsedConversation,
    UnknownShape,
    as_object,
    get_no_session_id,
)
from spurious.transcripts.formats.messages import SESSION_ID_KEYS, parse_turns
from spurious.transcripts.transcript import Message

_REDACTED_REASONING = "[REDACTED]"


def _parse_session(records: list[Json]) -> ParsedConversation:
    turns = []
    for record in records:
        if "role" in record:
            turns.append({**record["message"], "role": record["role"]})
        elif record.get("type") != "turn_ended":
            raise UnknownShape("a record is neither a message nor the end of a turn", record)
    messages = map(_remove_generated_text, parse_turns(turns))
    return ParsedConversation(
        [message for message in messages if message.content or message.tool_calls or message.reasoning]
    )


def _remove_generated_text(message: Message) -> Message:
    text = message.content
    if message.role == "assistant" and text.endswith(_REDACTED_REASONING):
        earlier_lines, _, last_line = text.rpartition("\n")
        return replace(message, content=earlier_lines.rstrip()) if last_line == _REDACTED_REASONING else message
    # The prompt is in this tag, after the time, attached files and rules.
    if message.role == "user" and (query := re.search(r"(?m)^<user_query>", text)):
        return replace(message, content=text[query.end() :].rsplit("</user_query>", 1)[0].strip())
    return message


def _matches_keys(keys: Set[str]) -> bool:
    return {"role", "message"} <= keys and keys.isdisjoint((*SESSION_ID_KEYS, "conversation", "id"))


CURSOR = Format(
    "Cursor",
    _matches_keys,
    _parse_session,
    priority=165,
    get_session_id=get_no_session_id,
    matches_record=lambda record: "content" in as_object(record["message"]),
)
