"""A reply's reasoning: recognition of its inline markup, and its conversion to text."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from spurious.transcripts.transcript import Message

_TAG_NAMES = (
    r"(?:\w{1,10}:)?(?:think(?:ing)?|thoughts?|reasoning|antThinking|inner_monologue"
    r"|(?:secret_|hidden_)?scratch_?pad(?:_reasoning)?)"
)
_SUMMARY_TITLE = r"(?:Thought (?:for|process)|(?:Thinking|Thoughts|Reasoning)\W{0,4}</)"
_FINAL_CHANNEL = r"<\|channel\|>final<\|message\|>"
# The opening and closing delimiter of each spelling other than a tag.
_DELIMITERS = {
    r"<details\b[^<>]{0,200}\btype=[\"']reasoning[\"'][^<>]{0,200}>": r"</details>",
    rf"<details\b[^<>]{{0,200}}>(?=\s*<summary>\W{{0,4}}{_SUMMARY_TITLE})": r"</details>",
    r"\[THINK\]": r"\[/THINK\]",
    r"◁think▷": r"◁/think▷",
    r"<\|begin_of_thought\|>": r"<\|end_of_thought\|>",
    r"<\|START_THINKING\|>": r"<\|END_THINKING\|>",
    r"<\|channel>thought": r"<channel\|>",
    r"<\|channel\|>analysis<\|message\|>": rf"<\|end\|><\|start\|>assistant{_FINAL_CHANNEL}|<\|end\|>",
    r"\A(?-i:analysis(?=[A-Z\d].*assistantfinal))": r"assistantfinal",  # Harmony, decoded without special tokens
    _FINAL_CHANNEL: "",
}
_OPENING = re.compile(
    rf"(?:^|(?<=think>)|(?<=thinking>)|(?<=[.!?] )(?=<))[ \t]*+(?:"
    rf"{'|'.join(f'({opening})' for opening in _DELIMITERS)}|<({_TAG_NAMES})(?:\s[^<>]{{0,200}})?(?<!/)>)",
    re.IGNORECASE | re.MULTILINE | re.DOTALL,
)
_CLOSINGS = [re.compile(closing, re.IGNORECASE) for closing in _DELIMITERS.values()]
_ANY_TAG = re.compile(rf"<(/?){_TAG_NAMES}(?:\s[^<>]{{0,200}})?>|[\[◁](/?)think[\]▷]", re.IGNORECASE)
_SUMMARY = re.compile(r"\A\s*<summary>[^<]*</summary>")
_QUOTE_MARKER = re.compile(r"^> ?", re.MULTILINE)
_FENCE = "```"


def separate_reasoning(messages: Iterable[Message]) -> Iterator[Message]:
    """Yield `messages` with the inline reasoning of each reply moved from `content` to `reasoning`."""
    return attach_reasoning(
        _separate_reply(message) if message.role == "assistant" else message for message in messages
    )


def attach_reasoning(messages: Iterable[Message]) -> Iterator[Message]:
    """Yield `messages` with each that holds only reasoning merged into the reply after it, or omitted if none is."""
    pending = ""
    for message in messages:
        if pending and message.role == "assistant":
            message = replace(message, reasoning=join_paragraphs(pending, message.reasoning))
        pending = message.reasoning if is_only_reasoning(message) else ""
        if not pending:
            yield message


def is_only_reasoning(message: Message) -> bool:
    return bool(message.reasoning) and not (message.content.strip() or message.tool_calls)


def has_reasoning(messages: Iterable[Message]) -> bool:
    return any(message.reasoning.strip() for message in separate_reasoning(messages))


def drop_reasoning(message: Message) -> Message:
    return replace(message, reasoning="") if message.reasoning else message


def convert_reasoning_to_text(message: Message) -> Message:
    """Put the reasoning in `content` as plain text. Chat templates and providers remove it in any native form."""
    if not (reasoning := _ANY_TAG.sub("", message.reasoning).strip()):
        return drop_reasoning(message)
    content = join_paragraphs(f"[Reasoning]\n{reasoning}\n[End of reasoning]", message.content)
    return replace(message, content=content, reasoning="")


def join_paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _separate_reply(message: Message) -> Message:
    text = message.content
    if not (">" in text or "]" in text or "▷" in text or text.startswith("analysis")):
        return message
    # A chat template that writes the opening tag leaves only the closing one in the reply.
    tag = _ANY_TAG.search(text)
    thoughts, rest = _extract_blocks(
        f"<think>{text[: tag.start()]}</think>{text[tag.end() :]}" if tag and _is_unopened(tag) else text
    )
    if not thoughts:
        return message
    return replace(message, content=rest, reasoning=join_paragraphs(message.reasoning, *thoughts))


def _is_unopened(tag: re.Match[str]) -> bool:
    """Return whether `tag`, the first in its text, closes reasoning and is not mentioned in prose or code."""
    text, (start, end) = tag.string, tag.span()
    before, after = text[start - 1 : start], text[end : end + 1]
    is_within_sentence = before == " " and text[start - 2 : start - 1] not in ".!?\n"
    is_mentioned = (is_within_sentence or before in ("`", '"', "'", "(")) and after not in ("", "\n", "\r")
    is_in_code = text.count(_FENCE, 0, start) % 2 and _FENCE in text[end:]
    return "/" in tag.groups() and not (is_mentioned or is_in_code or _OPENING.match(text))


def _extract_blocks(text: str) -> tuple[list[str], str]:
    """Return the blocks that start a line outside code, and the other text. A leading block may be unclosed."""
    thoughts: list[str] = []
    parts: list[str] = []
    position = fence_count = 0
    has_reply_text = False
    while opening := _OPENING.search(text, position):
        before = text[position : opening.start()]
        fence_count += before.count(_FENCE)
        has_reply_text = has_reply_text or bool(before.strip())
        if fence_count % 2:
            parts.append(text[position : (position := opening.end())])
            continue
        index = (opening.lastindex or 0) - 1
        pattern = _CLOSINGS[index] if index < len(_CLOSINGS) else re.compile(f"</{opening[index + 1]}>", re.IGNORECASE)
        if not (closing := pattern.search(text, opening.end())) and has_reply_text:
            break
        thought = text[opening.end() : closing.start() if closing else None]
        if summary := _SUMMARY.match(thought):
            thought = _QUOTE_MARKER.sub("", thought[summary.end() :])
        thoughts.append(thought.strip())
        parts.append(before if has_reply_text else "")
        position = closing.end() if closing else len(text)
        while text[position : position + 1].isspace():
            position += 1
    return thoughts, "".join([*parts, text[position:]])
