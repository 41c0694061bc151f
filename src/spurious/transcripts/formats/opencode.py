"""OpenCode's exported sessions. A message is `{info, parts}` in version 1, and has a `type` in version 2."""

from spurious.transcripts.formats.format import (
    SUBAGENT_LOG,
    DeliberateSkip,
    Format,
    Json,
    ParsedConversation,
    UnknownShape,
    as_object,
    as_objects,
    get_first_value,
    require_objects,
)
from spurious.transcripts.formats.messages import parse_content
from spurious.transcripts.transcript import Message

_METADATA_PARTS = ("snapshot", "patch", "agent", "retry")
# These record settings, the user's own shell commands, summaries and injected context.
_METADATA_MESSAGES = (
    *("agent-switched", "model-switched", "location-switched", "idle"),
    *("shell", "compaction", "synthetic", "system", "skill"),
)


def _parse_export(record: Json) -> ParsedConversation:
    session = record["info"]
    if session.get("parentID"):
        raise DeliberateSkip(SUBAGENT_LOG)
    reverted_id = as_object(session.get("revert")).get("messageID")
    messages: list[Message] = []
    for turn in require_objects(record["messages"]):
        info = turn.get("info", turn)
        if reverted_id and info.get("id") == reverted_id:  # Undone messages stay until the next prompt.
            break
        role = info.get("role", info.get("type"))
        if role in _METADATA_MESSAGES or info.get("summary") is True:
            continue
        if role not in ("user", "assistant"):
            raise UnknownShape(f"a message has the unknown type {str(role)[:30]!r}", turn)
        if "text" in turn:
            parts = [{"type": "text", "text": turn["text"]}]
            parts += [{**file, "type": "file"} for file in require_objects(turn.get("files"))]
        else:
            parts = require_objects(turn["parts" if "info" in turn else "content"])
        messages += parse_content(role, _convert_parts(parts))
    return ParsedConversation(messages, session.get("id"), fields=session)


def _convert_parts(parts: list[Json]) -> list[Json]:
    """Return `parts` in forms that `parse_content` knows, with the results of each step after its calls."""
    converted: list[Json] = []
    results: list[Json] = []
    for part in parts:
        part_type = part.get("type")
        if part_type == "tool":
            state, call_id = part["state"], get_first_value(part, ("callID", "id"))
            name = get_first_value(part, ("tool", "name"))
            converted.append({"type": "tool_use", "id": call_id, "name": name, "input": state.get("input")})
            if state.get("status") in ("completed", "error"):
                output = get_first_value(state, ("error", "output", "content"))
                output = as_object(output).get("message", output)
                results.append({"type": "tool_result", "id": call_id, "content": output})
        elif part_type == "step-finish":
            converted += results
            results = []
        elif part_type == "subtask":
            converted.append({"type": "text", "text": part["prompt"]})
        elif part_type not in _METADATA_PARTS and not (part.get("synthetic") or part.get("ignored")):
            converted.append(part)
    return converted + results


def _matches_record(record: Json) -> bool:
    session_id = as_object(record["info"]).get("id")
    return str(session_id).startswith("ses") or any("info" in turn for turn in as_objects(record["messages"])[:1])


OPENCODE = Format(
    "OpenCode", lambda keys: {"info", "messages"} <= keys, _parse_export, priority=72, matches_record=_matches_record
)
