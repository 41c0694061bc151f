"""The forms in which chat templates accept messages, and a test of whether a template preserves one."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, product
from typing import Any, Literal, get_args

from jinja2 import TemplateError

from spurious.transcripts.tools import convert_tools_to_text, merge_turns
from spurious.transcripts.transcript import Message, ToolCall

Turn = dict[str, Any]
Renderer = Callable[[list[Turn]], str]
# In order of preference: several calls in a message, one call in a message, one call and no text, or no native calls.
ToolLayout = Literal["parallel", "sequential", "sequential_without_text", "text"]
# A JSON object, an object whose values are all strings, or JSON text.
ArgumentEncoding = Literal["object", "flat_object", "string"]

TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError)

_USER, _ASSISTANT = Message("user", "text"), Message("assistant", "text")
_PROBE_CALLS = (
    ToolCall("call00001", "tool1", '{"key": "value1"}'),
    ToolCall("call00002", "tool2", '{"outer": {"key": "value2"}}'),
)
_TOOL_PROBE = (
    _USER,
    Message("assistant", "", _PROBE_CALLS),
    *(Message("tool", "text", tool_call_id=call.id) for call in _PROBE_CALLS),
    _ASSISTANT,
    _USER,
)


@dataclass(frozen=True)
class MessageFormat:
    has_typed_parts: bool = False  # content is [{"type": "text", "text": ...}]
    has_system_role: bool = True
    tool_layout: ToolLayout = "text"
    argument_encoding: ArgumentEncoding = "object"
    has_null_content: bool = False  # a tool call with no text has content None

    def build_turns(self, messages: Sequence[Message]) -> list[Turn]:
        """Convert `messages` for `apply_chat_template`. The last one is the question, and is never merged."""
        *history, question = messages
        if not self.has_system_role:
            history = merge_turns([replace(m, role="user") if m.role == "system" else m for m in history])
        if self.tool_layout == "text":
            history = convert_tools_to_text(history)
        elif self.tool_layout != "parallel":
            history = list(_serialize_calls(history, separate_text=self.tool_layout == "sequential_without_text"))
        return [self._build_turn(message) for message in (*history, question)]

    def render_losslessly(self, render: Renderer, messages: Sequence[Message]) -> str | None:
        """Render a marker in place of each message's text. Return None if the template fails or omits a marker."""
        markers = [f"@{index}@" * bool(message.content) for index, message in enumerate(messages)]
        try:
            text = render(self.build_turns([replace(m, content=c) for m, c in zip(messages, markers, strict=True)]))
        except TEMPLATE_ERRORS:
            return None
        is_repr = "'text': '@" in text or '"text": "@' in text  # typed parts that were printed as a list
        return text if not is_repr and all(marker in text for marker in markers) else None

    def _build_turn(self, message: Message) -> Turn:
        turn = message.to_openai()
        if self.has_typed_parts:
            turn["content"] = [{"type": "text", "text": message.content}]
        if self.has_null_content and message.tool_calls and not message.content:
            turn["content"] = None
        for call in turn.get("tool_calls", ()):
            call["function"]["arguments"] = self._encode_arguments(call["function"]["arguments"])
        return turn

    def _encode_arguments(self, text: str) -> Any:
        if self.argument_encoding == "string":
            return text
        arguments = json.loads(text)
        if self.argument_encoding == "object":
            return arguments
        return {
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, value in dict(arguments).items()
        }


def detect_formats(render: Renderer) -> list[MessageFormat]:
    """Return the formats to try for each transcript, most native first. Empty if the template drops plain chat."""
    candidates = (MessageFormat(has_typed_parts) for has_typed_parts in (False, True))
    base = next((c for c in candidates if c.render_losslessly(render, [_USER, _ASSISTANT, _USER])), None)
    if base is None:
        return []
    without_system = replace(base, has_system_role=False)
    if not base.render_losslessly(render, [Message("system", "text"), _USER, _ASSISTANT, _USER]):
        base = without_system
    formats: list[MessageFormat] = []
    for tool_layout in get_args(ToolLayout)[:-1]:
        variants = (
            replace(base, tool_layout=tool_layout, argument_encoding=encoding, has_null_content=has_null_content)
            for has_null_content, encoding in product((False, True), get_args(ArgumentEncoding))
        )
        formats += islice(filter(partial(_supports_tools, render), variants), 1)
    return [*formats, base, without_system]


def _supports_tools(render: Renderer, message_format: MessageFormat) -> bool:
    text = message_format.render_losslessly(render, _TOOL_PROBE) or ""
    is_garbled = "{'key'" in text or '\\"key\\"' in text  # a Python repr, or JSON that was encoded twice
    return not is_garbled and all(part in text for part in ("tool1", "value1", "tool2", "value2"))


def _serialize_calls(messages: Sequence[Message], separate_text: bool) -> Iterator[Message]:
    """Give each tool call its own message, followed by its result."""
    results = {message.tool_call_id: message for message in messages if message.role == "tool"}
    call_ids = {call.id for message in messages for call in message.tool_calls}
    for message in messages:
        if not message.tool_calls:
            if message.tool_call_id not in call_ids:
                yield message
            continue
        if separate_text and message.content:
            yield replace(message, tool_calls=())
        for index, call in enumerate(message.tool_calls):
            yield Message("assistant", "" if index or separate_text else message.content, (call,))
            if call.id in results:
                yield results[call.id]
