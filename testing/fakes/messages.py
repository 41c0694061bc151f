"""Parses and validates a request to /v1/messages."""

import re

from pydantic_core import to_json

from .errors import require, validate_keys
from .prompt import TOOL_NAME, TTLS, Block, Prompt

BLOCK_KEYS = {
    "text": {"type", "cache_control", "text", "citations"},
    "tool_use": {"type", "cache_control", "id", "name", "input"},
    "tool_result": {"type", "cache_control", "tool_use_id", "content", "is_error"},
}
MISSING_RESULT_MESSAGE = "messages: each tool_use needs its tool_result at the start of the next message."


def parse_request(body, rules, request_index):
    validate_keys(body, rules.parameters)
    require(body["max_tokens"] >= 0, "max_tokens: must be at least 0.")
    thinking, effort = body.get("thinking", {}), body.get("output_config", {}).get("effort")
    kind = thinking["type"] if thinking else None
    require(kind in (None, *rules.efforts), f"thinking.type: {kind!r} is not supported for this model.")
    if kind == "enabled":
        require(1024 <= thinking["budget_tokens"] < body["max_tokens"], "thinking.budget_tokens: out of range.")
    efforts = ("low", "medium", "high", "xhigh", "max") if "adaptive" in rules.efforts else ()
    require(effort in (None, *efforts), f"output_config.effort: {effort!r} is not supported for this model.")
    require(body.get("service_tier") in (None, "auto", "standard_only"), "service_tier: unknown value.")
    uses_reasoning = kind != "disabled" if kind else rules.reasoning_policy != "opt-in"
    for name in body.keys() & {"temperature", "top_p", "top_k"}:
        require(rules.temperature != "no" and not uses_reasoning, f"`{name}` is not supported for this model.")
    require(not {"temperature", "top_p"} <= body.keys(), "`temperature` and `top_p` cannot both be set.")

    blocks = _parse_tools_and_system(body) + _parse_messages(body["messages"], rules)
    if "cache_control" in body:
        blocks[-1] = blocks[-1]._replace(ttl=_parse_marker_ttl(body))
    ttls = [block.ttl for block in blocks if block.ttl]
    require(len(ttls) <= 4, f"At most 4 blocks may have cache_control. Found {len(ttls)}.")
    require(ttls == sorted(ttls, reverse=True), "cache_control: a 1h marker must not follow a 5m marker.")
    if prefilled := blocks[-1].role == "assistant":
        require(rules.prefill == "support" and not uses_reasoning, "This model does not support assistant prefill.")
        require(not blocks[-1].text[-1].isspace(), "messages: a prefill must not end in whitespace.")
    settings = (uses_reasoning, effort, str(body.get("tool_choice")))
    return Prompt(
        blocks=blocks, settings=settings, limit=body["max_tokens"], uses_reasoning=uses_reasoning, prefilled=prefilled
    )


def _get_parts(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _parse_text(part):
    validate_keys(part, BLOCK_KEYS["text"], "messages.content.")
    require(part["text"].strip(), "messages: text blocks must not be empty.")
    return part["text"]


def _parse_marker_ttl(part):
    if (marker := part.get("cache_control")) is None:
        return None
    require(marker["type"] == "ephemeral" and marker.get("ttl") in (None, "5m", "1h"), "cache_control: invalid.")
    return TTLS[marker.get("ttl", "5m")]


def _parse_tools_and_system(body):
    blocks = []
    require("tool_choice" not in body or body.get("tools"), "tool_choice: needs tools.")
    for tool in body.get("tools", ()):
        require(re.fullmatch(TOOL_NAME, tool["name"]) and tool["input_schema"]["type"] == "object", "tools: invalid.")
        definition = {key: value for key, value in tool.items() if key != "cache_control"}
        blocks.append(Block("tools", to_json(definition).decode(), False, _parse_marker_ttl(tool)))
    system = _get_parts(body.get("system") or [])
    return blocks + [
        Block("system", _parse_text(part), index == 0, _parse_marker_ttl(part)) for index, part in enumerate(system)
    ]


def _parse_messages(messages, rules):
    blocks, pending_call_ids, used_call_ids, previous_role = [], set(), set(), None
    for message in messages:
        validate_keys(message, {"role", "content"}, "messages.")
        role, parts = message["role"], _get_parts(message["content"])
        require(role in ("user", "assistant") or (role == "system" and blocks), f"messages: unexpected role {role!r}.")
        require(parts, "messages: content must not be empty.")
        # Consecutive messages of one role count as one turn.
        require(not (pending_call_ids and role == "assistant" and previous_role == "user"), MISSING_RESULT_MESSAGE)
        for index, part in enumerate(parts):
            validate_keys(part, BLOCK_KEYS[part["type"]], "messages.content.")
            if part["type"] == "tool_use":
                require(role == "assistant", "messages: tool_use belongs in an assistant message.")
                require(re.fullmatch(rules.tool_id, part["id"]), f"tool_use.id: must match {rules.tool_id}.")
                require(part["id"] not in used_call_ids, "tool_use.id: must be unique.")
                require(part["name"] and isinstance(part["input"], dict), "tool_use.input: must be an object.")
                pending_call_ids.add(part["id"])
                used_call_ids.add(part["id"])
                kind, text = "call", part["name"] + to_json(part["input"]).decode()
            elif part["type"] == "tool_result":
                require(
                    role == "user" and part["tool_use_id"] in pending_call_ids, "tool_result: no tool_use before it."
                )
                pending_call_ids.remove(part["tool_use_id"])
                kind, text = "tool", part.get("content", "")
                text = text if isinstance(text, str) else "".join(map(_parse_text, text))
            else:
                require(role == "assistant" or not pending_call_ids, MISSING_RESULT_MESSAGE)
                kind, text = role, _parse_text(part)
            blocks.append(Block(kind, text, index == 0, _parse_marker_ttl(part)))
        previous_role = role
    require(not pending_call_ids, MISSING_RESULT_MESSAGE)
    return blocks
