"""Sequential selection of questions: fetching responses round by round, and pruning by the stopping rule."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from spurious.hashes import compute_short_hash
from spurious.inference.cache import ResponseCache
from spurious.inference.matrix import FeatureDefinition, ResponseMatrix
from spurious.screening.recipes import Recipe
from spurious.stats.arrays import BoolArray, FloatArray, IntArray
from spurious.stats.boundary import RoundSize
from spurious.transcripts.transcript import Transcript

# A nested selection keeps fewer questions than the screen did, so that most of its cells are already cached.
_NESTED_SURVIVOR_FRACTION = 2 / 3


@dataclass(frozen=True)
class RowOrder:
    """Each class's rows, in a seeded random order."""

    positives: IntArray
    negatives: IntArray

    @property
    def sizes(self) -> RoundSize:
        return len(self.positives), len(self.negatives)

    def get_rows(self, size: RoundSize) -> IntArray:
        return np.concatenate([self.positives[: size[0]], self.negatives[: size[1]]])


def shuffle_rows(
    transcripts: Sequence[Transcript], is_positive: BoolArray, seed: int, by_group: bool = False
) -> RowOrder:
    """Order by hash, so that adding transcripts keeps the order of the others, and their cached cells in use.

    With `by_group`, a group's rows are adjacent, so that the rows which select questions leave whole groups to test.
    """
    order = np.argsort([compute_short_hash(f"order {seed} {transcript.digest}") for transcript in transcripts])
    if by_group:
        ranks: dict[str, int] = {}
        group_ranks = [ranks.setdefault(transcripts[row].group, len(ranks)) for row in order.tolist()]
        order = order[np.argsort(group_ranks, kind="stable")]
    return RowOrder(order[is_positive[order]], order[~is_positive[order]])


@dataclass(frozen=True)
class FeatureColumns(Sequence[FloatArray]):
    """The first-sample features of `columns` on `rows`. Each is built on access, since together they can be huge."""

    matrix: ResponseMatrix
    columns: IntArray
    rows: IntArray

    def __len__(self) -> int:
        return len(self.columns)

    def __getitem__(self, index: int) -> FloatArray:  # type: ignore[override]
        return self.matrix.get_first_sample_features(self.columns[index])[1][self.rows]


@dataclass(frozen=True)
class SelectionResult:
    rounds: Sequence[RoundSize]  # cumulative numbers of positive and negative transcripts
    order: RowOrder
    rounds_survived: IntArray  # by each question
    max_survivors: int | None = None  # the budget's limit at the last round that had one

    @property
    def stopped_early(self) -> bool:
        return bool((self.rounds_survived < len(self.rounds) - 1).any())

    def get_fetched_rows(self, column: int) -> IntArray:
        return self.order.get_rows(self.rounds[min(self.rounds_survived[column], len(self.rounds) - 1)])

    def load_matrix(
        self,
        cache: ResponseCache,
        transcripts: Sequence[Transcript],
        questions: Sequence[str],
        features: FeatureDefinition,
    ) -> ResponseMatrix:
        """Return the cached cells that this selection fetched."""
        matrix = ResponseMatrix(transcripts, questions, cache.identity.read, features)
        offline = ResponseCache(cache.store, cache.identity)
        for round_count in np.unique(self.rounds_survived):
            columns = np.flatnonzero(self.rounds_survived == round_count)
            matrix.fetch_responses(offline, self.get_fetched_rows(int(columns[0])), columns)
        return matrix


def select_questions(
    matrix: ResponseMatrix,
    cache: ResponseCache,
    is_positive: BoolArray,
    order: RowOrder,
    recipe: Recipe,
    get_max_survivors: Callable[[int], int] | None = None,
) -> SelectionResult:
    """Run the recipe's stopping rule. `get_max_survivors` gives the budget's limit after a round."""
    stopping, max_survivors = recipe.stopping, None
    active, rounds_survived = np.arange(len(matrix.questions)), np.zeros(len(matrix.questions), np.intp)
    for round_index, size in enumerate(stopping.rounds):
        rows = order.get_rows(size)
        matrix.fetch_responses(cache, rows, active)
        active = active[stopping.find_survivors(round_index, FeatureColumns(matrix, active, rows), is_positive[rows])]
        if get_max_survivors and round_index < len(stopping.rounds) - 1:
            max_survivors = get_max_survivors(round_index)
            if len(active) > max_survivors:
                features = FeatureColumns(matrix, active, rows)
                ranking = recipe.rank_questions(features, is_positive[rows], rounds_survived[active])
                active = np.sort(active[ranking[:max_survivors]])
        rounds_survived[active] += 1
    return SelectionResult(stopping.rounds, order, rounds_survived, max_survivors)


def repeat_selection(
    matrix: ResponseMatrix,
    cache: ResponseCache,
    is_positive: BoolArray,
    selection: SelectionResult,
    recipe: Recipe,
    training_sets: Sequence[IntArray],
) -> list[IntArray]:
    """Select questions again within each of `training_sets`, so that no other row influences its shortlist.

    Only the survivor counts of `selection` are reused. The sets advance together, so each round is one batch.
    """
    shortlist_size = min(recipe.shortlist_size, recipe.call_count)
    active = [np.arange(len(matrix.questions)) for _ in training_sets]

    def fetch_active(rows: IntArray) -> None:
        matrix.fetch_responses(cache, rows, np.unique(np.concatenate(active)))

    previous_count = len(matrix.questions)
    for round_index, size in enumerate(selection.rounds[:-1]):
        survivor_count = int(np.sum(selection.rounds_survived > round_index))
        if survivor_count > _NESTED_SURVIVOR_FRACTION * previous_count or len(active[0]) <= shortlist_size:
            continue
        previous_count = survivor_count
        kept_count = max(shortlist_size, math.ceil(_NESTED_SURVIVOR_FRACTION * survivor_count))
        fetch_active(seen_rows := selection.order.get_rows(size))
        for index, training_rows in enumerate(training_sets):
            rows, columns = np.intersect1d(seen_rows, training_rows), active[index]
            ranking = recipe.rank_questions(FeatureColumns(matrix, columns, rows), is_positive[rows], 0 * columns)
            active[index] = np.sort(columns[ranking[:kept_count]])
    fetch_active(np.arange(len(is_positive)))
    return [
        columns[recipe.rank_questions(FeatureColumns(matrix, columns, rows), is_positive[rows], 0 * columns)][
            : recipe.shortlist_size
        ]
        for columns, rows in zip(active, training_sets, strict=True)
    ]
