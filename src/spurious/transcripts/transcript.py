"""The transcript type, which every log format produces and every model accepts."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from spurious.transcripts.fields import NO_FIELDS, Fields, FieldValue

Role = Literal["system", "user", "assistant", "tool"]
Shape = Literal["single", "chat", "agent"]  # one question, several user turns, or a run with tools

# Truncation uses no tokenizer, so that every model receives the same text.
BYTES_PER_TOKEN = 4


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text, as the model generated it


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    # A model sees it only if preprocessing moves it into `content`, so it is in neither the size nor the digest.
    reasoning: str = field(default="", compare=False)

    @property
    def size(self) -> int:
        """UTF-8 bytes of text and tool calls."""
        return len(self.content.encode()) + sum(len((call.name + call.arguments).encode()) for call in self.tool_calls)

    def to_openai(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        if self.tool_call_id is not None:
            message["tool_call_id"] = self.tool_call_id
        return message


@dataclass(frozen=True)
class Transcript:
    id: str
    messages: tuple[Message, ...]
    source: str = ""
    label: str | None = None
    group: str = ""  # shared by transcripts that are not independent, such as epochs of one task
    share_read: float = 1.0  # the fraction of the original text that remains after truncation
    # The record's own scalars, such as `step` or `reward`. They are read-only, and no part of the digest.
    fields: Mapping[str, FieldValue] = field(default_factory=lambda: NO_FIELDS, compare=False)
    family: str = ""  # of its source

    def __post_init__(self) -> None:
        if type(self.fields) is not Fields:
            object.__setattr__(self, "fields", Fields(self.fields))

    def __hash__(self) -> int:
        return hash(self.digest)

    @cached_property
    def digest(self) -> str:
        """A hash of the messages only. It is the key of cached responses, so it must never change."""
        text = json.dumps([message.to_openai() for message in self.messages], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @cached_property
    def tokens(self) -> int:
        return get_total_size(self.messages) // BYTES_PER_TOKEN


@dataclass(frozen=True, slots=True)
class Skipped:
    """A line, file or conversation that cannot be used."""

    where: str
    reason: str
    is_deliberate: bool = False  # no conversation was lost: a subagent's log, metadata, or a file that is not a log
    has_unknown_count: bool = False  # reading was aborted, so any number of conversations may have been lost


def get_first_prompt(messages: Sequence[Message]) -> str:
    return next((message.content for message in messages if message.role == "user"), "")


def get_total_size(messages: Iterable[Message]) -> int:
    return sum(message.size for message in messages)
