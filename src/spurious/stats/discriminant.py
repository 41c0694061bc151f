"""Linear classifiers for many features and few transcripts."""

from typing import Any

import numpy as np

from spurious.stats.arrays import BoolArray, FloatArray, IntArray, StringArray


def center_within_groups(values: FloatArray, groups: IntArray | BoolArray | StringArray) -> FloatArray:
    """Return each row minus the mean of its group."""
    centered = values.astype(float)
    for group in np.unique(groups):
        centered[groups == group] -= values[groups == group].mean(axis=0)
    return centered


def fit_ridge_discriminant(features: FloatArray, is_positive: BoolArray, ridge: float) -> FloatArray:
    """Return Fisher's discriminant on standardized features, with `ridge` added to their correlations' diagonal."""
    residuals = center_within_groups(features, is_positive)
    deviations = np.sqrt(residuals.var(axis=0) + 1e-4)
    difference = (features[is_positive].mean(axis=0) - features[~is_positive].mean(axis=0)) / deviations
    class_sizes = np.where(is_positive, is_positive.sum(), (~is_positive).sum())
    scaled = residuals / deviations / np.sqrt(2 * class_sizes)[:, None]
    # By Woodbury's identity, the system to solve has the size of the transcripts, not of the features.
    dual = np.linalg.solve(scaled @ scaled.T + ridge * np.eye(len(scaled)), scaled @ difference)
    return np.asarray((difference - scaled.T @ dual) / ridge / deviations)


def allocate_samples(
    differences: FloatArray, covariance: FloatArray, sampling_variances: FloatArray, call_count: int
) -> tuple[IntArray, FloatArray]:
    """Return each question's number of samples and its weight, adding each call where it adds the most separation.

    The class means of a question's score differ by `differences`. Within a class, scores that average n samples have
    `covariance`, plus `sampling_variances` / n.
    """

    def compute_weights(allocation: IntArray) -> FloatArray:
        used, weights = np.flatnonzero(allocation), np.zeros(len(differences))
        noise = covariance[np.ix_(used, used)] + np.diag(sampling_variances[used] / allocation[used])
        weights[used] = np.linalg.solve(noise, differences[used])
        return weights

    allocation = np.zeros(len(differences), np.intp)
    for _ in range(call_count):
        candidates = allocation + np.eye(len(differences), dtype=np.intp)
        allocation = max(candidates, key=lambda candidate: float(compute_weights(candidate) @ differences))
    return allocation, compute_weights(allocation)


def compute_shrunk_correlations(residuals: FloatArray) -> FloatArray:
    """Return the correlations with a zero diagonal, shrunk by the part that sampling alone would give."""
    scaled = residuals / np.sqrt(np.sum(residuals**2, axis=0) + 1e-12)
    correlations = scaled.T @ scaled
    np.fill_diagonal(correlations, 0)
    pair_count = max(1, len(correlations) * (len(correlations) - 1))
    return np.asarray(correlations * max(0.0, 1 - pair_count / len(residuals) / (np.sum(correlations**2) + 1e-12)))


def make_logistic_regression(inverse_penalty: float) -> Any:
    """Return scikit-learn's estimator with balanced class weights. `inverse_penalty` is the paper's C."""
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(alpha=1 / inverse_penalty, class_weight="balanced", max_iter=1000)


def fit_logistic(features: Any, is_positive: BoolArray, inverse_penalty: float) -> tuple[FloatArray, float]:
    """Return the weights and the intercept."""
    fitted = make_logistic_regression(inverse_penalty).fit(features, is_positive)
    return fitted.coef_[0], float(fitted.intercept_[0])
