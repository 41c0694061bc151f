"""Pi's sessions: a header, then a tree of entries, which is a list in version 1."""

import re
from collections.abc import Set
from dataclasses import replace

from spurious.transcripts.formats.format import (
    DeliberateSkip,
    Format,
    Json,
    ParsedConversation,
    UnknownShape,
    as_object,
    trace_branch,
)
from spurious.transcripts.formats.messages import extract_text, parse_content, parse_tool_result
from spurious.transcripts.reasoning import join_paragraphs
from spurious.transcripts.transcript import Message

# The user's own shell commands, summaries, and context from extensions.
_INJECTED_ROLES = ("bashExecution", "branchSummary", "compactionSummary", "custom", "hookMessage")
_SKILL = r'(?s)\A<skill name="([^"]+)" location="[^"]+">\n.*?\n</skill>\s*'


def _parse_session(records: list[Json]) -> ParsedConversation:
    messages: list[Message] = []
    system_sections: Json = {}
    for entry in _select_active_entries([record for record in records if record.get("type") != "session"]):
        if entry.get("type") != "message":
            if "type" not in entry or "message" in entry or "role" in entry:
                raise UnknownShape(f"an entry has the unknown type {str(entry.get('type'))[:30]!r}", entry)
            continue
        match (turn := entry["message"])["role"]:
            case "system":  # Each one patches the sections of the system prompt.
                text = join_paragraphs(system_sections.get("", ""), extract_text(turn.get("content")))
                system_sections |= {"": text} | as_object(turn.get("sections"))
            case "user":
                messages += map(_collapse_skill, parse_content("user", turn["content"]))
            case "assistant":
                messages += parse_content("assistant", turn["content"])
            case "toolResult":
                messages.append(parse_tool_result(turn, turn["content"]))
            case role if role not in _INJECTED_ROLES:
                raise UnknownShape(f"a message has the unknown role {str(role)[:30]!r}", turn)
    if not messages:
        raise DeliberateSkip("the session has no prompt")
    if system := join_paragraphs(*system_sections.values()):
        messages.insert(0, Message("system", system))
    header = records[0] if records[0].get("type") == "session" else {}
    return ParsedConversation(messages, header.get("id"), fields=header)


def _select_active_entries(entries: list[Json]) -> list[Json]:
    """Return the branch that ends at the last entry. An entry whose parent is missing follows the one before it."""
    entries_by_id: dict[str, Json] = {}
    parents: dict[str, str | None] = {}
    previous_id = None
    for index, entry in enumerate(entries):
        entry_id, parent_id = entry.get("id", f"#{index}"), entry.get("parentId", previous_id)
        parents[entry_id] = parent_id if parent_id is None or parent_id in parents else previous_id
        entries_by_id[entry_id], previous_id = entry, entry_id
    return [entries_by_id[entry_id] for entry_id in trace_branch(parents, previous_id)]


def _collapse_skill(message: Message) -> Message:
    """Replace an expanded skill with the command that the user typed."""
    if not message.content.startswith("<skill "):
        return message
    return replace(message, content=re.sub(_SKILL, r"/skill:\1 ", message.content).strip())


def _matches_keys(keys: Set[str]) -> bool:
    return {"type", "id", "timestamp"} <= keys and ("cwd" in keys or {"parentId", "message"} <= keys)


PI = Format(
    "Pi",
    _matches_keys,
    _parse_session,
    priority=55,
    get_session_id=lambda record: record.get("id") if record.get("type") == "session" else None,
    matches_record=lambda record: record["type"] in ("session", "message"),
)
