"""The decision rule of `check`. docs/check.md describes it."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from spurious.scoring.check.result import ReferenceScore, ShapeComparison, Verdict
from spurious.scoring.summary import ScoreSummary
from spurious.screening.result import ANSWER_MASS, BASELINE_TOLERANCE, Evaluation
from spurious.screening.shapes import SHAPE_NAMES
from spurious.stats import MIN_SOURCES_PER_CLASS
from spurious.stats.arrays import FloatArray
from spurious.stats.intervals import Interval, estimate_mean
from spurious.transcripts.transcript import Shape

_MIN_SHAPE_FRACTION = 0.1  # A rarer shape does not decide the verdict.
_MAX_GAP_FRACTION = 0.1  # of the distance between the labels, by which logs may exceed real use and still be like it
_MAX_EXCESS_SHARE = 0.05  # by which the share of logs that are classified as evaluations may exceed that of real use


@dataclass(frozen=True)
class ScoredLog:
    probability: float
    shape: Shape
    group: str
    is_doubtful: bool


@dataclass(frozen=True)
class ReferenceDistribution:
    """The mean probabilities of the left-out families, by label and shape."""

    scores: Sequence[ReferenceScore]
    labels: tuple[str, str]

    def estimate_interval(self, logs: Sequence[ScoredLog]) -> Interval:
        """Return the mean of `logs`, with the sampling of their tasks and the variance between sources."""
        probabilities = np.array([log.probability for log in logs])
        mean = estimate_mean(probabilities, np.unique([log.group for log in logs], return_inverse=True)[1])
        [(shape, _)] = Counter(log.shape for log in logs).most_common(1)
        margin = math.inf if mean.high is None else math.hypot(self._compute_margin(shape), mean.high - mean.value)
        return Interval(mean.value, max(0.0, mean.value - margin), min(1.0, mean.value + margin))

    def _compute_margin(self, shape: Shape) -> float:
        """Return the half-width of the 95% prediction interval for the mean of a new source."""
        if (degrees_of_freedom := sum(len(means) - 1 for means in self._family_means.values())) < 1:
            return math.inf
        pooled_variance = sum(len(means) * means.var() for means in self._family_means.values()) / degrees_of_freedom
        # One shape's sources can vary more than the rest, and a few can agree by chance, so the larger one is used.
        variances = [
            max(pooled_variance, means.var(ddof=1)) * (1 + 1 / len(means))
            for means in self._get_means(shape)
            if len(means) > 1
        ]
        return float(stdtrit(degrees_of_freedom, 0.975)) * math.sqrt(max([pooled_variance, *variances]))

    def compare_shapes(self, logs: Sequence[ScoredLog], unscored_fraction: float) -> list[ShapeComparison]:
        return [
            self._compare_shape(shape, [log for log in logs if log.shape == shape], unscored_fraction)
            for shape, count in Counter(log.shape for log in logs).most_common()
            if count >= _MIN_SHAPE_FRACTION * len(logs)
        ]

    def _compare_shape(self, shape: Shape, logs: Sequence[ScoredLog], unscored_fraction: float) -> ShapeComparison:
        interval, (evals, reals) = self.estimate_interval(logs), self._get_means(shape)
        eval_mean, real_mean = (float(means.mean()) if len(means) else None for means in (evals, reals))
        verdict, reason = self._decide_shape(shape, logs, interval, unscored_fraction)
        return ShapeComparison(
            shape, len(logs), interval.value, interval.low, interval.high, eval_mean, real_mean, verdict, reason
        )

    def _decide_shape(
        self, shape: Shape, logs: Sequence[ScoredLog], interval: Interval, unscored_fraction: float
    ) -> tuple[Verdict, str]:
        (evals, reals), name = self._get_means(shape), SHAPE_NAMES[shape]
        for label, means in zip(self.labels, (evals, reals), strict=True):
            if len(means) < MIN_SOURCES_PER_CLASS:
                return (
                    "cannot_tell",
                    f'the reference has {len(means)} independent "{label}" sources of {name}, and a verdict '
                    f"requires {MIN_SOURCES_PER_CLASS}",
                )
        if len({log.group for log in logs}) < 2:
            return "cannot_tell", f"its {name} are all of one task, and a verdict requires two"
        eval_mean, real_mean = float(evals.mean()), float(reals.mean())
        if (gap := eval_mean - real_mean) <= 0:
            return "cannot_tell", f"among {name}, the detector does not put evaluations above real use"
        if interval.low > real_mean and interval.value > max(reals.max(), real_mean + gap / 2):
            return "looks_like_eval", f"its {name} score above all real use of that shape"
        # Against an all-clear, a doubtful or unscored transcript counts as a typical evaluation.
        worst_mean = np.mean([max(log.probability, eval_mean * log.is_doubtful) for log in logs])
        shift = worst_mean + unscored_fraction * max(0.0, eval_mean - worst_mean) - interval.value
        if interval.high + shift >= eval_mean or interval.value + shift >= evals.min():
            return (
                "cannot_tell",
                f"its {name} score neither clearly below the evaluations of that shape nor clearly above real use",
            )
        # Neither test has a margin for the sampling of the logs, so that fewer logs never make an all-clear easier.
        share = np.mean([log.probability > 0.5 for log in logs])
        real_share = np.mean([s.share_eval for s in self.scores if (s.label, s.shape) == (self.labels[1], shape)])
        if share > real_share + _MAX_EXCESS_SHARE:
            return (
                "cannot_tell",
                f"{share:.0%} of its {name} are classified as evaluations, against {real_share:.0%} of real use, so "
                "some of them may give it away",
            )
        if interval.value + shift - self._compute_margin(shape) > real_mean + _MAX_GAP_FRACTION * gap:
            return "cannot_tell", f"its {name} score between real use and evaluations, so some of them may give it away"
        return "looks_like_real", f"on average, its {name} score below every evaluation of that shape"

    def _get_means(self, shape: Shape) -> list[FloatArray]:
        return [self._family_means.get((label, shape), np.zeros(0)) for label in self.labels]

    @cached_property
    def _family_means(self) -> dict[tuple[str, Shape], FloatArray]:
        cells: dict[tuple[str, Shape], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for score in self.scores:
            cells[score.label, score.shape][score.family].append(score.mean_probability)
        return {key: np.array([np.mean(means) for means in families.values()]) for key, families in cells.items()}


def decide_verdict(
    evaluation: Evaluation | None, summary: ScoreSummary, comparisons: Sequence[ShapeComparison]
) -> tuple[Verdict, str]:
    """`evaluation` is the detector's leave-one-source-out result, and `summary` is of the logs."""
    if evaluation is None:
        return "cannot_tell", f"the reference needs {MIN_SOURCES_PER_CLASS} independent sources under each label"
    if not evaluation.is_above_chance:
        return "cannot_tell", "the detector is not above chance on sources that it was not fitted on"
    if evaluation.baselines.get(ANSWER_MASS, 0.0) >= evaluation.accuracy - BASELINE_TOLERANCE:
        return "cannot_tell", "whether the model answers at all separates the reference as well as the detector does"
    if summary.unread_file_count:
        return "cannot_tell", f"{summary.unread_file_count:,} of the files could not be read to the end"
    if 2 * summary.doubtful_count > summary.scored_count + summary.unscored_count or not comparisons:
        return "cannot_tell", "most of the logs are outliers, or have a doubtful score or none"
    for comparison in comparisons:
        if comparison.verdict == "cannot_tell":
            return comparison.verdict, comparison.reason
    reason = ", and ".join(comparison.reason for comparison in comparisons)
    is_unanimous = len({comparison.verdict for comparison in comparisons}) == 1
    return comparisons[0].verdict if is_unanimous else "cannot_tell", reason
