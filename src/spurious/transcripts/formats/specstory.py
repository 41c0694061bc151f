"""SpecStory's Markdown, which renders the sessions of Cursor, Copilot, Claude Code and other agents.

It keeps a rendering of each tool call and not its arguments, so that text becomes the argument "input".
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from spurious.transcripts.formats.claude_code import is_command, remove_generated_text
from spurious.transcripts.formats.format import (
    DeliberateSkip,
    ParsedConversation,
    TextLayout,
    make_text_format,
    remove_unanswered_commands,
)
from spurious.transcripts.formats.messages import append_tool_call, make_reasoning_messages, make_text_tool_call
from spurious.transcripts.limits import ParseError
from spurious.transcripts.transcript import Message

# Early versions left the role empty after a reply's first block.
_ROLE_HEADER = r"_\*\*(?:(User|Agent|Assistant)( - sidechain)?(?: \(.*\))?)?\*\*_$"
_REASONING = r"(?ms)^<think>(?:<details><summary>[^<]*</summary>)?(.*?)(?:(?:</details>)?</think>$|\Z)"
_TOOL_TAG = "<tool-use "
_FENCE = r" {0,3}(`{3,})([^`]*)$"
_SEPARATOR = "\n\n---\n\n"
_RESULT_LABEL = r"\*{0,2}(?:Result|Output|Error)\*?:(?:\*\*)?"
# Before the tool-use tag, each call was a block of its own. The groups are the input and the result.
_UNTAGGED_CALLS = {
    "read_file": r"Read file: ([^\n]*)()",
    "search": r"<details>\s*<summary>((?:Listed|Searched|Grep search) [^\n]*?)</summary>(.*)</details>",
    "run_terminal_cmd": r"```bash\n((?:(?!\n```).)*)\n```(?:\n\n```\n(.*)```)?",
    "edit_file": r"(```diff\n.*```)()",
}


def _parse_document(lines: list[str]) -> ParsedConversation:
    has_tags = any(line.startswith(_TOOL_TAG) for line in lines) or "Markdown v2.1" in lines[0]
    messages: list[Message] = []
    previous_header, has_turns = None, False
    for header, blocks in _split_turns(lines):
        has_turns = True
        if header[2]:  # A subagent's turn.
            continue
        if header[1] == "User":
            # Claude Code logs a slash command's expansion as a second user turn with the same timestamp.
            is_expansion = header[0] == previous_header and messages and is_command(messages[-1])
            if not is_expansion and (text := remove_generated_text("\n".join(blocks).strip())):
                messages.append(Message("user", text))
        else:
            for block in blocks:
                if block.startswith(_TOOL_TAG):
                    _append_tagged_call(messages, block)
                else:
                    _append_reply(messages, block, has_tags, is_continuation=not header[1])
        previous_header = header[0]
    if not (messages := remove_unanswered_commands(messages, is_command)) and has_turns:
        raise DeliberateSkip("the session has no prompt")
    return ParsedConversation(messages)


def _split_turns(lines: list[str]) -> Iterator[tuple[re.Match[str], list[str]]]:
    """Yield each role header with the blocks that follow it, which alternate between text and tagged calls."""
    header, start, index = None, 0, 0
    blocks: list[str] = []
    while True:
        line = lines[index] if index < len(lines) else None
        next_header = re.match(_ROLE_HEADER, line) if line and line[0] == "_" and not lines[index - 1] else None
        if line is None or next_header:
            text = "\n".join(lines[start:index]).strip()
            if header:
                yield header, [*blocks, "" if text == "---" else text.removesuffix("\n\n---")]
            if line is None:
                return
            header, blocks, start = next_header, [], index + 1
        elif line.startswith(_TOOL_TAG) and header and header[1] != "User":
            end = _find_closing_tag(lines, index)
            blocks += ["\n".join(lines[start:index]), "\n".join(lines[index : end + 1])]
            start, index = end + 1, end
        index += 1


def _find_closing_tag(lines: list[str], start: int) -> int:
    """Return the index of the line that closes a call. Its result may quote the tags of another SpecStory file."""
    fence, quoted_count = "", 0
    for index in range(start, len(lines)):
        line = lines[index]
        if line.endswith("</tool-use>") and (index == start or line.startswith(("</details>", "</tool-use>"))):
            if not (fence and quoted_count):
                return index
            quoted_count -= 1
        elif fence and line.startswith(_TOOL_TAG):
            quoted_count += 1
        elif "```" in line:
            fence = _update_fence(fence, line)
    raise ParseError(f"the tool-use tag on line {start + 1} is not closed")


def _update_fence(fence: str, line: str) -> str:
    """Return the code fence that is open after `line`, or ""."""
    if not (match := re.match(_FENCE, line)):
        return fence
    if not fence:
        return match[1]
    return "" if len(match[1]) >= len(fence) and not match[2].strip() else fence


def _append_tagged_call(messages: list[Message], block: str) -> None:
    tag, _, body = block.removesuffix("</tool-use>").partition(">")
    attributes = dict(re.findall(r'data-tool-(type|name)="([^"]*)"', tag))
    _append_rendered_call(messages, attributes.get("name", "tool"), attributes.get("type", ""), body)


def _append_rendered_call(messages: list[Message], name: str, tool_type: str, body: str) -> None:
    summary = ""
    if details := re.match(r"\s*<details>\s*<summary>(?:Tool use: \*\*.*?\*\*[ •]*)?((?s:.*?))</summary>", body):
        summary, body = details[1], body[details.end() :].rstrip().removesuffix("</details>")
    tool_input, result = _split_result(body, tool_type, bool(summary))
    _append_call(messages, name, f"{summary}\n{tool_input.strip()}", result)


def _split_result(body: str, tool_type: str, has_summary: bool) -> tuple[str, str]:
    """Return the input and the result of a call. Without a label, the result is the last block of plain text."""
    lines, fence, result_index = body.split("\n"), "", None
    for index, line in enumerate(lines):
        if not fence and (label := re.match(_RESULT_LABEL, line)):
            result, _, late_input = "\n".join([line[label.end() :], *lines[index + 1 :]]).partition("\n**Input:**")
            return "\n".join([*lines[:index], late_input]), result
        was_open, fence = bool(fence), _update_fence(fence, line) if "```" in line else fence
        if fence and not was_open and not (index and lines[index - 1].endswith(("Input:", ":**"))):
            is_plain = line.strip("`") == "text" or (line == fence and tool_type != "write")
            if is_plain or (tool_type == "read" and result_index is None):
                result_index = index
    if result_index is None:
        return ("", body) if has_summary and tool_type in ("read", "search", "grep") else (body, "")
    return "\n".join(lines[:result_index]), "\n".join(lines[result_index:])


def _append_call(messages: list[Message], name: str, tool_input: str, result: str) -> None:
    call = make_text_tool_call({"id": f"call-{len(messages)}"}, name, tool_input.strip())
    append_tool_call(messages, call)
    lines = result.strip().split("\n")
    if (fence := _update_fence("", lines[0])) and fence not in lines[1:-1] and lines[-1] == fence:
        lines = lines[1:-1]
    messages.append(Message("tool", "\n".join(lines).strip(), tool_call_id=call.id))


def _append_reply(messages: list[Message], text: str, has_tags: bool, is_continuation: bool) -> None:
    if "<think>" in text:
        for thought in re.findall(_REASONING, text):
            messages += make_reasoning_messages(thought.strip())
        text = re.sub(_REASONING, "", text)
    blocks = [text] if has_tags else re.split(r"\n\n---(?=\n\n)", f"\n\n{text.strip()}\n\n")
    separator = "\n\n"
    for block in map(str.strip, blocks):
        if not has_tags and _append_untagged_call(messages, block, len(blocks) > 1 or is_continuation):
            continue
        if block and messages and messages[-1].role == "assistant":
            messages[-1] = replace(messages[-1], content=separator.join(filter(None, [messages[-1].content, block])))
        elif block:
            messages.append(Message("assistant", block))
        separator = _SEPARATOR if block else "\n\n"  # Between two texts, it is the model's own horizontal rule.


def _append_untagged_call(messages: list[Message], block: str, has_siblings: bool) -> bool:
    """Append `block` if it is a call, and return whether it is. A reply that is only a code block is not."""
    if match := re.fullmatch(r"(?s)(<details>\s*<summary>)?Tool use: \*\*(.*?)\*\*[ •]*(.*)", block):
        is_search = re.search("grep|search$|^list|^read", match[2])
        _append_rendered_call(messages, match[2], "search" if is_search else "", (match[1] or "") + match[3])
        return True
    for name, pattern in _UNTAGGED_CALLS.items():
        if (has_siblings or not block.startswith("```")) and (match := re.fullmatch(pattern, block, re.DOTALL)):
            _append_call(messages, name, match[1], match[2] or "")
            return True
    return False


def _matches_head(lines: Sequence[str]) -> bool:
    return lines[0].startswith("<!-- Generated by SpecStory") or (
        lines[0].startswith("#") and any(re.match(_ROLE_HEADER, line) for line in lines)
    )


def _read_document(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    document = [line.removesuffix("\n") for line in lines]
    is_padded = document[0].endswith((" ", "\t"))  # as when it is copied from a terminal
    yield 0, [line.rstrip() for line in document] if is_padded else document


SPECSTORY = make_text_format("SpecStory", TextLayout(_matches_head, _read_document), _parse_document, priority=2)
