"""aider's `.aider.chat.history.md`. Prompts follow "#### ", console lines follow "> ", and the rest is replies.

aider ends its own lines with two spaces, which distinguishes them from the headings and quotations in a reply.
"""

from collections.abc import Iterable, Iterator, Sequence

from spurious.transcripts.formats.format import (
    DeliberateSkip,
    ParsedConversation,
    TextLayout,
    make_text_format,
    remove_unanswered_commands,
)
from spurious.transcripts.transcript import Message

_SESSION_HEADER = "# aider chat started at "
_CLEAR_COMMANDS = ("#### /clear", "#### /reset")
_USAGE_LINE = "> Tokens: "
_INTERRUPT_LINE = "> ^C "
_REASONING_TAG = "thinking-content-7bbeb8e1441453ad999a0bbba8a46d4b"


def _split_sessions(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield the lines of each session with its first line number. Clearing the context starts a new one."""
    session: list[str] = []
    start = 1
    for number, line in enumerate(lines, 1):
        if line.startswith("####\xa0"):  # Text that is copied from a web page has no-break spaces.
            line = line.replace("\xa0", " ")
        if line.startswith(_SESSION_HEADER) or line.rstrip() in _CLEAR_COMMANDS:
            if any(session):
                yield start, session
            session, start = [], number
        session.append(line.removesuffix("\n"))
    yield start, session


def _parse_session(lines: list[str]) -> ParsedConversation:
    # A formatter may have removed the trailing spaces. The prefixes alone then decide, as in aider's own parser.
    suffix = "  " if any(line.startswith("#### ") and line.endswith("  ") for line in lines) else ""
    messages: list[Message] = []
    index = 0
    while index < len(lines):
        line, end = lines[index], index + 1
        if _is_prompt_line(line, suffix):
            while end < len(lines) and _is_prompt_line(lines[end], suffix):
                end += 1
            messages.append(
                Message("user", "\n".join(line[5:].removesuffix("  ") for line in lines[index:end]).strip())
            )
        elif line.startswith(">"):  # A console message of several lines has one prefix, and one suffix at its end.
            while end < len(lines) and not lines[end - 1].endswith(suffix):
                end += 1
        elif line and messages and not lines[index - 1]:
            end = _find_reply_end(lines, index, suffix)
            messages.append(_parse_reply("\n".join(lines[index:end])))
        index = end
    # `/ask TEXT` is unanswered too, since a second entry with TEXT follows it.
    if not (messages := remove_unanswered_commands(messages, _is_command)):
        raise DeliberateSkip("the session has no prompt")
    return ParsedConversation(messages)


def _parse_reply(text: str) -> Message:
    before, _, rest = text.partition(f"<{_REASONING_TAG}>")
    reasoning, _, after = rest.partition(f"</{_REASONING_TAG}>")
    return Message("assistant", (before + after).strip(), reasoning=reasoning.strip())


def _is_command(message: Message) -> bool:
    return message.role == "user" and message.content.startswith(("/", "!", "<blank>"))


def _is_prompt_line(line: str, suffix: str) -> bool:
    return line.endswith(suffix) and (line.startswith("#### ") or line == "####")


def _find_reply_end(lines: Sequence[str], start: int, suffix: str) -> int:
    """Return the index of the usage line that follows the reply, or else of the first console line or prompt."""
    console_index = None
    for index in range(start + 1, len(lines)):
        line = lines[index]
        if line.startswith(_USAGE_LINE):
            return index
        if line.startswith(_INTERRUPT_LINE):
            return console_index or index
        if not lines[index - 1]:
            if _is_prompt_line(line, suffix):
                return console_index or index
            if line.startswith(">") and line.endswith(suffix) and not line.startswith(">>"):
                console_index = console_index or index
    return console_index or len(lines)


def _matches_head(lines: Sequence[str]) -> bool:
    """Return whether `lines` start a session or, as in a trimmed history, are mostly aider's own."""
    marked_count = sum(line.startswith((">", "#### ")) and line.endswith("  \n") for line in lines)
    return lines[0].startswith(_SESSION_HEADER) or 2 * marked_count > len(lines)


AIDER = make_text_format("aider", TextLayout(_matches_head, _split_sessions), _parse_session, priority=1)
