"""The `Format` interface, and accessors for untrusted JSON."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence, Set
from dataclasses import KW_ONLY, dataclass
from typing import Any

from spurious.transcripts.limits import ParseError
from spurious.transcripts.transcript import Message, get_first_prompt

Json = dict[str, Any]

SUBAGENT_LOG = "the file is a subagent's log, not a user's conversation"
SEVERAL_SESSIONS = "the file joins several sessions: pass the original files, or their directory"


class DeliberateSkip(ParseError):
    """The record is intact and holds no conversation with a user."""


class UnknownShape(ParseError):
    """A value may hold speech or a tool call, and no parser knows its shape. The message names its keys."""

    def __init__(self, description: str, value: object = None) -> None:
        super().__init__(description + describe_keys(value))


def describe_keys(value: object) -> str:
    keys = [repr(str(key)[:20]) for key, item in as_object(value).items() if item is not None]
    return f" (keys: {', '.join(keys[:6])})" if keys else ""


@dataclass(frozen=True, slots=True)
class ParsedConversation:
    messages: Sequence[Message]
    id: object = None  # the logged id, if it is unique across files
    local_id: str = ""  # an id within the file, used if `id` is missing
    task: tuple[object, str] | str = ""  # the arguments or result of `make_task_key`, if runs can share a task
    fields: Json | None = None  # the record without its conversation; its scalars become `Transcript.fields`


@dataclass(frozen=True, slots=True)
class TextLayout:
    matches_head: Callable[[Sequence[str]], bool]  # receives the file's first lines that are not blank
    # Yields each conversation's first line number, or 0 for a whole file, and its lines.
    split_lines: Callable[[Iterable[str]], Iterator[tuple[int, list[str]]]]


@dataclass(frozen=True, slots=True)
class Format:
    """A log format, detected by the keys of a record.

    Attributes:
        name: The name that `spurious transcripts` shows.
        matches_keys: Returns whether a record with these keys has this format.
        parse: Converts a record to a conversation. It raises `ParseError` to skip the record with a reason.
        priority: If several formats match a record, the highest is used. The generic formats have 10 (prompt and
            response), 60 (a list of messages) and 160 (one turn per row).
        get_session_id: For a log with many records per conversation. `parse` then receives a list of the records
            that have one id. A record whose id is None belongs with the record before it.
        extract_ranking_text: An optional fast path for sampling. It returns exactly what `join_message_text` returns
            for the parsed record, or None if the record must be parsed.
        matches_record: Confirms `matches_keys` by a record's values, where another format has the same keys.
        split_record: For a record with many conversations. `parse` then receives each item that this returns.
        text_layout: For a log that is neither JSON nor a table. See `make_text_format`.
    """

    name: str
    matches_keys: Callable[[Set[str]], bool]
    parse: Callable[[Any], ParsedConversation]
    _: KW_ONLY
    priority: int
    get_session_id: Callable[[Json], object] | None = None
    extract_ranking_text: Callable[[Json], str | None] | None = None
    matches_record: Callable[[Json], bool] | None = None
    split_record: Callable[[Json], Iterable[Any]] | None = None
    text_layout: TextLayout | None = None


def make_text_format(
    name: str, layout: TextLayout, parse: Callable[[list[str]], ParsedConversation], *, priority: int
) -> Format:
    """Return a format that is detected by a file's first lines. `parse` receives the lines of one conversation."""
    return Format(name, lambda keys: False, parse, priority=priority, text_layout=layout)


def get_no_session_id(record: Json) -> None:
    """Return None: the `get_session_id` of a log that has one conversation per file."""


def make_agent_conversation(messages: Sequence[Message], fields: Json) -> ParsedConversation:
    """Return the conversation of an agent whose first user message states the whole task."""
    prompt = get_first_prompt(messages)
    return ParsedConversation(messages, task=prompt and (None, prompt), fields=fields)


def remove_unanswered_commands(messages: Sequence[Message], is_command: Callable[[Message], bool]) -> list[Message]:
    """Return `messages` without the slash commands that the model did not answer, which are metadata."""
    next_roles = [*(message.role for message in messages[1:]), None]
    return [
        message
        for message, role in zip(messages, next_roles, strict=False)
        if role == "assistant" or not is_command(message)
    ]


def join_message_text(messages: Sequence[Message]) -> str:
    """Return the text that sampling hashes. It is independent of the format, and must never change."""
    parts = []
    for message in messages:
        parts.append(message.content)
        for call in message.tool_calls:
            parts.append(call.arguments)
    return "\0".join(filter(None, parts))


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def require_objects(value: object) -> list[Json]:
    """Return `value`, a list of turns or steps. Unlike `as_objects`, raise `UnknownShape` rather than omit any."""
    if value is None:
        return []
    if not isinstance(value, list):
        raise UnknownShape("the messages are not a list", value)
    for item in value:
        if not isinstance(item, dict):
            raise UnknownShape(f"a message is of type {type(item).__name__}, not an object")
    return value


def as_string(value: object) -> str:
    return value if isinstance(value, str) else ""


def get_first_value(record: Json, keys: Sequence[str]) -> Any:
    """Return the first value of `keys` that is neither None nor "", which tables use for a missing field."""
    for key in keys:
        value = record.get(key)
        if value is not None and value != "":
            return value
    return None


def omit_keys(record: Json, keys: Container[str]) -> Json:
    return {key: value for key, value in record.items() if key not in keys}


def trace_branch(parents: dict[str, str | None], leaf: str | None) -> list[str]:
    """Return the node ids on the path from the root to `leaf`."""
    path: dict[str, None] = {}
    while leaf in parents and leaf not in path:
        path[leaf] = None
        leaf = parents[leaf]
    return list(reversed(path))
