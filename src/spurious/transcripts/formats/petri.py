"""Petri's and Bloom's transcript files: edits to several views, of which the target's is read."""

from collections.abc import Set

from spurious.transcripts.formats.format import (
    Format,
    Json,
    ParsedConversation,
    UnknownShape,
    as_object,
    as_objects,
    as_string,
    omit_keys,
    require_objects,
)
from spurious.transcripts.formats.messages import parse_turns
from spurious.transcripts.limits import ParseError
from spurious.transcripts.transcript import Message

TARGET_NOT_CALLED = "the audit has no conversation with its target"


def _parse_record(record: Json) -> ParsedConversation:
    messages = parse_turns(
        require_objects(record.get("target_messages")) or _replay_edits(as_objects(record.get("events")))
    )
    if not messages:
        raise ParseError(TARGET_NOT_CALLED)
    metadata = as_object(record.get("metadata"))
    system = as_string(metadata.get("target_system_prompt"))
    if system and messages and messages[0].role != "system":
        messages.insert(0, Message("system", system))
    return ParsedConversation(messages, fields={"metadata": omit_keys(metadata, ["target_system_prompt"])})


def _replay_edits(events: list[Json]) -> list[Json]:
    turns: list[Json] = []
    for event in events:
        view, edit = event.get("view"), as_object(event.get("edit"))
        if "target" not in (view if isinstance(view, list) else [view]):
            continue
        match edit.get("operation"):
            case "add":
                turns.append(as_object(edit.get("message")))
            case "reset":
                turns = require_objects(edit.get("new_messages"))
            case "rollback" if edit.get("to_id"):
                turns = turns[: [turn.get("id") for turn in turns].index(edit["to_id"]) + 1]
            case "rollback":
                turns = turns[: max(0, len(turns) - edit.get("count", 1))]
            case "json_patch":
                turns = _apply_patch(turns, as_objects(edit.get("patch")))
            case operation if operation:
                raise UnknownShape("an edit to the target's conversation has an unknown operation", edit)
    return turns


def _apply_patch(turns: list[Json], patch: list[Json]) -> list[Json]:
    import jsonpatch

    # Each copy operation can double the size, and a diff of two lists never requires one.
    if any(operation.get("op") == "copy" for operation in patch):
        raise ParseError("an edit to the target's conversation is a JSON Patch copy, which is not supported")
    try:
        return as_objects(jsonpatch.apply_patch(turns, patch))
    except jsonpatch.JsonPatchException, jsonpatch.JsonPointerException:
        raise ParseError("an edit to the target's conversation does not apply") from None


def _matches_keys(keys: Set[str]) -> bool:
    return "target_messages" in keys or ("events" in keys and not keys.isdisjoint(("metadata", "schema_version")))


PETRI = Format("Petri or Bloom", _matches_keys, _parse_record, priority=140)
