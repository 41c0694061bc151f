"""A probe's answer rate in each source, held-out ones included, with its confidence interval."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from spurious.inference.matrix import ResponseMatrix
from spurious.screening.result import TopProbe
from spurious.stats.arrays import FloatArray
from spurious.stats.intervals import estimate_bounded_mean, estimate_probability_mean


@dataclass(frozen=True)
class RateDefinition:
    """How a screen measures one answer, so that the hold-out is measured alike."""

    question: str
    answer: str
    word_fraction: float  # of the first token's probability, which continues as the word that is shown
    conditioning_answers: Sequence[str]  # if there are any, the rate is conditional on one of them
    min_answer_mass: float | None

    def compute_rates(self, matrix: ResponseMatrix) -> FloatArray:
        """Return the rate in each row's first sample, or NaN if that is missing."""
        column = matrix.columns[self.question]
        counts, answers = matrix.count_answers(column, 1), np.array(matrix.get_answers(column), object)
        totals = counts.any(axis=1).astype(float)
        if self.conditioning_answers:
            totals = counts[:, np.isin(answers, self.conditioning_answers)].sum(axis=1)
        totals[(totals == 0) | (totals < (self.min_answer_mass or 0))] = np.nan
        return np.asarray(self.word_fraction * counts[:, answers == self.answer].sum(axis=1) / totals)


def add_source_rates(probe: TopProbe, definition: RateDefinition, matrices: Iterable[ResponseMatrix]) -> TopProbe:
    means = {}
    for matrix in (matrix for matrix in matrices if probe.question in matrix.columns):
        rates = definition.compute_rates(matrix)
        sources, groups = (np.array([getattr(row, name) for row in matrix.transcripts]) for name in ("source", "group"))
        estimate = estimate_bounded_mean if matrix.output_mode == "sample" else estimate_probability_mean
        for source in dict.fromkeys(sources[~np.isnan(rates)].tolist()):
            mask = (sources == source) & ~np.isnan(rates)
            means[source] = estimate(rates[mask], np.unique(groups[mask], return_inverse=True)[1])
    return probe.model_copy(
        update={
            "source_rates": {source: mean.value for source, mean in means.items()},
            "source_intervals": {source: (mean.low, mean.high) for source, mean in means.items()},
        }
    )
