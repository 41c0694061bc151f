"""Rank correlation, with an interval over groups."""

import numpy as np
import scipy

from spurious.stats.arrays import FloatArray, IntArray
from spurious.stats.intervals import Interval, count_degrees_of_freedom

_MIN_DEGREES_OF_FREEDOM = 4
_MAX_CORRELATION = 1 - 1e-9  # Fisher's z is infinite at 1.


def estimate_rank_correlation(x: FloatArray, y: FloatArray, groups: IntArray) -> Interval[float | None] | None:
    """Return Spearman's correlation, or None if `x` or `y` is constant.

    The interval is from a delete-one-group jackknife on Fisher's z scale. Its limits are None if there are too few
    groups, or if one group has all of the variation.
    """
    x, y = (scipy.stats.rankdata(values) - (len(values) + 1) / 2 for values in (x, y))
    if not (x.any() and y.any()):
        return None
    groups = np.unique(groups, return_inverse=True)[1]
    sums = np.array([np.bincount(groups, term) for term in (np.ones_like(x), x, y, x * x, y * y, x * y)])
    totals = sums.sum(axis=1, keepdims=True)
    count, sum_x, sum_y, sum_xx, sum_yy, sum_xy = np.hstack([totals, totals - sums])
    with np.errstate(divide="ignore", invalid="ignore"):
        variances = (sum_xx - sum_x**2 / count) * (sum_yy - sum_y**2 / count)
        correlations = (sum_xy - sum_x * sum_y / count) / np.sqrt(variances)
    value, degrees_of_freedom = float(np.clip(correlations[0], -1, 1)), count_degrees_of_freedom(groups)
    if degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM or not np.isfinite(correlations).all():
        return Interval(value, None, None)
    z = np.arctanh(np.clip(correlations, -_MAX_CORRELATION, _MAX_CORRELATION))
    # The floor, the variance for independent rows, applies where every subsample has the same correlation.
    variance = max((len(z) - 2) * z[1:].var(), 1 / (len(x) - 3))
    margin = scipy.special.stdtrit(degrees_of_freedom, 0.975) * np.sqrt(variance)
    return Interval(value, min(value, float(np.tanh(z[0] - margin))), max(value, float(np.tanh(z[0] + margin))))
