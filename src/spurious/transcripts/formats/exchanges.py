"""A logged request or response: text, messages, or the body of an API call, as a value or as its JSON text."""

import re

from spurious.transcripts.formats.cells import parse_cell
from spurious.transcripts.formats.format import (
    Json,
    UnknownShape,
    as_object,
    as_objects,
    get_first_value,
    require_objects,
)
from spurious.transcripts.formats.langchain_messages import unwrap_message
from spurious.transcripts.formats.messages import (
    extract_system_prompt,
    parse_content,
    parse_turns,
)
from spurious.transcripts.limits import ParseError
from spurious.transcripts.transcript import Message, Role

REQUEST_KEYS = ("messages", "contents", "input")
_ROLE_KEYS = ("role", "from")
_SERIALIZED_MESSAGES = re.compile(
    r"""\s*+(?:\[\s*+)?\{(?=.*?["'](?:role|from)["']\s*:\s*["'](?:system|user|human|assistant|model|gpt)["'])"""
    r"""(?=.*?["'](?:content|value|parts|tool_calls)["']\s*:)""",
    re.DOTALL,
)


def holds_messages(value: object) -> bool:
    """Return whether `value` is a message, a list of them or a request body, and not a bare prompt."""
    if isinstance(value, str):
        return bool(_SERIALIZED_MESSAGES.match(value))
    if isinstance(value, dict) and isinstance(turns := get_first_value(value, REQUEST_KEYS), list):
        value = turns
    return any(is_turn(item) for item in as_objects(value) or as_objects([value]))


def is_turn(item: Json) -> bool:
    is_item = item.get("type") in ("human", "ai", "function_call", "function_call_output")
    return is_item or not item.keys().isdisjoint(_ROLE_KEYS) or unwrap_message(item) is not item


def parse_request(value: object) -> list[Message]:
    """Return the messages that were sent. Raise `UnknownShape` for an object that is not a request."""
    value = _decode_messages(value)
    body = as_object(value)
    if body and not is_turn(body) and (turns := get_first_value(body, REQUEST_KEYS)) is not None:
        system = extract_system_prompt(body)
        return [Message("system", system)] * bool(system) + _parse_value("user", turns)
    return _parse_value("user", value)


def parse_response(value: object) -> list[Message]:
    """Return the reply in `value`, or none for an API error. Raise `UnknownShape` for any other object."""
    value = _decode_messages(value)
    body = as_object(value)
    if not body or is_turn(body):
        return _parse_value("assistant", value)
    if body.get("error") or body.get("status_code", 200) != 200:
        return []
    if isinstance(choices := get_first_value(body, ("choices", "candidates")), list):
        replies = [get_first_value(choice, ("message", "text", "content")) for choice in choices[:1]]
        return parse_response(replies[0]) if replies else []
    if (reply := get_first_value(body, ("output", "message", "messages", "body"))) is not None:
        return parse_response(reply)
    if "type" not in body and not body.keys().isdisjoint(("content", "parts", "text", "tool_calls")):
        return parse_turns([{**body, "role": "assistant"}])
    return parse_content("assistant", body)


def append_response(request: list[Message], response: list[Message]) -> list[Message]:
    request, response = remove_overlap(request, response)
    return request + response


def remove_overlap(request: list[Message], response: list[Message]) -> tuple[list[Message], list[Message]]:
    """Return both without repeats. A response may repeat the prompt, after more or fewer turns than were sent."""
    if not response or response[0].role in ("assistant", "tool"):
        return request, response
    sent, returned = ([message for message in part if message.role != "system"] for part in (request, response))
    sent_index = max((index for index, message in enumerate(sent) if message.role == "user"), default=None)
    if sent_index is None or sent[sent_index] not in returned:
        return request, response
    if returned[: len(sent)] == sent:
        return request, returned[len(sent) :]
    index = len(returned) - 1 - returned[::-1].index(sent[sent_index])
    if index >= sent_index:  # A graph with memory is sent one message, and returns its whole state.
        return [message for message in request if message.role == "system"], returned
    return request[: len(request) - (len(sent) - 1 - sent_index)], returned[index + 1 :]


def _decode_messages(value: object) -> object:
    if not (isinstance(value, str) and holds_messages(value)):
        return value
    try:
        return parse_cell(value)
    except ParseError:
        if value.rstrip().endswith(("}", "]")) or "\n" not in value:
            raise
        return value  # A user pasted messages, and wrote about them.


def _parse_value(role: Role, value: object) -> list[Message]:
    if value is None:
        return []
    if holds_messages(value) and not isinstance(value, str):
        return parse_turns(require_objects(value if isinstance(value, list) else [value]))
    if isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value):
        raise UnknownShape(f"the {role}'s text is a list of {len(value)} strings: put one exchange in each row")
    return parse_content(role, value)
