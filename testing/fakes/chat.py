"""Parses and validates a request to /v1/chat/completions."""

import re

from pydantic_core import from_json, to_json

from .errors import HttpError, require, validate_keys
from .prompt import TOOL_NAME, TTLS, Block, Prompt

COMMON_KEYS = {"role", "content", "name"}
MESSAGE_KEYS = {
    "system": COMMON_KEYS,
    "developer": COMMON_KEYS,
    "user": COMMON_KEYS,
    "assistant": COMMON_KEYS | {"tool_calls", "refusal"},
    "tool": COMMON_KEYS | {"tool_call_id"},
}
MARKER_TTLS = {"prompt_cache_breakpoint": ("30m", "12h"), "cache_control": ("5m", "1h")}


def parse_request(body, rules, request_index):
    validate_keys(body, rules.parameters)
    effort, uses_reasoning = _parse_reasoning(body, rules)
    limit = next((body[name] for name in rules.limits if body.get(name) is not None), None)
    require(limit is None or limit >= 1, "The output limit must be at least 1.", rules.limits[0])
    require(rules.n != "reject" or "n" not in body, "Unsupported parameter: 'n'.", "n", "unsupported_parameter")
    flex = body.get("service_tier") == "flex" and rules.parameters is not None
    require(rules.flex or not flex, "This model has no flex service_tier.", "service_tier", "unsupported_value")
    blocks = _parse_tools(body, rules) + _parse_messages(body["messages"], rules)
    has_tool_history = any(block.role == "call" for block in blocks)
    require(
        rules.tool_history != "needs-tools" or not has_tool_history or "tools" in body,
        "The toolConfig field must be defined when using toolUse and toolResult content blocks.",
    )
    blocks = [block for block in blocks if block.role != "call" or rules.tool_history != "drop-calls"]
    _apply_cache_options(blocks, body, rules)
    return Prompt(
        blocks=blocks,
        settings=(effort,),
        limit=limit,
        uses_reasoning=uses_reasoning,
        prefilled=_parse_prefill(body, rules),
        top_logprobs=_parse_sampling(body, rules, uses_reasoning),
        n=body.get("n") or 1 if rules.n == "support" else 1,
        seed=body.get("seed"),
        flex=flex,
        cache_key=body.get("prompt_cache_key"),
        upstream=_select_upstream(body.get("provider", {}), rules, request_index),
        allows_truncation=not (
            rules.upstreams and {"id": "context-compression", "enabled": False} in body.get("plugins", ())
        ),
    )


def _check_supported(condition, name, body, rules):
    """OpenRouter drops a parameter that the endpoint lacks, unless `require_parameters` is set."""
    if not condition and rules.upstreams and body.get("provider", {}).get("require_parameters"):
        raise HttpError(404, "No endpoint supports all of the requested parameters.")
    require(condition or rules.upstreams, f"'{name}' is not supported with this model.", name, "unsupported_parameter")
    return condition


def _parse_reasoning(body, rules):
    effort = body.get("reasoning_effort")
    if rules.upstreams:
        effort = body.get("reasoning", {}).get("effort", effort)
        _check_supported(effort is None or rules.reasoning_policy != "never", "reasoning", body, rules)
    if effort is not None or "reasoning_effort" in body:
        message = f"'reasoning_effort' cannot be {effort!r} with this model. Supported values: {rules.efforts}."
        require(effort in rules.efforts, message, "reasoning_effort", "unsupported_value")
    if rules.provider == "vllm" and body.get("chat_template_kwargs", {}).get("enable_thinking") is False:
        effort = "none"
    is_requested = effort != "none" if effort else rules.reasoning_policy != "opt-in"
    return effort, rules.reasoning_policy == "always" or (is_requested and rules.reasoning_policy != "never")


