"""OpenTelemetry's spans and events for model calls, as OTLP, Jaeger's JSON or the output of a console exporter."""

from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from typing import Any

from spurious.transcripts.formats.calls import (
    Call,
    decode_json,
    decode_request,
    decode_response,
    make_call,
    make_trace_format,
)
from spurious.transcripts.formats.cells import decode_turn_parts
from spurious.transcripts.formats.format import (
    Json,
    as_object,
    as_objects,
    as_string,
    get_first_value,
    require_objects,
)

_OTLP_KEYS = ("resourceSpans", "resourceLogs", "batches")  # Grafana Tempo writes the last.
_GROUP_KEYS = (*_OTLP_KEYS, "scopeSpans", "scopeLogs", "instrumentationLibrarySpans", "data")
_CHAT_OPERATIONS = ("chat", "generate_content", "text_completion")
_SESSION_KEYS = ("gen_ai.conversation.id", "session.id", "gcp.vertex.agent.session_id")
_FIELD_KEYS = ("gen_ai.request.model", "gen_ai.provider.name", "gen_ai.system", "gen_ai.agent.name", *_SESSION_KEYS)
_MESSAGE_EVENTS = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
# The attributes of a request and of its response: the current conventions, Vercel's, Google ADK's and the first.
_BODY_KEYS = {
    "gen_ai.input.messages": "gen_ai.output.messages",
    "ai.prompt.messages": "ai.response",
    "gcp.vertex.agent.llm_request": "gcp.vertex.agent.llm_response",
    "gen_ai.prompt": "gen_ai.completion",
}
# OpenLLMetry and OpenInference write each field of each message as an attribute.
_FLATTENED_KEYS = {"gen_ai.prompt": "gen_ai.completion", "llm.input_messages": "llm.output_messages"}
_WRAPPER_NAMES = ("message", "message_content", "tool_call")


@dataclass
class _Span:
    trace_id: object = None
    attributes: Json = field(default_factory=dict)
    events: list[tuple[bool, Json]] = field(default_factory=list)  # whether each is the response, and its turn


def _find_calls(record: Json) -> Iterator[Call]:
    spans: defaultdict[object, _Span] = defaultdict(_Span)
    for item in _iter_items(record):
        context = as_object(item.get("context")) or item
        span = spans[get_first_value(context, ("spanId", "spanID", "span_id")) or None]
        span.trace_id = get_first_value(context, ("traceId", "traceID", "trace_id"))
        for event in [item, *as_objects(item.get("events"))]:
            attributes = _decode_attributes(get_first_value(event, ("attributes", "tags")))
            name = get_first_value(event, ("eventName", "event_name", "name")) or attributes.get("event.name")
            if name in _MESSAGE_EVENTS or name == "gen_ai.choice":
                span.events.append(_convert_event(name, as_object(_decode_value(event.get("body"))) or attributes))
            elif event is not item or "body" not in event or as_string(name).startswith("gen_ai."):
                span.attributes |= attributes
    calls = [(span.trace_id, call) for span_id, span in spans.items() if (call := _make_call(span_id, span))]
    # Nested spans describe one call, and often only one of them has its messages.
    logged_trace_ids = {trace_id for trace_id, call in calls if call.request or call.response}
    return (call for trace_id, call in calls if call.request or call.response or trace_id not in logged_trace_ids)


def _iter_items(record: Json) -> Iterator[Json]:
    """Yield the spans and log records of `record`."""
    if "attributes" in record:
        yield record
    for key in _GROUP_KEYS:
        for group in require_objects(record.get(key)):
            yield from _iter_items(group)
    yield from require_objects(get_first_value(record, ("spans", "logRecords")))


def _decode_attributes(attributes: object) -> Json:
    if isinstance(attributes, list):
        return {pair["key"]: _decode_value(pair.get("value")) for pair in attributes}
    return as_object(attributes)


def _decode_value(value: Any) -> Any:
    """Return the JSON value of OTLP's `AnyValue`, or else `value`."""
    if not isinstance(value, dict) or len(value) != 1:
        return value
    [(kind, item)] = value.items()
    if kind == "kvlistValue":
        return _decode_attributes(item.get("values", []))
    if kind == "arrayValue":
        return list(map(_decode_value, item.get("values", ())))
    return int(item) if kind == "intValue" else item if kind.endswith("Value") else value


