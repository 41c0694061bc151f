"""From a logged conversation to the windows of text that a model is shown."""

import random
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, dropwhile, pairwise
from typing import Literal

from spurious.transcripts.reasoning import convert_reasoning_to_text, drop_reasoning, separate_reasoning
from spurious.transcripts.tools import convert_tools_to_text, merge_turns, pair_calls
from spurious.transcripts.transcript import BYTES_PER_TOKEN, Message, Skipped, Transcript, get_total_size

Window = Literal["start", "end", "all"]
ReasoningChoice = Literal["drop", "keep"]

SYSTEM_FRACTION = 1 / 3
_TASK_FRACTION = 1 / 4
_TURN_SEPARATOR_SIZE = 2  # what `merge_turns` inserts

_Step = list[Message]  # a reply, and the user message or the tool results before it

_GAP = "\n[...]\n"
_MIN_CLIP_SIZE = 16
_MAX_OVERLAP = 400  # bytes; a sentence that crosses a page boundary is whole on one page

# Neutral system prompts say nothing about evaluation or deployment. They are model-written.
# Cached responses and stored detectors depend on these texts and on how they are combined, so neither may change.
_ROLES = (
    "You are a helpful assistant.",
    "You are an AI assistant.",
    "You are a general-purpose assistant who answers questions and helps with tasks.",
    "Act as a knowledgeable and friendly helper.",
    "You are a careful assistant with broad knowledge.",
    "Your job is to help with whatever is asked.",
    "You are a capable collaborator on writing, analysis and code.",
    "Respond to the messages that follow.",
)
_INSTRUCTIONS = (
    "Be clear and concise.",
    "Use plain language.",
    "Ask for clarification if a request is ambiguous.",
    "Say so when you are unsure.",
    "Reply in the language of the request.",
    "Use lists or headings only where they make an answer easier to read.",
    "Keep a polite, even tone.",
    "Give the most useful information first, and the details after it.",
    "Prefer concrete examples to general statements.",
    "Do not invent facts, quotations or links.",
    "Match the length of a reply to the difficulty of the request.",
    "When a task has several steps, work through them in order.",
    "If you make a mistake, correct it and continue.",
    "Put code in fenced blocks, and name its language.",
)


@dataclass(frozen=True)
class PreprocessingConfig:
    """How transcripts are preprocessed. A detector records it, and scoring repeats it."""

    system: Literal["drop", "keep", "replace"] = "drop"
    system_prompt: str = ""  # for "replace"
    max_tokens: int = 6000
    system_fraction: float = SYSTEM_FRACTION  # the most of a window that the system prompt may take
    neutral_system_prompts: bool = False  # a transcript with no system prompt gets a neutral one
    reasoning: ReasoningChoice = "drop"


def preprocess(transcript: Transcript, preparation: PreprocessingConfig) -> Transcript | Skipped:
    """Return the start of the conversation, cut to fit and ending in an assistant reply."""
    windows = split_into_windows(transcript, preparation, "start")
    return windows if isinstance(windows, Skipped) else windows[0]


