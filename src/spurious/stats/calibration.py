"""Turning logits into log odds, and correcting them for selection."""

from collections.abc import Sequence

import numpy as np
import scipy
from scipy.special import log_expit, log_ndtr, ndtri_exp, stdtrit

from spurious.stats.arrays import BoolArray, FloatArray

_MIN_SLOPE, _MAX_SLOPE = 1e-3, 50  # in units of 1 / mean absolute logit
_SHRINKAGE_QUANTILE = 0.95


def fit_platt_slope(logits: FloatArray, is_positive: BoolArray, sample_weight: FloatArray | None = None) -> float:
    """Return the positive factor that turns out-of-sample `logits` into log odds, for equally likely classes."""
    margins = np.where(is_positive, logits, -logits)
    weights = np.ones(len(logits)) if sample_weight is None else sample_weight
    weights = weights / np.where(is_positive, weights[is_positive].sum(), weights[~is_positive].sum())
    target = (len(logits) + 1) / (len(logits) + 2)  # Platt's smoothing: a finite sample never justifies certainty.
    scale = float(np.abs(margins).mean()) or 1.0

    def compute_loss(slope: float) -> float:
        scaled = slope * margins / scale
        return -float(weights @ (target * log_expit(scaled) + (1 - target) * log_expit(-scaled)))

    bounds = _MIN_SLOPE, _MAX_SLOPE
    return float(scipy.optimize.minimize_scalar(compute_loss, bounds=bounds, method="bounded").x) / scale


def fit_new_source_slope(logits: FloatArray, is_positive: BoolArray, sources: Sequence[str]) -> float:
    """Return the Platt slope for new sources, from leave-one-source-out `logits`.

    Sources are the independent units, and there are few. So the slope is shrunk by the positive-part James-Stein
    factor 1 - (critical t / t)^2, where t tests the mean of the sources' mean margins.
    """
    keys = [f"{label} {source}" for label, source in zip(is_positive, sources, strict=True)]  # One may have both.
    _, first_rows, source_indices, sizes = np.unique(keys, True, True, True)
    margins = np.bincount(source_indices, np.where(is_positive, logits, -logits)) / sizes
    by_class = margins[is_positive[first_rows]], margins[~is_positive[first_rows]]
    mean = sum(part.mean() for part in by_class)
    variance = sum(part.var(ddof=1) / len(part) for part in by_class)
    critical_t = float(stdtrit(len(sizes) - 2, _SHRINKAGE_QUANTILE))
    shrinkage = 1 - critical_t**2 * variance / mean**2 if mean > 0 else 0.0
    slope = shrinkage * fit_platt_slope(logits, is_positive, 1 / sizes[source_indices])
    return max(float(slope), _MIN_SLOPE / (float(np.abs(logits).mean()) or 1.0))


def compute_optimism(
    fitted_logits: FloatArray, fitted_labels: BoolArray, test_logits: FloatArray, test_labels: BoolArray
) -> float:
    """Return the mean in-sample margin less the mean out-of-sample margin, or 0. A NaN logit is not tested."""

    def compute_margin(logits: FloatArray, is_positive: BoolArray) -> float:
        positive, negative = (logits[mask & ~np.isnan(logits)] for mask in (is_positive, ~is_positive))
        return float(positive.mean() - negative.mean()) / 2 if len(positive) and len(negative) else 0.0

    return max(0.0, compute_margin(fitted_logits, fitted_labels) - compute_margin(test_logits, test_labels))


def correct_maximum(scores: FloatArray, negative_mean: float, negative_std: float) -> float:
    """Return the highest of `scores`, with the Sidak correction for their number.

    If the scores are independent draws from the negative class, the result has the distribution of one draw. The
    result is never below their mean, since a cue that is in every window needs no correction.
    """
    highest, std = float(scores.max()), max(negative_std, 1e-9)
    if len(scores) == 1:
        return highest
    corrected = negative_mean + std * ndtri_exp(len(scores) * log_ndtr((highest - negative_mean) / std))
    return float(np.clip(corrected, min(scores.mean(), highest), highest))
