"""Parsing of turns and tool calls, in the forms that providers and chat datasets share.

A shape that is not known raises `UnknownShape`: it is neither omitted nor converted to text.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from spurious.transcripts.formats.cells import parse_cell
from spurious.transcripts.formats.format import (
    Json,
    ParsedConversation,
    UnknownShape,
    as_object,
    as_objects,
    as_string,
    get_first_value,
    omit_keys,
    require_objects,
)
from spurious.transcripts.formats.langchain_messages import unwrap_message
from spurious.transcripts.formats.parts import Block, extract_reasoning, has_unread_calls, parse_parts
from spurious.transcripts.reasoning import is_only_reasoning, join_paragraphs
from spurious.transcripts.transcript import Message, Role, ToolCall, get_first_prompt

_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_CALL_ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "toolCallId", "toolUseId", "id")

_ROLE_KEYS = ("role", "from", "speaker", "sender", "author", "user", "type")
TEXT_KEYS = ("content", "value", "text", "message", "parts")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thinking_blocks", "reasoning_details")
_COMMON_KEYS = frozenset(("role", "content", "name", "tool_calls", "tool_call_id"))
_ARGUMENT_KEYS = ("tool_input", "arguments", "args")  # of a call that is written as columns of its turn
_READ_CALL_KEYS = ("tool_calls", "function_call")

_ROLE_ALIASES: dict[Role, str] = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt ai model bot agent bard bing claude gemini",
    "tool": "tool function observation ipython tool_result toolresult function_response tool_response environment",
}
_ROLES = {alias: role for role, aliases in _ROLE_ALIASES.items() for alias in aliases.split()}
_CALL_ROLES = {"function_call", "tool_call", "tool_use"}
_REASONING_ROLES = {"reasoning", "thinking", "thought"}
# A harness writes these, and the model does not see them.
_METADATA_ROLES = {"metadata", "info", "warning", "error", "exit", "progress", "compaction", "item_reference"}

# Holds `Transcript.group`. A column named "group" is not used, since it often names an experimental condition.
GROUP_KEY = "spurious_group"
FIELDS_KEY = "fields"  # holds `Transcript.fields`, so its keys get no prefix
SYSTEM_KEYS = ("system", "system_prompt", "instructions", "system_message", "system_instruction", "systemInstruction")
SESSION_ID_KEYS = ("conversation_id", "session_id", "chat_id", "thread_id", "transcript_id")
_ID_KEYS = ("id", *SESSION_ID_KEYS, "conversation_hash", "traj_id", "custom_id")
_EPOCH_ID = re.compile(r"([^:]*)_epoch_\d+$")


def parse_content(role: Role, content: object) -> list[Message]:
    """Return the messages of one turn. Tool results among its parts become separate messages."""
    if isinstance(content, str) or content is None:
        return [Message(role, content or "")]
    if type(content) is list and len(content) == 1 and (message := _parse_common_part(role, content[0])):
        return [message]
    messages: list[Message] = []
    blocks: list[Block] = []
    separator = _get_separator(content)
    for block in parse_parts(content):
        if block.kind == "result":
            messages += _build_messages(role, blocks, separator)
            messages.append(parse_tool_result(block.record or {}, block.value))
            blocks = []
        else:
            blocks.append(block)
    return messages + _build_messages(role, blocks, separator)


def _parse_common_part(role: Role, part: object) -> Message | None:
    """Return the message of a turn's only `part`, or None if `parse_parts` must read it. This is a fast path."""
    if type(part) is not dict:
        return None
    if plain_text := _get_plain_text(part):
        return Message(role, plain_text)
    part_type = part.get("type")
    if part_type == "thinking" and type(text := part.get("thinking")) is str and text:
        return Message(role, "", (), None, text)
    if part_type == "tool_result" and type(text := part.get("content")) is str and text:
        return Message("tool", text, (), _get_call_id(part))
    if part_type in ("tool_use", "toolCall") and "result" not in part:
        return Message(role, "", (parse_tool_call(part),))
    return None


def _get_plain_text(part: object) -> str:
    if type(part) is dict and part.get("type") == "text" and "thought" not in part:
        return as_string(part.get("text"))
    return ""


