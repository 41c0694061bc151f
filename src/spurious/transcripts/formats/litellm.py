"""LiteLLM's standard logging payload, which its storage callbacks write, and its proxy's spend logs."""

from collections.abc import Iterator, Set

from spurious.transcripts.formats.calls import Call, decode_json, make_call, make_trace_format
from spurious.transcripts.formats.format import Json, as_object, get_first_value
from spurious.transcripts.limits import ParseError

_CHAT_CALL_TYPES = ("completion", "responses", "messages", "generate_content", "generate_content_stream")
_FIELD_KEYS = ("model", "model_group", "call_type", "status", "end_user", "team_id", "session_id", "startTime")
_REDACTED = "redacted-by-litellm"


def _find_calls(record: Json) -> Iterator[Call]:
    if record["call_type"] and not record["call_type"].endswith(_CHAT_CALL_TYPES):
        return
    # The spend logs keep the request apart, and have an empty `messages`.
    if (request := record.get("messages")) in (None, "", "{}", {}):
        body = as_object(decode_json(record.get("proxy_server_request")))
        request = as_object(body.get("body")) or body
    turns = request.get("messages") if isinstance(request, dict) else request
    # Redaction replaces the whole list of messages with one.
    if (as_object(turns[-1]).get("content") if turns and isinstance(turns, list) else turns) == _REDACTED:
        raise ParseError("LiteLLM redacted the messages: unset turn_off_message_logging")
    response = record.get("response")
    yield make_call(
        request,
        None if response == "{}" or record.get("status") == "failure" else response,
        id=get_first_value(record, ("id", "request_id")),
        system=as_object(record.get("model_parameters")).get("system"),
        session_id=get_first_value(record, ("session_id", "trace_id")),
        fields={key: record[key] for key in _FIELD_KEYS if key in record},
    )


def _matches_keys(keys: Set[str]) -> bool:
    return {"call_type", "response"} <= keys and not keys.isdisjoint(("messages", "proxy_server_request"))


LITELLM = make_trace_format("LiteLLM", _matches_keys, _find_calls, priority=190)
