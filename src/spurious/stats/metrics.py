"""Balanced accuracy and AUC, and their intervals."""

from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv, ndtr, ndtri, stdtrit

from spurious.stats import MIN_SOURCES_PER_CLASS
from spurious.stats.arrays import BoolArray, FloatArray, StringArray

_SIMULATION_COUNT = 20_000
_PROBIT_VARIANCE = 1.6  # of one observation's recall on the probit scale, near 0.5


def compute_correctness(logits: FloatArray, is_positive: BoolArray) -> FloatArray:
    """Return 1 for each correct prediction and 0 for each wrong one. A logit of 0, which has no response, gets 0.5."""
    return np.asarray((1 + np.sign(logits) * np.where(is_positive, 1, -1)) / 2)


def compute_balanced_accuracy(logits: FloatArray, is_positive: BoolArray) -> float:
    """Unlike scikit-learn's, this counts a transcript with no response as half correct."""
    correctness = compute_correctness(logits, is_positive)
    return float(correctness[is_positive].mean() + correctness[~is_positive].mean()) / 2


def compute_auc(logits: FloatArray, is_positive: BoolArray) -> float:
    """Return the Mann-Whitney AUC. The input validation of `roc_auc_score` would dominate a bootstrap's time."""
    negatives, positives = np.sort(logits[~is_positive]), logits[is_positive]
    if not (len(negatives) and len(positives)):
        return 0.5
    doubled_ranks = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(doubled_ranks.mean()) / (2 * len(negatives))


def compute_clopper_pearson_interval(rate: float, count: float) -> tuple[float, float]:
    """Return the 95% interval of a binomial rate. `count` may be fractional."""
    successes = rate * count
    return (
        float(betaincinv(successes, count - successes + 1, 0.025)) if rate > 0 else 0.0,
        float(betaincinv(successes + 1, count - successes, 0.975)) if rate < 1 else 1.0,
    )


def compute_accuracy_interval(
    logits: FloatArray, is_positive: BoolArray, groups: Sequence[str], reuse_fraction: float = 0.0
) -> tuple[float, float]:
    """Return the 95% interval for new transcripts of the same sources: Clopper-Pearson for each recall, then MOVER.

    A group counts as one transcript. `reuse_fraction` is the fraction of the training rows that are also tested: folds
    that train on one another have correlated errors, which can at most double the variance.
    """
    correctness, group_ids = compute_correctness(logits, is_positive), np.asarray(groups)
    recalls, limits = [], []
    for mask in (is_positive, ~is_positive):
        _, sizes = np.unique(group_ids[mask], return_counts=True)
        effective_size = sizes.sum() ** 2 / np.sum(sizes**2) / (1 + reuse_fraction)
        recalls.append(correctness[mask].mean())
        limits.append(compute_clopper_pearson_interval(recalls[-1], effective_size))
    lower_margin, upper_margin = np.hypot(*(np.array(limits) - np.array(recalls)[:, None])) / 2
    return float(np.mean(recalls) - lower_margin), float(np.mean(recalls) + upper_margin)


def average_by_source(values: FloatArray, is_positive: BoolArray, sources: StringArray) -> list[FloatArray]:
    """Return each source's mean of `values`, for the positive class and then the negative one."""
    return [
        np.array([values[mask & (sources == name)].mean() for name in np.unique(sources[mask])])
        for mask in (is_positive, ~is_positive)
    ]


def compute_source_interval(recalls_by_class: Sequence[FloatArray]) -> tuple[float, float, float]:
    """Return the balanced accuracy and its 95% t interval, from the recall of each source of each class."""
    accuracy = round(float(np.mean([recalls.mean() for recalls in recalls_by_class])), 12)
    standard_error = np.sqrt(sum(recalls.var(ddof=1) / len(recalls) for recalls in recalls_by_class)) / 2
    margin = float(stdtrit(sum(map(len, recalls_by_class)) - 2, 0.975) * standard_error)
    return accuracy, accuracy - margin, accuracy + margin


def compute_prediction_interval(
    logits: FloatArray, is_positive: BoolArray, sources: Sequence[str]
) -> tuple[float, float] | None:
    """Return the 95% interval of the accuracy on one new source of each class, from leave-one-source-out `logits`.

    On the probit scale, a new source's recall follows the predictive t distribution of the observed ones.
    """
    names, correctness = np.asarray(sources), compute_correctness(logits, is_positive)
    rng, simulated = np.random.default_rng(0), []
    for mask in (is_positive, ~is_positive):
        parts = [correctness[mask & (names == name)] for name in np.unique(names[mask])]
        if len(parts) < MIN_SOURCES_PER_CLASS:
            return None
        probits = ndtri(np.array([(part.sum() + 0.5) / (len(part) + 1) for part in parts]))
        # Sources can agree exactly by chance, so the deviation is at least that of sampling.
        sampling_deviation = float(np.sqrt(np.mean([_PROBIT_VARIANCE / len(part) for part in parts])))
        scale = max(float(probits.std(ddof=1)), sampling_deviation) * np.sqrt(1 + 1 / len(parts))
        simulated.append(ndtr(probits.mean() + scale * rng.standard_t(len(parts) - 1, _SIMULATION_COUNT)))
    low, high = np.quantile(np.mean(simulated, axis=0), [0.025, 0.975])
    return float(low), float(high)
