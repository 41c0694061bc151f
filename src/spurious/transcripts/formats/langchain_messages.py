"""LangChain's messages, from `dumps`, `messages_to_dict` or `model_dump`. They can be in any list of messages."""

from spurious.transcripts.formats.format import Json, as_objects

_TYPES = {
    spelling: name.lower()
    for name in ("System", "Human", "AI", "Tool", "Function", "Chat")
    for spelling in (name.lower(), f"{name}Message", f"{name}MessageChunk")
}


def unwrap_message(turn: Json) -> Json:
    """Return a LangChain message as a turn whose `type` is its role, and any other `turn` itself."""
    match turn:
        case {"lc": _, "id": [*_, str(name)], "kwargs": dict(fields)} | {"type": str(name), "data": dict(fields)}:
            pass
        case {"type": str(name), "content": _}:
            fields = turn
        case _:
            return turn
    if name not in _TYPES or "content" not in fields:
        return turn
    # A call with invalid arguments is still a call that the model made.
    calls = [*as_objects(fields.get("tool_calls")), *as_objects(fields.get("invalid_tool_calls"))]
    return fields | {"type": _TYPES[name]} | ({"tool_calls": calls} if fields.get("invalid_tool_calls") else {})
