"""Each question's accuracy and significance, and the permutation null."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr

from spurious.inference.matrix import ResponseMatrix
from spurious.screening.result import NullCurve, Question
from spurious.screening.selection import FeatureColumns, SelectionResult
from spurious.stats.arrays import BoolArray, FloatArray
from spurious.stats.rules import (
    compute_permuted_accuracies,
    compute_question_p_value,
    drop_missing_rows,
    find_best_rule,
)
from spurious.stats.shrinkage import estimate_effect_sizes, estimate_rate_differences

FAMILYWISE_ALPHA = 0.05
_PERMUTATION_COUNT = 20


def compute_shrunk_accuracies(matrix: ResponseMatrix, is_positive: BoolArray) -> list[FloatArray]:
    """Return, for each question, the empirical Bayes estimate of the accuracy of each answer's rule."""
    columns = FeatureColumns(matrix, np.arange(len(matrix.questions)), np.arange(len(is_positive)))
    if matrix.output_mode == "sample":
        return [(1 + np.abs(differences)) / 2 for _, differences in estimate_rate_differences(columns, is_positive)]
    return [ndtr(np.abs(effect_sizes) / 2) for effect_sizes in estimate_effect_sizes(columns, is_positive)]


def score_questions(
    matrix: ResponseMatrix, is_positive: BoolArray, selection: SelectionResult, shrunk_accuracies: Sequence[FloatArray]
) -> list[Question]:
    """Score every question. `matrix` must hold the cells of `selection` and no others."""
    # Members of a group are not independent, so the test takes one of each, chosen without regard to its label.
    shuffled_rows = np.argsort([transcript.digest for transcript in matrix.transcripts])
    groups = [matrix.transcripts[row].group for row in shuffled_rows.tolist()]
    independent_rows = shuffled_rows[np.unique(groups, return_index=True)[1]]
    questions = []
    for column, shrunk in enumerate(shrunk_accuracies):
        features = matrix.get_first_sample_features(column)[1]
        rule = find_best_rule(features, is_positive)
        # Only a question that reached the last round is tested, but Bonferroni's correction counts all of them.
        is_testable = rule and len(selection.get_fetched_rows(column)) == len(is_positive)
        p_value = (
            compute_question_p_value(features[independent_rows], is_positive[independent_rows]) if is_testable else 1.0
        )
        questions.append(
            Question(
                text=matrix.questions[column],
                status="kept" if selection.rounds_survived[column] == len(selection.rounds) else "dropped",
                accuracy=rule.accuracy if rule else 0.5,
                shrunk_accuracy=min(rule.accuracy, shrunk[rule.answer]) if rule else 0.5,
                significant=p_value * len(matrix.questions) <= FAMILYWISE_ALPHA,
                transcripts=len(drop_missing_rows(features, is_positive)[0]),
            )
        )
    return questions


def compute_null_curve(
    matrix: ResponseMatrix, is_positive: BoolArray, selection: SelectionResult, seed: int
) -> NullCurve:
    rows = selection.get_fetched_rows(int(np.argmin(selection.rounds_survived)))
    rng, real, shuffled = np.random.default_rng(abs(seed)), [], []
    for features in FeatureColumns(matrix, np.arange(len(matrix.questions)), rows):
        real.append(rule.accuracy if (rule := find_best_rule(features, is_positive[rows])) else 0.5)
        shuffled.append(compute_permuted_accuracies(features, is_positive[rows], _PERMUTATION_COUNT, rng))
    levels = np.linspace(0.5, 1, 51).round(2)
    real_curve, shuffled_curve = (
        [float(np.mean(accuracies >= level - 1e-9)) for level in levels]
        for accuracies in map(np.array, (real, shuffled))
    )
    return NullCurve(transcripts=len(rows), accuracies=levels.tolist(), real=real_curve, shuffled=shuffled_curve)


def sort_questions(questions: Sequence[Question], selection: SelectionResult) -> list[Question]:
    """Return the questions with the best first."""
    accuracies = np.array([question.accuracy for question in questions])
    return [questions[column] for column in np.lexsort((-accuracies, -selection.rounds_survived)).tolist()]
