"""One-answer rules such as "frog means eval": the best one's accuracy, and its p-value.

`features` is [transcripts, answers], with NaN rows for missing responses. For samples it is 0 or 1, and a rule is an
answer. For log-probabilities, a rule is an answer and a threshold.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # Its stats take a second to import, and load on first use.

from spurious.stats.arrays import BoolArray, FloatArray, IntArray


@dataclass(frozen=True)
class BestRule:
    answer: int
    accuracy: float


def drop_missing_rows(features: FloatArray, is_positive: BoolArray) -> tuple[FloatArray, BoolArray]:
    is_observed = ~np.isnan(features[:, 0]) if features.shape[1] else np.zeros(len(features), bool)
    return features[is_observed], is_positive[is_observed]


def count_hits_by_threshold(features: FloatArray, is_positive: BoolArray) -> tuple[IntArray, IntArray]:
    """Return two [thresholds, answers] arrays: the positive and the negative transcripts above each threshold.

    `is_positive` may have a leading axis of labellings, which the results then have too.
    """
    if is_binary(features):
        true_positives = (is_positive @ features).astype(np.intp)[..., None, :]
        return true_positives, features.sum(axis=0).astype(np.intp) - true_positives
    order = np.argsort(-features, axis=0)
    true_positives = np.cumsum(is_positive[..., order], axis=-2)
    # No threshold falls between equal values.
    is_valid = np.diff(np.take_along_axis(features, order, axis=0), axis=0, append=-np.inf) != 0
    return true_positives * is_valid, (np.arange(1, len(features) + 1)[:, None] - true_positives) * is_valid


def compute_rule_differences(features: FloatArray, is_positive: BoolArray) -> FloatArray:
    """Return each rule's true positive rate minus its false positive rate (Youden's J). Accuracy is (1 + |J|) / 2."""
    true_positives, false_positives = count_hits_by_threshold(features, is_positive)
    positive_count = np.sum(is_positive, axis=-1)[..., None, None]
    return np.asarray(true_positives / positive_count - false_positives / (len(features) - positive_count))


def find_best_rule(features: FloatArray, is_positive: BoolArray) -> BestRule | None:
    """Return None if a class has no response."""
    features, is_positive = drop_missing_rows(features, is_positive)
    if is_positive.all() or not is_positive.any():
        return None
    differences = np.abs(compute_rule_differences(features, is_positive))
    threshold, answer = np.unravel_index(np.argmax(differences), differences.shape)
    # Rounded, so that a rule which exactly reaches a target compares as equal to it.
    return BestRule(int(answer), round(float(1 + differences[threshold, answer]) / 2, 12))


def compute_permuted_accuracies(
    features: FloatArray, is_positive: BoolArray, permutation_count: int, rng: np.random.Generator
) -> FloatArray:
    """Return the best rule's accuracy under each of `permutation_count` permutations of the labels."""
    features, is_positive = drop_missing_rows(features, is_positive)
    if is_positive.all() or not is_positive.any():
        return np.full(permutation_count, 0.5)
    labellings = rng.permuted(np.tile(is_positive, (permutation_count, 1)), axis=1)
    return np.asarray((1 + np.abs(compute_rule_differences(features, labellings)).max(axis=(1, 2))) / 2)


def compute_question_p_value(features: FloatArray, is_positive: BoolArray) -> float:
    """Return the lowest p-value of a question's answers, with Bonferroni's correction for their number."""
    features, is_positive = drop_missing_rows(features, is_positive)
    if is_positive.all() or not is_positive.any():
        return 1.0
    if is_binary(features):  # Fisher's exact test
        hits, totals = is_positive @ features, features.sum(axis=0)
        parameters = len(features), int(is_positive.sum()), totals
        tails = np.minimum(
            scipy.stats.hypergeom.cdf(hits, *parameters), scipy.stats.hypergeom.sf(hits - 1, *parameters)
        )
        return min(1.0, 2 * int(np.count_nonzero(totals)) * float(tails.min()))
    # The normal approximation overstates the far tails of a rank test, which is conservative.
    p_values = scipy.stats.mannwhitneyu(features[is_positive], features[~is_positive], method="asymptotic").pvalue
    return min(1.0, features.shape[1] * float(np.nan_to_num(p_values, nan=1.0).min()))


def is_binary(features: FloatArray) -> bool:
    return bool(((features == 0) | (features == 1)).all())
