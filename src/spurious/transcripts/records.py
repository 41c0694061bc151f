"""Format detection: from the records of a file, table or list to conversations."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple

from spurious.text import replace_surrogates
from spurious.transcripts import limits
from spurious.transcripts.fields import flatten_fields
from spurious.transcripts.formats import detect_certain_format, detect_record_format
from spurious.transcripts.formats.chatgpt import render_marks
from spurious.transcripts.formats.format import (
    DeliberateSkip,
    Format,
    ParsedConversation,
    as_objects,
    describe_keys,
    get_no_session_id,
    join_message_text,
)
from spurious.transcripts.formats.message_lists import MESSAGES
from spurious.transcripts.formats.rendered import recover_turns
from spurious.transcripts.formats.turn_rows import TURN_ROWS, get_session_id, group_by_repeated_id
from spurious.transcripts.groups import make_task_key
from spurious.transcripts.limits import ParseError
from spurious.transcripts.reasoning import attach_reasoning
from spurious.transcripts.sessions import Run, merge_runs
from spurious.transcripts.tables import normalize_column_name
from spurious.transcripts.transcript import Message, Skipped, ToolCall, Transcript

# Each record with its line, row or item number. An unparseable record is a `ParseError`.
Records = Iterable[tuple[int, Any]]

EMPTY = "the input is empty"
UNKNOWN_FORMAT = "the record is not a conversation in a known format"

_INVALID_FIELD = "a field is missing or of the wrong type"
# What SWE-agent, FastChat, Claude Code and the providers' SDKs write in place of a reply when a call fails.
_HARNESS_ERROR = re.compile(
    r"Exit due to [\w /-]{3,60}(?::|\.?$)|\$ERROR\$$|\*\*NETWORK ERROR DUE TO HIGH TRAFFIC|API Error: \(?\d{3}\b"
    r"|(?:(?:Error|ERROR|\w{1,30}Error): )?(?:Error code: \d{3} - \{|(?:litellm|openai|anthropic)\.[\w.]{0,40}Error: )"
)
_GEMINI_SETUP_PROMPT = "This is the Gemini CLI. We are setting up the context"  # Its reply is canned too.
_DETECTION_ITEM_COUNT = 3
PARSE_ERRORS = (ParseError, RecursionError, AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True, slots=True)
class FileLocation:
    path: str  # for messages
    name: str  # for ids: relative to the source, so that ids do not depend on the source's path
    unit: str = "line"
    delimiter: str | None = None  # of a table in which every value is text
    is_partial: bool = False  # only the first conversations are read

    def format_position(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}" if number else self.path


class RawConversation(NamedTuple):
    """An unparsed conversation. Sampling discards most of them, so this is a tuple, which is cheap to create."""

    format: Format
    record: Any
    location: FileLocation
    number: int = 0  # of the line, row or item; 0 for a whole file
    ordinal: int = 0  # the record's number, not counting blank lines and titles
    ranking_text: str | None = None  # as `Format.extract_ranking_text` returns it, if it is already known

    @property
    def where(self) -> str:
        return self.location.format_position(self.number)

    def extract_ranking_text(self) -> str | Skipped:
        """Return the text that sampling hashes, with as little parsing as the format allows."""
        extract = self.format.extract_ranking_text
        if (text := extract(self.record) if extract else self.ranking_text) is not None:
            return text
        parsed = self._parse_messages()
        return parsed if isinstance(parsed, Skipped) else join_message_text(parsed[1])

    def parse(self) -> Transcript | Skipped:
        if isinstance(parsed := self._parse_messages(), Skipped):
            return parsed
        conversation, messages = parsed
        transcript_id = conversation.id
        if not isinstance(transcript_id, str | int) or transcript_id == "":
            local_id = conversation.local_id or self.ordinal
            transcript_id = f"{self.location.name}:{local_id}" if local_id else self.location.name
        fields = flatten_fields(conversation.fields or {}, self.location.delimiter)
        return Transcript(
            replace_surrogates(str(transcript_id)),
            messages,
            group=make_task_key(*task) if isinstance(task := conversation.task, tuple) else task,
            fields=fields,
        )

    def _parse_messages(self) -> tuple[ParsedConversation, tuple[Message, ...]] | Skipped:
        try:
            conversation = self.format.parse(self.record)
            messages = _clean_messages(conversation.messages)
        except PARSE_ERRORS as error:
            return self.make_skip(error)
        return (conversation, messages) if messages else Skipped(self.where, "the conversation has no messages")

    def make_skip(self, error: Exception) -> Skipped:
        if isinstance(error, ParseError):
            return Skipped(self.where, str(error), is_deliberate=isinstance(error, DeliberateSkip))
        if isinstance(error, RecursionError):
            return Skipped(self.where, limits.TOO_DEEP)
        cause = f"the field {str(error)[:40]} is missing" if isinstance(error, KeyError) else _INVALID_FIELD
        return Skipped(self.where, f"the record matches {self.format.name}, but {cause}")


def find_conversations(records: Records, location: FileLocation) -> Iterator[RawConversation | Skipped]:
    """Yield each conversation, and a `Skipped` for each unusable record, or only one if no record is usable."""
    records = iter(records)
    # Until the format is known, an unknown record may be a log's metadata, so reporting is deferred.
    pending_records: list[tuple[int, Any]] | None = []
    ordinal = 0
    for number, record in records:
        ordinal += 1
        format = detect_certain_format(tuple(record)) if type(record) is dict else None
        if format is None:
            format, record = _normalize_record(record)
        if format is None and isinstance(record, list | Iterator):
            conversations = _find_in_array(record, location, number, ordinal)
        elif format is not None and format.get_session_id is None:
            if pending_records is None:
                # `tuple.__new__` takes half the time of the constructor, in the hottest loop of sampling.
                yield tuple.__new__(RawConversation, (format, record, location, number, ordinal, None))
                continue
            conversations = iter([RawConversation(format, record, location, number, ordinal)])
        elif pending_records is None:
            yield _make_skip(location, number, record)
            continue
        elif format is not None:
            parse_errors = [entry for entry in pending_records if isinstance(entry[1], ParseError)]
            yield from _split_sessions(format, chain(parse_errors, [(number, record)], records), location)
            return
        else:
            pending_records.append((number, record))
            if len(pending_records) > limits.MAX_UNKNOWN_RECORDS:
                break
            continue
        for entry in pending_records or ():
            yield _make_skip(location, *entry)
        pending_records = None
        yield from conversations
    if pending_records is not None:
        yield (
            _make_skip(location, *pending_records[0], following_count=len(pending_records) - 1)
            if pending_records
            else Skipped(location.path, EMPTY)
        )


def _normalize_record(record: Any) -> tuple[Format | None, Any]:
    """Return the format and normalized value of a list, a wrapper, or an object with differently cased keys."""
    if isinstance(record, dict):
        if format := detect_record_format(record):
            return format, record
        if "eval" in record and "status" in record:
            return None, record.get("samples") or ParseError("the Inspect log has no samples")
        record = {normalize_column_name(key): value for key, value in record.items()}
        if isinstance(request := record.get("request") or record.get("body"), dict):
            record = {**record, **request}
        return detect_record_format(record), record
    if isinstance(record, Iterator):  # A long array is loaded into memory only if it is one conversation.
        head = list(islice(record, _DETECTION_ITEM_COUNT))
        if _detect_session_format(head) is None:
            return None, chain(head, record)
        record = [*head, *record]
        if isinstance(record[-1], ParseError):
            return None, record[-1]
    if isinstance(record, list | tuple):
        record = list(record)
        if format := _detect_session_format(record[:_DETECTION_ITEM_COUNT]):
            rows = as_objects(record)
            if (
                format is TURN_ROWS
                and all(get_session_id(row) is None for row in rows)
                and len(group_by_repeated_id(rows)) < 2
            ):
                return MESSAGES, {"messages": record}
            if format is not TURN_ROWS:
                return replace(format, get_session_id=None), as_objects(record)
        return None, record or ParseError("the list is empty")
    return None, record


def _detect_session_format(items: list[Any]) -> Format | None:
    formats = (_normalize_record(item)[0] for item in as_objects(items))
    format = next(filter(None, formats), None)
    return format if format and format.get_session_id else None


def _find_in_array(
    items: Iterable[Any], location: FileLocation, number: int, ordinal: int
) -> Iterator[RawConversation | Skipped]:
    if ordinal > 1:
        location = FileLocation(location.format_position(number), f"{location.name}:{ordinal}")
    return find_conversations(enumerate(items, 1), replace(location, unit="item"))


def _split_sessions(format: Format, records: Records, location: FileLocation) -> Iterator[RawConversation | Skipped]:
    """Yield the conversations of a log with many records for each, in the order of their first records."""
    skips: list[Skipped] = []
    runs = _iter_runs(format, records, lambda number, record: skips.append(_make_skip(location, number, record)))
    # A stream that is read only in part cannot be regrouped.
    for ordinal, (session_id, start, rows) in enumerate(runs if location.is_partial else merge_runs(runs), 1):
        yield from skips
        skips.clear()
        if session_id is not None:
            yield RawConversation(format, rows, location, start, ordinal)
        elif format is TURN_ROWS and len(groups := group_by_repeated_id(rows)) > 1:
            yield from (
                RawConversation(format, group, location, ordinal=index) for index, group in enumerate(groups, 1)
            )
        else:
            yield RawConversation(format, rows, location)


def _iter_runs(format: Format, records: Records, report_skip: Callable[[int, object], None]) -> Iterator[Run]:
    """Yield each run of consecutive records of one session. A record without an id continues the run."""
    assert format.get_session_id is not None
    run, has_ids = Run(None, 0, []), format.get_session_id is not get_no_session_id
    for number, record in records:
        if not isinstance(record, dict):
            report_skip(number, record)
            continue
        if format is TURN_ROWS and "role" not in record:
            record = {normalize_column_name(key): value for key, value in record.items()}
        session_id = format.get_session_id(record) if has_ids else None
        if session_id is not None and str(session_id) != run.session_id:
            if run.records:
                yield run
            run = Run(str(session_id), number, [])
        run.records.append(record)
    yield run


def _make_skip(location: FileLocation, number: int, record: object, following_count: int = 0) -> Skipped:
    reason = str(record) if isinstance(record, ParseError) else UNKNOWN_FORMAT + describe_keys(record)
    return Skipped(
        location.format_position(number),
        reason + (", and no conversation follows" if following_count else ""),
        has_unknown_count=following_count > 0 or isinstance(record, limits.AbortedParse),
    )


def _clean_messages(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Apply what holds for every format: a rendered prompt is several turns, and a harness's error is no reply."""
    if len(messages) > 1 and messages[0].content.startswith(_GEMINI_SETUP_PROMPT):
        messages = messages[1 + (messages[1].role == "assistant") :]
    return tuple(
        _sanitize_message(_render_marks(message) if "\ue200" in message.content else message)
        for message in recover_turns(list(attach_reasoning(messages)))
        if message.role != "assistant" or message.tool_calls or not _HARNESS_ERROR.match(message.content)
    )


def _render_marks(message: Message) -> Message:
    """ChatGPT's marks also occur in Codex's logs, and in exports that were converted to another format."""
    return replace(message, content=render_marks(message.content)) if message.role == "assistant" else message


def _sanitize_message(message: Message) -> Message:
    """Return `message` without lone surrogates, which JSON allows and UTF-8 does not."""
    try:
        if not message.content.isascii():
            message.content.encode()
        if message.reasoning:
            message.reasoning.encode()
        for call in message.tool_calls:
            (call.id + call.name + call.arguments).encode()
        if message.tool_call_id:
            message.tool_call_id.encode()
    except UnicodeEncodeError:
        calls = tuple(
            ToolCall(*map(replace_surrogates, (call.id, call.name, call.arguments))) for call in message.tool_calls
        )
        call_id = message.tool_call_id and replace_surrogates(message.tool_call_id)
        return Message(
            message.role, replace_surrogates(message.content), calls, call_id, replace_surrogates(message.reasoning)
        )
    return message