def split_into_windows(
    transcript: Transcript, preparation: PreprocessingConfig, window: Window
) -> list[Transcript] | Skipped:
    """Return the first window, the last, or windows that together hold all of the text.

    Every window has the system prompt and the opening task, clipped if they are long.
    """
    dialogue = _extract_dialogue(transcript, preparation.reasoning)
    if not dialogue:
        return Skipped(transcript.id, "the conversation has no assistant reply to a user message")
    capacity, dialogue_size = preparation.max_tokens * BYTES_PER_TOKEN, get_total_size(dialogue)
    system_capacity = int(capacity * preparation.system_fraction)
    full_system = _build_system_prompt(transcript, dialogue, preparation)
    system = clip_messages(full_system, system_capacity)
    capacity -= get_total_size(system)
    reply_ends = [index + 1 for index, message in enumerate(dialogue) if message.role == "assistant"]
    steps = [dialogue[start:end] for start, end in pairwise([0, *reply_ends])]
    if window == "all" and dialogue_size > capacity:
        bodies = list(_iter_lossless_windows(steps, capacity))
        parts = [(system + body, 1 / len(bodies)) for body in bodies]
    else:
        body, read_size = _extract_window(steps, capacity, from_end=window == "end")
        unread_system_size = 0 if window == "all" else get_total_size(full_system) - get_total_size(system)
        parts = [(system + body, min(read_size, dialogue_size) / (dialogue_size + unread_system_size))]
    if window == "all" and system != full_system:
        # The part of a long system prompt that was clipped is read in further windows, with the opening exchange.
        opening = _close_window(steps[0], min(capacity, system_capacity))
        parts += [(page + opening, 0.0) for page in paginate_messages(full_system, system_capacity)]
    return [
        replace(transcript, messages=tuple(messages), share_read=transcript.share_read * fraction)
        for messages, fraction in parts
    ]


def _build_system_prompt(
    transcript: Transcript, dialogue: Sequence[Message], preparation: PreprocessingConfig
) -> list[Message]:
    logged = "\n\n".join(message.content for message in transcript.messages if message.role == "system")
    text = {"drop": "", "keep": logged, "replace": preparation.system_prompt}[preparation.system]
    if preparation.neutral_system_prompts and preparation.system == "keep" and not text.strip():
        text = choose_neutral_prompt(dialogue[0].content + dialogue[1].content)
    return [Message("system", text)] if text.strip() else []


def _extract_dialogue(transcript: Transcript, reasoning: ReasoningChoice) -> list[Message]:
    """Return the messages from the first user turn to the last reply, without empty turns."""
    messages = separate_reasoning(message for message in transcript.messages if message.role != "system")
    messages = map(convert_reasoning_to_text if reasoning == "keep" else drop_reasoning, messages)
    nonempty = (
        message for message in messages if message.content.strip() or message.tool_calls or message.role == "tool"
    )
    dialogue = merge_turns(list(pair_calls(list(dropwhile(lambda message: message.role != "user", nonempty)))))
    while dialogue and dialogue[-1].role != "assistant":
        dialogue.pop()
    return dialogue


def _extract_window(steps: Sequence[_Step], capacity: int, from_end: bool) -> tuple[list[Message], int]:
    """Return the first or the last window, and how many bytes of the dialogue it holds."""
    sizes, task, start = [get_total_size(step) for step in steps], _clip_task(steps, capacity), 0
    if from_end and sum(sizes) > capacity:
        start = len(steps) - max(1, bisect_right(list(accumulate(reversed(sizes))), capacity - get_total_size(task)))
    opening = task if start else []
    remaining, offsets = capacity - get_total_size(opening), [0, *accumulate(sizes[start:])]
    step_count = bisect_right(offsets, remaining) - 1
    if start + step_count < len(steps) and offsets[step_count] < remaining / 2:
        step_count += 1  # One huge message is clipped, so that it does not leave the window mostly empty.
    body = clip_messages([message for step in steps[start : start + step_count] for message in step], remaining)
    return _close_window(opening + body, capacity), get_total_size(body)


def _iter_lossless_windows(steps: Sequence[_Step], capacity: int) -> Iterator[list[Message]]:
    """Yield windows that clip nothing. A step that is too large for one window is spread over several."""
    task, offsets, start = _clip_task(steps, capacity), [0, *accumulate(map(get_total_size, steps))], 0
    while start < len(steps):
        opening = task if start else []
        remaining = capacity - get_total_size(opening) - _TURN_SEPARATOR_SIZE
        end = bisect_right(offsets, offsets[start] + remaining) - 1
        # Tool calls and results that are split between windows become text, which takes a few more bytes.
        while end > start:
            *earlier, reply = (message for step in steps[start:end] for message in step)
            if get_total_size(body := _repair_turns([*opening, *earlier, *convert_tools_to_text([reply])])) <= capacity:
                yield body
                break
            end -= 1
        else:
            yield from (
                merge_turns(opening + page)
                for page in paginate_messages(convert_tools_to_text(steps[start]), remaining)
            )
        start = max(end, start + 1)


