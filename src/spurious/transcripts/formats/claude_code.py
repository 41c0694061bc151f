"""Claude Code's session logs: a tree of records, with one content block each."""

import re
from collections.abc import Iterable, Iterator, Set
from dataclasses import replace

from spurious.transcripts.formats.format import (
    SEVERAL_SESSIONS,
    SUBAGENT_LOG,
    DeliberateSkip,
    Format,
    Json,
    ParsedConversation,
    UnknownShape,
    as_object,
    as_objects,
    as_string,
    get_no_session_id,
    remove_unanswered_commands,
    trace_branch,
)
from spurious.transcripts.formats.messages import parse_content
from spurious.transcripts.limits import ParseError
from spurious.transcripts.reasoning import join_paragraphs
from spurious.transcripts.transcript import Message

_INJECTED_TAG = re.compile(r"<(system-reminder|ide_opened_file|ide_selection|ide_diagnostics|user-prompt-submit-hook)>")
_GENERATED_PREFIXES = (
    *("<local-command-", "<bash-input>", "<bash-stdout>", "<bash-stderr>", "<task-notification>"),
    *("<user-memory-input>", "[Request interrupted by user", "Caveat: The messages below were generated"),
    "This session is being continued from a previous conversation",
)
_COMMAND_PREFIXES = ("<command-name>", "<command-message>")


def _parse_session(records: list[Json]) -> ParsedConversation:
    main_records = [
        record for record in records if not record.get("isSidechain") and not record.get("parent_tool_use_id")
    ]
    if len(main_records) < len(records) and not any("message" in record for record in main_records):
        raise DeliberateSkip(SUBAGENT_LOG)
    messages: list[Message] = []
    reply_id: object = False  # of the last message, or False if that is not a reply
    active_records = _select_active_records(main_records)
    if len(active_records) < len(main_records):
        session_ids = {record.get("sessionId") for record in main_records if record.get("type") == "assistant"}
        if len(session_ids) > 1 and session_ids - {record.get("sessionId") for record in active_records}:
            raise ParseError(SEVERAL_SESSIONS)
    for record in active_records:
        for message in _parse_messages(record):
            message_id = record["message"].get("id") if message.role == "assistant" else False
            if message.role == "assistant" and message_id == reply_id:
                previous_message = messages.pop()
                text = join_paragraphs(previous_message.content, message.content)
                calls = previous_message.tool_calls + message.tool_calls
                message = Message(
                    "assistant", text, calls, reasoning=join_paragraphs(previous_message.reasoning, message.reasoning)
                )
            messages.append(message)
            reply_id = message_id
    messages = remove_unanswered_commands(messages, is_command)
    if not messages and all(map(_is_metadata, main_records)):
        raise DeliberateSkip("the session has only metadata records")
    return ParsedConversation(messages)


def _is_metadata(record: Json) -> bool:
    """Return whether `record` is metadata, a slash command or text that Claude Code wrote in the user's role."""
    if record.get("type") != "user":
        return record.get("type") != "assistant" and "message" not in record
    text = "".join(
        message.content for message in parse_content("user", as_object(record.get("message")).get("content"))
    )
    return bool(record.get("isMeta")) or text.startswith(_COMMAND_PREFIXES + _GENERATED_PREFIXES)


def is_command(message: Message) -> bool:
    return message.role == "user" and message.content.startswith(_COMMAND_PREFIXES)


