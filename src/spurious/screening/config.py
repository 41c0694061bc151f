"""A screen's settings."""

from dataclasses import dataclass
from typing import Literal

from spurious.arguments import require_choice, require_range
from spurious.detector.classifier import MAX_DETECTOR_CALLS
from spurious.errors import InputError

RecipeName = Literal["best", "paper"]

_DEFAULT_PER_SOURCE, _MIN_PER_SOURCE = 30, 3
_MANY_SOURCES, _TOTAL_TRANSCRIPTS = 10, 150


@dataclass(frozen=True)
class ScreenConfig:
    """All that decides a screen besides its transcripts, its questions and the model's responses."""

    labels: tuple[str, str]
    seed: int
    per_source: int
    recipe: RecipeName
    target: float | None
    full: bool
    detector_calls: int | None  # None stands for the recipe's default
    budget_limited: bool = False  # the budget decides the number of questions, and how many survive each round
    rate_limited: bool = False  # one prefix takes few calls a minute, so small rounds would take hours
    zero_marginal_cost: bool = False
    max_survivors: int | None = None  # the number of questions that the budget could carry to the last round


def choose_per_source(source_count: int) -> int:
    """Many sources share the transcripts of five, since accuracy on new sources depends more on their number."""
    if source_count < _MANY_SOURCES:
        return _DEFAULT_PER_SOURCE
    return max(_MIN_PER_SOURCE, round(_TOTAL_TRANSCRIPTS / source_count))


def validate_settings(recipe: RecipeName, target: float | None, full: bool, calls: int | None, read: str) -> None:
    require_choice("--recipe", recipe, RecipeName)
    require_range("--target", target, 0.51, 1)
    require_range("--calls", calls, 1, MAX_DETECTOR_CALLS)
    if target is not None and full:
        raise InputError("--target stops questions early, and --full never does. Choose one.")
    if recipe == "paper" and (read == "probabilities" or calls is not None):
        raise InputError(
            "The paper's recipe samples 10 questions twice each, so it takes no --read probabilities or --calls."
        )