def _build_messages(role: Role, blocks: list[Block], separator: str) -> list[Message]:
    texts, thoughts, calls = list[str](), list[str](), list[ToolCall]()
    for kind, value, record in blocks:
        if record is not None:
            calls.append(parse_tool_call(record))
        elif value:
            (texts if kind == "text" else thoughts).append(str(value))
    if not (texts or thoughts or calls):
        return []
    return [Message(role, separator.join(texts), tuple(calls), reasoning="\n\n".join(thoughts))]


def _get_separator(content: object) -> str:
    """Return what joins the text parts of `content`. Citations split a reply in mid-sentence."""
    is_split = (
        isinstance(content, list) and len(content) > 1 and any(part.get("citations") for part in as_objects(content))
    )
    return "" if is_split else "\n\n"


def extract_text(content: object) -> str:
    """Return the text of a string or of content parts, with a placeholder for each attachment and no reasoning.

    Raises:
        UnknownShape: If a part is unknown, or is a tool call or result, which `parse_content` reads.
    """
    if isinstance(content, str):
        return content
    if type(content) is list and len(content) == 1 and (text := _get_plain_text(content[0])):
        return text
    texts = []
    for block in parse_parts(content):
        if block.record is not None:
            raise UnknownShape(f"a tool {block.kind} is where only text is expected", block.record)
        if block.kind == "text" and block.value:
            texts.append(str(block.value))
    return _get_separator(content).join(texts)


def make_reasoning_messages(reasoning: object) -> list[Message]:
    """Return a message of only `reasoning`, or none if it is empty. Reading merges it into the next reply."""
    return [Message("assistant", "", reasoning=text)] if (text := extract_reasoning(reasoning)) else []


def parse_tool_call(call: Json) -> ToolCall:
    if len(call) == 3 and "type" in call and type(function := call.get("function")) is dict:  # the fast path
        call_id, name, arguments = call.get("id"), function.get("name"), function.get("arguments")
        if type(call_id) is type(name) is type(arguments) is str and name:
            return ToolCall(call_id, name, arguments)
    function = as_object(call.get("function")) or as_object(call.get("custom")) or call
    name = get_first_value(function, ("name", "function_name", "toolName", "tool_name", "tool", "function", "type"))
    if name is None:
        raise UnknownShape("a tool call has no name", call)
    for key in ("arguments", "input", "args", "action", "parameters", "tool_input"):
        if (arguments := function.get(key)) is not None:
            break
    else:
        arguments = {key: call[key] for key in ("code", "operation", "queries") if key in call}  # Responses' own tools
    if arguments == {}:
        arguments = call.get("partial_json") or {}  # LangChain keeps a streamed block as it started.
    return ToolCall(_get_call_id(call) or "", as_string(name) or "tool", serialize_json(arguments))


def make_text_tool_call(call: Json, name: object, text: str) -> ToolCall:
    """Return a call with `text` wrapped in a JSON object, which providers require as arguments."""
    return parse_tool_call({"id": _get_call_id(call), "name": name or "tool", "arguments": {"input": text}})


def parse_tool_result(record: Json, content: object) -> Message:
    return Message("tool", _extract_output(content), tool_call_id=_get_call_id(record))


def _extract_output(output: object) -> str:
    """Return a tool's `output` as text. A tool may return any JSON value, which the model sees as JSON text."""
    try:
        return extract_text(output)
    except UnknownShape, AttributeError, TypeError:
        parts = as_objects(output)
        if any(part.get("type") == "text" or "image" in as_string(part.get("type")) for part in parts):
            return join_paragraphs(*map(_extract_output, parts))
        return serialize_json(output)


def _get_call_id(record: Json) -> str | None:
    call_id = get_first_value(record, _CALL_ID_KEYS)
    return None if call_id is None else str(call_id)


def append_tool_call(messages: list[Message], call: ToolCall) -> None:
    """Append `call` to the last message if that is a reply, or else to a new empty reply."""
    if len(messages) > 1 and is_only_reasoning(messages[-1]) and messages[-2].role == "assistant":
        reasoning = join_paragraphs(messages[-2].reasoning, messages.pop().reasoning)
        messages[-1] = replace(messages[-1], reasoning=reasoning)
    if messages and messages[-1].role == "assistant":
        messages[-1] = replace(messages[-1], tool_calls=(*messages[-1].tool_calls, call))
    else:
        messages.append(Message("assistant", "", (call,)))


