"""A model call, which each trace format logs in its own envelope."""

import re
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import orjson

from spurious.transcripts.formats.claude_code import remove_injected_context
from spurious.transcripts.formats.exchanges import (
    REQUEST_KEYS,
    is_turn,
    parse_request,
    parse_response,
    remove_overlap,
)
from spurious.transcripts.formats.format import (
    Format,
    Json,
    ParsedConversation,
    as_object,
    as_objects,
    get_first_value,
    require_objects,
)
from spurious.transcripts.formats.messages import (
    append_turn,
    extract_system_prompt,
    extract_text,
    make_row_conversation,
    parse_common_turn,
    parse_turns,
)
from spurious.transcripts.limits import ParseError
from spurious.transcripts.transcript import Message

_SERIALIZED_RESPONSE = (
    r'(?s)(?=[\[{]).*?"(?:role"\s*:\s*"(?:assistant|model)"|(?:choices|candidates|generations)"\s*:\s*\[\s*[\[{]'
    r'|type"\s*:\s*"(?:ai|function|tool_use|function_call)"|object"\s*:\s*"response"|(?:toolCallId|lc)"\s*:)'
)
_ROLE_PREFIXES = ("system: ", "developer: ", "user: ", "System: ", "Human: ")
_GEMINI_SYSTEM_KEYS = ("systemInstruction", "system_instruction")


class Call(NamedTuple):
    """One request and its response, as logged.

    Attributes:
        system: The system prompt, if it is logged apart from `request`.
        session_id: Shared by the calls of one thread.
        trace_id: Shared by the calls that serve one request to the application.
        link_id: The id by which a later call continues this one without repeating it.
        previous_link_id: The `link_id` of the call that this one continues.
    """

    request: object
    response: object
    id: object = None
    system: object = None
    session_id: object = None
    trace_id: object = None
    link_id: object = None
    previous_link_id: object = None
    fields: Json | None = None


def make_call(
    request: object,
    response: object,
    *,
    id: object = None,
    system: object = None,
    session_id: object = None,
    trace_id: object = None,
    link_id: object = None,
    previous_link_id: object = None,
    fields: Json | None = None,
) -> Call:
    """Return a `Call` of decoded bodies. A missing system prompt or link is taken from them."""
    if isinstance(request, str):
        request = decode_request(request)
    if isinstance(response, str):
        response = decode_response(response)
    if isinstance(request, dict):
        previous_link_id = previous_link_id or request.get("previous_response_id")
        if not system:
            system = get_first_value(as_object(request.get("config")) | request, _GEMINI_SYSTEM_KEYS)
            system = as_object(system).get("parts") or system
    # Only the Responses API continues a call by its id.
    if isinstance(response, dict) and "choices" not in response and response.get("type") != "message":
        link_id = link_id or response.get("id")
        previous_link_id = previous_link_id or response.get("previous_response_id")
        system = system or response.get("instructions")
    return Call(request, response, id or None, system, session_id, trace_id, link_id, previous_link_id, fields)


def decode_request(value: object) -> object:
    """Return `value`, parsed if it is JSON text. Some exports serialize it twice."""
    for _ in range(2):
        if isinstance(value, str) and value.startswith(("[", "{", '"')):
            with suppress(orjson.JSONDecodeError):
                value = orjson.loads(value)
    return value


def decode_response(value: object) -> object:
    """Return `value`, parsed if it is a serialized response. Any other JSON text is what the model wrote."""
    if isinstance(value, str) and value.startswith('"'):
        with suppress(orjson.JSONDecodeError):
            value = orjson.loads(value)
    return decode_request(value) if isinstance(value, str) and re.match(_SERIALIZED_RESPONSE, value) else value


def decode_json(value: object) -> object:
    """Return `value`, parsed if it is text. Raise `ParseError` if that is not JSON, as when a logger truncated it."""
    try:
        return orjson.loads(value) if isinstance(value, str) and value else value
    except orjson.JSONDecodeError:
        raise ParseError("a logged field is not valid JSON, and may have been truncated") from None


def find_session_id(metadata: object) -> object:
    return get_first_value(as_object(metadata), ("thread_id", "conversation_id", "session_id"))


