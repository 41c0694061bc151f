"""ChatGPT's data export: each conversation is a tree of edits and regenerations."""

import json
import re

from spurious.transcripts.formats.format import (
    Format,
    Json,
    ParsedConversation,
    UnknownShape,
    as_object,
    as_objects,
    as_string,
    get_first_value,
    omit_keys,
    trace_branch,
)
from spurious.transcripts.formats.messages import (
    append_tool_call,
    append_turn,
    extract_text,
    make_reasoning_messages,
    make_text_tool_call,
    parse_tool_result,
)
from spurious.transcripts.transcript import Message

_HIDDEN_CONTENT_TYPES = ("reasoning_recap", "user_editable_context", "model_editable_context")
_TEXT_KEYS = ("parts", "text", "result")
# A mark is a type and its arguments, delimited by private-use characters. U+E203 to U+E206 delimit cited text.
_MARK = re.compile(
    "【[^【】†]*†[^【】]*】|\ue200(\\w*)\ue202?([^\ue200\ue201]*)(?:\ue201|\\Z)|[\ue200-\ue206]"
    r"| ?:contentReference\[oaicite:\d+\]\{index=\d+\}"
)


def _parse_record(record: Json) -> ParsedConversation:
    nodes = {node_id: as_object(node) for node_id, node in as_object(record["mapping"]).items()}
    parents = {node_id: as_string(node.get("parent")) or None for node_id, node in nodes.items()}
    leaf = record.get("current_node")
    if leaf not in nodes:
        leaves = sorted(nodes.keys() - parents.values())
        leaf = max(
            leaves,
            key=lambda node_id: as_object(nodes[node_id].get("message")).get("create_time") or 0,
            default=None,
        )
    messages: list[Message] = []
    for node_id in trace_branch(parents, leaf):
        _append_message(messages, as_object(nodes[node_id].get("message")))
    return ParsedConversation(
        messages, get_first_value(record, ("conversation_id", "id")), fields=omit_keys(record, ["mapping"])
    )


def _append_message(messages: list[Message], message: Json) -> None:
    content, metadata = as_object(message.get("content")), as_object(message.get("metadata"))
    if metadata.get("is_visually_hidden_from_conversation") or content.get("content_type") in _HIDDEN_CONTENT_TYPES:
        return
    if content.get("content_type") == "thoughts":
        messages += make_reasoning_messages(content.get("thoughts"))
        return
    role = as_object(message.get("author")).get("role")
    if role == "assistant" and (metadata.get("is_error") or content.get("content_type") == "system_error"):
        return
    if role != "tool" and content and content.keys().isdisjoint(_TEXT_KEYS):
        raise UnknownShape("a message has content of an unknown type", content)
    files = [
        "[File]" for file in as_objects(metadata.get("attachments")) if "image" not in as_string(file.get("mime_type"))
    ]
    parts = get_first_value(content, _TEXT_KEYS)
    text = parse_tool_result({}, parts).content if role == "tool" else extract_text([parts, *files])
    if role == "assistant" and message.get("recipient") not in (None, "all"):
        append_tool_call(messages, make_text_tool_call(message, message["recipient"], text))
    elif text:
        append_turn(messages, {"role": role, "content": render_marks(text) if role == "assistant" else text})


def render_marks(text: str) -> str:
    return _MARK.sub(_render_mark, text)


def _render_mark(mark: re.Match[str]) -> str:
    """Return the name of an entity or the text of a link. Citations and widgets have no text."""
    mark_type, argument = mark[1] or "", (mark[2] or "").partition("\ue202")[0]
    if not mark_type.endswith("entity"):
        return argument if mark_type in ("url", "link_title", "video") else ""
    try:
        return as_string(json.loads(argument)[1])
    except ValueError, LookupError, TypeError:
        return "" if argument.startswith(("[", "{")) else argument


CHATGPT = Format("ChatGPT export", lambda keys: "mapping" in keys, _parse_record, priority=80)