def serialize_json(value: object) -> str:
    return value if isinstance(value, str) else _ENCODER.encode(value)


def parse_turns(turns: Iterable[Json]) -> list[Message]:
    """Return the messages of `turns`. Raise `UnknownShape` if one has an unknown role, part or kind of call."""
    messages: list[Message] = []
    for turn in require_objects(list(turns)):
        append_turn(messages, turn)
    return messages


def append_turn(messages: list[Message], turn: Json) -> None:
    """Append the messages of `turn`. Raise `UnknownShape` if it has an unknown role, part or kind of call."""
    if message := parse_common_turn(turn):
        messages.append(message)
        return
    role = turn.get("role")
    if "role" not in turn:
        turn = {str(key).lower(): value for key, value in unwrap_message(turn).items()}
    if role is None and _append_responses_item(messages, turn):
        return
    alias = as_string(get_first_value(turn, _ROLE_KEYS)).strip().lower()
    # Where a turn has both, `content` is only the text of `parts`.
    role, content = _ROLES.get(alias), turn.get("parts") or get_first_value(turn, TEXT_KEYS)
    if content == []:
        content = next(filter(None, map(turn.get, TEXT_KEYS)), content)
    if alias in _CALL_ROLES:
        for call in _parse_text_tool_calls(turn, content):
            append_tool_call(messages, call)
    elif alias in _REASONING_ROLES or (role == "assistant" and _is_reasoning_turn(turn)):
        messages += make_reasoning_messages(content)
    elif role == "tool":
        messages += _parse_tool_turn(turn, content)
    elif role is not None:
        messages += _parse_spoken_turn(role, turn, content)
    elif alias not in _METADATA_ROLES and any(turn.values()):
        problem = f"the role {alias[:30]!r} is not user, assistant, system or tool" if alias else "a turn has no role"
        raise UnknownShape(problem, turn)


def parse_common_turn(turn: Json) -> Message | None:
    """Return the message of a plain Chat Completions turn, or None if `append_turn` must read it: a fast path."""
    content, role = turn.get("content"), turn.get("role")
    if type(content) is not str and (content is not None or role != "assistant"):
        return None
    if len(turn) == 2 and content is not None and role in ("user", "assistant", "system"):
        return Message(role, content)
    if not _COMMON_KEYS.issuperset(turn) and any(map(turn.get, turn.keys() - _COMMON_KEYS)):
        return None
    if role == "tool" and content and type(call_id := turn.get("tool_call_id")) is str and call_id:
        return Message("tool", content, (), call_id)
    if not (calls := turn.get("tool_calls")):
        return Message(role, content) if content and role in ("user", "assistant", "system") else None
    if role == "assistant" and type(calls) is list:
        return Message(role, content or "", tuple(map(parse_tool_call, require_objects(calls))))
    return None


def _is_reasoning_turn(turn: Json) -> bool:
    is_marked = turn.get("thought") is True or turn.get("channel") == "analysis"
    return is_marked and not (turn.get("tool_calls") or turn.get("recipient"))


def _parse_tool_turn(turn: Json, content: object) -> list[Message]:
    with suppress(UnknownShape):
        if isinstance(content, list) and (parsed := parse_content("user", content)) and parsed[0].role == "tool":
            return parsed
    [first_call_id, *_] = turn.get("tool_call_ids") or [None]
    call_id = get_first_value(turn, ("tool_call_id", "toolCallId")) or first_call_id
    if content is None:
        content = get_first_value(turn, ("output", "result"))
    return [parse_tool_result({"id": call_id}, content or as_object(turn.get("error")).get("message") or content)]


