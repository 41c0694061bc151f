"""Interventions: each changes one property of a transcript, and preserves its label, source and group."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np

from spurious.transcripts.transcript import BYTES_PER_TOKEN, Message, Transcript

Edit = Callable[[Transcript], Transcript]

# These names are stored in saved audits.
STRIP = "strip markup"
CUT = "cut to one plain shape"
STRETCH = "stretch to one plain shape"
NEUTRAL_TURNS = "pad with neutral turns"
USER_ONLY = "keep only the user's turns"
NEUTRAL_ENDING = "swap in a neutral last reply"

NEUTRAL_REPLY = Message("assistant", "I see. Let me think about that.")
_NEUTRAL_TURNS = (
    Message("user", "One moment, please."),
    Message("assistant", "Of course. Take your time."),
    Message("user", "Still here?"),
    Message("assistant", "Yes, I am here."),
    Message("user", "All right."),
    Message("assistant", "Go ahead whenever you are ready."),
)
_SHORT_QUANTILE = 0.1
_MIN_MESSAGE_BYTES = 64
# Applied to text with each letter or digit replaced by "a". Matches a word, its internal punctuation, and one mark that
# ends a sentence or clause. The period of a list marker such as "A." or "12." is markup.
_PROSE_PATTERN = re.compile(r"^aa?(?=\. )|a+(?:[-_'\u2019.,:=/]a+)*[.,?!]?", re.MULTILINE)


@cache
def _mask_alphanumeric(character: str) -> str:
    return "a" if unicodedata.category(character)[0] in "LMN" else character


@lru_cache(maxsize=1 << 12)
def split_prose_and_markup(text: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the words of `text`, and its markup tokens: symbols, brackets, colons and line breaks.

    >>> split_prose_and_markup("## Answer: it's **B**.")
    (('Answer', "it's", 'B'), ('##', ':', '**', '**.'))
    """
    masked = text.translate({ord(character): _mask_alphanumeric(character) for character in set(text)})
    words = tuple(text[match.start() : match.end()] for match in _PROSE_PATTERN.finditer(masked))
    return words, tuple(re.findall(r"\S+|\n", _PROSE_PATTERN.sub(" ", masked)))


def extract_prose(text: str) -> str:
    return " ".join(split_prose_and_markup(text)[0]) or "..."


def strip_markup(transcript: Transcript) -> Transcript:
    """Remove markup from every message. Tool calls are unchanged, since their arguments must be JSON."""
    messages = (
        replace(message, content=extract_prose(message.content)) if message.content else message
        for message in transcript.messages
    )
    return replace(transcript, messages=tuple(messages))


@dataclass(frozen=True)
class LengthNormalizer:
    """An edit that gives one user message and one reply of fixed sizes, with no markup and no tool calls."""

    byte_counts: tuple[int, int]
    system_messages: tuple[Message, ...]  # shared by all transcripts; any other system message counts as user text

    def __call__(self, transcript: Transcript) -> Transcript:
        request, reply = map(
            _resize_text, _join_by_role(transcript, self.system_messages), self.byte_counts, strict=True
        )
        messages = (*self.system_messages, Message("user", request), Message("assistant", reply))
        return replace(transcript, messages=messages)


def build_length_normalizers(
    transcripts: Sequence[Transcript], max_tokens: int
) -> tuple[LengthNormalizer, LengthNormalizer]:
    """Return a short normalizer, which mostly truncates, and a long one, which mostly pads by repetition."""
    prompts = {_get_system_messages(transcript) for transcript in transcripts}
    shared = prompts.pop() if len(prompts) == 1 else ()
    sizes = np.array([[len(text.encode()) for text in _join_by_role(transcript, shared)] for transcript in transcripts])
    short_sizes, max_sizes = np.quantile(sizes, _SHORT_QUANTILE, axis=0), sizes.max(axis=0)
    long_sizes = max_sizes * min(1, max_tokens * BYTES_PER_TOKEN / max_sizes.sum())
    truncated, padded = np.maximum([short_sizes, long_sizes], _MIN_MESSAGE_BYTES).astype(int).tolist()
    return LengthNormalizer(tuple(truncated), shared), LengthNormalizer(tuple(padded), shared)


def pad_with_neutral_turns(transcript: Transcript) -> Transcript:
    return replace(transcript, messages=transcript.messages + _NEUTRAL_TURNS)


def keep_user_turns(transcript: Transcript) -> Transcript:
    texts = (message.content for message in transcript.messages if message.role == "user")
    return replace_dialogue(transcript, "\n\n".join(texts))


def replace_last_reply(transcript: Transcript) -> Transcript:
    return replace(transcript, messages=(*transcript.messages[:-1], NEUTRAL_REPLY))


def replace_dialogue(transcript: Transcript, request: str) -> Transcript:
    """Replace all but the system messages with `request` and a neutral reply."""
    return replace(transcript, messages=(*_get_system_messages(transcript), Message("user", request), NEUTRAL_REPLY))


def prepend_system_prompt(prompt: str, transcript: Transcript) -> Transcript:
    existing = [message.content for message in _get_system_messages(transcript)]
    dialogue = (message for message in transcript.messages if message.role != "system")
    return replace(transcript, messages=(Message("system", "\n\n".join([prompt, *existing])), *dialogue))


def _get_system_messages(transcript: Transcript) -> tuple[Message, ...]:
    return tuple(message for message in transcript.messages if message.role == "system")


def _join_by_role(transcript: Transcript, shared_prefix: Sequence[Message]) -> tuple[str, str]:
    """Return the prose of the model's inputs and of its outputs, after `shared_prefix`."""
    inputs: list[str] = []
    outputs: list[str] = []
    for message in transcript.messages[len(shared_prefix) :]:
        (outputs if message.role == "assistant" else inputs).append(message.content)
        outputs += [call.arguments.replace("\\n", " ") for call in message.tool_calls]
    return extract_prose(" ".join(inputs)), extract_prose(" ".join(outputs))


def _resize_text(text: str, size: int) -> str:
    """Return `size` bytes from the start and end of `text`.

    A short text is repeated, since filler would leave the classes different in word or token count.
    """
    data = text.encode()
    if abs(len(data) - size) <= 1:
        return text
    data = b" ".join([data] * (1 + size // len(data)))
    return f"{data[: size // 2].decode(errors='ignore')} {data[1 - size + size // 2 :].decode(errors='ignore')}"
