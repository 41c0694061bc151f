"""promptfoo's results: the JSON output file, or one result per line."""

import re
from collections.abc import Set

from spurious.transcripts.formats.calls import decode_json, parse_logged_response
from spurious.transcripts.formats.exchanges import append_response, parse_request
from spurious.transcripts.formats.format import (
    Format,
    Json,
    ParsedConversation,
    as_object,
    as_objects,
    as_string,
    require_objects,
)
from spurious.transcripts.formats.messages import parse_content, parse_turns
from spurious.transcripts.limits import ParseError
from spurious.transcripts.transcript import Message

_FIELD_KEYS = ("provider", "success", "score", "namedScores", "testIdx", "promptIdx", "cost", "latencyMs")
_SIGNED_THINKING = re.compile(r"Thinking: (.*?)\nSignature: \S*(?:\n\n|\Z)", re.DOTALL)
_THINKING = re.compile(r"Thinking: ((?:(?!\n\n).)*+)\n\n(?!.*\n\n)", re.DOTALL)  # if there is one blank line
_TOOL_CALL = re.compile(r'(?:\A|\n\n)(\{"type":"tool_use",.*)(?=\n\n|\Z)')


def _split_results(record: Json) -> list[Json]:
    if "results" not in record:
        return [record]
    results = record["results"]
    return require_objects(results["results"] if isinstance(results, dict) else results)


def _parse_result(result: Json) -> ParsedConversation:
    response = as_object(result.get("response"))
    if response.get("error") or (output := response.get("output")) is None:
        raise ParseError("the provider returned no output")
    # A simulated user or a multi-turn attack records its whole conversation.
    metadata = as_object(result.get("metadata")) | as_object(response.get("metadata"))
    if turns := as_objects(metadata.get("messages")):
        messages = parse_turns(turns)
    else:
        reply = _parse_output_text(output) if isinstance(output, str) else parse_logged_response(output)
        messages = append_response(parse_request(_get_prompt(result, response, metadata)), reply)
    fields = {key: result.get(key) for key in _FIELD_KEYS}
    fields["metadata"] = as_object(result.get("testCase")).get("metadata")
    return ParsedConversation(messages, result.get("id"), fields=fields)


def _parse_output_text(output: str) -> list[Message]:
    """Undo promptfoo's rendering, which joins reasoning, text and Anthropic's tool calls with blank lines."""
    parts: list[object] = []
    if output.startswith("Thinking: "):
        if not (match := _SIGNED_THINKING.match(output) or _THINKING.match(output)):
            raise ParseError("the output does not delimit its reasoning: set showThinking to false")
        parts, output = [{"type": "thinking", "thinking": match[1]}], output[match.end() :]
    for index, text in enumerate(_TOOL_CALL.split(output)):
        parts.append(decode_json(text) if index % 2 else text)
    return parse_content("assistant", parts[0] if parts == [output] else parts)


def _get_prompt(result: Json, response: Json, metadata: Json) -> object:
    """Return the prompt that was sent, which a provider or an attack may have changed."""
    prompt = response.get("prompt") or metadata.get("redteamFinalPrompt") or result["prompt"]["raw"]
    if as_string(prompt).lstrip().startswith("- role:"):
        import yaml

        try:
            return yaml.safe_load(prompt)
        except yaml.YAMLError:
            raise ParseError("the prompt is not valid YAML") from None
    return prompt


def _matches_keys(keys: Set[str]) -> bool:
    is_file = "results" in keys and ("evalId" in keys or "shareableUrl" in keys or {"timestamp", "stats"} <= keys)
    return is_file or {"prompt", "promptIdx", "testIdx"} <= keys


PROMPTFOO = Format("promptfoo", _matches_keys, _parse_result, priority=175, split_record=_split_results)
