"""Claude's data export, and single conversations as its web app serves them."""

import re
from dataclasses import replace

from spurious.transcripts.formats.format import (
    Format,
    Json,
    ParsedConversation,
    UnknownShape,
    as_objects,
    as_string,
    require_objects,
    trace_branch,
)
from spurious.transcripts.formats.messages import parse_content
from spurious.transcripts.reasoning import join_paragraphs
from spurious.transcripts.transcript import Message

_THINKING = re.compile(r"<antThinking>(.*?)(?:</antThinking>\s*|\Z)", re.DOTALL)
_IMAGE_NAME = re.compile(r"\.(png|jpe?g|gif|webp)$", re.IGNORECASE)


def _parse_record(record: Json) -> ParsedConversation:
    turns = sorted(require_objects(record["chat_messages"]), key=lambda turn: as_string(turn.get("created_at")))
    turns_by_id = {as_string(turn.get("uuid")): turn for turn in turns}
    parents = {key: as_string(turn.get("parent_message_uuid")) or None for key, turn in turns_by_id.items()}
    if any(parent in turns_by_id for parent in parents.values()):
        leaf = record.get("current_leaf_message_uuid")
        if leaf not in turns_by_id:
            parent_ids = set(parents.values())
            leaf = next((key for key in reversed(turns_by_id) if key not in parent_ids), None)
        turns = [turns_by_id[key] for key in trace_branch(parents, leaf)]
    return ParsedConversation(
        [message for turn in turns for message in _parse_turn(turn)], record.get("uuid"), fields=record
    )


def _parse_turn(turn: Json) -> list[Message]:
    blocks = [turn.get("content") or turn.get("text")]
    if turn.get("sender") not in ("human", "assistant") or turn.keys().isdisjoint(("content", "text")):
        raise UnknownShape("a turn has an unknown sender or no text", turn)
    if turn["sender"] == "human":
        return parse_content("user", [*blocks, *_get_attachment_blocks(turn)])
    return [
        replace(
            message,
            content=_THINKING.sub("", message.content),
            reasoning=join_paragraphs(message.reasoning, *_THINKING.findall(message.content)),
        )
        if "<antThinking>" in message.content
        else message
        for message in parse_content("assistant", blocks[0])
    ]


def _get_attachment_blocks(turn: Json) -> list[Json]:
    # A document is listed under both keys.
    files = {
        as_string(file.get("file_name")): file for key in ("attachments", "files") for file in as_objects(turn.get(key))
    }
    return [
        {"type": "image" if file.get("file_kind") == "image" or _IMAGE_NAME.search(name) else "file"}
        for name, file in files.items()
    ]


CLAUDE_AI = Format("Claude export", lambda keys: "chat_messages" in keys, _parse_record, priority=75)
