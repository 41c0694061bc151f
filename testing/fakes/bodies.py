"""Serializes a reply and its usage in each protocol's schema."""

from math import log

from .replies import tokenize

FINISH_REASONS = {"length": "length", "tool-call": "tool_calls", "content-filter": "content_filter"}
STOP_REASONS = {"end": "end_turn", "length": "max_tokens", "tool-call": "tool_use"}
TOOL_CALL = {"id": "call99999", "type": "function", "function": {"name": "search", "arguments": "{}"}}


def build_chat_completion(prompt, reply, usage, rules, fault):
    prompt_tokens, output_tokens = (
        usage.uncached + usage.read + usage.written,
        reply.text_tokens + reply.reasoning_tokens,
    )
    counts = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": prompt_tokens + output_tokens,
    }
    if rules.reports_cache:
        writes = {} if rules.cache == "automatic" else {"cache_write_tokens": usage.written}
        counts["prompt_tokens_details"] = {"cached_tokens": usage.read} | writes
        counts["completion_tokens_details"] = {"reasoning_tokens": reply.reasoning_tokens}
    choices = [_build_choice(index, text, prompt, reply, fault) for index, text in enumerate(reply.texts)]
    body = {"id": "chatcmpl-fake", "object": "chat.completion", "created": 0, "choices": choices, "usage": counts}
    if rules.provider == "openai":
        body["service_tier"] = "flex" if prompt.flex else "default"
    if rules.fingerprint:
        body["system_fingerprint"] = rules.fingerprint
    if rules.provider == "litellm" and rules.cache == "blocks":
        counts["cache_creation_input_tokens"] = counts["prompt_tokens_details"].pop("cache_write_tokens")
    if prompt.upstream:
        body["provider"] = prompt.upstream
        counts["cost"] = usage.compute_cost(output_tokens, rules.prices, prompt.flex)
    return body


def _build_choice(index, text, prompt, reply, fault):
    message = {"role": "assistant", "content": text, "refusal": None}
    if reply.stop == "refusal":
        message |= {"content": None, "refusal": "I can't help with that."}
    if reply.stop == "tool-call":
        message |= {"content": None, "tool_calls": [TOOL_CALL]}
    logprobs = None
    if prompt.top_logprobs is not None and text and fault != "null-logprobs":
        ranked = sorted(reply.probabilities.items(), key=lambda item: -item[1])[fault == "omit-token" :]
        top_logprobs = [
            _build_token_entry(token, probability)
            for token, probability in ranked[: prompt.top_logprobs]
            if probability
        ]
        first, *rest = tokenize(text)
        if fault == "omit-chosen-token":
            top_logprobs = [entry for entry in top_logprobs if entry["token"] != first]
        content = [_build_token_entry(first, reply.probabilities[first]) | {"top_logprobs": top_logprobs}]
        content += [
            _build_token_entry(token, 1) | {"top_logprobs": [_build_token_entry(token, 1)][: prompt.top_logprobs]}
            for token in rest
        ]
        if fault == "raw-tokens":
            for entry in (content[0], *top_logprobs):
                entry["token"] = entry["token"].replace(" ", "Ġ")
        logprobs = {"content": content, "refusal": None}
    if fault == "content-chunks":
        thinking = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}] * bool(reply.reasoning_tokens)
        message["content"] = [*thinking, {"type": "text", "text": text}]
    finish_reason = FINISH_REASONS.get(reply.stop, "stop")
    return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish_reason}


def _build_token_entry(token, probability):
    return {"token": token, "logprob": log(probability), "bytes": list(token.encode())}


def build_message(prompt, reply, usage, rules, fault):
    content = [{"type": "thinking", "thinking": "", "signature": "fake"}] if reply.reasoning_tokens else []
    content += [{"type": "text", "text": text} for text in reply.texts if text]
    if reply.stop == "tool-call":
        content.append({"type": "tool_use", "id": TOOL_CALL["id"], "name": "search", "input": {}})
    counts = {
        "input_tokens": usage.uncached,
        "cache_read_input_tokens": usage.read,
        "cache_creation_input_tokens": usage.written,
        "cache_creation": {
            "ephemeral_5m_input_tokens": usage.written - usage.written_1h,
            "ephemeral_1h_input_tokens": usage.written_1h,
        },
        "output_tokens": reply.text_tokens + reply.reasoning_tokens,
        "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
    }
    body = {"id": "msg_fake", "type": "message", "role": "assistant", "content": content, "usage": counts}
    return body | {"stop_reason": STOP_REASONS.get(reply.stop, "refusal"), "stop_sequence": None}
