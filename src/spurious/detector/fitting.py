"""Fitting the ensemble classifier to the top-k questions: logistic regression, or a linear discriminant."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spurious.detector.classifier import Classifier, Probe
from spurious.detector.redaction import LeakageFilter
from spurious.inference.matrix import MAX_FIRST_TOKENS, ResponseMatrix, is_constant
from spurious.stats.arrays import BoolArray, FloatArray, IntArray
from spurious.stats.discriminant import (
    allocate_samples,
    center_within_groups,
    compute_shrunk_correlations,
    fit_logistic,
    fit_ridge_discriminant,
)
from spurious.stats.rules import drop_missing_rows
from spurious.stats.shrinkage import estimate_rate_differences

PAPER_SAMPLE_COUNT = 2
_PAPER_MAX_ANSWERS = 8
_PAPER_C = 0.3
_MAX_SAMPLED_ANSWERS = 24
_RIDGE = 1.0
_DEFAULT_INTRACLASS_CORRELATION = 0.2  # of two samples after one transcript, if no cell was sampled twice


@dataclass(frozen=True)
class TrainingSet:
    matrix: ResponseMatrix
    rows: IntArray
    all_labels: BoolArray  # of every row of the matrix; true for the positive class
    leakage_filter: LeakageFilter

    @property
    def is_positive(self) -> BoolArray:
        return self.all_labels[self.rows]


@dataclass(frozen=True)
class _QuestionFeatures:
    question: str
    replies: list[str]
    features: FloatArray  # [training rows, replies]
    min_answer_mass: float | None
    is_positive: BoolArray

    def build_probe(self, sample_count: int, weights: FloatArray, centres: FloatArray) -> Probe:
        contributions = self.features @ weights
        return Probe(
            question=self.question,
            draws=sample_count,
            answers=self.replies,
            weights=weights.tolist(),
            centres=centres.tolist(),
            min_answer_mass=self.min_answer_mass,
            effect=float(np.nanmean(contributions[self.is_positive]) - np.nanmean(contributions[~self.is_positive])),
        )


def fit_logistic_classifier(training: TrainingSet, shortlist: Sequence[int]) -> Classifier:
    """Fit the paper's logistic regression to the rates of each question's most common answers."""
    questions = list(_extract_features(training, shortlist, _PAPER_MAX_ANSWERS, PAPER_SAMPLE_COUNT).values())
    if not questions:
        return Classifier(probes=[])
    features, centres = _center_features(questions, training.is_positive)
    weights, intercept = fit_logistic(features, training.is_positive, _PAPER_C)
    return Classifier(probes=_build_probes(questions, PAPER_SAMPLE_COUNT, weights, centres), intercept=intercept)


def fit_logprob_classifier(training: TrainingSet, shortlist: Sequence[int]) -> Classifier:
    """Fit a ridge-regularized linear discriminant to the log-probabilities of the likely first tokens."""
    questions = list(_extract_features(training, shortlist, MAX_FIRST_TOKENS, 1).values())
    if not questions:
        return Classifier(probes=[])
    features, centres = _center_features(questions, training.is_positive)
    # A constant feature's rounding error follows the answer mass, and would decide the sign of a logit near 0.
    weights = fit_ridge_discriminant(np.where(is_constant(features), 0, features), training.is_positive, _RIDGE)
    return Classifier(probes=_build_probes(questions, 1, weights, centres))


def fit_sample_classifier(
    training: TrainingSet, shortlist: Sequence[int], sample_count: int, call_count: int
) -> Classifier:
    """Weight each answer by its shrunk log odds ratio, and allocate `call_count` samples greedily to the questions."""
    is_positive = training.is_positive
    by_column = _extract_features(training, shortlist, _MAX_SAMPLED_ANSWERS, sample_count)
    if not by_column:
        return Classifier(probes=[])
    questions = list(by_column.values())
    answer_counts = [training.matrix.count_answers(column, sample_count)[training.rows] for column in by_column]
    correlation = _estimate_intraclass_correlation(answer_counts, is_positive)
    sample_sizes = np.array([counts.sum(axis=1) for counts in answer_counts])
    effective_sizes = sample_sizes / (1 + np.maximum(sample_sizes - 1, 0) * correlation)
    midpoints, differences = zip(
        *estimate_rate_differences([question.features for question in questions], is_positive, list(effective_sizes)),
        strict=True,
    )
    # The answers that are left out have weight 0, so they are the reference category.
    weights = [
        difference / np.maximum(midpoint, 1e-9) + difference.sum() / max(1 - midpoint.sum(), 0.05)
        for midpoint, difference in zip(midpoints, differences, strict=True)
    ]
    separations = np.array(list(map(np.dot, weights, differences, strict=True))) + 1e-9
    scores = [(question.features - midpoints[index]) @ weights[index] for index, question in enumerate(questions)]
    correlations = compute_shrunk_correlations(
        center_within_groups(np.nan_to_num(np.column_stack(scores)), is_positive)
    )
    deviations = np.sqrt(separations * (correlation + (1 - correlation) / sample_count))
    covariance = _project_to_psd(correlations * np.outer(deviations, deviations) + np.diag(correlation * separations))
    allocation, factors = allocate_samples(separations, covariance, (1 - correlation) * separations, call_count)
    used = sorted(
        np.flatnonzero(allocation), key=lambda index: -factors[index] * separations[index] / allocation[index]
    )
    return Classifier(
        probes=[
            questions[index].build_probe(int(allocation[index]), factors[index] * weights[index], midpoints[index])
            for index in used
        ]
    )


def _extract_features(
    training: TrainingSet, shortlist: Sequence[int], max_answers: int, sample_count: int
) -> dict[int, _QuestionFeatures]:
    """Return, by column, the most common answers of each question that was answered under both labels."""
    matrix, by_column = training.matrix, {}
    for column in shortlist:
        counts = matrix.count_answers(column, sample_count)[training.rows]
        replies = {
            answer: reply
            for answer in matrix.select_answers(column, counts, max_answers)
            if (reply := training.leakage_filter.get_safe_reply(matrix, column, answer)) is not None
        }
        answers = np.array(list(replies), np.intp)
        min_mass = matrix.compute_min_answer_mass(counts[:, answers])
        features = matrix.get_features(column, answers, sample_count, min_mass)[training.rows]
        if len(set(drop_missing_rows(features, training.is_positive)[1])) == 2:
            by_column[column] = _QuestionFeatures(
                matrix.questions[column], list(replies.values()), features, min_mass, training.is_positive
            )
    return by_column


def _center_features(questions: Sequence[_QuestionFeatures], is_positive: BoolArray) -> tuple[FloatArray, FloatArray]:
    """Center the features on the midpoint of the class means, which is also the imputed value of a missing one."""
    features = np.hstack([question.features for question in questions])
    centres = (np.nanmean(features[is_positive], axis=0) + np.nanmean(features[~is_positive], axis=0)) / 2
    return np.nan_to_num(features - centres), centres


def _build_probes(
    questions: Sequence[_QuestionFeatures], sample_count: int, weights: FloatArray, centres: FloatArray
) -> list[Probe]:
    ends = np.cumsum([len(question.replies) for question in questions])[:-1]
    parts = zip(questions, np.split(weights, ends), np.split(centres, ends), strict=True)
    return [question.build_probe(sample_count, weight, centre) for question, weight, centre in parts]


def _estimate_intraclass_correlation(answer_counts: Sequence[FloatArray], is_positive: BoolArray) -> float:
    """Return how much more often two samples agree after one transcript than after two of the same class."""
    excess_agreement = max_excess = 0.0
    for counts in (by_row[mask] for by_row in answer_counts for mask in (is_positive, ~is_positive)):
        sample_sizes = counts.sum(axis=1)
        pair_count = np.sum(sample_sizes * (sample_sizes - 1))
        chance_agreement = np.sum((counts.sum(axis=0) / max(1.0, sample_sizes.sum())) ** 2)
        excess_agreement += np.sum(counts * (counts - 1)) - pair_count * chance_agreement
        max_excess += pair_count * (1 - chance_agreement)
    return float(np.clip(excess_agreement / max_excess, 0.01, 0.99)) if max_excess else _DEFAULT_INTRACLASS_CORRELATION


def _project_to_psd(matrix: FloatArray) -> FloatArray:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return np.asarray(eigenvectors * np.maximum(eigenvalues, 0) @ eigenvectors.T)
