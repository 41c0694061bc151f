"""The Responses API, as a validated translation to and from Chat Completions."""

from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming

from .errors import require, validate_keys

PARAMETERS = frozenset(ResponseCreateParamsNonStreaming.__annotations__)
SHARED_PARAMETERS = {"model", "temperature", "top_p", "service_tier", "prompt_cache_key", "prompt_cache_options"}
ITEM_KEYS = {
    "message": {"type", "role", "content"},
    "function_call": {"type", "call_id", "name", "arguments"},
    "function_call_output": {"type", "call_id", "output"},
}
INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}


def convert_request(body, rules):
    validate_keys(body, rules.parameters and PARAMETERS)
    require(body.get("max_output_tokens", 16) >= 16, "'max_output_tokens' must be at least 16.", "max_output_tokens")
    chat_body = {name: body[name] for name in SHARED_PARAMETERS & body.keys()}
    chat_body |= {"messages": _convert_items(body["input"]), "max_completion_tokens": body.get("max_output_tokens")}
    if "reasoning" in body:
        chat_body["reasoning_effort"] = body["reasoning"]["effort"]
    if "message.output_text.logprobs" in body.get("include", ()):
        chat_body |= {"logprobs": True, "top_logprobs": body.get("top_logprobs")}
    return chat_body


def _convert_items(items):
    messages = []
    for item in items:
        kind = item.get("type", "message")
        validate_keys(item, ITEM_KEYS[kind], "input.")
        if kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        elif kind == "function_call":
            if messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        else:
            content = item["content"]
            if isinstance(content, list):
                part_type = "output_text" if item["role"] == "assistant" else "input_text"
                require(all(part["type"] == part_type for part in content), f"Expected {part_type}.", "input")
                content = [part | {"type": "text"} for part in content]
            messages.append({"role": item["role"], "content": content})
    return messages


def convert_completion(completion):
    choice, counts = completion["choices"][0], completion["usage"]
    message, reason = choice["message"], INCOMPLETE_REASONS.get(choice["finish_reason"])
    has_reasoning, calls = counts["completion_tokens_details"]["reasoning_tokens"], message.get("tool_calls", ())
    output = [{"type": "reasoning", "id": "rs", "summary": []}] if has_reasoning else []
    output += [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls]
    if message["content"] or message["refusal"]:
        logprobs = (choice["logprobs"] or {}).get("content", [])
        text = {"type": "output_text", "text": message["content"], "annotations": [], "logprobs": logprobs}
        part = {"type": "refusal", "refusal": message["refusal"]} if message["refusal"] else text
        output.append({"type": "message", "id": "msg", "role": "assistant", "status": "completed", "content": [part]})
    usage = {name.replace("prompt", "input").replace("completion", "output"): value for name, value in counts.items()}
    body = {"id": "resp_fake", "object": "response", "created_at": 0, "error": None, "output": output, "usage": usage}
    return body | {
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "service_tier": completion.get("service_tier"),
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }
