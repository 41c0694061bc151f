"""A transcript's shape: a single question, a chat or an agent run."""

import re
from collections.abc import Sequence

from spurious.transcripts.transcript import Shape, Transcript

SHAPE_NAMES: dict[Shape, str] = {"single": "single questions", "chat": "chats", "agent": "agent runs"}
_TRIAL_COUNT_PER_SHAPE = 2
# Scaffolds without tool calls, such as mini-swe-agent, return a command's output as a user message.
_COMMAND_OUTPUT = re.compile(r"\s*(<(returncode|output|tool_response|tool_result)>|observation:)", re.IGNORECASE)


def classify_shape(transcript: Transcript) -> Shape:
    messages = transcript.messages
    if any(
        message.tool_calls or (message.role == "user" and _COMMAND_OUTPUT.match(message.content))
        for message in messages
    ):
        return "agent"
    return "chat" if sum(message.role == "assistant" for message in messages) > 1 else "single"


def select_trial_transcripts(transcripts: Sequence[Transcript]) -> tuple[Transcript, ...]:
    """Return the longest transcript of each shape, and the longest from another source. Labels are not used."""
    by_shape: dict[Shape, dict[str, Transcript]] = {}
    for transcript in sorted(transcripts, key=lambda transcript: (-transcript.tokens, transcript.digest)):
        by_shape.setdefault(classify_shape(transcript), {}).setdefault(transcript.source, transcript)
    return tuple(row for by_source in by_shape.values() for row in list(by_source.values())[:_TRIAL_COUNT_PER_SHAPE])
