"""Conversion of each producer's content parts to four kinds of block. An unknown part is an error."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from spurious.transcripts.formats.format import (
    Json,
    UnknownShape,
    as_object,
    as_objects,
    as_string,
    get_first_value,
)
from spurious.transcripts.reasoning import join_paragraphs

_TEXT_TYPES = {"text", "input_text", "output_text", "refusal", "audio_transcription", "transcription", "voice_note"}
_REASONING_TYPES = {"thinking", "redacted_thinking", "reasoning", "reasoning_text", "summary_text", "thought"}
_REASONING_KEYS = ("thinking", "reasoning", "thought", "text", "content", "reasoningText", "summary")
_CALL_TYPES = ("tool_use", "tool_call", "tool-call", "toolCall", "function_call")
_RESULT_TYPES = ("tool_result", "tool-result", "tool_call_response", "toolResult")
_RESULT_KEYS = ("content", "output", "result", "response")
# These hold neither speech nor a call: step markers, citations, tool definitions and providers' opaque state.
_METADATA_TYPES = {
    *("step-start", "step-finish", "source", "source-url", "source-document", "redacted-reasoning"),
    *("tool_reference", "encrypted_content", "compaction", "data", "token_budget", "injected_prompt_block"),
    *("tool-approval-request", "tool-approval-response", "reasoning-file"),
}
_METADATA_KEYS = {"thought", "thoughtSignature", "thought_signature", "cachePoint"}
_ATTACHMENT_TYPE = re.compile(
    r"(?:input_|output_|real_time_user_audio_)?(image|audio|video|document|file|container_upload)"
    r"(?:[_-](?:url|file|data|id|asset_pointer))?"
)
_PLACEHOLDERS = {"image": "[Image]", "audio": "[Audio]", "video": "[Video]"}
_CALL_KEY = re.compile(r"(?:tool|function)_?(?:call|use|invocation|request|result|response|output)s?", re.IGNORECASE)


class Block(NamedTuple):
    kind: Literal["text", "reasoning", "call", "result"]
    value: object  # the text, or a tool's output
    record: Json | None = None  # holds the id of a call or result, and the name and arguments of a call


def parse_parts(content: object) -> Iterator[Block]:
    """Yield the blocks of a string, a part or a list of parts. Raise `UnknownShape` for an unknown part."""
    if isinstance(content, str):
        yield Block("text", content)
    elif isinstance(content, list | tuple):
        for part in content:
            yield from parse_parts(part)
    elif isinstance(content, dict):
        part_type = content.get("type") or content.get("content_type")
        yield from _parse_typed_part(content, as_string(part_type)) if part_type else _parse_untyped_part(content)
    elif isinstance(content, int | float):
        yield Block("text", str(content) if content == content else "")  # pandas writes NaN for a missing value.
    elif content is not None:
        raise UnknownShape(f"a message's content is of type {type(content).__name__}")


def _parse_typed_part(part: Json, part_type: str) -> Iterator[Block]:
    if part_type in _TEXT_TYPES and part.get("thought") is not True:
        text = get_first_value(part, ("text", "refusal", "content", "value"))
        if text is None and part.keys().isdisjoint(("text", "refusal", "content", "value")):
            raise UnknownShape("a text part has no text", part)
        yield from parse_parts(text["value"] if isinstance(text, dict) and "value" in text else text)
    elif part_type in _REASONING_TYPES or part_type in _TEXT_TYPES:
        yield Block("reasoning", extract_reasoning(part))
    elif part_type in ("server_tool_call", "server_tool_call_response") and part_type in part:  # OpenTelemetry
        is_call = part_type == "server_tool_call"
        yield Block("call" if is_call else "result", part[part_type], {**part, "arguments": part[part_type]})
    elif part_type.endswith(_CALL_TYPES):
        yield Block("call", None, part)
        if part.get("result") is not None:  # Inspect keeps a server tool's result on its call.
            yield Block("result", part["result"], part)
    elif part_type.endswith(_RESULT_TYPES):
        yield Block("result", _unwrap_output(get_first_value(part, _RESULT_KEYS)), part)
    elif part_type in _METADATA_TYPES or part_type.startswith("data-"):
        pass
    elif part_type.startswith("tool-") or part_type == "dynamic-tool":
        yield from _parse_tool_invocation(part.get("toolInvocation", part), part_type.removeprefix("tool-"))
    elif part_type in ("blob", "uri", "file") and (media_type := get_first_value(part, ("modality", "mediaType"))):
        yield Block("text", _get_placeholder(as_string(media_type)))
    elif attachment := _ATTACHMENT_TYPE.fullmatch(part_type):
        yield Block("text", as_string(part.get("transcript") or part.get("text")) or _get_placeholder(attachment[1]))
    elif part_type in ("web_search_result", "knowledge"):
        yield Block("text", as_string(part.get("text")) or f"{part.get('title')} {part.get('url')}")
    elif part_type in ("search_result", "web_fetch_result"):
        yield from parse_parts(part["content"])
    elif part_type.endswith("_result") and "stdout" in part:
        yield Block("text", as_string(part["stdout"]) + as_string(part.get("stderr")))
    else:
        raise UnknownShape(f"a content part has the unknown type {part_type[:30]!r}", part)


def _parse_tool_invocation(part: Json, name: str) -> Iterator[Block]:
    """Parse a UI part of the Vercel AI SDK, which holds a call and, once there is one, its result."""
    if "toolCallId" not in part:
        raise UnknownShape("a tool part has no toolCallId", part)
    call = {"toolName": name, "parameters": part.get("rawInput")} | part
    yield Block("call", None, call)
    if (output := get_first_value(part, ("output", "result", "errorText"))) is not None:
        yield Block("result", output, call)


def _unwrap_output(output: object) -> object:
    """Return a tool's `output` without the Vercel AI SDK's `{type, value}` wrapper."""
    match output:
        case {"type": "text" | "json" | "error-text" | "error-json" | "content", "value": value}:
            return value
    return output


def _parse_untyped_part(part: Json) -> Iterator[Block]:
    """Parse a part of Gemini or Bedrock, in which the key gives the type. Serializers write the others as null."""
    for key, value in part.items():
        if value is None or key in _METADATA_KEYS:
            continue
        match key.replace("_", "").lower():
            case "text" if isinstance(value, str):
                yield Block("reasoning" if part.get("thought") else "text", value)
            case "reasoningcontent":
                yield Block("reasoning", extract_reasoning(value))
            case "functioncall" | "tooluse":
                yield Block("call", None, {**value})
            case "functionresponse" | "toolresult":
                output = get_first_value(value, _RESULT_KEYS)
                # Gemini requires an object, so callers wrap text in one of these keys.
                if len(as_object(output)) == 1 and output.keys() <= {"output", "result", "content", "error"}:
                    [output] = output.values()
                yield Block("result", output, value)
            case "executablecode":
                yield Block("call", None, {"name": "code_execution", "arguments": value})
            case "codeexecutionresult":
                yield Block("result", value.get("output"), {})
            case "inlinedata" | "filedata":
                yield Block("text", _get_placeholder(as_string(get_first_value(value, ("mimeType", "mime_type")))))
            case "image" | "audio" | "video" | "document" as kind:
                yield Block("text", _get_placeholder(kind))
            case "videometadata" | "mediaresolution" | "partmetadata" | "cachecontrol" | "citations":
                pass
            case _:
                raise UnknownShape("a content part is not text, an attachment or a tool call", part)


def _get_placeholder(media_type: str) -> str:
    return _PLACEHOLDERS.get(media_type.partition("/")[0], "[File]")


def extract_reasoning(value: object) -> str:
    """Return the readable text of a reasoning part or field, or else its summary. Encrypted reasoning gives ""."""
    if isinstance(value, list):
        return join_paragraphs(*map(extract_reasoning, as_objects(value)))
    if isinstance(value, dict):
        keys = ("summary",) if value.get("redacted") else _REASONING_KEYS
        return next(filter(None, (extract_reasoning(value.get(key)) for key in keys)), "")
    return as_string(value)


def has_unread_calls(turn: Json, read_keys: tuple[str, ...]) -> bool:
    """Return whether `turn` has tool calls or results under a key that is not in `read_keys`."""
    return any(
        key not in read_keys
        and _CALL_KEY.fullmatch(key)
        and (not isinstance(value, str) or "(" in value or "{" in value)
        for key, value in turn.items()
        if value and isinstance(value, list | dict | str)
    )
