"""Tests of the effect (the difference of the class mean scores), and of the fraction that a control retains."""

import math
from collections.abc import Iterable

import numpy as np
from scipy.special import stdtr, stdtrit

from spurious.stats.arrays import BoolArray, FloatArray, IntArray, StringArray
from spurious.stats.discriminant import center_within_groups
from spurious.stats.intervals import Interval

_VARIANCE_FLOOR = 1e-18  # prevents rounding error in constant scores from being significant
_SOURCE_EFFECT_ALPHA = 0.01


def compute_contrast_weights(is_positive: BoolArray, strata: IntArray | None = None) -> FloatArray:
    """Return weights whose dot product with scores is the effect, within `strata` if given (Mantel-Haenszel).

    All weights are zero if no stratum has both classes.
    """
    stratum_ids = np.zeros(len(is_positive), np.intp) if strata is None else strata
    weights = center_within_groups(is_positive.astype(float), stratum_ids).round(12)
    return weights / (weights[is_positive].sum() or 1.0)


def compute_effect_p_value(scores: FloatArray, is_positive: BoolArray, sources: StringArray) -> float:
    """Return the one-sided p-value of the effect, for new transcripts of the same sources."""
    weights = compute_contrast_weights(is_positive)
    variance, degrees_of_freedom = _estimate_contrast_variance(weights[None], scores[None], is_positive, sources)
    return _compute_t_test_p_value(float(weights @ scores), variance, degrees_of_freedom)


def estimate_retained_effect(
    control_scores: FloatArray,
    weights: FloatArray,
    original_scores: FloatArray,
    is_positive: BoolArray,
    strata: IntArray | StringArray,
) -> Interval | None:
    """Return `weights @ control_scores` divided by the effect in `original_scores`, with a delta-method interval.

    The two score arrays are paired. Transcripts of one class in one stratum are assumed to be identically distributed.
    Return None if the original effect is not positive, or the ratio or its variance is undefined.
    """
    original_weights = compute_contrast_weights(is_positive)
    effect = float(original_weights @ original_scores)
    if effect <= 0 or not weights.any():
        return None
    ratio = float(weights @ control_scores) / effect
    variance, degrees_of_freedom = _estimate_contrast_variance(
        np.stack([weights, -ratio * original_weights]), np.stack([control_scores, original_scores]), is_positive, strata
    )
    if degrees_of_freedom < 1:
        return None
    margin = float(stdtrit(degrees_of_freedom, 0.975)) * math.sqrt(variance) / effect
    return Interval(ratio, ratio - margin, ratio + margin)


def compute_association_p_values(
    scores: FloatArray, features: FloatArray, strata: IntArray | StringArray
) -> FloatArray:
    """Return, for each column of `features`, the one-sided p-value of a positive correlation within `strata`."""
    x, y = center_within_groups(features, strata), center_within_groups(scores, strata)
    degrees_of_freedom = max(1, len(scores) - len(np.unique(strata)) - 1)
    correlations = y @ x / np.sqrt(np.sum(x**2, axis=0) * (y @ y) + _VARIANCE_FLOOR)
    t_statistics = correlations * np.sqrt(degrees_of_freedom / np.maximum(1 - correlations**2, 1e-12))
    return np.asarray(stdtr(degrees_of_freedom, -t_statistics))


def compute_paired_correlation(scores: FloatArray, feature: FloatArray) -> tuple[float, float]:
    """Return the repeated-measures correlation of two [variants, transcripts] arrays, and its one-sided p-value.

    A variant whose score is NaN is excluded for that transcript.
    """
    is_observed = ~np.isnan(scores)

    def center_columns(values: FloatArray) -> FloatArray:
        observed = np.where(is_observed, values, 0.0)
        return np.asarray((observed - observed.sum(axis=0) / np.maximum(is_observed.sum(axis=0), 1)) * is_observed)

    x, y = center_columns(feature), center_columns(scores)
    products = np.sum(y * x, axis=0)
    correlation = products.sum() / math.sqrt(np.sum(y**2) * np.sum(x**2) + _VARIANCE_FLOOR)
    return float(correlation), compute_mean_p_value(products)


def compute_mean_p_value(values: FloatArray) -> float:
    """Return the p-value of a one-sided t-test that the mean of `values` is positive."""
    return _compute_t_test_p_value(float(values.mean()), float(values.var(ddof=1)) / len(values), len(values) - 1)


def is_explained_by_source_effects(
    question_features: Iterable[FloatArray], is_positive: BoolArray, sources: StringArray
) -> bool:
    """Return whether source random effects and selection bias can explain the effect of the best question.

    `question_features` has a [transcripts, answers] array for every candidate question, with NaN in unobserved rows.
    Under the null hypothesis, the largest squared effect among Q questions seldom exceeds 2 ln Q + 2 times the
    variance that source effects and sampling give an effect.
    """
    source_variances, sample_sizes, effect_terms = [], [], []
    for features in question_features:
        is_observed = ~np.isnan(features).any(axis=1) & bool(features.size)
        values, labels, names = features[is_observed], is_positive[is_observed], sources[is_observed]
        source_count = len(np.unique(names))
        if len(set(labels)) < 2 or not 2 < source_count < len(values):
            continue
        within_sources, within_labels = (np.sum(center_within_groups(values, keys) ** 2) for keys in (names, labels))
        noise = within_sources / (len(values) - source_count)
        # One-way analysis of variance. Each question's estimate is weighted by its transcript count.
        source_variances.append(((within_labels - within_sources) / (source_count - 2) - noise) * source_count)
        sample_sizes.append(len(values))
        if 2 * len(values) > len(is_positive):
            weights = compute_contrast_weights(labels)
            source_weights = np.array([weights[names == name].sum() for name in np.unique(names)])
            squared_effect = np.sum((weights @ values) ** 2)
            effect_terms.append((squared_effect, source_weights @ source_weights, noise * (weights @ weights)))
    if len(source_variances) < 2 or compute_mean_p_value(np.array(source_variances)) > _SOURCE_EFFECT_ALPHA:
        return False
    source_variance, multiplier = sum(source_variances) / sum(sample_sizes), 2 * math.log(len(source_variances)) + 2
    return all(
        squared_effect < multiplier * (source_variance * source_weight + sampling_variance)
        for squared_effect, source_weight, sampling_variance in effect_terms
    )


def _compute_t_test_p_value(estimate: float, variance: float, degrees_of_freedom: int) -> float:
    """Return the one-sided p-value for `estimate` > 0, or 1.0 if `degrees_of_freedom` is not positive."""
    if degrees_of_freedom <= 0:
        return 1.0
    return float(stdtr(degrees_of_freedom, -estimate / math.sqrt(variance + _VARIANCE_FLOOR)))


def _estimate_contrast_variance(
    weights: FloatArray, values: FloatArray, is_positive: BoolArray, strata: IntArray | StringArray
) -> tuple[float, int]:
    """Return the variance of `sum(weights * values)` and its degrees of freedom.

    The rows of `values` are paired measurements. Each class has a separate covariance matrix.
    """
    variance, degrees_of_freedom = 0.0, 0
    for mask in (is_positive, ~is_positive):
        residuals = center_within_groups(values[:, mask].T, strata[mask])
        class_degrees = int(mask.sum()) - len(np.unique(strata[mask]))
        if class_degrees < 1:
            return 0.0, 0
        variance += float(np.sum(weights[:, mask] @ weights[:, mask].T * (residuals.T @ residuals))) / class_degrees
        degrees_of_freedom += class_degrees
    return max(variance, 0.0), degrees_of_freedom
