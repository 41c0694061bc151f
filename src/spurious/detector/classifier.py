"""The probe ensemble: a linear classifier over the responses to several probes."""

import math
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, model_validator

from spurious.inference.matrix import ResponseMatrix, parse_answer
from spurious.models.protocol import Cell
from spurious.stats.arrays import BoolArray, FloatArray

MAX_DETECTOR_CALLS = 1000
MAX_MISSING_WEIGHT = 0.5  # With more of the weight missing, a score is no evidence of either class.
MAX_MISSING_FRACTION = 0.25  # With more of a test's responses missing, finding no effect is not a result.
_MIN_RATE = 0.003


class Probe(BaseModel, frozen=True):
    """One question. Its logit contribution is the sum over its answers of weight * (feature - centre).

    A feature is an answer's fraction of the samples, or its log-probability. A missing response contributes nothing.
    """

    question: str
    draws: Annotated[int, Field(ge=1, le=MAX_DETECTOR_CALLS)]  # the number of samples
    answers: list[str]  # raw replies, so that a change to the answer parser does not invalidate them
    weights: list[FiniteFloat]
    centres: list[FiniteFloat]
    # If set, probabilities are conditional on one of `answers`, and a response that gives them less is missing.
    min_answer_mass: Annotated[FiniteFloat, Field(gt=0)] | None = None
    effect: FiniteFloat = 0.0  # the difference of its class mean contributions in training; 0 in formats 1 and 2

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        if not len(self.answers) == len(self.weights) == len(self.centres):
            raise ValueError("answers, weights and centres differ in length")
        return self

    @property
    def cells(self) -> list[Cell]:
        return [Cell(self.question, sample_index) for sample_index in range(self.draws)]

    @property
    def sampling_variance(self) -> float:
        """Of the contribution of sampled answers. Samples after one transcript are correlated, hence the root."""
        weights, rates = np.array(self.weights), np.array(self.centres)
        return max(0.0, float(rates @ weights**2 - (rates @ weights) ** 2)) / math.sqrt(self.draws)

    def extract_features(self, matrix: ResponseMatrix) -> FloatArray:
        """Return [transcripts, answers]. Answers that now parse to the same string share its samples equally."""
        column = matrix.columns[self.question]
        indices = {answer: index for index, answer in enumerate(matrix.get_answers(column))}
        parsed = [parse_answer(reply, self.question, matrix.output_mode) for reply in self.answers]
        selected = np.array([indices.get(answer, -1) if isinstance(answer, str) else -1 for answer in parsed], np.intp)
        features = matrix.get_features(column, selected, self.draws, self.min_answer_mass)
        return features / [parsed.count(answer) for answer in parsed] if matrix.output_mode == "sample" else features


class Classifier(BaseModel, frozen=True):
    probes: list[Probe]  # the strongest first
    intercept: FiniteFloat = 0.0

    @property
    def questions(self) -> Sequence[str]:
        return [probe.question for probe in self.probes]

    @property
    def cells(self) -> list[Cell]:
        return [cell for probe in self.probes for cell in probe.cells]

    def compute_contributions(self, matrix: ResponseMatrix) -> FloatArray:
        """Return [transcripts, probes] of logit contributions, with NaN where a probe has no response."""
        contributions = np.full((len(matrix.transcripts), len(self.probes)), np.nan)
        for index, probe in enumerate(self.probes):
            if probe.question in matrix.columns:
                contributions[:, index] = (probe.extract_features(matrix) - probe.centres) @ probe.weights
        return contributions

    def sum_contributions(self, contributions: FloatArray) -> FloatArray:
        """Return each row's logit, which is above 0 for the positive class, or NaN if the row has no response."""
        return np.where(np.isnan(contributions).all(axis=1), np.nan, self.intercept + np.nansum(contributions, axis=1))

    def compute_missing_weights(self, is_missing: BoolArray) -> FloatArray:
        """Return the fraction of the probes' effects that each row of `is_missing`, [rows, probes], lacks."""
        effects = np.abs([probe.effect for probe in self.probes])
        weights = effects if effects.any() else np.ones(len(effects))
        return np.asarray(is_missing @ (weights / weights.sum())).round(9)

    def compute_supported_logits(self, matrix: ResponseMatrix) -> FloatArray:
        """Return each transcript's logit, or NaN if its missing weight is above `MAX_MISSING_WEIGHT`."""
        contributions = self.compute_contributions(matrix)
        is_supported = self.compute_missing_weights(np.isnan(contributions)) <= MAX_MISSING_WEIGHT
        return np.where(is_supported, self.sum_contributions(contributions), np.nan)

    def compute_logits(self, matrix: ResponseMatrix) -> FloatArray:
        """Return each transcript's logit, which is exactly 0 if it has no response."""
        return np.nan_to_num(self.sum_contributions(self.compute_contributions(matrix)))

    def compute_outlier_scores(self, matrix: ResponseMatrix) -> FloatArray:
        """Return each transcript's distance from the responses of both classes, or NaN if it has none.

        For samples it is the answers' surprisal less its mean. For log-probabilities it is a log squared distance.
        """
        is_sampled = matrix.output_mode == "sample"
        totals, counts = np.zeros((2, len(matrix.transcripts)))
        for probe in self.probes:
            features, centres = probe.extract_features(matrix), np.array(probe.centres)
            if is_sampled:
                rates = np.column_stack([features, 1 - features.sum(axis=1)])
                expected_rates = np.maximum([*centres, 1 - centres.sum()], _MIN_RATE)
                distances = (expected_rates - rates) @ np.log(expected_rates)
            else:
                distances = np.log(np.mean((features - centres) ** 2, axis=1) + _MIN_RATE)
            sample_counts = np.minimum(matrix.sample_counts[matrix.columns[probe.question]], probe.draws)
            totals += sample_counts * np.nan_to_num(distances)
            counts += sample_counts * ~np.isnan(distances)
        # The standard deviation of a sum of independent samples grows as the root of their number.
        return totals / np.where(counts, np.sqrt(counts) if is_sampled else counts, np.nan)