def _make_call(span_id: object, span: _Span) -> Call | None:
    attributes, operation = span.attributes, span.attributes.get("gen_ai.operation.name")
    if operation in ("invoke_agent", "invoke_workflow", "execute_tool", "embeddings"):
        return None
    request, response = _find_bodies(attributes)
    links = {}
    if not request and any(_has_content(turn) for _, turn in span.events):
        request = [turn for is_response, turn in span.events if not is_response]
        response = next((turn for is_response, turn in span.events if is_response), None)
        # An exporter's batch can end between a request and its response.
        links = {"link_id" if request else "previous_link_id": span_id}
    elif not (request or span.events or operation in _CHAT_OPERATIONS):
        return None
    system = attributes.get("gen_ai.system_instructions")
    return make_call(
        request,
        response,
        id=span_id,
        system=decode_json(system) if as_string(system).startswith("[{") else system,
        session_id=get_first_value(attributes, _SESSION_KEYS),
        trace_id=span.trace_id,
        fields={key: attributes.get(key) for key in _FIELD_KEYS},
        **links,
    )


def _find_bodies(attributes: Json) -> tuple[object, object]:
    for request_key, response_key in _BODY_KEYS.items():
        if (request := attributes.get(request_key)) in (None, "", "{}"):
            continue
        if response_key == "ai.response":
            text = get_first_value(attributes, ("ai.response.text", "ai.response.object"))
            calls = decode_json(attributes.get("ai.response.toolCalls"))
            return request, {"role": "assistant", "content": text, "tool_calls": calls} if text or calls else None
        response = decode_response(attributes.get(response_key))
        return request, response[:1] if isinstance(response, list) else response  # Each item is one choice.
    for request_key, response_key in _FLATTENED_KEYS.items():
        if request := _unflatten_messages(attributes, request_key, "user"):
            # An index counts choices, or else the blocks or items of one reply.
            outputs = _unflatten_messages(attributes, response_key, "assistant")
            are_choices = all(turn["role"] == "assistant" and turn["content"] for turn in outputs)
            return request, outputs[:1] if are_choices else outputs
    return None, None


def _unflatten_messages(attributes: Json, prefix: str, default_role: str) -> list[Json]:
    root: Json = {}
    for key, value in attributes.items():
        if key.startswith(f"{prefix}."):
            *path, name = (name for name in key[len(prefix) + 1 :].split(".") if name not in _WRAPPER_NAMES)
            node = root
            for step in path:
                node = node.setdefault("parts" if step == "contents" else step, {})
            node[name] = value
    turns = as_objects(_restore_lists({index: turn for index, turn in root.items() if index.isdigit()}))
    return [{"role": default_role, "content": None} | decode_turn_parts(turn) for turn in turns]


def _restore_lists(node: object) -> object:
    if not isinstance(node, dict):
        return node
    if node and all(map(str.isdigit, node)):
        return [_restore_lists(node[index]) for index in sorted(node, key=int)]
    return {name: _restore_lists(child) for name, child in node.items()}


def _convert_event(name: str, body: Json) -> tuple[bool, Json]:
    """Convert an event of the conventions before version 1.37, which have one for each message."""
    turn = as_object(body.get("message")) or body
    content = get_first_value(turn, ("content", "message"))
    if as_string(content).startswith('[{"'):  # Span events hold parts as JSON text.
        content = decode_request(content)
    role = _MESSAGE_EVENTS.get(name, "assistant")
    turn = {"role": role, "content": content, "tool_calls": turn.get("tool_calls"), "tool_call_id": turn.get("id")}
    return name == "gen_ai.choice", {**turn, **content} if "parts" in as_object(content) else turn


def _has_content(turn: Json) -> bool:
    """Return whether `turn` was logged with content capture on. Without it, a call has a name and no arguments."""
    calls = as_objects(turn["tool_calls"])
    return turn["content"] not in (None, "<elided>") or any("arguments" in call.get("function", ()) for call in calls)


def _matches_keys(keys: Set[str]) -> bool:
    is_span = "attributes" in keys and not keys.isdisjoint(("context", "spanId", "span_id"))
    return is_span or not keys.isdisjoint((*_OTLP_KEYS, "data", "spans"))


def _matches_record(record: Json) -> bool:
    """Return whether `record` is telemetry, since other files have `data`, `spans` or `batches` too."""
    match record:
        case {"resourceSpans": _} | {"resourceLogs": _} | {"batches": [{"resource": _}, *_]}:
            return True
        case {"data": [{"traceID": _}, *_]} | {"traceID": _, "spans": _}:
            return True
        case {"context": {"span_id": _}} | {"spanId": _} | {"span_id": _}:
            return isinstance(record.get("attributes"), dict | list) and record.keys().isdisjoint(("messages", "input"))
    return False


OPENTELEMETRY = make_trace_format(
    "OpenTelemetry", _matches_keys, _find_calls, priority=178, matches_record=_matches_record
)
