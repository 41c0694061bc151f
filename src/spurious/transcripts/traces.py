"""Merging of a trace's calls. Each call repeats the earlier turns, so a conversation is the call that none extends."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from spurious.transcripts.call_history import (
    RequestHistory,
    append_prefix_hashes,
    get_repeated_text,
    hash_exchanges,
    hash_replies,
)
from spurious.transcripts.call_store import CallKeys, CallStore
from spurious.transcripts.formats.calls import Call, complete_request, split_request
from spurious.transcripts.formats.format import Json, as_object, join_message_text
from spurious.transcripts.records import PARSE_ERRORS, RawConversation
from spurious.transcripts.transcript import Message, Skipped

MAX_OPEN_CONVERSATIONS = 32  # Each holds one whole call in memory.


@dataclass(slots=True)
class _ParsedCall:
    number: int
    raw: RawConversation
    call: Call
    history: RequestHistory | None = None
    # Both are empty if the call continues another by id, or cannot be parsed. Parsing it again reports the error.
    messages: Sequence[Message] = ()
    keys: Sequence[int] = ()

    @property
    def session_id(self) -> object:
        return self.call.session_id or self.call.trace_id

    def parse_call(self, head: list[Message], turns: list[Json], history: RequestHistory) -> None:
        history.update_turns(turns)
        request, replies = complete_request(self.call, head + history.messages)
        is_request_kept = bool(request and history.messages) and request[-1] is history.messages[-1]
        keys = history.keys.copy() if is_request_kept else []
        append_prefix_hashes(keys, replies if is_request_kept else request + replies)
        self.history, self.messages, self.keys = history, request + replies, keys


class CallMerger:
    """Keeps the last call of recent conversations in memory, so that a call which the next extends is never written."""

    def __init__(self) -> None:
        self._store = CallStore()
        self._open_calls: dict[object, _ParsedCall] = {}  # by `_identify_conversation`, oldest first
        self._call_count = 0

    def close(self) -> None:
        self._store.close()

    def add_call(self, raw: RawConversation, call: Call) -> Skipped | None:
        """Add `call`, the record of `raw`. Return a skip if an earlier call cannot be stored."""
        self._call_count += 1
        conversation_key, parsed = None, _ParsedCall(self._call_count, raw, call)
        if call.request and not call.previous_link_id:
            with suppress(*PARSE_ERRORS):
                head, turns = split_request(call.request)
                conversation_key = _identify_conversation(turns)
                previous = self._open_calls.get(conversation_key)
                parsed.parse_call(head, turns, previous.history if previous and previous.history else RequestHistory())
        previous = self._open_calls.pop(conversation_key, None)
        self._open_calls[conversation_key] = parsed
        if previous:
            return self._store_call(previous, parsed if _is_extended(previous.keys, parsed.keys) else None)
        if len(self._open_calls) > MAX_OPEN_CONVERSATIONS:
            return self._store_call(self._open_calls.pop(next(iter(self._open_calls))), None)
        return None

    def iter_conversations(self) -> Iterator[RawConversation | Skipped]:
        """Yield each call that no other repeats or continues, after the calls that it continues."""
        while self._open_calls:
            if skipped := self._store_call(self._open_calls.popitem()[1], None):
                yield skipped
        yield from self._store.iter_conversations()

    def _store_call(self, parsed: _ParsedCall, successor: _ParsedCall | None) -> Skipped | None:
        """Store what later calls can depend on. `successor` extends `parsed`, so it has the same prefix hashes."""
        call, messages, session_id = parsed.call, parsed.messages, parsed.session_id
        has_reply = bool(messages) and messages[-1].role == "assistant"
        reply_key, repeated_keys = None, []
        # A session's later call may have dropped or edited earlier turns, but it repeats the last reply.
        if session_id and not (successor and successor.session_id == session_id):
            repeated_keys = hash_replies(messages, session_id)
            if repeated_keys and has_reply and get_repeated_text(messages[-1]):
                reply_key = repeated_keys.pop()
        if successor and not (repeated_keys or call.trace_id or call.link_id):
            return None
        exchange_key = None
        if has_reply and call.trace_id:
            exchange_key, *partial_keys = hash_exchanges(messages, call.trace_id)
            repeated_keys += partial_keys
        keys = CallKeys(parsed.number, parsed.keys[-1] if parsed.keys else None, reply_key, exchange_key, len(messages))
        if successor:
            return self._store.add_call(keys, repeated_keys, parsed.raw if call.link_id else None, None)
        repeated_keys += parsed.keys[:-1]
        return self._store.add_call(keys, repeated_keys, parsed.raw, join_message_text(messages) or None)


def _identify_conversation(turns: list[Json]) -> object:
    """Return a key that a conversation's calls usually share. It affects only speed."""
    for turn in turns:
        if turn.get("role") not in ("system", "developer"):
            content = turn.get("content") or turn.get("parts") or turn
            if type(content) is list:  # A cache marker moves between calls.
                content = as_object(content[-1]).get("text") or content
            return content if type(content) is str else repr(content)
    return None


def _is_extended(keys: Sequence[int], later_keys: Sequence[int]) -> bool:
    return 0 < len(keys) < len(later_keys) and keys[-1] == later_keys[len(keys) - 1]
