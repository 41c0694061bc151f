"""Rows with a list of messages: OpenAI, Anthropic and ShareGPT."""

from dataclasses import replace
from typing import Any

from spurious.transcripts.formats.cells import parse_cell
from spurious.transcripts.formats.exchanges import append_response, parse_response
from spurious.transcripts.formats.format import (
    Format,
    Json,
    ParsedConversation,
    UnknownShape,
    as_object,
    as_objects,
    as_string,
    get_first_value,
    join_message_text,
)
from spurious.transcripts.formats.messages import (
    SYSTEM_KEYS,
    make_row_conversation,
    parse_content,
    parse_turns,
)
from spurious.transcripts.formats.prompt_response import PROMPT_RESPONSE
from spurious.transcripts.limits import ParseError
from spurious.transcripts.transcript import Message

_MESSAGE_LIST_KEYS = (
    "messages",
    "conversations",
    "conversation",
    "chat",
    "dialog",
    "dialogue",
    "transcript",
    "turns",
    "traj",
)
_REPLY_KEYS = (
    *("model_response", "model_output", "llm_response"),
    *("response", "completion", "output", "reply", "generation"),
)
_SLOW_PATH_KEYS = frozenset((*_REPLY_KEYS, "choices"))
_SPECIAL_KEYS = _SLOW_PATH_KEYS.union(SYSTEM_KEYS)


def _parse_row(row: Json) -> ParsedConversation:
    try:
        turns = _extract_turns(get_first_value(row, _MESSAGE_LIST_KEYS))
    except ParseError:
        if not PROMPT_RESPONSE.matches_keys(row.keys()):
            raise
        turns = []
    if not turns and PROMPT_RESPONSE.matches_keys(row.keys()):  # Its "conversation" or "turns" is a name or a count.
        return PROMPT_RESPONSE.parse(row)
    messages = parse_turns(turns)
    reply = get_first_value(row, _REPLY_KEYS)
    if isinstance(reply, int) and reply is row.get("generation"):  # a count
        reply = None
    if messages and messages[-1].role != "assistant":
        if reply is None and (row.get("role") == "assistant" or as_objects(row.get("choices"))):
            reply = row
        messages = append_response(messages, parse_response(reply))
    elif messages and reply and not messages[-1].tool_calls:
        messages[-1:] = _continue_prefill(messages[-1], reply)
    return make_row_conversation(row, messages, (*_MESSAGE_LIST_KEYS, *_REPLY_KEYS, "request", "body"))


def _continue_prefill(last_message: Message, reply: object) -> list[Message]:
    """Return `last_message` with a `reply` that continues it. Other text may be a copy, or the expected answer."""
    text = last_message.content.strip()
    is_api_response = as_object(reply).get("type") == "message" or "choices" in as_object(reply)
    if is_api_response or (as_string(reply).startswith(" ") and not text.endswith((".", "!", "?", ")"))):
        match parse_response(reply):
            case [first, *rest] if not (text.endswith(first.content.strip()) or first.content.strip().endswith(text)):
                content = last_message.content + first.content.removeprefix(last_message.content)
                return [replace(first, content=content), *rest]
    return [last_message]


def _extract_turns(value: Any) -> list[Json]:
    if isinstance(value, str):
        value = parse_cell(value)
    if isinstance(value, dict):
        value = get_first_value(value, _MESSAGE_LIST_KEYS) or value
    if not isinstance(value, list):
        raise UnknownShape("the messages are not a list", value)
    return value


def _extract_ranking_text(row: Json) -> str | None:
    """Return the text of a simple row without building its messages, which dominates the cost of sampling."""
    parts = []
    if not _SPECIAL_KEYS.isdisjoint(row):
        if not _SLOW_PATH_KEYS.isdisjoint(row):
            return None
        parts.append(get_first_value(row, SYSTEM_KEYS))
    try:
        turns = row.get("messages") or get_first_value(row, _MESSAGE_LIST_KEYS)
        key = "content" if "content" in turns[0] else "value"
        for turn in turns:
            calls = None
            if len(turn) > 2:
                if turn.get("function_call"):
                    return None
                calls = turn.get("tool_calls")
            content = turn.get(key) if calls else turn[key]
            if type(content) is list:
                is_text = len(content) == 1 and content[0]["type"] == "text"
                content = content[0]["text"] if is_text else join_message_text(parse_content("user", content))
            parts.append(content)
            if calls:
                parts += [call["function"]["arguments"] for call in calls]
        return "\0".join(parts if all(parts) else filter(None, parts))
    except ParseError, AttributeError, LookupError, TypeError, RecursionError:
        return None


SHAREGPT = Format(
    "ShareGPT",
    lambda keys: "conversations" in keys,
    _parse_row,
    priority=70,
    extract_ranking_text=_extract_ranking_text,
)
MESSAGES = Format(
    "messages",
    lambda keys: not keys.isdisjoint(_MESSAGE_LIST_KEYS),
    _parse_row,
    priority=60,
    extract_ranking_text=_extract_ranking_text,
)