def _parse_spoken_turn(role: Role, turn: Json, content: object) -> list[Message]:
    extra = as_object(turn.get("additional_kwargs"))  # LangChain repeats the provider's message here.
    if (invocations := turn.get("toolInvocations")) and not turn.get("parts"):  # the Vercel AI SDK before version 4.2
        content = [content, *({**call, "type": "tool-invocation"} for call in require_objects(invocations))]
    elif has_unread_calls(turn, _READ_CALL_KEYS) and not turn.get("parts"):
        raise UnknownShape("a turn has tool calls in an unknown form", turn)
    calls = get_first_value(turn, ("tool_calls",)) or turn.get("function_call") or extra.get("tool_calls")
    if not calls and role == "assistant" and turn.get("tool_name") and any(map(turn.get, _ARGUMENT_KEYS)):
        calls = {key: turn.get(key) for key in ("tool_name", "tool_call_id", *_ARGUMENT_KEYS)}
    if isinstance(calls, str):
        calls = parse_cell(calls)
    calls = [calls] if isinstance(calls, dict) else require_objects(calls if isinstance(calls, list) else None)
    messages: list[Message] = []
    if role == "assistant":
        if turn.get("error") is True or turn.get("is_error") is True or turn.get("isError") is True:
            return []
        messages = make_reasoning_messages(get_first_value(turn, REASONING_KEYS) or extra.get("reasoning_content"))
        if content is None:
            content = turn.get("refusal") or as_object(turn.get("audio")).get("transcript")
    if content is None and not (calls or messages) and turn.keys().isdisjoint((*TEXT_KEYS, *_READ_CALL_KEYS)):
        raise UnknownShape("a turn has no content", turn)
    parsed = parse_content(role, content)
    if calls and not any(message.tool_calls for message in parsed):
        last_message = parsed.pop() if parsed and parsed[-1].role == role else Message(role, "")
        parsed.append(replace(last_message, tool_calls=tuple(map(parse_tool_call, calls))))
    return parsed if any(message.reasoning for message in parsed) else messages + parsed


def _append_responses_item(messages: list[Message], item: Json) -> bool:
    """Append `item` if it is a non-message item of OpenAI's Responses API, and return whether it is."""
    item_type = as_string(item.get("type"))
    if item.get("object") == "response":
        for output_item in require_objects(item.get("output")):
            append_turn(messages, output_item)
    elif item_type.endswith("_output"):
        messages.append(parse_tool_result(item, item.get("output")))
    elif item_type == "custom_tool_call":
        append_tool_call(messages, make_text_tool_call(item, item.get("name"), extract_text(item.get("input"))))
    elif item_type.endswith("_call") and item.keys().isdisjoint(("content", "value", "text")):
        append_tool_call(messages, parse_tool_call(item))
        if output := get_first_value(item, ("output", "outputs", "results")):  # The provider ran the tool.
            messages.append(parse_tool_result(item, output))
    elif item_type == "reasoning":
        messages += make_reasoning_messages(item)
    else:
        return False
    return True


def _parse_text_tool_calls(turn: Json, content: object) -> list[ToolCall]:
    """Return the calls that ShareGPT stores as JSON in a turn's `content`."""
    if content is None and not turn.get("tool_name"):
        return [parse_tool_call(turn)]
    text = serialize_json(content or "")
    if turn.get("tool_name"):
        return [parse_tool_call({"id": turn.get("tool_call_id"), "name": turn["tool_name"], "arguments": text or {}})]
    with suppress(ValueError, UnknownShape):
        value = json.loads(text)
        if calls := as_objects(value) or as_objects([value]):
            return [parse_tool_call(call) for call in calls]
    return [make_text_tool_call({}, "tool", text)]


def extract_system_prompt(record: Json) -> str:
    value = get_first_value(record, SYSTEM_KEYS)
    return extract_text(get_first_value(as_object(value), ("parts", "content")) or value)


def make_row_conversation(row: Json, messages: list[Message], text_keys: Iterable[str] = ()) -> ParsedConversation:
    """Return `messages` with the system prompt, id, task id and fields from the columns of `row` not in `text_keys`."""
    system = extract_system_prompt(row)
    conversation_id, task_id = (
        get_first_value(row, _ID_KEYS),
        get_first_value(row, ("instance_id", "task_id", "sample_id")),
    )
    if task_id is None and "epoch" in row:
        task_id = conversation_id
    elif (
        task_id is None
        and isinstance(conversation_id, str)
        and "_epoch_" in conversation_id
        and (match := _EPOCH_ID.search(conversation_id[-200:]))
    ):
        task_id = match[1]  # An Inspect log converted by `spurious transcripts --jsonl`.
    return ParsedConversation(
        [Message("system", system), *messages] if system and messages else messages,
        conversation_id,
        task=as_string(row.get(GROUP_KEY)) or ("" if task_id is None else (task_id, get_first_prompt(messages))),
        fields=omit_keys(row, {*text_keys, *SYSTEM_KEYS, "id", GROUP_KEY, FIELDS_KEY}) | as_object(row.get(FIELDS_KEY)),
    )
