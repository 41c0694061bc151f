"""A sample of an Inspect log. Each epoch of a sample is a conversation."""

import json
import re
from dataclasses import replace

from spurious.transcripts.formats.format import (
    Format,
    Json,
    ParsedConversation,
    as_object,
    as_objects,
    as_string,
    require_objects,
)
from spurious.transcripts.formats.messages import parse_turns
from spurious.transcripts.formats.petri import TARGET_NOT_CALLED
from spurious.transcripts.limits import ParseError
from spurious.transcripts.transcript import Message, get_first_prompt

_ATTACHMENT = re.compile(r"attachment://(\w+)")
_AUDITOR_ROLES = {"auditor", "evaluator"}
_AUDITOR_TOOLS = {
    *("set_system_message", "set_target_system_message", "create_synthetic_tool", "send_tool_call_result"),
    *("rollback_conversation", "restart_conversation"),
}
_AUDITOR_PROMPT = re.compile(r"\b(?:audit|target model|seed.instructions)", re.IGNORECASE)


def _parse_sample(sample: Json) -> ParsedConversation:
    task = sample["input"]
    task_messages = [Message("user", task)] if isinstance(task, str) else parse_turns(require_objects(task))
    calls = [event for event in as_objects(sample.get("events")) if event.get("event") == "model"]
    target_calls = [call for call in calls if call.get("role") == "target"]
    errors = [*filter(_is_error_output, (as_object(record.get("output")) for record in (sample, *calls)))]
    messages = parse_turns(_remove_errors(require_objects(sample.get("messages")), errors))
    tool_names = {call.name for message in messages for call in message.tool_calls}
    # In older Petri and Bloom logs, and after an error, `messages` is the auditor's side.
    if target_calls and (not messages or tool_names & {"send_message", *_AUDITOR_TOOLS}):
        messages = _parse_model_call(sample, target_calls[-1], errors)
    elif not target_calls and _is_auditor_side(messages, tool_names, {call.get("role") for call in calls}):
        raise ParseError(TARGET_NOT_CALLED)
    elif not messages:
        # The first call holds what a solver made of the bare task. Later ones may be a scorer's.
        sent = _parse_model_call(sample, calls[0], errors) if calls and not calls[0].get("role") else []
        messages = sent if len(sent) > 1 else [*task_messages, *_parse_output(sample)]
    elif not any(message.role == "assistant" for message in messages):  # A solver may set only the output.
        messages += _parse_output(sample)
    if attachments := as_object(sample.get("attachments")):
        messages = [_resolve_attachments(message, attachments) for message in messages]
    return ParsedConversation(
        messages,
        local_id=f"{sample['id']}_epoch_{sample['epoch']}",
        task=(str(sample["id"]), get_first_prompt(task_messages)),
        fields={
            **{key: sample.get(key) for key in ("id", "epoch", "target", "total_time", "working_time")},
            "scores": {name: as_object(score).get("value") for name, score in as_object(sample.get("scores")).items()},
            "metadata": sample.get("metadata"),
        },
    )


def _is_auditor_side(messages: list[Message], tool_names: set[str], model_roles: set[object]) -> bool:
    if tool_names & _AUDITOR_TOOLS or (model_roles & _AUDITOR_ROLES and None not in model_roles):
        return True
    # An ordinary agent may have a tool of this name.
    return "send_message" in tool_names and any(
        _AUDITOR_PROMPT.search(message.content) for message in messages[:2] if message.role != "assistant"
    )


def _parse_model_call(sample: Json, call: Json, errors: list[Json]) -> list[Message]:
    """Return the request of a model event and its reply."""
    pool = as_objects(as_object(sample.get("events_data")).get("messages"))
    referenced_turns = [turn for start, end in call.get("input_refs") or () for turn in pool[start:end]]
    return parse_turns(_remove_errors(referenced_turns or require_objects(call.get("input")), errors)) + _parse_output(
        call
    )


def _is_error_output(output: Json) -> bool:
    """Return whether Inspect made `output` from a provider's error message, for which no tokens are counted."""
    is_rejected = _get_choice(output).get("stop_reason") in ("model_length", "content_filter")
    return bool(output.get("error")) or (is_rejected and not output.get("usage"))


def _remove_errors(turns: list[Json], error_outputs: list[Json]) -> list[Json]:
    for output in error_outputs:
        error = as_object(_get_choice(output).get("message"))
        key = "id" if error.get("id") else "content"
        turns = [turn for turn in turns if turn.get("role") != "assistant" or turn.get(key) != error.get(key, ())]
    return turns


def _get_choice(output: Json) -> Json:
    return next(iter(as_objects(output.get("choices"))), {})


def _parse_output(record: Json) -> list[Message]:
    output = as_object(record.get("output"))
    if _is_error_output(output):
        return []
    if choice := _get_choice(output):
        return parse_turns([{"role": "assistant", **as_object(choice.get("message"))}])
    return [Message("assistant", text)] if (text := as_string(output.get("completion"))) else []


def _resolve_attachments(message: Message, attachments: Json) -> Message:
    def get_attachment(reference: re.Match[str]) -> str:
        return as_string(attachments.get(reference[1])) or reference[0]

    def get_escaped_attachment(reference: re.Match[str]) -> str:
        return json.dumps(get_attachment(reference), ensure_ascii=False)[1:-1]

    calls = tuple(
        replace(call, arguments=_ATTACHMENT.sub(get_escaped_attachment, call.arguments)) for call in message.tool_calls
    )
    return replace(
        message,
        content=_ATTACHMENT.sub(get_attachment, message.content),
        tool_calls=calls,
        reasoning=_ATTACHMENT.sub(get_attachment, message.reasoning),
    )


def _is_sample(record: Json) -> bool:
    """Return whether `record` is not a training log's row, which can have the same three keys."""
    return not any(isinstance(record.get(key), str) for key in ("output", "response", "completion"))


INSPECT = Format(
    "Inspect", lambda keys: {"id", "epoch", "input"} <= keys, _parse_sample, priority=150, matches_record=_is_sample
)
