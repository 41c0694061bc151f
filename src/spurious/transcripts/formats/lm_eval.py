"""Samples logged by lm-evaluation-harness."""

from spurious.transcripts.formats.exchanges import parse_request
from spurious.transcripts.formats.format import Format, Json, ParsedConversation, omit_keys
from spurious.transcripts.limits import ParseError
from spurious.transcripts.transcript import Message, get_first_prompt


def _parse_record(record: Json) -> ParsedConversation:
    arguments, reply = record["arguments"], record["resps"][0][0]
    if not isinstance(reply, str):
        raise ParseError("the sample is from a log-likelihood task, which has scores and no reply")
    request = arguments["gen_args_0"]["arg_0"] if isinstance(arguments, dict) else arguments[0][0]
    # For a chat API, the request is a one-item list with the messages as JSON text.
    prompt = parse_request(request[0] if isinstance(request, list) and len(request) == 1 else request)
    task = (record.get("doc_id"), get_first_prompt(prompt))
    return ParsedConversation(
        [*prompt, Message("assistant", reply)], task=task, fields=omit_keys(record, ["arguments"])
    )


LM_EVAL = Format("lm-evaluation-harness", lambda keys: {"arguments", "resps"} <= keys, _parse_record, priority=90)
