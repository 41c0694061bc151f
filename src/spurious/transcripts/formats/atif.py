"""Harbor's Agent Trajectory Interchange Format: calls and their results are stored in the agent's step."""

from spurious.transcripts.formats.format import (
    SUBAGENT_LOG,
    DeliberateSkip,
    Format,
    Json,
    ParsedConversation,
    UnknownShape,
    as_object,
    as_objects,
    as_string,
    make_agent_conversation,
    require_objects,
)
from spurious.transcripts.formats.messages import extract_text, parse_tool_call, parse_tool_result
from spurious.transcripts.transcript import Message


def _parse_record(record: Json) -> ParsedConversation:
    if "-summarization-" in as_string(as_object(record.get("agent")).get("name")):
        raise DeliberateSkip(SUBAGENT_LOG)
    messages: list[Message] = []
    for step in require_objects(record["steps"]):
        source, text = step.get("source"), extract_text(step.get("message"))
        if as_object(step.get("extra")).get("is_sidechain"):
            continue
        if source == "agent":
            messages += _parse_agent_step(step, text)
        elif source == "user":
            messages.append(Message("user", text))
        elif source == "system" and not messages:  # Later system steps are not shown to the model.
            messages.append(Message("system", text))
        elif source != "system":
            raise UnknownShape("a step's source is not agent, user or system", step)
    return make_agent_conversation(messages, record)


def _parse_agent_step(step: Json, text: str) -> list[Message]:
    calls = tuple(map(parse_tool_call, require_objects(step.get("tool_calls"))))
    messages = [Message("assistant", text, calls, reasoning=as_string(step.get("reasoning_content")))]
    for result in as_objects(as_object(step.get("observation")).get("results")):
        if calls:
            messages.append(parse_tool_result({"id": result.get("source_call_id")}, result.get("content")))
        elif output := extract_text(result.get("content")):  # An agent without tools is shown output as a user message.
            messages.append(Message("user", output))
    return messages


ATIF = Format("ATIF", lambda keys: {"schema_version", "steps"} <= keys, _parse_record, priority=130)
