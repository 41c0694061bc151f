"""Logged calls to OpenAI's Responses API and to Gemini's `generateContent`, and Gemini's tuning and batch files."""

from collections.abc import Iterator, Set

from spurious.transcripts.formats.calls import Call, find_session_id, make_call, make_trace_format
from spurious.transcripts.formats.format import Json, as_object, get_first_value, omit_keys

_REQUEST_KEYS = ("request", "body")
_TEXT_KEYS = (*_REQUEST_KEYS, "response", "input", "output", "instructions", "contents", "systemInstruction")


def _get_request(record: Json) -> Json:
    return as_object(get_first_value(record, _REQUEST_KEYS)) or record


def _get_response(record: Json) -> Json:
    response = as_object(record.get("response"))
    return as_object(response.get("body")) or response or record


def _find_calls(record: Json) -> Iterator[Call]:
    request = _get_request(record)
    response: object = _get_response(record)
    if response is record and record.keys().isdisjoint(("output", "candidates")):
        response = record.get("response") or record.get("text")
    yield make_call(
        request,
        response,
        id=get_first_value(record, ("id", "custom_id", "key")) or as_object(response).get("id"),
        session_id=find_session_id(record),
        fields=omit_keys(record, _TEXT_KEYS) | {"model": request.get("model")},
    )


def _is_responses_call(record: Json) -> bool:
    request, response = _get_request(record), _get_response(record)
    return "input" in request and (response.get("object") == "response" or "previous_response_id" in request)


def _matches_responses_keys(keys: Set[str]) -> bool:
    has_request = "input" in keys or not keys.isdisjoint(_REQUEST_KEYS)
    return has_request and not keys.isdisjoint(("response", "object", "previous_response_id"))


def _is_gemini_call(record: Json) -> bool:
    contents = _get_request(record).get("contents")
    return isinstance(contents, list) or (contents is not None and "candidates" in _get_response(record))


RESPONSES = make_trace_format(
    "Responses calls", _matches_responses_keys, _find_calls, priority=16, matches_record=_is_responses_call
)
GEMINI = make_trace_format(
    "Gemini contents",
    lambda keys: not keys.isdisjoint(("contents", *_REQUEST_KEYS)),
    _find_calls,
    priority=15,
    matches_record=_is_gemini_call,
)