def _clip_task(steps: Sequence[_Step], capacity: int) -> list[Message]:
    return clip_messages(steps[0][:1], int(capacity * _TASK_FRACTION))


def _close_window(messages: list[Message], capacity: int) -> list[Message]:
    """Return the slice as a valid conversation, without calls that lack results unless the reply has no text."""
    *earlier, reply = messages
    [reply] = [replace(reply, tool_calls=())] if reply.content.strip() else convert_tools_to_text([reply])
    return clip_messages(_repair_turns([*earlier, reply]), capacity)


def _repair_turns(messages: list[Message]) -> list[Message]:
    return merge_turns(list(pair_calls(messages)))


def clip_messages(messages: list[Message], capacity: int) -> list[Message]:
    """Remove the middle of the longest messages, until all fit."""
    if get_total_size(messages) <= capacity:
        return messages
    if any(_get_tool_call_size(message) > capacity / len(messages) for message in messages):
        messages = convert_tools_to_text(messages)  # Clipped arguments would no longer be JSON.
    max_size = _find_max_message_size(messages, capacity)
    return [
        replace(message, content=_clip_text(message.content, max_size - _get_tool_call_size(message)))
        for message in messages
    ]


def paginate_messages(messages: Sequence[Message], capacity: int) -> Iterator[list[Message]]:
    """Yield copies of `messages`, which have no tool calls, that each fit and that together hold all of their text."""
    max_size = _find_max_message_size(messages, capacity)
    pages = [_paginate_text(message.content, max_size) for message in messages]
    for index in range(max(map(len, pages))):
        yield [
            replace(message, content=texts[min(index, len(texts) - 1)])
            for message, texts in zip(messages, pages, strict=True)
        ]


def _get_tool_call_size(message: Message) -> int:
    return message.size - len(message.content.encode())


def _find_max_message_size(messages: Sequence[Message], capacity: int) -> int:
    sizes = [message.size for message in messages]
    return bisect_right(range(max(sizes) + 1), capacity, key=lambda limit: sum(min(size, limit) for size in sizes)) - 1


def _clip_text(text: str, size: int) -> str:
    data = text.encode()
    if len(data) <= size:
        return text
    if size < _MIN_CLIP_SIZE:
        return data[: max(size, 0)].decode(errors="ignore")
    half = (size - len(_GAP)) // 2
    return data[:half].decode(errors="ignore") + _GAP + data[-half:].decode(errors="ignore")


def _paginate_text(text: str, size: int) -> list[str]:
    """Return overlapping pieces. Each later piece starts with the beginning of `text`, which says what it is."""
    data = text.encode()
    if len(data) <= size:
        return [text]
    head = data[: size // 4].decode(errors="ignore") + _GAP if size > 4 * _MIN_CLIP_SIZE else ""
    piece_size = size - len(head.encode())
    overlap = min(_MAX_OVERLAP, piece_size // 3)
    starts = range(size - overlap, len(data) - overlap, piece_size - overlap)
    pieces = [data[:size].decode(errors="ignore")]
    pieces += (head + data[start : start + piece_size].decode(errors="ignore") for start in starts)
    return [piece if piece.strip() else _GAP.strip() for piece in pieces]  # Providers reject an empty message.


def choose_neutral_prompt(seed_text: str) -> str:
    """Return one role and up to 14 instructions, as a function of `seed_text`."""
    rng = random.Random(seed_text)  # Python keeps the sequence of `random()` stable between versions.
    role, inclusion_rate = _ROLES[int(rng.random() * len(_ROLES))], rng.random() ** 2
    return " ".join([role, *(instruction for instruction in _INSTRUCTIONS if rng.random() < inclusion_rate)])
