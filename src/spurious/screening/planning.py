"""How many cells a screen will compute, and how many questions a budget buys."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from spurious.errors import InputError
from spurious.inference.cache import ResponseCache
from spurious.inference.drift import REFERENCE_TRANSCRIPT, count_reference_queries
from spurious.inference.estimate import Estimate, QueryCount, estimate_cost
from spurious.inference.matrix import FeatureDefinition
from spurious.models.assistant_prefill import FORMAT_INSTRUCTION
from spurious.models.protocol import Cell, Model, OutputMode
from spurious.questions.pool import builtin_questions
from spurious.screening.config import ScreenConfig
from spurious.screening.cross_validation import count_sources_per_class
from spurious.screening.recipes import Recipe, choose_recipe
from spurious.screening.record import hash_inputs
from spurious.screening.selection import RowOrder, shuffle_rows
from spurious.screening.stopping import NoStopping
from spurious.stats import MIN_SOURCES_PER_CLASS
from spurious.stats.arrays import BoolArray, FloatArray
from spurious.transcripts.sampling import Sample

DEFAULT_QUESTION_COUNT = 500
PLANNED_BUDGET_FRACTION = 0.85  # the rest is for the capability check, retries and estimation error
_SPENDABLE_BUDGET_FRACTION = 0.95


@dataclass(frozen=True)
class ScreenPlan:
    """A screen of one sample on one model."""

    model: Model
    settings: ScreenConfig  # as requested; `config` adds what depends on the model
    sample: Sample
    requested_questions: int | list[str] | None
    budget_usd: float | None
    budget_fraction: float = 1.0  # below 1 if another screen may follow under the same budget
    continues_format_1: bool = False  # It must then be sized and ordered as it was, to find its cached cells.
    feature_definition: FeatureDefinition = "conditional"

    @cached_property
    def config(self) -> ScreenConfig:
        limits = self.model.limits
        rate_limited = limits.calls_per_minute_per_transcript is not None
        config = replace(self.settings, rate_limited=rate_limited, zero_marginal_cost=limits.has_zero_marginal_cost)
        call_count = choose_recipe(config, self.order.sizes, 1, self.output_mode).call_count
        return replace(config, detector_calls=call_count)

    @property
    def output_mode(self) -> OutputMode:
        # Reading a local model's identity loads its weights, which a dry run should not need.
        return "probabilities" if self.model.limits.has_zero_marginal_cost else self.model.identity.read

    @cached_property
    def is_positive(self) -> BoolArray:
        """Of the screening transcripts, and then the hold-out."""
        return np.array([transcript.label == self.settings.labels[0] for transcript in self.sample.transcripts])

    @cached_property
    def order(self) -> RowOrder:
        screening = self.sample.screening
        # The miss rate of a target's boundary assumes a uniformly random order.
        by_group = self.settings.target is None and not self.continues_format_1
        return shuffle_rows(screening, self.is_positive[: len(screening)], self.settings.seed, by_group)

    @cached_property
    def questions(self) -> list[str]:
        if isinstance(self.requested_questions, list):
            return self._pool
        if not self.is_sized_by_budget:
            return self._pool[: self.requested_questions or DEFAULT_QUESTION_COUNT]

        def estimate_usd(question_count: int) -> float:
            return self._price_cells(self._count_cells(question_count)[0]) + self._reference_usd

        planned_fraction = PLANNED_BUDGET_FRACTION * self.budget_fraction
        count = bisect_right(range(1, len(self._pool) + 1), planned_fraction * (self.budget_usd or 0), key=estimate_usd)
        if not count:
            raise InputError(
                f"A budget of ${self.budget_usd:g} buys no screen of these transcripts: the minimum is "
                f"${estimate_usd(1) / planned_fraction:.2g}, for one question. Raise it, or lower --per-source or "
                "--max-tokens."
            )
        return self._pool[:count]

    @property
    def is_sized_by_budget(self) -> bool:
        return self.settings.budget_limited and bool(self._prices[1].any())

    @cached_property
    def input_hash(self) -> str:
        return hash_inputs(self.config, self.sample.transcripts, len(self.sample.screening), self.questions)

    def get_recipe(self, question_count: int, max_survivors: int | None = None) -> Recipe:
        config = replace(self.config, max_survivors=max_survivors)
        return choose_recipe(config, self.order.sizes, question_count, self.output_mode)

    def estimate_queries(self, cache: ResponseCache, expected_fraction: float = 1.0) -> Estimate:
        """Estimate the uncached cells. `expected_fraction` is 0 for a screen that may turn out to be unnecessary."""
        question_count, stopping = len(self.questions), self.get_recipe(len(self.questions)).stopping
        expected, maximum = self._count_cells(question_count)
        counts = map(
            QueryCount,
            self.sample.transcripts,
            (expected_fraction * expected).tolist(),
            np.ceil(maximum).astype(int).tolist(),
            strict=True,
        )
        round_sizes = np.diff(np.sum(stopping.rounds, axis=1), prepend=0)
        active_counts = [stopping.estimate_active_count(index, question_count)[0] for index in range(len(round_sizes))]
        concurrent_transcripts = float(np.average(round_sizes, weights=active_counts))
        uncached = cache.subtract_cached(counts, set(self.questions))
        return estimate_cost(self.model, uncached, self.questions, concurrent_transcripts)

    def compute_max_survivors(self, round_index: int, get_row_cost: Callable[[int], tuple[int, float]]) -> int:
        """Return how many questions the budget can carry past a round, at the prices billed so far.

        `get_row_cost` returns a row's cell count and cost. It reads only the cache, so a resumed run decides the same.
        """
        question_count = len(self.questions)
        rows = self.order.get_rows(self.get_recipe(question_count).stopping.rounds[round_index])
        cell_counts, billed_usd = np.zeros((2, len(self.sample.transcripts)))
        cell_counts[rows], billed_usd[rows] = np.transpose([get_row_cost(row) for row in rows.tolist()])
        quoted_usd = self._price_cells(cell_counts)
        overrun = max(1.0, billed_usd.sum() / max(quoted_usd, 1e-12))

        def project_total_usd(survivor_count: int) -> float:
            planned = np.average(self._count_cells(question_count, survivor_count, round_index), axis=0, weights=[4, 1])
            planned[rows] += cell_counts[rows]
            return float(overrun * (self._price_cells(planned) - quoted_usd) + billed_usd.sum())

        spendable_usd = _SPENDABLE_BUDGET_FRACTION * self.budget_fraction * (self.budget_usd or 0) - self._reference_usd
        return max(1, bisect_right(range(1, question_count + 1), spendable_usd, key=project_total_usd))

    @cached_property
    def _pool(self) -> list[str]:
        if isinstance(self.requested_questions, list):
            return self.requested_questions
        suffix = FORMAT_INSTRUCTION if self.model.limits.needs_format_instruction else ""
        return [question + suffix for question in builtin_questions(None, self.settings.seed)]

    def _count_cells(
        self, question_count: int, survivor_count: int | None = None, after_round: int = -1
    ) -> tuple[FloatArray, FloatArray]:
        """Return the expected and the maximum cells of each transcript after a round, given its `survivor_count`."""
        recipe, screening_count = self.get_recipe(question_count, survivor_count), len(self.sample.screening)
        stopping, shortlist_size, call_count = recipe.stopping, recipe.shortlist_size, recipe.call_count
        cells = np.zeros((2, len(self.sample.transcripts)))
        for index in reversed(range(after_round + 1, len(stopping.rounds))):
            active = np.minimum(stopping.estimate_active_count(index, question_count), survivor_count or question_count)
            cells[:, self.order.get_rows(stopping.rounds[index])] = active[:, None]
        if after_round >= 0:
            cells[:, self.order.get_rows(stopping.rounds[after_round])] = 0
        # The folds shortlist other questions too, and their classifiers may need more samples of some.
        other_counts = np.minimum([0.4 * shortlist_size, 2 * shortlist_size], question_count - shortlist_size)
        cells_per_question = recipe.training_samples - 1 + (0.7 if self.config.target else 0)
        is_resampled = self.output_mode == "sample" and self.config.recipe == "best"
        fitting_cells = (shortlist_size + other_counts) * cells_per_question
        fitting_cells += is_resampled * call_count * np.array([0.5, 2])
        stops_early = not isinstance(stopping, NoStopping) or (survivor_count or question_count) < question_count
        if stops_early and self._has_nested_selection:
            fitting_cells += np.minimum(shortlist_size * np.array([1.0, 4.0]), question_count - shortlist_size)
        cells[:, :screening_count] += fitting_cells[:, None]
        cells[:, screening_count:] = (
            call_count if is_resampled else min(call_count, question_count * recipe.training_samples)
        )
        return cells[0], cells[1]

    @cached_property
    def _has_nested_selection(self) -> bool:
        return not self.continues_format_1 and count_sources_per_class(self.sample.screening) >= MIN_SOURCES_PER_CLASS

    def _price_cells(self, cell_counts: FloatArray) -> float:
        first_usd, cached_usd = self._prices
        return float(np.sum((first_usd - cached_usd) * (cell_counts > 0) + cached_usd * cell_counts))

    @cached_property
    def _typical_cells(self) -> list[Cell]:
        return [Cell(sorted(self._pool, key=len)[len(self._pool) // 2])]

    @cached_property
    def _reference_usd(self) -> float:
        count = count_reference_queries(self.model)
        return count and count * (self.model.quote(REFERENCE_TRANSCRIPT, self._typical_cells).first or 0.0)

    @cached_property
    def _prices(self) -> Sequence[FloatArray]:
        """Each transcript's price for its first call, and for a call that hits the prompt cache."""
        quotes = [self.model.quote(transcript, self._typical_cells) for transcript in self.sample.transcripts]
        return np.array([quote.first or 0.0 for quote in quotes]), np.array([quote.expected or 0.0 for quote in quotes])
