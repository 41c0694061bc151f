"""Empirical Bayes estimates of many effects, which the winner's curse does not bias."""

from collections.abc import Sequence

import numpy as np

from spurious.stats.arrays import BoolArray, FloatArray
from spurious.stats.rules import drop_missing_rows

_PRIOR_DEVIATIONS = np.array([0.02, 0.15, 0.3, 0.6, 1.0, 1.6, 2.5, 4.0])
# The variance of Cohen's d grows with its square, so beyond this a larger d would have a smaller posterior mean.
_MAX_EFFECT_SIZE = 8.0
_EM_ITERATIONS = 40
_MAX_FITTED_EFFECTS = 20_000


def shrink_effects(effects: Sequence[FloatArray], variances: Sequence[FloatArray]) -> list[FloatArray]:
    """Return posterior means, under a mixture of zero-mean normal priors that is fitted to all of `effects` by EM.

    Neither selecting the largest nor optional stopping biases a posterior mean.
    """
    effect, variance = np.concatenate(effects)[:, None], np.concatenate(variances)[:, None]
    marginal_variance = _PRIOR_DEVIATIONS**2 + variance
    log_likelihood = -(effect**2 / marginal_variance + np.log(marginal_variance)) / 2
    likelihood = np.exp(log_likelihood - log_likelihood.max(axis=1, keepdims=True))
    subsample = likelihood[:: 1 + len(likelihood) // _MAX_FITTED_EFFECTS]
    prior = np.full(len(_PRIOR_DEVIATIONS), 1 / len(_PRIOR_DEVIATIONS))
    for _ in range(_EM_ITERATIONS):
        prior = (prior * (subsample.T @ (1 / (subsample @ prior))) + 0.1) / (len(subsample) + 0.1 * len(prior))
    posterior = likelihood * prior
    means = effect[:, 0] * (posterior * _PRIOR_DEVIATIONS**2 / marginal_variance).sum(axis=1) / posterior.sum(axis=1)
    return np.split(means, np.cumsum([len(part) for part in effects])[:-1])


def estimate_rate_differences(
    columns: Sequence[FloatArray], is_positive: BoolArray, effective_sizes: Sequence[FloatArray] | None = None
) -> list[tuple[FloatArray, FloatArray]]:
    """Return, for each question's answers, the midpoint of the class rates and their shrunk difference.

    `effective_sizes` is the number of independent samples behind each transcript's rates.
    """
    midpoints, effects, variances = [], [], []
    for index, rates in enumerate(columns):
        weights = ~np.isnan(rates).any(axis=1) * (1.0 if effective_sizes is None else effective_sizes[index])
        class_weights = np.stack([weights * is_positive, weights * ~is_positive])
        class_sizes = class_weights.sum(axis=1, keepdims=True) + 1e-9
        class_rates = class_weights / class_sizes @ np.nan_to_num(rates)
        midpoints.append(midpoint := class_rates.mean(axis=0))
        # On the log odds scale, common and rare answers have effects of similar size.
        scale = np.maximum(midpoint * (1 - midpoint), 1e-9)
        effects.append((class_rates[0] - class_rates[1]) / scale)
        variances.append(np.sum(1 / class_sizes) / scale)
    return [
        (midpoint, effect * midpoint * (1 - midpoint))
        for midpoint, effect in zip(midpoints, shrink_effects(effects, variances), strict=True)
    ]


def estimate_effect_sizes(columns: Sequence[FloatArray], is_positive: BoolArray) -> list[FloatArray]:
    """Return the shrunk Cohen's d of each answer of each question."""
    effects, variances = [], []
    for column in columns:
        features, labels = drop_missing_rows(column, is_positive)
        classes = features[labels], features[~labels]
        if min(map(len, classes)) < 2:
            effects.append(np.zeros(column.shape[1]))
            variances.append(np.full(column.shape[1], 1e9))
            continue
        pooled_variance = sum(len(part) * part.var(axis=0) for part in classes) / (len(features) - 2)
        effect_sizes = (classes[0].mean(axis=0) - classes[1].mean(axis=0)) / np.sqrt(pooled_variance + 1e-4)
        effects.append(effect_sizes.clip(-_MAX_EFFECT_SIZE, _MAX_EFFECT_SIZE))
        variances.append(sum(1 / len(part) for part in classes) + effects[-1] ** 2 / (2 * len(features)))
    return shrink_effects(effects, variances)
