"""Incremental parsing and hashing of a trace's calls, each of which repeats the turns of the one before it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne

import orjson
from xxhash import xxh3_64_intdigest

from spurious.transcripts.formats.calls import parse_logged_turns
from spurious.transcripts.formats.format import Json
from spurious.transcripts.reasoning import separate_reasoning
from spurious.transcripts.transcript import Message

_MIN_DISTINCT_REPLY_LENGTH = 80  # A shorter reply, such as "Done.", is identified with its prompt.


@dataclass(slots=True)
class RequestHistory:
    """The last request that was parsed. Only the turns in which the next one differs are parsed again."""

    turns: list[Json] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)  # from `append_prefix_hashes`
    # The lengths of those three lists after each request that `turns` starts with.
    checkpoints: list[tuple[int, int, int]] = field(default_factory=lambda: [(0, 0, 0)])

    def update_turns(self, turns: list[Json]) -> None:
        shared_count = next(compress(count(), map(ne, turns, self.turns, strict=False)), len(turns))
        while self.checkpoints[-1][0] > shared_count:
            self.checkpoints.pop()
        turn_count, message_count, key_count = self.checkpoints[-1]
        new_messages = parse_logged_turns(turns, turn_count)
        self.turns, self.messages, self.keys = turns, self.messages[:message_count], self.keys[:key_count]
        self.messages += new_messages
        append_prefix_hashes(self.keys, new_messages)
        if turn_count < len(turns):
            self.checkpoints.append((len(turns), len(self.messages), len(self.keys)))


def append_prefix_hashes(keys: list[int], messages: Sequence[Message]) -> None:
    """Append a cumulative hash for each text and call. It ignores what changes when a reply is sent back."""
    key = keys[-1] if keys else 0
    for message in messages:
        if (role := message.role) == "system":
            continue
        # Instrumentations serialize a tool's result differently, and agents prune old ones.
        if text := "result" if role == "tool" else get_repeated_text(message):
            keys.append(key := _hash_text(text, key + len(role)))
        for tool_call in message.tool_calls:
            keys.append(key := _hash_text(tool_call.name + _normalize_arguments(tool_call.arguments), key))


def hash_replies(messages: Sequence[Message], session_id: object) -> list[int]:
    """Return a hash of each reply with its number of occurrences so far, which distinguishes a repeated reply."""
    seed, counts, keys, prompt = _hash_text(str(session_id), 0), Counter[str](), [], ""
    for message in messages:
        if message.role == "user":
            prompt = message.content
        elif message.role == "assistant" and (text := get_repeated_text(message)):
            if len(text) < _MIN_DISTINCT_REPLY_LENGTH:
                text = f"{prompt.strip()}\0{text}"
            counts[text] += 1
            keys.append(_hash_text(text, seed + counts[text]))
    return keys


def hash_exchanges(messages: Sequence[Message], trace_id: object) -> list[int]:
    """Return a hash of the last reply with all prompts and, if there are several, with the last one only."""
    calls = [call.name + _normalize_arguments(call.arguments) for call in messages[-1].tool_calls]
    key = _hash_text("\0".join([str(trace_id), get_repeated_text(messages[-1]), *calls]), 0)
    prompts = [message.content.strip() for message in messages if message.role == "user"]
    return [_hash_text(text, key) for text in dict.fromkeys(["\0".join(prompts), *prompts[-1:]])]


def _normalize_arguments(arguments: str) -> str:
    try:
        return orjson.dumps(orjson.loads(arguments), option=orjson.OPT_SORT_KEYS).decode()
    except orjson.JSONDecodeError, orjson.JSONEncodeError:
        return "".join(arguments.split())


def _hash_text(text: str, seed: int) -> int:
    return xxh3_64_intdigest(text.encode("utf-8", "replace"), seed) >> 1  # SQLite's integers are signed.


def get_repeated_text(message: Message) -> str:
    """Return the text without inline reasoning, which applications do not send back. The test avoids a slow search."""
    if message.role == "assistant" and "</think" in message.content:
        return "".join(reply.content for reply in separate_reasoning([message])).strip()
    return message.content.strip()