def _select_active_records(records: list[Json]) -> list[Json]:
    """Return the records on the branch that ends at the last message, in file order."""
    records_by_id: dict[str, Json] = {}
    parents: dict[str, str | None] = {}
    previous_id = None
    unlinked_ids = []  # No record can name these as its parent, so they follow the record before them.
    for index, record in enumerate(records):
        uuid, parent = record.get("uuid"), record.get("parentUuid")
        if parent == previous_id and type(uuid) is str and parent and uuid not in parents:  # the usual case
            parents[uuid], records_by_id[uuid], previous_id = parent, record, uuid
            continue
        uuid = as_string(uuid) or (("message" in record or "attachment" in record) and f"#{index}")
        if not uuid or uuid in records_by_id:
            continue
        parent = as_string(parent or record.get("logicalParentUuid"))
        is_root = not parent and "parentUuid" in record and record.get("subtype") != "compact_boundary"
        # A parent on a damaged line, or in another file, must not disconnect the earlier records.
        parents[uuid] = None if is_root else parent if parent in records_by_id else previous_id
        records_by_id[uuid] = record
        if "uuid" in record or "message" in record:
            previous_id = uuid
        else:
            unlinked_ids.append(uuid)
    leaf = next(
        (uuid for uuid in reversed(records_by_id) if not all(map(is_command, _parse_messages(records_by_id[uuid])))),
        None,
    )
    active_ids = set(trace_branch(parents, leaf))
    # Parallel calls and their results are siblings of the active branch.
    reply_ids = None
    for uuid in [uuid for uuid in records_by_id if uuid not in active_ids]:
        message = as_object(records_by_id[uuid].get("message"))
        if reply_id := as_string(message.get("id")):
            reply_ids = reply_ids or {_get_reply_id(records_by_id[active_id]) for active_id in active_ids}
        is_result = any(block.get("type") == "tool_result" for block in as_objects(message.get("content")))
        if reply_id in (reply_ids or ()) or (is_result and parents[uuid] in active_ids):
            active_ids.add(uuid)
    active_ids.update(uuid for uuid in unlinked_ids if parents[uuid] in active_ids or parents[uuid] is None)
    return [record for uuid, record in records_by_id.items() if uuid in active_ids]


def _get_reply_id(record: Json) -> str | None:
    return as_string(as_object(record.get("message")).get("id")) or None


def _parse_messages(record: Json) -> list[Message]:
    record_type, message = record.get("type"), as_object(record.get("message"))
    if record.get("isMeta") or record.get("isCompactSummary") or message.get("model") == "<synthetic>":
        return []
    messages: list[Message] = []
    if record_type in ("user", "assistant"):
        if "content" not in message:
            raise UnknownShape("a record's message has no content", message or record)
        messages = parse_content(record_type, message["content"])
    elif "role" in message:
        raise UnknownShape(f"a record of the unknown type {str(record_type)[:30]!r} holds a message", record)
    elif "attachment" in record:
        messages = parse_content("user", _get_queued_prompt(as_object(record["attachment"])))
    if record_type == "assistant":
        return [] if record.get("isApiErrorMessage") else messages
    return [
        message
        for message in map(_remove_injected_tags, messages)
        if message.role == "tool" or (message.content and not message.content.startswith(_GENERATED_PREFIXES))
    ]


def _get_queued_prompt(attachment: Json) -> object:
    """Return the prompt that the user submitted while the agent was running, or None."""
    is_prompt = attachment.get("type") == "queued_command" and attachment.get("commandMode", "prompt") == "prompt"
    return attachment.get("prompt") if is_prompt else None


def _remove_injected_tags(message: Message) -> Message:
    text, parts, position = message.content, [], 0
    while (tag := _INJECTED_TAG.search(text, position)) and (end := text.find(f"</{tag[1]}>", tag.end())) >= 0:
        parts.append(text[position : tag.start()])
        position = end + len(tag[0]) + 1
    return replace(message, content="".join([*parts, text[position:]]).strip()) if position else message


def remove_injected_context(messages: Iterable[Message]) -> Iterator[Message]:
    """Yield `messages`, as a proxy logged them, without the tags that Claude Code adds to prompts and results."""
    for message in messages:
        cleaned = _remove_injected_tags(message) if message.role in ("user", "tool") else message
        if cleaned is message or cleaned.content or cleaned.role == "tool":
            yield cleaned


def remove_generated_text(text: str) -> str:
    """Return the part of a user turn's `text` that Claude Code did not write."""
    text = _remove_injected_tags(Message("user", text)).content
    return "" if text.startswith(_GENERATED_PREFIXES) else text


def _matches_keys(keys: Set[str]) -> bool:
    is_stream_event = {"session_id", "message"} <= keys and "role" not in keys
    return "type" in keys and (
        is_stream_event or not keys.isdisjoint(("parentUuid", "sessionId", "leafUuid", "isSnapshotUpdate"))
    )


CLAUDE_CODE = Format("Claude Code", _matches_keys, _parse_session, get_session_id=get_no_session_id, priority=50)
