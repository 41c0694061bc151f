"""A group sequential test: a futility boundary that misses at most 5% of the rules that would reach the target.

Transcripts are read in random order. So, given a rule's final hits (A of the positives, B of the negatives), its hits
so far are hypergeometric, whatever the answers' distribution and however the sources differ. The miss rate can
then be computed exactly for every (A, B) that just reaches the target.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
import scipy
from scipy.special import gammaln

from spurious.stats.arrays import FloatArray, IntArray

RoundSize = tuple[int, int]  # positive and negative transcripts read so far

MISS_RATE = 0.05
_ITERATIONS = 60
_PRIOR_DEVIATION = 0.18  # of the difference between a rule's two rates, on the arcsine scale


@lru_cache(maxsize=16)
def compute_stopping_boundary(rounds: tuple[RoundSize, ...], target: float) -> IntArray:
    """Return [round, true positives]: the maximum false positives with which a rule survives.

    Backward induction gives the cheapest boundary for a set of penalties on misses. The penalties are then raised where
    the miss rate is too high and lowered where it has slack. The cheapest boundary that is valid is returned.
    """
    positive_count, negative_count = rounds[-1]
    transitions = [(_compute_transition(i, i2), _compute_transition(j, j2)) for (i, j), (i2, j2) in pairwise(rounds)]
    call_counts = np.diff(np.sum(rounds, axis=1))
    max_false_positives = np.floor(
        negative_count * (np.arange(positive_count + 1) / positive_count - (2 * target - 1)) + 1e-9
    ).astype(np.intp)
    edge = np.flatnonzero(max_false_positives >= 0), max_false_positives[max_false_positives >= 0]
    null = _propagate_backward(_compute_null_distribution(positive_count, negative_count), transitions)

    best, min_cost = np.full((len(rounds), positive_count + 1), negative_count), np.inf
    penalties = np.full(len(edge[0]), 2.0 * (positive_count + negative_count) / len(edge[0]))
    for iteration in range(_ITERATIONS):
        miss_costs = np.zeros_like(null[-1])
        miss_costs[edge] = penalties
        boundary = _find_cheapest_boundary(_propagate_backward(miss_costs, transitions), null, call_counts, transitions)
        survival_rates = _compute_survival_rates(boundary, rounds, transitions)
        cost = sum(
            call_count * (rate * mass).sum()
            for call_count, rate, mass in zip(call_counts, survival_rates, null, strict=False)
        )
        miss_rates = 1 - survival_rates[-1][edge]
        if miss_rates.max() <= MISS_RATE and cost < min_cost:
            best, min_cost = boundary, cost
        # The target rate is lowered until a valid boundary is found.
        target_rate = MISS_RATE * 0.95 ** (1 if min_cost < np.inf else max(1, iteration - _ITERATIONS // 4))
        penalties *= np.clip(miss_rates / target_rate, 0.5, 2) ** (0.7 / (1 + iteration / 20))
    best[-1] = max_false_positives
    return best


def _compute_transition(early_count: int, late_count: int) -> FloatArray:
    """Return the hypergeometric P(hits among the first `early_count` | hits among `late_count`)."""
    early, late = np.arange(early_count + 1)[:, None], np.arange(late_count + 1)
    return _flush_to_zero(
        np.exp(
            _compute_log_binomial(early_count, early)
            + _compute_log_binomial(late_count - early_count, late - early)
            - _compute_log_binomial(late_count, late)
        )
    )


def _flush_to_zero(probabilities: FloatArray) -> FloatArray:
    """Products of tiny probabilities would be subnormal numbers, which are many times slower."""
    return np.where(probabilities > 1e-30, probabilities, 0.0)


def _compute_log_binomial(total: int, chosen: IntArray) -> FloatArray:
    return np.asarray(gammaln(total + 1) - gammaln(chosen + 1) - gammaln(total - chosen + 1))


def _compute_null_distribution(positive_count: int, negative_count: int) -> FloatArray:
    """Return a prior over the final hits of typical rules. It sets the cost, and never the miss rate."""
    rates = np.linspace(0.03, 0.97, 33)[:, None]
    angles, midpoints = np.arcsin(np.sqrt(rates)), (rates + rates.T) / 2
    weights = midpoints * (1 - midpoints) * np.exp(-(((angles - angles.T) / _PRIOR_DEVIATION) ** 2) / 2)
    by_rate = [
        _flush_to_zero(scipy.stats.binom.pmf(np.arange(size + 1), size, rates))
        for size in (positive_count, negative_count)
    ]
    return np.asarray(by_rate[0].T @ weights @ by_rate[1] / weights.sum())


def _propagate_backward(final: FloatArray, transitions: Sequence[tuple[FloatArray, FloatArray]]) -> list[FloatArray]:
    """Return the marginal of a measure on the final hits, at each round."""
    measures = [final]
    for rows, columns in reversed(transitions):
        measures.append(rows @ measures[-1] @ columns.T)
    return measures[::-1]


def _find_cheapest_boundary(
    miss_costs: list[FloatArray],
    null: list[FloatArray],
    call_counts: IntArray,
    transitions: Sequence[tuple[FloatArray, FloatArray]],
) -> IntArray:
    positive_count, negative_count = np.subtract(null[-1].shape, 1)
    boundary = np.full((len(null), positive_count + 1), negative_count)
    loss = np.zeros_like(null[-1])
    for round_index in reversed(range(len(transitions))):
        rows, columns = transitions[round_index]
        continuation_cost = call_counts[round_index] * null[round_index] + rows @ loss @ columns.T
        continues = continuation_cost < miss_costs[round_index]
        loss = np.minimum(continuation_cost, miss_costs[round_index])
        # Survival is monotonic: increasing in hits among the positives, decreasing in hits among the negatives.
        limits = np.max(np.where(continues, np.arange(continues.shape[1]), -1), axis=1)
        boundary[round_index, : len(limits)] = np.maximum.accumulate(limits)
    return boundary


def _compute_survival_rates(
    boundary: IntArray, rounds: Sequence[RoundSize], transitions: Sequence[tuple[FloatArray, FloatArray]]
) -> list[FloatArray]:
    """Return, for each round and pair of hit counts, the fraction of orderings in which the rule has survived."""
    rates: list[FloatArray] = []
    for round_index, (positive_count, negative_count) in enumerate(rounds):
        arriving = (
            transitions[round_index - 1][0].T @ rates[-1] @ transitions[round_index - 1][1] if round_index else 1.0
        )
        rates.append(
            np.where(np.arange(negative_count + 1) <= boundary[round_index, : positive_count + 1, None], arriving, 0.0)
        )
    return rates
