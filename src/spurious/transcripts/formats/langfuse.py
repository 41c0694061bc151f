"""Langfuse's traces and observations, from its exports, its API or a trace's download button."""

from collections.abc import Iterator, Set

from spurious.transcripts.formats.calls import Call, decode_request, make_call, make_trace_format
from spurious.transcripts.formats.exchanges import holds_messages
from spurious.transcripts.formats.format import Json, as_object, as_objects, get_first_value, omit_keys, require_objects

# CSV headers are read in lower case.
_TRACE_ID_KEYS = ("traceId", "trace_id", "traceid")
_SESSION_ID_KEYS = ("sessionId", "session_id", "sessionid")
_OBSERVATION_TYPES = (
    *("generation", "span", "event", "agent", "tool"),
    *("chain", "retriever", "evaluator", "embedding", "guardrail"),
)
_TRACE_KEYS = {"observations", "htmlPath", "bookmarked"}


def _find_calls(record: Json) -> Iterator[Call]:
    if "input" not in record and "data" in record:
        for item in require_objects(record["data"]):
            yield from _find_calls(item)
        return
    trace = as_object(record.get("trace")) or record
    observations = as_objects(record.get("observations")) or as_objects(trace.get("observations"))
    if _is_observation(record):
        observations, trace = [record], {}
    calls = [
        _make_call(observation, trace)
        for observation in observations
        if str(observation.get("type")).upper() == "GENERATION"
    ]
    # A trace's own input and output are the application's, so they are read only if no model call is.
    yield from calls or ([_make_call(trace, {})] if trace else [])


def _make_call(row: Json, trace: Json) -> Call:
    session_id = get_first_value(row, _SESSION_ID_KEYS) or get_first_value(trace, _SESSION_ID_KEYS)
    return make_call(
        row.get("input"),
        row.get("output"),
        id=row.get("id"),
        session_id=session_id,
        trace_id=get_first_value(row, _TRACE_ID_KEYS) or trace.get("id"),
        fields=omit_keys(row, ("input", "output")) | {"trace": omit_keys(trace, ("input", "output"))},
    )


def _is_observation(record: Json) -> bool:
    return str(record.get("type")).lower() in _OBSERVATION_TYPES and not record.keys().isdisjoint(_TRACE_ID_KEYS)


def _matches_keys(keys: Set[str]) -> bool:
    is_row = {"input", "output"} <= keys and ({"id", "name"} <= keys or not keys.isdisjoint(_TRACE_ID_KEYS))
    return is_row or keys in ({"trace", "observations"}, {"data", "meta"})


def _matches_record(record: Json) -> bool:
    if "input" not in record and "data" in record:
        return any({"id", "input", "output"} <= item.keys() for item in as_objects(record["data"])[:1])
    return (
        _is_observation(record) or not _TRACE_KEYS.isdisjoint(record) or holds_messages(decode_request(record["input"]))
    )


LANGFUSE = make_trace_format("Langfuse", _matches_keys, _find_calls, priority=180, matches_record=_matches_record)
