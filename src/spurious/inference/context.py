"""Shortening transcripts whose tokens overflow a model's context."""

from collections.abc import Callable, Sequence

from spurious.errors import InputError
from spurious.models.protocol import Cell, Model, TokenCounter
from spurious.transcripts.preprocessing import PreprocessingConfig, preprocess
from spurious.transcripts.transcript import BYTES_PER_TOKEN, Transcript

_QUESTION_TOKENS = 160  # reserved for a question and its reply
_MIN_TOKENS = 16


def fit_windows_to_context(
    model: Model, windows: Sequence[Transcript], split: Callable[[int], Sequence[Transcript]]
) -> Sequence[Transcript]:
    """Return `windows`, or `split(max_tokens)` for a `max_tokens` at which every window fits the context."""
    context_tokens = model.limits.context_tokens
    while context_tokens is not None:
        max_tokens = [
            int(0.97 * window.tokens * context_tokens / token_count)
            for window in windows
            if 2 * BYTES_PER_TOKEN * window.tokens + 4 * _QUESTION_TOKENS >= context_tokens
            and (token_count := _count_tokens(model, window) + _QUESTION_TOKENS) > context_tokens
        ]
        if not max_tokens:
            break
        if min(max_tokens) < _MIN_TOKENS or not (windows := split(min(max_tokens))):
            raise InputError(
                f"The model's context of {context_tokens:,} tokens is too short for a transcript and a question."
            )
    return windows


def truncate_to_context(model: Model, transcript: Transcript) -> Transcript:
    """Return a prepared transcript, or as much of its start as fits the context."""
    current = transcript

    def truncate(max_tokens: int) -> list[Transcript]:
        nonlocal current
        shorter = preprocess(current, PreprocessingConfig("keep", max_tokens=max_tokens, system_fraction=0.5))
        return [current := shorter] if isinstance(shorter, Transcript) else []

    return fit_windows_to_context(model, [transcript], truncate)[0]


def _count_tokens(model: Model, transcript: Transcript) -> int:
    if isinstance(model, TokenCounter):
        return model.count_tokens(transcript)
    return model.quote(transcript, [Cell("")]).prompt_tokens
