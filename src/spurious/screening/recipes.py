"""A recipe is a stopping rule, a ranking of questions, and a way to fit the detector."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spurious.detector.classifier import Classifier
from spurious.detector.fitting import (
    PAPER_SAMPLE_COUNT,
    TrainingSet,
    fit_logistic_classifier,
    fit_logprob_classifier,
    fit_sample_classifier,
)
from spurious.models.protocol import OutputMode
from spurious.screening.config import ScreenConfig
from spurious.screening.stopping import (
    ClopperPearsonBound,
    NoStopping,
    SequentialBoundary,
    StoppingRule,
    SuccessiveHalving,
    make_balanced_rounds,
)
from spurious.stats.arrays import BoolArray, FloatArray, IntArray
from spurious.stats.boundary import RoundSize
from spurious.stats.rules import find_best_rule
from spurious.stats.shrinkage import estimate_effect_sizes, estimate_rate_differences

PAPER_QUESTION_COUNT = 10
DEFAULT_CALLS = {"sample": 30, "probabilities": 20}
_ZERO_COST_CALLS = 128
_FIRST_ROUND_SIZE = 4
_LARGE_ROUND_SIZE = 12
_QUESTIONS_PER_FINALIST_SAMPLE = 100
_FINALIST_SAMPLE_RANGE = 2, 5


@dataclass(frozen=True)
class PaperRecipe:
    stopping: StoppingRule
    shortlist_size: int = PAPER_QUESTION_COUNT
    training_samples: int = PAPER_SAMPLE_COUNT  # of each shortlisted question, after each transcript
    call_count: int = PAPER_QUESTION_COUNT * PAPER_SAMPLE_COUNT  # the detector's, for each transcript

    def rank_questions(
        self, columns: Sequence[FloatArray], is_positive: BoolArray, rounds_survived: IntArray
    ) -> IntArray:
        """Return the indices of `columns`, from best to worst."""
        accuracies = [rule.accuracy if (rule := find_best_rule(features, is_positive)) else 0 for features in columns]
        return np.lexsort((np.negative(accuracies), -rounds_survived))

    def fit_classifier(self, training: TrainingSet, shortlist: Sequence[int]) -> Classifier:
        return fit_logistic_classifier(training, shortlist)


@dataclass(frozen=True)
class DefaultRecipe:
    stopping: StoppingRule
    output_mode: OutputMode
    shortlist_size: int
    training_samples: int
    call_count: int

    def rank_questions(
        self, columns: Sequence[FloatArray], is_positive: BoolArray, rounds_survived: IntArray
    ) -> IntArray:
        # The cells of finalists are cached. A question that missed a target can still be the most useful.
        priority = np.zeros(len(columns)) if isinstance(self.stopping, SequentialBoundary) else rounds_survived
        return np.lexsort((-_SEPARATION_METRICS[self.output_mode](columns, is_positive), -priority))

    def fit_classifier(self, training: TrainingSet, shortlist: Sequence[int]) -> Classifier:
        if self.output_mode == "probabilities":
            return fit_logprob_classifier(training, shortlist)
        return fit_sample_classifier(training, shortlist, self.training_samples, self.call_count)


Recipe = PaperRecipe | DefaultRecipe


def _compute_sample_separations(columns: Sequence[FloatArray], is_positive: BoolArray) -> FloatArray:
    """Return the squared separation that one sample of each question gives, summed over its answers."""
    effects = estimate_rate_differences(columns, is_positive)
    return np.array([np.sum(difference**2 / np.maximum(midpoint, 1e-9)) for midpoint, difference in effects])


def _compute_logprob_separations(columns: Sequence[FloatArray], is_positive: BoolArray) -> FloatArray:
    return np.array([np.sum(effect_sizes**2) for effect_sizes in estimate_effect_sizes(columns, is_positive)])


_SEPARATION_METRICS = {"sample": _compute_sample_separations, "probabilities": _compute_logprob_separations}


def choose_recipe(config: ScreenConfig, class_sizes: RoundSize, question_count: int, output_mode: OutputMode) -> Recipe:
    recipe = _choose_unlimited_recipe(config, class_sizes, question_count, output_mode)
    return replace(recipe, shortlist_size=min(recipe.shortlist_size, config.max_survivors or question_count))


def _choose_unlimited_recipe(
    config: ScreenConfig, sizes: RoundSize, question_count: int, output_mode: OutputMode
) -> Recipe:
    total = sum(sizes)
    # A full screen has rounds only so that its budget can be checked between them.
    no_stopping = NoStopping(
        make_balanced_rounds(sizes, lambda seen: max(total // 10, 2 * seen)) if config.budget_limited else [sizes]
    )
    if config.recipe == "paper":
        return PaperRecipe(no_stopping if config.target is None else ClopperPearsonBound(sizes, config.target))
    calls = config.detector_calls or (_ZERO_COST_CALLS if config.zero_marginal_cost else DEFAULT_CALLS[output_mode])
    if config.target is not None:

        def get_round_size(seen: int) -> int:
            min_size = _LARGE_ROUND_SIZE if config.rate_limited else _FIRST_ROUND_SIZE - seen
            return max(min_size, seen // (16 if seen < 200 else 4))

        boundary = SequentialBoundary(make_balanced_rounds(sizes, get_round_size), config.target)
        return DefaultRecipe(boundary, output_mode, calls, 1, calls)
    finalist_count = 2 * calls
    if config.full or question_count <= finalist_count or (config.zero_marginal_cost and question_count <= 4 * calls):
        return DefaultRecipe(no_stopping, output_mode, calls, 1, calls)
    round_size = total // 5 if config.rate_limited else min(max(_LARGE_ROUND_SIZE, total // 12), total // 5)
    rounds = make_balanced_rounds(sizes, lambda seen: round_size)
    halving = SuccessiveHalving(rounds, question_count, finalist_count, _SEPARATION_METRICS[output_mode])
    if output_mode == "probabilities":
        return DefaultRecipe(halving, output_mode, calls, 1, calls)
    # The calls that halving saves are spent on more samples of the finalists.
    sample_count = int(np.clip(question_count // _QUESTIONS_PER_FINALIST_SAMPLE, *_FINALIST_SAMPLE_RANGE))
    return DefaultRecipe(halving, output_mode, finalist_count, sample_count, calls)
