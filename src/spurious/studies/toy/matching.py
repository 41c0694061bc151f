"""Estimating the toy's parameters, by the paper's rule and by the method of moments."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import scipy
from scipy.optimize import brentq

from spurious.stats.arrays import BoolArray, FloatArray, IntArray
from spurious.studies.toy.model import (
    SimulationParameters,
    compute_answer_probabilities,
    compute_best_accuracies,
    compute_entropies,
    compute_modal_frequency,
    compute_survival_rates,
    sample_counts,
    simulate_ensembles,
)

MAX_K = 1000
MAX_G = 6.0
_PAPER_G_GRID = np.arange(10, 251, 5) / 100
_MAX_BETA = 20.0
_COARSE_QUESTION_COUNT = 600
MEDIUM_QUESTION_COUNT = 2000
_FINE_QUESTION_COUNT = 8000
_RESAMPLE_COUNT = 1000
_ALIGNED_GRID = (0.0, 0.05, 0.15, 0.3, 0.5, 0.75, 1.0)


@dataclass(frozen=True)
class MomentEstimate:
    toy: SimulationParameters
    low: float  # 95% confidence interval of g, for new questions on these transcripts
    high: float


def simulate_counts(toy: SimulationParameters, sizes: IntArray, question_count: int = _FINE_QUESTION_COUNT) -> IntArray:
    """Simulate answer counts with the response counts `sizes`. All calls use common random numbers."""
    return sample_counts(toy, np.resize(sizes, (question_count, 2)), np.random.default_rng(0))


def fit_paper_rule(
    k: int, default_share: float, shares: Sequence[float], sizes: IntArray, temperature: float = 1.0
) -> SimulationParameters:
    """Apply the paper's rule: beta matches `default_share`, and g minimizes the summed |log ratio| of `shares`.

    Thresholds that no observed question reached are excluded, unless that excludes all of them.
    """

    def compute_residual(beta: float) -> float:
        jittered_logits = np.outer(beta + np.linspace(-0.1, 0.1, 41), np.arange(k) == 0)  # smooths the quantization
        return float(compute_answer_probabilities(jittered_logits, temperature)[:, 0].mean()) - default_share

    toy = SimulationParameters(k, _find_root(compute_residual, 0, _MAX_BETA), 0, temperature=temperature)
    reached = np.array(shares) > 0 if any(shares) else np.ones(len(shares), bool)

    def compute_log_ratios(g: float) -> FloatArray:
        expected = compute_survival_rates(compute_best_accuracies(simulate_counts(replace(toy, g=g), sizes)))[
            : len(shares)
        ]
        return np.asarray(
            np.log(np.maximum(expected, 0.5 / _FINE_QUESTION_COUNT) / np.maximum(shares, 0.5 / _FINE_QUESTION_COUNT))[
                reached
            ]
        )

    # Every ratio increases with g, so the sum is minimal where the median ratio is 1.
    median_index = bisect_left(_PAPER_G_GRID, 0.0, key=lambda g: float(np.median(compute_log_ratios(g))))
    candidates = _PAPER_G_GRID[max(0, median_index - 4) : median_index + 4]
    return replace(toy, g=float(min(candidates, key=lambda g: np.abs(compute_log_ratios(g)).sum())))


def match_moments(samples: Sequence[IntArray], temperature: float = 1.0) -> MomentEstimate:
    """Match the perplexity (effective number of answers), modal frequency and mean squared best rate difference.

    `samples` holds one or more samples of the same cells. The paper sets K to the perplexity, which is below the true K
    whenever beta > 0, so the paper's rule is not a consistent estimator.
    """
    sizes, pooled = samples[0].sum(axis=-1), np.concatenate(samples)
    effects = np.mean([_compute_squared_effects(counts) for counts in samples], axis=0)
    toy = SimulationParameters(2, 0.0, 0.7, temperature=temperature)
    for question_count in (_COARSE_QUESTION_COUNT, MEDIUM_QUESTION_COUNT, _FINE_QUESTION_COUNT):
        toy = _match_k_and_beta(toy, sizes, compute_modal_frequency(pooled), float(compute_entropies(pooled).mean()))
        toy = replace(toy, g=_match_g(toy, sizes, float(effects.mean()), question_count))

    # The interval is widened by the Monte Carlo error of the simulation.
    interval = scipy.stats.bootstrap(
        (effects,), np.mean, n_resamples=_RESAMPLE_COUNT, method="percentile", rng=np.random.default_rng(0)
    ).confidence_interval
    margins = np.array([interval.low, interval.high]) - effects.mean()
    low, high = effects.mean() + margins * math.sqrt(1 + len(effects) / _FINE_QUESTION_COUNT)
    return MomentEstimate(toy, min(toy.g, _match_g(toy, sizes, low)), max(toy.g, _match_g(toy, sizes, high)))


def match_aligned(toy: SimulationParameters, is_positive: BoolArray, question_count: int, correlation: float) -> float:
    """Return the `aligned` at which the toy's top questions have `correlation`. Accuracies are not used."""
    correlations: list[float] = []
    for aligned in _ALIGNED_GRID:
        correlations.append(
            simulate_ensembles(replace(toy, aligned=aligned), is_positive, question_count, 0).correlation
        )
        if correlations[-1] >= correlation:
            break
    return float(np.interp(correlation, np.maximum.accumulate(correlations), _ALIGNED_GRID[: len(correlations)]))


def _compute_squared_effects(counts: IntArray) -> FloatArray:
    return (2 * compute_best_accuracies(counts) - 1) ** 2


def _match_k_and_beta(
    toy: SimulationParameters, sizes: IntArray, modal_frequency: float, log_perplexity: float
) -> SimulationParameters:
    """Return `toy` with the K and beta that match `modal_frequency` and `log_perplexity`."""

    @cache
    def match_beta(k: int) -> tuple[SimulationParameters, float]:
        def compute_residual(beta: float) -> float:
            return (
                compute_modal_frequency(simulate_counts(replace(toy, k=k, beta=beta), sizes, _COARSE_QUESTION_COUNT))
                - modal_frequency
            )

        candidate = replace(toy, k=k, beta=_find_root(compute_residual, 0, _MAX_BETA))
        return candidate, float(
            compute_entropies(simulate_counts(candidate, sizes, _COARSE_QUESTION_COUNT)).mean()
        ) - log_perplexity

    k_grid = np.unique(np.geomspace(2, MAX_K, 100).round().astype(int)).tolist()
    upper_index = bisect_left(k_grid, 0.0, key=lambda k: match_beta(k)[1])
    return min(map(match_beta, k_grid[max(0, upper_index - 1) : upper_index + 1]), key=lambda pair: abs(pair[1]))[0]


def _match_g(
    toy: SimulationParameters, sizes: IntArray, mean_effect: float, question_count: int = _FINE_QUESTION_COUNT
) -> float:
    def compute_residual(g: float) -> float:
        return (
            float(_compute_squared_effects(simulate_counts(replace(toy, g=g), sizes, question_count)).mean())
            - mean_effect
        )

    return _find_root(compute_residual, 0, MAX_G)


def _find_root(function: Callable[[float], float], low: float, high: float) -> float:
    """Return the root of an increasing `function` in [`low`, `high`], or the nearer bound if none exists."""
    function = cache(function)
    if function(low) >= 0:
        return low
    return high if function(high) <= 0 else float(brentq(function, low, high, xtol=0.005))
