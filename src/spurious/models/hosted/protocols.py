"""Request serialization and response parsing for Chat Completions, Responses and Anthropic's Messages."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from spurious.models.hosted.families import ModelFamily
from spurious.models.hosted.logprobs import parse_top_logprobs
from spurious.models.hosted.providers import JsonObject
from spurious.models.hosted.request_options import RequestOptions
from spurious.models.protocol import AttemptFailed, Missing, Reading, Usage
from spurious.transcripts.transcript import Message

_CACHE_MARKERS: dict[str, JsonObject] = {
    "breakpoint": {"prompt_cache_breakpoint": {"mode": "explicit"}},
    "cache_control": {"cache_control": {"type": "ephemeral"}},
}
_EMPTY_RESULT = "(no output)"


@dataclass(frozen=True)
class ApiProtocol:
    """A wire format."""

    path: str
    # The last value of the result must be the message list: `HostedModel` appends each question to its JSON text.
    serialize_transcript: Callable[[Sequence[Message], RequestOptions, ModelFamily], JsonObject]
    parse_response: Callable[[JsonObject], tuple[Reading, Usage]]
    text_type: str = "text"

    def serialize_question(self, question: str, prefill: str, options: RequestOptions) -> list[JsonObject]:
        message: JsonObject = {"role": "user", "content": question}
        if options.question_prefix:
            # OpenAI's marker is known to work in a user message only, and a transcript may have none near its end.
            marker = _CACHE_MARKERS["breakpoint"] if options.markers else {}
            message["content"] = [
                {"type": self.text_type, "text": options.question_prefix, **marker},
                {"type": self.text_type, "text": question},
            ]
        item_type = {"type": "message"} if options.responses_api else {}
        return [message, {"role": "assistant", "content": prefill, **item_type}] if options.lead_in else [message]


def _build_openai_fields(options: RequestOptions) -> JsonObject:
    fields: JsonObject = {}
    if options.explicit_cache:
        fields["prompt_cache_options"] = {"mode": "explicit"}  # Otherwise each call pays to cache its question.
    if options.top_logprobs:
        fields["top_logprobs"] = options.top_logprobs
    if options.lead_in:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    return fields


def _serialize_chat_transcript(history: Sequence[Message], options: RequestOptions, family: ModelFamily) -> JsonObject:
    messages = [message.to_openai() for message in history]
    for message in messages:
        message["content"] = message["content"] or (None if "tool_calls" in message else _EMPTY_RESULT)
    if options.markers and family.cache_marker and not options.question_prefix:
        marked = messages[-1:]
        if family.cache_marker == "breakpoint":
            marked += [message for message in messages[:-1] if message["role"] == "user"][-1:]
        for message in marked:
            message["content"] = [{"type": "text", "text": message["content"], **_CACHE_MARKERS[family.cache_marker]}]
    return _build_openai_fields(options) | ({"logprobs": True} if options.top_logprobs else {}) | {"messages": messages}


def _parse_chat_response(payload: JsonObject) -> tuple[Reading, Usage]:
    choice = payload["choices"][0]
    message, finish_reason = choice["message"], choice.get("finish_reason")
    if finish_reason == "error":
        raise AttemptFailed("passing", 'The provider failed during generation (finish_reason is "error").')
    content = message.get("content") or ""
    chunks = content if isinstance(content, list) else [{"type": "text", "text": content}]
    has_reasoning = any(map(message.get, ("reasoning_content", "reasoning"))) or any(
        chunk["type"] in ("thinking", "reasoning") for chunk in chunks
    )
    usage = _parse_openai_usage(payload, "prompt", "completion", has_reasoning)
    response = _build_openai_reading(
        [*chunks, {"type": "refusal", "refusal": message.get("refusal")}],
        parse_top_logprobs((choice.get("logprobs") or {}).get("content")),
        "tool_calls" if message.get("tool_calls") else finish_reason,
        usage,
    )
    return response, usage


def _serialize_responses_transcript(
    history: Sequence[Message], options: RequestOptions, family: ModelFamily
) -> JsonObject:
    items: list[JsonObject] = []
    for message in history:
        if message.role == "tool":
            output = message.content or _EMPTY_RESULT
            items.append({"type": "function_call_output", "call_id": message.tool_call_id, "output": output})
        elif message.content:
            items.append({"type": "message", "role": message.role, "content": message.content})
        items += [
            {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}
            for call in message.tool_calls
        ]
    include = {"include": ["message.output_text.logprobs"]} if options.top_logprobs else {}
    return _build_openai_fields(options) | include | {"store": False, "input": items}


def _parse_responses_response(payload: JsonObject) -> tuple[Reading, Usage]:
    item_types = {item["type"] for item in payload["output"]}
    chunks = [chunk for item in payload["output"] if item["type"] == "message" for chunk in item["content"]]
    incomplete_reason = (payload.get("incomplete_details") or {}).get("reason")
    if payload.get("status") in ("failed", "cancelled", "queued", "in_progress"):
        raise AttemptFailed("passing", f'The provider did not complete the response (status is "{payload["status"]}").')
    # An empty reasoning item can accompany a response that did not reason.
    has_reasoning = any(item["type"] == "reasoning" and item.get("content") for item in payload["output"])
    usage = _parse_openai_usage(payload, "input", "output", has_reasoning)
    finish_reason = "length" if incomplete_reason == "max_output_tokens" else incomplete_reason
    top_logprobs = parse_top_logprobs(chunks[0].get("logprobs") if chunks else None)
    finish_reason = "tool_calls" if "function_call" in item_types else finish_reason
    return _build_openai_reading(chunks, top_logprobs, finish_reason, usage), usage


def _build_openai_reading(
    chunks: list[JsonObject], top_logprobs: tuple[tuple[str, float], ...], finish_reason: str | None, usage: Usage
) -> Reading:
    text = "".join(chunk["text"] or "" for chunk in chunks if chunk["type"] in ("text", "output_text"))
    refusal = "".join(chunk.get("refusal") or "" for chunk in chunks)
    missing: Missing | None = None
    if refusal or finish_reason == "content_filter":
        missing = "refusal"
    elif finish_reason == "tool_calls":
        missing = "tool_call"
    elif not (text.strip() or (top_logprobs and not usage.reasoning_tokens)):
        missing = "reasoning" if finish_reason == "length" else "empty"
    return Reading(refusal or text, top_logprobs, missing=missing)


def _parse_openai_usage(payload: JsonObject, input_name: str, output_name: str, has_reasoning: bool) -> Usage:
    """Parse the usage of either OpenAI protocol. `dollars` is the cost that the server reports, if any."""
    counts = payload.get("usage") or {}
    cache_counts = counts.get(f"{input_name}_tokens_details") or {}
    prompt_tokens, output_tokens = counts.get(f"{input_name}_tokens") or 0, counts.get(f"{output_name}_tokens") or 0
    # Gemini includes reasoning tokens in `total_tokens` only.
    unlisted_tokens = max(0, (counts.get("total_tokens") or 0) - prompt_tokens - output_tokens)
    reasoning_tokens = (counts.get(f"{output_name}_tokens_details") or {}).get("reasoning_tokens") or unlisted_tokens
    cost_usd = counts.get("cost") if isinstance(counts.get("cost"), int | float) else None
    if cost_usd is not None and counts.get("is_byok"):  # OpenRouter's own cost is then only its fee.
        cost_usd += (counts.get("cost_details") or {}).get("upstream_inference_cost") or 0
    return Usage(
        prompt_tokens=prompt_tokens,
        cached_tokens=cache_counts.get("cached_tokens") or (payload.get("timings") or {}).get("cache_n") or 0,
        # LiteLLM reports Claude's writes under Anthropic's name.
        written_tokens=cache_counts.get("cache_write_tokens") or counts.get("cache_creation_input_tokens") or 0,
        output_tokens=output_tokens + unlisted_tokens,
        reasoning_tokens=reasoning_tokens or (max(1, output_tokens) if has_reasoning else 0),
        dollars=cost_usd,
        served_by=" via ".join(filter(None, [payload.get("model"), payload.get("provider")])),
    )


def _serialize_messages_transcript(
    history: Sequence[Message], options: RequestOptions, family: ModelFamily
) -> JsonObject:
    system_prompts = [message.content for message in history if message.role == "system"]
    dialogue = [message for message in history if message.role != "system"]
    turns = [
        ("assistant" if is_assistant else "user", [block for message in turn for block in _build_blocks(message)])
        for is_assistant, turn in groupby(dialogue, key=lambda message: message.role == "assistant")
    ]
    if options.markers and turns:
        turns[-1][1][-1].update(_CACHE_MARKERS["cache_control"])
    messages = [{"role": role, "content": blocks} for role, blocks in turns]
    return ({"system": system_prompts[0]} if system_prompts else {}) | {"messages": messages}


def _build_blocks(message: Message) -> list[JsonObject]:
    if message.role == "tool":
        content = {"content": message.content} if message.content.strip() else {}
        return [{"type": "tool_result", "tool_use_id": message.tool_call_id, **content}]
    text_blocks: list[JsonObject] = [{"type": "text", "text": message.content}] if message.content.strip() else []
    return text_blocks + [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments)}
        for call in message.tool_calls
    ]


def _parse_messages_response(payload: JsonObject) -> tuple[Reading, Usage]:
    counts, blocks, stop_reason = payload.get("usage") or {}, payload["content"], payload.get("stop_reason")
    cached_tokens = counts.get("cache_read_input_tokens") or 0
    written_tokens = counts.get("cache_creation_input_tokens") or 0
    block_types, output_tokens = {block["type"] for block in blocks}, counts.get("output_tokens") or 0
    usage = Usage(
        prompt_tokens=(counts.get("input_tokens") or 0) + cached_tokens + written_tokens,
        cached_tokens=cached_tokens,
        written_tokens=written_tokens,
        output_tokens=output_tokens,
        reasoning_tokens=max(1, output_tokens) if block_types & {"thinking", "redacted_thinking"} else 0,
        dollars=None,
        served_by=payload.get("model") or "",
    )
    if stop_reason == "model_context_window_exceeded":
        raise AttemptFailed("rejected", "The transcript fills the model's context window. Lower --max-tokens.")
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    missing: Missing | None = None
    if stop_reason == "refusal":
        missing = "refusal"
    elif "tool_use" in block_types:
        missing = "tool_call"
    elif not text.strip():
        missing = "reasoning" if stop_reason == "max_tokens" else "empty"
    return Reading(text, missing=missing), usage


PROTOCOLS = {
    "chat": ApiProtocol("/chat/completions", _serialize_chat_transcript, _parse_chat_response),
    "responses": ApiProtocol("/responses", _serialize_responses_transcript, _parse_responses_response, "input_text"),
    "messages": ApiProtocol("/v1/messages", _serialize_messages_transcript, _parse_messages_response),
}
