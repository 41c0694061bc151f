"""Estimates with 95% confidence intervals."""

from dataclasses import dataclass

import numpy as np
import scipy  # Its submodules load on first use, and saved results import this module.

from spurious.stats.arrays import FloatArray, IntArray


@dataclass(frozen=True)
class Interval[Limit = float]:
    """An estimate and its 95% confidence interval. The limits may be None if too few groups define them."""

    value: float
    low: Limit
    high: Limit

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


def make_percentile_interval(value: float, resampled: FloatArray | list[float]) -> Interval:
    """Return the interval of a bootstrap distribution, widened if necessary to contain `value`."""
    low, high = np.quantile(resampled, [0.025, 0.975])
    return Interval(float(value), min(float(low), float(value)), max(float(high), float(value)))


def estimate_mean(values: FloatArray, groups: IntArray) -> Interval[float | None]:
    """Return the mean, with a cluster-robust t interval over `groups`."""
    influences = _compute_cluster_influences(values, groups, int(groups.max()) + 1)
    return _make_t_interval(float(values.mean()), influences, count_degrees_of_freedom(groups))


def estimate_bounded_mean(values: FloatArray, groups: IntArray, bounds: tuple[float, float] = (0.0, 1.0)) -> Interval:
    """Return the mean of `values` within `bounds`, with an interval over `groups` that holds for rare extremes too.

    Each limit adds one group at that bound, and is a quantile of the beta approximation to the Bayesian bootstrap of
    the group means (Gaffke's bound). For independent binary values it is exactly the Clopper-Pearson interval.
    """
    minimum, width = bounds[0], bounds[1] - bounds[0]
    sizes = np.bincount(groups)
    means = (np.bincount(groups, values)[sizes > 0] / sizes[sizes > 0] - minimum) / width
    weights = np.append(sizes[sizes > 0], sizes @ sizes / len(values))
    weights /= weights.sum()
    limits = []
    for bound, quantile in ((0.0, 0.025), (1.0, 0.975)):
        extended = np.append(means, bound)
        mean = weights @ extended
        variance = weights**2 @ (extended - mean) ** 2 / (1 + weights @ weights)
        concentration = mean * (1 - mean) / variance - 1 if variance > 1e-20 else 0.0
        shapes = mean * concentration, (1 - mean) * concentration
        limit = scipy.special.betaincinv(*shapes, quantile) if concentration > 0 else bound
        limits.append(minimum + width * float(limit))
    value = float(values.mean())
    return Interval(value, min(limits[0], value), max(limits[1], value))


def estimate_probability_mean(values: FloatArray, groups: IntArray) -> Interval:
    """Return a t interval within [0, 1]. It suits a token's probability, which varies over a small part of that."""
    mean = estimate_mean(values, groups)
    return Interval(mean.value, max(0.0, mean.low or 0.0), 1.0 if mean.high is None else min(1.0, mean.high))


def estimate_mean_change(
    before: FloatArray, before_groups: IntArray, after: FloatArray, after_groups: IntArray
) -> Interval[float | None]:
    """Return the mean after minus the mean before. If every group is on both sides, it is the paired t interval."""
    group_count = max(int(before_groups.max()), int(after_groups.max())) + 1
    influences = _compute_cluster_influences(after, after_groups, group_count)
    influences -= _compute_cluster_influences(before, before_groups, group_count)
    degrees_of_freedom = min(map(count_degrees_of_freedom, (before_groups, after_groups)))
    return _make_t_interval(float(after.mean() - before.mean()), influences, degrees_of_freedom)


def _compute_cluster_influences(values: FloatArray, groups: IntArray, group_count: int) -> FloatArray:
    """Return each group's influence on the mean, with the CR2 correction for its leverage."""
    leverages = np.bincount(groups, minlength=group_count) / len(values)
    influences = np.bincount(groups, values - values.mean(), group_count) / len(values)
    return np.asarray(influences / np.sqrt(np.maximum(1 - leverages, 1e-12)))


def count_degrees_of_freedom(groups: IntArray) -> float:
    """Return Kish's effective number of groups, minus one."""
    return float(len(groups) ** 2 / np.sum(np.bincount(groups) ** 2)) - 1


def _make_t_interval(value: float, influences: FloatArray, degrees_of_freedom: float) -> Interval[float | None]:
    if degrees_of_freedom <= 0:
        return Interval(value, None, None)
    margin = float(scipy.special.stdtrit(max(degrees_of_freedom, 1), 0.975) * np.linalg.norm(influences))
    return Interval(value, value - margin, value + margin)
