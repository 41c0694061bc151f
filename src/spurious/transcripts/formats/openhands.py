"""OpenHands events: the actions and observations of version 0, and the events of its SDK."""

from collections.abc import Set

from spurious.transcripts.formats.format import (
    Format,
    Json,
    ParsedConversation,
    UnknownShape,
    as_object,
    as_objects,
    as_string,
    get_first_value,
    get_no_session_id,
    make_agent_conversation,
    omit_keys,
)
from spurious.transcripts.formats.messages import (
    append_tool_call,
    append_turn,
    extract_text,
    make_reasoning_messages,
    parse_tool_call,
    parse_tool_result,
)
from spurious.transcripts.transcript import Message

_INTERNAL_ACTIONS = ("null", "change_agent_state", "recall", "condensation", "condensation_request")


def _parse_events(events: list[Json]) -> ParsedConversation:
    messages: list[Message] = []
    call_ids: set[str] = set()
    for event in events:
        if "kind" in event:
            _append_sdk_event(messages, event)
        elif "action" in event:
            _append_action(messages, event, call_ids)
        elif str(event.get("cause")) in call_ids and event.get("observation") not in ("null", "agent_state_changed"):
            messages.append(parse_tool_result({"id": event["cause"]}, event.get("content")))
        elif "observation" not in event:
            raise UnknownShape("an event is neither an action nor an observation", event)
    return ParsedConversation(messages)


def _append_action(messages: list[Message], event: Json, call_ids: set[str]) -> None:
    action, arguments, is_user = event["action"], as_object(event.get("args")), event.get("source") == "user"
    if action == "message" and event.get("source") == "environment":
        return
    if action in ("message", "system"):
        images = [{"type": "image"}] if arguments.get("image_urls") else []
        text = extract_text([arguments.get("content") or event.get("message"), *images])
        messages.append(Message("system" if action == "system" else "user" if is_user else "assistant", text))
    elif action == "finish":
        final_text = get_first_value(arguments, ("final_thought", "thought")) or event.get("message")
        messages.append(Message("assistant", extract_text(final_text)))
    elif event.get("source") == "agent" and action not in _INTERNAL_ACTIONS:
        if thought := as_string(arguments.get("thought")):
            messages.append(Message("assistant", thought))
        call_ids.add(str(event.get("id")))
        append_tool_call(messages, parse_tool_call({**_get_original_call(event, arguments), "id": event.get("id")}))


def _get_original_call(event: Json, arguments: Json) -> Json:
    """Return the call as the model generated it, if logged. `arguments` also has the runtime's settings."""
    metadata = as_object(event.get("tool_call_metadata"))
    for choice in as_objects(as_object(metadata.get("model_response")).get("choices")):
        for call in as_objects(as_object(choice.get("message")).get("tool_calls")):
            if call.get("id") == metadata.get("tool_call_id"):
                return call
    call_arguments = {key: value for key, value in arguments.items() if key != "thought"}
    return {"name": metadata.get("function_name") or event["action"], "arguments": call_arguments}


def _append_sdk_event(messages: list[Message], event: Json) -> None:
    event_type, action = event["kind"], as_object(event.get("action"))
    if event_type == "SystemPromptEvent":
        messages.append(Message("system", extract_text(event.get("system_prompt"))))
    elif event_type == "MessageEvent" and event.get("source") != "environment":
        append_turn(messages, as_object(event.get("llm_message")))
    elif event_type == "ActionEvent" and event.get("tool_name") == "finish":
        messages.append(Message("assistant", extract_text([event.get("thought"), action.get("message")])))
    elif event_type == "ActionEvent":
        messages += make_reasoning_messages(event.get("reasoning_content") or event.get("thinking_blocks"))
        if thought := extract_text(event.get("thought")):
            messages.append(Message("assistant", thought))
        append_tool_call(messages, parse_tool_call(as_object(event.get("tool_call"))))
    elif event.get("tool_call_id") and event.get("tool_name") != "finish":
        output = as_object(event.get("observation")).get("content") or get_first_value(
            event, ("error", "rejection_reason")
        )
        messages.append(parse_tool_result(event, output))


def _parse_run(record: Json) -> ParsedConversation:
    """Parse a line of an evaluation's output.jsonl. Early versions store (action, observation) pairs."""
    events = [event for step in record["history"] or () for event in as_objects(step) or as_objects([step])]
    return make_agent_conversation(_parse_events(events).messages, omit_keys(record, ["instruction"]))


def _is_event(keys: Set[str]) -> bool:
    return "source" in keys and not keys.isdisjoint(("action", "observation", "kind"))


OPENHANDS = Format("OpenHands", _is_event, _parse_events, get_session_id=get_no_session_id, priority=30)
OPENHANDS_RUN = Format("OpenHands", lambda keys: {"history", "instance_id"} <= keys, _parse_run, priority=100)
