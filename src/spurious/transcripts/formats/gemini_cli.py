"""Gemini CLI's sessions: one object with `messages`, or JSON Lines that add, patch and rewind messages."""

from dataclasses import replace

from spurious.transcripts.formats.format import (
    SUBAGENT_LOG,
    DeliberateSkip,
    Format,
    Json,
    ParsedConversation,
    UnknownShape,
    omit_keys,
    remove_unanswered_commands,
    require_objects,
)
from spurious.transcripts.formats.messages import (
    append_tool_call,
    make_reasoning_messages,
    parse_content,
    parse_tool_call,
)
from spurious.transcripts.reasoning import join_paragraphs
from spurious.transcripts.transcript import Message

_INJECTED_PREFIXES = ("<session_context>", "<hook_context>", "<state_snapshot>", "This is the Gemini CLI. We are set")
_GENERATED_REPLIES = ("Got it. Thanks for the additional context!", "Got it. Thanks for the context!")
_REFERENCED_FILES = "\n--- Content from referenced files ---"
_THOUGHT_KEYS = ("subject", "description")


def _parse_session(records: list[Json]) -> ParsedConversation:
    metadata, turns = _replay_records(records)
    if metadata.get("kind") == "subagent":
        raise DeliberateSkip(SUBAGENT_LOG)
    messages: list[Message] = []
    result_ids: set[str | None] = set()  # New versions log a result on its call, and again as a user turn.
    for turn in turns:
        if turn.get("type") == "gemini":
            reply = _parse_reply(turn)
            result_ids = {message.tool_call_id for message in reply} - {None}
            messages += reply
        elif turn.get("type") == "user":
            messages += [message for message in _parse_prompt(turn) if message.tool_call_id not in result_ids]
        elif turn.get("type") not in ("info", "warning", "error"):
            raise UnknownShape(f"a message has the unknown type {str(turn.get('type'))[:30]!r}", turn)
    if not (messages := remove_unanswered_commands(messages, _is_command)):
        raise DeliberateSkip("the session has no prompt")
    return ParsedConversation(messages, metadata.get("sessionId"), fields=omit_keys(metadata, ["memoryScratchpad"]))


def _replay_records(records: list[Json]) -> tuple[Json, list[Json]]:
    """Return the metadata and the messages that remain after every update."""
    metadata: Json = {}
    turns: dict[object, Json] = {}
    for record in records:
        if "$rewindTo" in record:  # An unknown id removes every message, as in Gemini CLI.
            while turns and turns.popitem()[0] != record["$rewindTo"]:
                pass
        elif "$patch" in record:
            _apply_patch(turns, record["$patch"])
        elif "$set" in record or "sessionId" in record:
            if record.get("sessionId") not in (None, metadata.get("sessionId")) and metadata:
                raise UnknownShape("the list holds several sessions: put one in each line or file")
            metadata |= record.get("$set", record)
            if (all_turns := metadata.pop("messages", None)) is not None:
                turns = {turn.get("id", index): turn for index, turn in enumerate(require_objects(all_turns))}
        elif "id" in record:
            turns[record["id"]] = record
        else:
            raise UnknownShape("a record is neither a message nor an update", record)
    return metadata, list(turns.values())


def _apply_patch(turns: dict[object, Json], patch: Json) -> None:
    for update in [patch, *require_objects(patch.get("updates"))]:
        if turn := turns.get(update.get("id")):
            results = {call["id"]: call for call in require_objects(update.get("toolCalls"))}
            calls = [call | results.get(call.get("id"), {}) for call in require_objects(turn.get("toolCalls"))]
            turns[update["id"]] = turn | update | {"toolCalls": calls}
    for turn_id in patch.get("removeIds", ()):
        turns.pop(turn_id, None)
    for turn_id in patch.get("orderIds", ()):
        if turn_id in turns:
            turns[turn_id] = turns.pop(turn_id)


def _parse_prompt(turn: Json) -> list[Message]:
    messages = []
    # `content` includes the files that the prompt mentions, and `displayContent` is what was typed.
    for message in parse_content("user", turn.get("displayContent") or turn["content"]):
        if message.role == "tool":
            messages.append(message)
        elif (text := message.content.partition(_REFERENCED_FILES)[0].strip()) and not text.startswith(
            _INJECTED_PREFIXES
        ):
            messages.append(replace(message, content=text))
    return messages


def _parse_reply(turn: Json) -> list[Message]:
    messages = parse_content("assistant", turn["content"] or [])
    if messages and messages[0].content in _GENERATED_REPLIES:
        return []
    calls = require_objects(turn.get("toolCalls"))
    if not any(message.tool_calls for message in messages):
        for call in calls:
            append_tool_call(messages, parse_tool_call(call))
    if not any(message.reasoning for message in messages):
        thoughts = [thought.get(key, "") for thought in require_objects(turn.get("thoughts")) for key in _THOUGHT_KEYS]
        messages[:0] = make_reasoning_messages(join_paragraphs(*thoughts))
    for call in calls:
        if call.get("result") is not None:
            texts = [message.content for message in parse_content("user", call["result"])]
            messages.append(Message("tool", join_paragraphs(*texts), tool_call_id=call.get("id")))
    return messages


def _is_command(message: Message) -> bool:
    return message.role == "user" and message.content.startswith(("/", "?"))


GEMINI_CLI = Format(
    "Gemini CLI",
    lambda keys: {"sessionId", "projectHash"} <= keys,
    _parse_session,
    priority=170,
    get_session_id=lambda record: record.get("sessionId"),
)
