"""Normalization of tool calls for providers, and their conversion to text."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, groupby, takewhile

from spurious.transcripts.transcript import Message, ToolCall

# In messages, from a call to its result. The bound keeps pairing linear in time.
_MAX_RESULT_DISTANCE = 200


def pair_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Yield `messages` with a portable id and name for each call, and each result directly after its call.

    Providers reject a call without a result and a result without a call, so those are converted to text.
    """
    call_numbers = count(1)
    paired_indices: set[int] = set()
    for index, message in enumerate(messages):
        if index in paired_indices:
            continue
        if not message.tool_calls:
            yield _convert_to_text(message)
            continue
        # A user can type while a tool runs, and one reply's calls can be logged as several messages.
        later_indices = takewhile(
            lambda other: messages[other].role != "assistant" or not messages[other].content,
            range(index + 1, len(messages)),
        )
        result_indices = [
            other
            for _, other in zip(range(_MAX_RESULT_DISTANCE), later_indices, strict=False)
            if messages[other].role == "tool"
        ]
        calls, results, unpaired_calls = [], [], []
        for call in message.tool_calls:
            result_index = next(
                (
                    other
                    for other in result_indices
                    if other not in paired_indices and messages[other].tool_call_id in (call.id, None)
                ),
                None,
            )
            if result_index is None:
                unpaired_calls.append(call)
                continue
            paired_indices.add(result_index)
            name = re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "tool"
            calls.append(ToolCall(f"call{next(call_numbers):05d}", name, _ensure_json_object(call.arguments)))
            results.append(Message("tool", messages[result_index].content, tool_call_id=calls[-1].id))
        yield replace(_convert_to_text(replace(message, tool_calls=tuple(unpaired_calls))), tool_calls=tuple(calls))
        yield from results


def convert_tools_to_text(messages: Sequence[Message]) -> list[Message]:
    """Return `messages` with tool calls and results as text, for chat templates without tool support."""
    return merge_turns([_convert_to_text(message) for message in messages])


def merge_turns(messages: Sequence[Message]) -> list[Message]:
    """Merge consecutive messages of one role, since many chat templates require alternating roles."""
    merged: list[Message] = []
    for role, run in groupby(messages, key=lambda message: message.role):
        turn = list(run)
        if role == "tool" or len(turn) == 1:
            merged += turn
        else:
            text = "\n\n".join(message.content for message in turn if message.content)
            merged.append(Message(role, text, tuple(call for message in turn for call in message.tool_calls)))
    return merged


def _ensure_json_object(arguments: str) -> str:
    """Return `arguments` as a JSON object, which providers and templates require. Free text is wrapped."""
    with suppress(ValueError, RecursionError):
        # Serialization rejects NaN and lone surrogates, as a provider would.
        if json.dumps(json.loads(arguments), allow_nan=False, ensure_ascii=False).encode().startswith(b"{"):
            return arguments
    return json.dumps({"input": arguments} if arguments.strip() else {}, ensure_ascii=False)


def _convert_to_text(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", f"[Tool result]\n{message.content}")
    calls = [f"[Tool call] {call.name}({call.arguments})" for call in message.tool_calls]
    return Message(message.role, "\n".join(filter(None, [message.content, *calls])))
