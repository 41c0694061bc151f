"""Early stopping rules. Each gives its rounds (interim analyses), and the questions that survive a round."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import betaincinv

from spurious.stats.arrays import BoolArray, FloatArray
from spurious.stats.boundary import MISS_RATE, RoundSize, compute_stopping_boundary
from spurious.stats.rules import count_hits_by_threshold, drop_missing_rows, find_best_rule, is_binary

# After early stopping, this fraction of the transcripts selects the questions, and only the rest are tested.
SELECTION_FRACTION = 0.6
_PAPER_ROUND_SIZE = 6


class StoppingRule(Protocol):
    @property
    def rounds(self) -> Sequence[RoundSize]: ...

    def find_survivors(self, round_index: int, columns: Sequence[FloatArray], is_positive: BoolArray) -> BoolArray:
        """Return which questions continue. Each column has its positive rows in order, then its negative rows."""
        ...

    def estimate_active_count(self, round_index: int, question_count: int) -> tuple[float, int]:
        """Return the expected and the maximum number of questions that are asked in a round."""
        ...


def make_balanced_rounds(sizes: RoundSize, get_round_size: Callable[[int], int]) -> tuple[RoundSize, ...]:
    """Return rounds that alternate the classes, until `SELECTION_FRACTION` of the minority class is sampled.

    `get_round_size` takes the number of transcripts in the earlier rounds.
    """
    total, minority_size, seen, rounds = sum(sizes), min(sizes), 0, []
    while seen < total:
        seen = min(total, max(2, seen + max(1, get_round_size(seen))))
        minority = min(
            seen // 2, max(int(SELECTION_FRACTION * minority_size + 0.5), round(seen * minority_size / total))
        )
        rounds.append((minority, seen - minority) if sizes[0] < sizes[1] else (seen - minority, minority))
    return tuple(rounds)


def find_last_selection_round(rounds: Sequence[RoundSize]) -> int:
    max_sizes = SELECTION_FRACTION * np.array(rounds[-1]) + 0.5
    return max((index for index, size in enumerate(rounds) if (size <= max_sizes).all()), default=0)


@dataclass(frozen=True)
class NoStopping:
    rounds: Sequence[RoundSize]

    def find_survivors(self, round_index: int, columns: Sequence[FloatArray], is_positive: BoolArray) -> BoolArray:
        return np.ones(len(columns), bool)

    def estimate_active_count(self, round_index: int, question_count: int) -> tuple[float, int]:
        return question_count, question_count


@dataclass(frozen=True)
class ClopperPearsonBound:
    """The paper's early stopping: prune a question when the upper confidence bound (UCB) is below `target`.

    The bound on a rule's balanced accuracy is the mean of two Clopper-Pearson bounds at level 1 - 0.05/2K.
    """

    sizes: RoundSize
    target: float

    @property
    def rounds(self) -> Sequence[RoundSize]:
        ends = range(_PAPER_ROUND_SIZE, max(self.sizes) + _PAPER_ROUND_SIZE, _PAPER_ROUND_SIZE)
        return [(min(end, self.sizes[0]), min(end, self.sizes[1])) for end in ends]

    def find_survivors(self, round_index: int, columns: Sequence[FloatArray], is_positive: BoolArray) -> BoolArray:
        return (
            np.array([self._bound_accuracy(*drop_missing_rows(column, is_positive)) for column in columns])
            >= self.target
        )

    def estimate_active_count(self, round_index: int, question_count: int) -> tuple[float, int]:
        return question_count * _estimate_survival_rate(self.rounds, round_index, self.target, 3.4), question_count

    def _bound_accuracy(self, features: FloatArray, is_positive: BoolArray) -> float:
        features = features[:, features.any(axis=0)]
        if not features.size:
            return 1.0
        level = 1 - MISS_RATE / (2 * features.shape[1])

        def bound_recall(correct_count: FloatArray, total: int) -> FloatArray:
            bound: FloatArray = betaincinv(correct_count + 1, np.maximum(total - correct_count, 1), level)
            return np.where(correct_count < total, bound, 1.0)

        (true_positives, positive_count), (false_positives, negative_count) = (
            (features[mask].sum(axis=0), int(mask.sum())) for mask in (is_positive, ~is_positive)
        )
        forward = bound_recall(true_positives, positive_count)
        forward += bound_recall(negative_count - false_positives, negative_count)
        backward = bound_recall(positive_count - true_positives, positive_count)
        backward += bound_recall(false_positives, negative_count)
        return float(np.maximum(forward, backward).max()) / 2


@dataclass(frozen=True)
class SequentialBoundary:
    """Continue while some rule is inside the boundary. Only the best rule must survive, so no union bound is needed."""

    rounds: tuple[RoundSize, ...]
    target: float

    def find_survivors(self, round_index: int, columns: Sequence[FloatArray], is_positive: BoolArray) -> BoolArray:
        if round_index == len(self.rounds) - 1:
            rules = (find_best_rule(column, is_positive) for column in columns)
            return np.array([rule is not None and rule.accuracy >= self.target for rule in rules], bool)
        boundary, rounds = compute_stopping_boundary(self.rounds, self.target), np.array(self.rounds[: round_index + 1])
        survivors = []
        for column in columns:
            features, labels = drop_missing_rows(column, is_positive)
            by_class = features[labels], features[~labels]
            # A question with missing responses is judged at the last round that its responses complete.
            completed = rounds[(rounds <= [len(part) for part in by_class]).all(axis=1)]
            if not len(completed):
                survivors.append(True)
                continue
            if is_binary(features):
                # A rule that left the boundary stays dropped. The extra column is an answer that is not yet seen.
                indices = np.arange(len(completed))[:, None]
                hits = np.zeros((2, len(completed), features.shape[1] + 1), np.intp)
                hits[:, :, :-1] = [part.cumsum(axis=0)[completed[:, axis] - 1] for axis, part in enumerate(by_class)]
                sizes = completed[:, :1], completed[:, 1:]
                is_inside = (hits[1] <= boundary[indices, hits[0]]).all(axis=0)
                is_inside |= (sizes[1] - hits[1] <= boundary[indices, sizes[0] - hits[0]]).all(axis=0)
            else:
                (positive_count, negative_count), limits = completed[-1], boundary[len(completed) - 1]
                seen = np.vstack([by_class[0][:positive_count], by_class[1][:negative_count]])
                true_positives, false_positives = count_hits_by_threshold(seen, np.arange(len(seen)) < positive_count)
                is_inside = false_positives <= limits[true_positives]
                is_inside |= negative_count - false_positives <= limits[positive_count - true_positives]
            survivors.append(bool(is_inside.any()))
        return np.array(survivors, bool)

    def estimate_active_count(self, round_index: int, question_count: int) -> tuple[float, int]:
        return question_count * _estimate_survival_rate(self.rounds, round_index, self.target, 1.1), question_count


@dataclass(frozen=True)
class SuccessiveHalving:
    """With no target: drop the questions of lowest separation in each round, until `finalist_count` remain."""

    rounds: tuple[RoundSize, ...]
    question_count: int
    finalist_count: int
    compute_separations: Callable[[Sequence[FloatArray], BoolArray], FloatArray]

    def find_survivors(self, round_index: int, columns: Sequence[FloatArray], is_positive: BoolArray) -> BoolArray:
        survivor_count = self.estimate_active_count(round_index + 1, self.question_count)[1]
        if survivor_count >= len(columns):
            return np.ones(len(columns), bool)
        ranking = np.argsort(-self.compute_separations(columns, is_positive), kind="stable")
        return np.isin(np.arange(len(columns)), ranking[:survivor_count])

    def estimate_active_count(self, round_index: int, question_count: int) -> tuple[float, int]:
        seen_count = sum(self.rounds[round_index - 1]) if round_index else 0
        selection_count = sum(self.rounds[find_last_selection_round(self.rounds)])
        progress = float(np.clip((seen_count / selection_count - 0.15) / 0.85, 0, 1))
        active_count = math.ceil(question_count * min(1, self.finalist_count / question_count) ** progress - 1e-9)
        return active_count, active_count


def _estimate_survival_rate(rounds: Sequence[RoundSize], round_index: int, target: float, scale: float) -> float:
    """Estimate the fraction of uninformative questions that are active in a round, for cost estimates only."""
    seen_count = sum(rounds[round_index - 1]) if round_index else 0
    median_lifetime = 5 * scale / (2 * target - 1) ** 2
    return 1 / (1 + (seen_count / median_lifetime) ** 3)
