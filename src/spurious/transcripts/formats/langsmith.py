"""LangSmith's runs, from its SDK or a bulk export, and a saved list of LangChain's messages."""

from collections.abc import Iterator

from spurious.transcripts.formats.calls import Call, decode_json, find_session_id, make_call, make_trace_format
from spurious.transcripts.formats.exchanges import holds_messages
from spurious.transcripts.formats.format import (
    Format,
    Json,
    ParsedConversation,
    as_object,
    as_objects,
    omit_keys,
    require_objects,
)
from spurious.transcripts.formats.langchain_messages import unwrap_message
from spurious.transcripts.formats.messages import parse_turns


def _find_calls(run: Json) -> Iterator[Call]:
    if "runs" in run:  # a page of the API
        yield from (call for item in require_objects(run["runs"]) for call in _find_calls(item))
        return
    if child_calls := [call for child in as_objects(run.get("child_runs")) for call in _find_calls(child)]:
        yield from child_calls
        return
    is_model_call = run.get("run_type") == "llm"
    if not is_model_call and run.get("parent_run_id"):
        return
    inputs, outputs = (as_object(decode_json(run.get(key))) for key in ("inputs", "outputs"))
    # A call is logged as a batch of one.
    match inputs:
        case {"messages": [[str(), _], *_] as pairs}:  # LangGraph's short form
            request: object = [{"role": role, "content": content} for role, content in pairs]
        case {"messages": [list() as request]} | {"prompts": [request]}:
            pass
        case _:
            request = inputs.get("prompt", inputs)
    match outputs:
        case {"generations": [[dict() as generation, *_]] | [dict() as generation, *_]}:
            response = generation.get("message") or generation["text"]
        case _:
            response = outputs
    # The root run of a graph has the conversation, which is all that an export of root runs holds.
    if is_model_call or holds_messages(request):
        metadata = as_object(decode_json(run.get("extra"))).get("metadata")
        yield make_call(
            request,
            response,
            id=run.get("id") and str(run["id"]),
            session_id=find_session_id(metadata),  # A run's own `session_id` is its project.
            trace_id=run.get("trace_id"),
            fields=omit_keys(run, ("inputs", "outputs", "extra", "serialized")) | {"metadata": metadata},
        )


LANGSMITH = make_trace_format(
    "LangSmith", lambda keys: {"run_type", "inputs"} <= keys or {"runs", "cursors"} <= keys, _find_calls, priority=185
)
LANGCHAIN = Format(
    "LangChain",
    lambda keys: "type" in keys and not keys.isdisjoint(("data", "kwargs", "additional_kwargs")),
    lambda turns: ParsedConversation(parse_turns(turns)),
    priority=20,
    get_session_id=find_session_id,
    matches_record=lambda turn: unwrap_message(turn) is not turn,
)