def _parse_sampling(body, rules, uses_reasoning):
    supports_temperature = rules.temperature == "yes" or (
        rules.temperature == "without-reasoning" and not uses_reasoning
    )
    for name in body.keys() & {"temperature", "top_p"}:
        is_default = name == "temperature" and body[name] == 1 and rules.provider in ("openai", "litellm")
        _check_supported(supports_temperature or is_default, name, body, rules)
    top_logprobs = body.get("top_logprobs")
    require(top_logprobs is None or body.get("logprobs"), "'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
    if not body.get("logprobs") or not _check_supported(
        rules.top_logprobs and not uses_reasoning, "logprobs", body, rules
    ):
        return None
    message = f"'top_logprobs' must be less than or equal to {rules.top_logprobs}."
    require(0 <= (top_logprobs or 0) <= rules.top_logprobs, message, "top_logprobs")
    return top_logprobs or 0


def _parse_prefill(body, rules):
    last_is_assistant = body["messages"][-1]["role"] == "assistant"
    require(not last_is_assistant or rules.prefill != "reject", "This model does not support assistant prefill.")
    if rules.prefill == "flag" and body.get("continue_final_message"):
        require(body.get("add_generation_prompt") is False, "continue_final_message needs add_generation_prompt off.")
        return last_is_assistant
    return last_is_assistant and rules.prefill == "support"


def _select_upstream(preferences, rules, request_index):
    if not rules.upstreams:
        return None
    pinned = preferences.get("only") or (preferences.get("allow_fallbacks") is False and preferences.get("order"))
    names = [name for slug, name in rules.upstreams if not pinned or slug in pinned or name in pinned]
    if not names:
        raise HttpError(404, "None of the allowed providers serves this model.")
    return names[request_index % len(names)]


def _parse_tools(body, rules):
    if "tools" not in body:
        require("tool_choice" not in body, "'tool_choice' needs 'tools'.", "tool_choice")
        return []
    require(rules.tools, "This model takes function tools only on /v1/responses.", "tools")
    require(body["tools"], "'tools' must not be empty.", "tools")
    for tool in body["tools"]:
        require(re.fullmatch(TOOL_NAME, tool["function"]["name"]), "Invalid tool name.", "tools")
    return [Block("tools", to_json(body["tools"]).decode(), True)]


def _parse_messages(messages, rules):
    blocks, pending_call_ids, is_strict = [], set(), rules.parameters is not None
    part_keys = {"type", "text", *rules.markers} if is_strict else None
    for message in messages:
        role, content, calls = message["role"], message.get("content"), message.get("tool_calls")
        require(role in MESSAGE_KEYS, "Unknown role.", "messages")
        validate_keys(message, MESSAGE_KEYS[role] if is_strict else None, "messages.")
        if role == "tool":
            require(
                message["tool_call_id"] in pending_call_ids, "A tool message must answer a preceding call.", "messages"
            )
            pending_call_ids.remove(message["tool_call_id"])
        else:
            require(not pending_call_ids, "Each tool call needs a tool message directly after it.", "messages")
        require(calls or (content is not None and content != []), "A message needs content.", "messages")
        require(calls != [], "'tool_calls' must not be empty.", "messages")
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content or ()
        start = len(blocks)
        for part in () if calls and not content else parts:
            validate_keys(part, part_keys, "messages.content.")
            text = part["text"]
            require(part["type"] == "text" and isinstance(text, str), "Expected a text part.", "messages")
            require(rules.empty_text or role == "tool" or text.strip(), "Text must not be empty.", "messages")
            is_marked = len(part) > 2 and (rules.marker_roles is None or role in rules.marker_roles)
            ttl = _parse_marker_ttl(part, rules) if is_marked else None
            blocks.append(Block(role, text, len(blocks) == start, ttl))
        for call in calls or ():
            require(call["id"] not in pending_call_ids, "Tool call ids must be unique.", "messages")
            pending_call_ids.add(call["id"])
            blocks.append(Block("call", _parse_tool_call(call, rules), len(blocks) == start))
    require(not pending_call_ids, "Each tool call needs a tool message directly after it.", "messages")
    return blocks


def _parse_tool_call(call, rules):
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    require(call["type"] == "function" and re.fullmatch(rules.tool_id, call["id"]), "Invalid tool call id.", "messages")
    require(re.fullmatch(TOOL_NAME, name), "Invalid tool name.", "messages")
    require(isinstance(arguments, str), "Tool arguments must be a string.", "messages")
    require(not rules.object_arguments or isinstance(from_json(arguments), dict), "Tool arguments must be an object.")
    return name + arguments


def _parse_marker_ttl(part, rules):
    for name in rules.markers:
        if marker := part.get(name):
            is_valid = (
                marker.get("mode") == "explicit" if name != "cache_control" else marker.get("type") == "ephemeral"
            )
            require(is_valid and marker.get("ttl") in (None, *MARKER_TTLS[name]), f"Invalid '{name}'.", name)
            return TTLS.get(marker.get("ttl"), rules.ttl)
    return None


def _apply_cache_options(blocks, body, rules):
    if rules.cache == "blocks":
        require(sum(block.ttl is not None for block in blocks) <= 4, "At most 4 blocks may have cache_control.")
    if rules.cache == "breakpoints":
        options = body.get("prompt_cache_options", {})
        validate_keys(options, {"mode", "ttl"}, "prompt_cache_options.")
        is_valid = options.get("mode") in (None, "implicit", "explicit") and options.get("ttl") in (None, "30m")
        require(is_valid, "Invalid 'prompt_cache_options'.", "prompt_cache_options")
        if options.get("mode") != "explicit":
            blocks[-1] = blocks[-1]._replace(ttl=rules.ttl)