def parse_calls(calls: list[Call]) -> ParsedConversation:
    """Return the conversation of `calls`, each of which continues the one before it."""
    messages: list[Message] = []
    for call in calls:
        if not (call.request or (messages and call.response)):
            raise ParseError("the call's messages were not logged: turn on content capture where it is traced")
        head, turns = split_request(call.request)
        request, replies = complete_request(call, head + parse_logged_turns(turns))
        new_messages = request + replies
        if messages and new_messages and messages[0].role == new_messages[0].role == "system":
            messages[0] = new_messages.pop(0)
        messages += new_messages
    messages = list(remove_injected_context(messages))
    return replace(make_row_conversation(calls[-1].fields or {}, messages), id=calls[-1].id)


def complete_request(call: Call, request: list[Message]) -> tuple[list[Message], list[Message]]:
    """Return the parsed `request` of `call` with its system prompt, and the messages that its response adds."""
    request, replies = remove_overlap(request, parse_logged_response(call.response))
    if call.system and not any(message.role == "system" for message in request + replies):
        request = [Message("system", extract_text(call.system)), *request]
    return request, replies


def split_request(request: object) -> tuple[list[Message], list[Json]]:
    """Return the system prompt and the unparsed turns of `request` or, if it lists no turns, all of its messages."""
    body, turns = {}, request
    if isinstance(request, dict):
        body = request
        if "prompt" in body and body.keys() <= {"prompt", "system"}:  # the Vercel AI SDK's short form
            request = body = {"system": body.get("system"), "input": body["prompt"]}
        turns = None if is_turn(body) else get_first_value(body, REQUEST_KEYS)
    elif isinstance(request, str) and request.startswith(_ROLE_PREFIXES):
        raise ParseError("the call's messages were logged as one text, which does not delimit their turns")
    if isinstance(turns, list):
        for turn in turns:
            if isinstance(turn, dict) and ("role" in turn or "parts" in turn or is_turn(turn)):
                system = body and extract_system_prompt(body)
                return [Message("system", system)] if system else [], turns
    return parse_request(request or None), []


def parse_logged_turns(turns: list[Json], start: int = 0) -> list[Message]:
    """Return the messages of `turns[start:]`, without the quirks of Gemini's API and Langfuse's LangChain callback."""
    messages: list[Message] = []
    for index, turn in enumerate(require_objects(turns[start:]), start):
        role = turn.get("role")
        if role == "tool":
            if type(content := turn.get("content")) is dict and "parameters" in as_object(content.get("function")):
                continue  # a tool's definition
        elif not role:
            turn = turn | {"role": "user"} if "parts" in turn else turn
        elif role not in ("user", "assistant") and role in _find_tool_names(turns, index):
            turn = turn | {"role": "tool"}
        append_turn(messages, turn)
    return messages


def _find_tool_names(turns: list[Json], index: int) -> list[object]:
    """Return the names of the tools that the last reply before `turns[index]` calls."""
    reply = next((turns[i] for i in reversed(range(index)) if turns[i].get("role") == "assistant"), {})
    calls = reply.get("tool_calls") or as_object(reply.get("additional_kwargs")).get("tool_calls")
    return [as_object(call.get("function", call)).get("name") for call in as_objects(calls)]


def parse_logged_response(response: object) -> list[Message]:
    """Return the reply in `response`. Unlike `parse_response`, this also takes tool calls without their message."""
    if type(response) is dict and type(choices := response.get("choices")) is list and choices:  # the fast path
        message = parse_common_turn(as_object(as_object(choices[0]).get("message")))
        if message and response.keys().isdisjoint(("error", "status_code")):
            return [message]
    items = as_objects(response) or as_objects([response])
    if items and all(_is_bare_call(item) for item in items):
        return parse_turns([{"role": "assistant", "tool_calls": require_objects(items)}])
    if "parts" in (content := as_object(as_object(response).get("content"))):  # Google's ADK
        response = content
    return parse_response(response or None)


def _is_bare_call(item: Json) -> bool:
    return "role" not in item and (
        "function" in item or item.keys() == {"name", "arguments"} or ("toolName" in item and "type" not in item)
    )


def make_trace_format(
    name: str,
    matches_keys: Callable[[Set[str]], bool],
    find_calls: Callable[[Json], Iterable[Call]],
    *,
    priority: int,
    matches_record: Callable[[Json], bool] | None = None,
) -> Format:
    """Return a format whose records hold model calls. The calls of one conversation become one transcript."""
    return Format(
        name, matches_keys, parse_calls, priority=priority, matches_record=matches_record, split_record=find_calls
    )
