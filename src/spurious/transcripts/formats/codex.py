"""Codex rollouts. Text is logged twice, as events and as Responses items; the items are read."""

import re
from collections.abc import Set

from spurious.transcripts.formats.format import (
    SEVERAL_SESSIONS,
    SUBAGENT_LOG,
    DeliberateSkip,
    Format,
    Json,
    ParsedConversation,
    as_object,
    as_objects,
    get_no_session_id,
)
from spurious.transcripts.formats.messages import append_turn, extract_text
from spurious.transcripts.limits import ParseError
from spurious.transcripts.transcript import Message

_INJECTED_TEXT = re.compile(
    r"\s*(# AGENTS\.md instructions|</?image\b[^>]*>\s*$|Warning: apply_patch was requested via"
    r"|Warning: The maximum number of unified exec processes|Warning: Your account was flagged for potentially"
    r"|<(external_[^<>]+)>(?s:.*)</\2>\s*$"
    r"|<(environment_context|user_instructions|skill|user_shell_command|turn_aborted|subagent_notification"
    r"|recommended_plugins|codex_internal_context|goal_context|agent_message_board_notification|hook_prompt"
    r"|user_action)[ >])"
)
# The editor extension and the desktop app put their context, under a heading, before the typed request.
_EDITOR_CONTEXT = re.compile(r"\s*+(?:(?:# |<page-comment).*?\n)??## My request(?: for Codex)?:\s*", re.DOTALL)
# Items that hold opaque state, settings, tool definitions, or a message from another agent.
_METADATA_ITEM_TYPES = (
    *("compaction_summary", "compaction_trigger", "context_compaction", "ghost_snapshot"),
    *("additional_tools", "configuration_update", "agent_message", "other"),
)


def _parse_session(records: list[Json]) -> ParsedConversation:
    messages: list[Message] = []
    session_ids = []  # A fork starts with those of its ancestors too.
    for record in records:
        record_type, payload = record.get("type"), as_object(record.get("payload"))
        if record_type == "session_meta":
            if payload.get("id") not in session_ids and any(message.role == "assistant" for message in messages):
                raise ParseError(SEVERAL_SESSIONS)
            session_ids += [payload.get("id"), payload.get("forked_from_id")]
            # A review is requested by the user. Other subagents are prompted by the agent.
            if as_object(payload.get("source")).get("subagent") not in (None, "review"):
                raise DeliberateSkip(SUBAGENT_LOG)
            if payload.get("history_base"):  # `HistoryResolver` removes it where it finds the file.
                raise ParseError("the rollout continues another that is not found: pass Codex's sessions directory")
            base_instructions = payload.get("base_instructions")
            if instructions := extract_text(as_object(base_instructions).get("text", base_instructions)):
                messages.append(Message("system", instructions))
        elif record_type == "event_msg" and payload.get("type") == "thread_rolled_back":
            prompt_indices = [index for index, message in enumerate(messages) if message.role == "user"]
            if prompt_indices and (turn_count := payload.get("num_turns")):
                del messages[prompt_indices[-turn_count:][0] :]
        elif record_type == "response_item":
            _append_item(messages, payload)
        elif "payload" not in record and (
            "type" in record or "role" in record
        ):  # The first versions wrote items without a wrapper.
            _append_item(messages, record)
    return ParsedConversation(messages)


def _append_item(messages: list[Message], item: Json) -> None:
    if item.get("role") == "user":
        parts: list[object] = [*as_objects(item.get("content"))] or [item.get("content")]
        item = {"role": "user", "content": [_extract_typed_text(extract_text(part)) for part in parts]}
    if item.get("role") != "developer" and item.get("type") not in _METADATA_ITEM_TYPES:
        append_turn(messages, item)


def _extract_typed_text(text: str) -> str:
    if context := _EDITOR_CONTEXT.match(text):
        return text[context.end() :].rstrip()
    return "" if _INJECTED_TEXT.match(text) else text


def _matches_keys(keys: Set[str]) -> bool:
    return {"type", "payload"} <= keys or {"id", "timestamp", "instructions"} <= keys or keys == {"record_type"}


CODEX = Format("Codex", _matches_keys, _parse_session, get_session_id=get_no_session_id, priority=40)
