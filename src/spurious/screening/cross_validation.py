"""Grouped k-fold and leave-one-source-out cross-validation (out-of-distribution generalization), and the final fit."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from spurious.detector.classifier import Classifier
from spurious.detector.fitting import TrainingSet
from spurious.detector.redaction import LeakageFilter
from spurious.inference.cache import ResponseCache
from spurious.inference.matrix import ResponseMatrix
from spurious.screening.recipes import Recipe
from spurious.screening.selection import FeatureColumns, SelectionResult, repeat_selection
from spurious.screening.stopping import find_last_selection_round
from spurious.stats.arrays import BoolArray, FloatArray, IntArray, StringArray
from spurious.transcripts.transcript import Transcript

FOLD_COUNT = 5


@dataclass(frozen=True)
class Split:
    train: IntArray
    test: IntArray


@dataclass(frozen=True)
class FittedFold:
    classifier: Classifier
    split: Split


@dataclass(frozen=True)
class CrossValidator:
    """In a full screen, each split selects its own questions.

    After early stopping, the first transcripts have already influenced which questions survive. So the folds share the
    shortlist of a fixed round, and only the transcripts after that round are tested.
    """

    matrix: ResponseMatrix
    cache: ResponseCache
    is_positive: BoolArray
    selection: SelectionResult
    recipe: Recipe

    @cached_property
    def testable_rows(self) -> IntArray:
        groups = np.array([transcript.group for transcript in self.matrix.transcripts])
        selecting_groups = groups[self._selection_rows] if self.selection.stopped_early else []
        return np.flatnonzero(~np.isin(groups, selecting_groups))

    def make_folds(self) -> list[Split]:
        return make_folds(self.matrix.transcripts, self.is_positive, self.testable_rows)

    def make_source_splits(self, min_sources: int, test_rows: IntArray) -> list[Split]:
        """Return splits that each leave out one family, or none if a class has under `min_sources` families."""
        if count_sources_per_class(self.matrix.transcripts) < min_sources:
            return []
        from sklearn.model_selection import LeaveOneGroupOut

        families = list_families(self.matrix.transcripts)
        left_out = (rows for _, rows in LeaveOneGroupOut().split(families, groups=families))
        return make_splits(self.matrix.transcripts, self.is_positive, left_out, test_rows)

    def fit_splits(self, splits: Sequence[Split]) -> tuple[Classifier, list[FittedFold]]:
        """Return the classifier for all rows, and one for each split."""
        all_rows = np.arange(len(self.is_positive))
        # All shortlists are made before any more cells are fetched, so that they depend on the selection's alone.
        final_shortlist = self._make_shortlist(all_rows, len(self.selection.rounds))
        if self.selection.stopped_early and splits:
            round_count = find_last_selection_round(self.selection.rounds) + 1
            shortlists = [self._make_shortlist(self._selection_rows, round_count)] * len(splits)
        else:
            shortlists = [self._make_shortlist(split.train, 0) for split in splits]
        columns = sorted(set(final_shortlist).union(*shortlists))
        self.matrix.fetch_responses(self.cache, all_rows, columns, self.recipe.training_samples)
        return self._fit_rows(self.recipe, all_rows, final_shortlist), self._fit_each(self.recipe, splits, shortlists)

    def fit_nested_splits(self, splits: Sequence[Split]) -> list[FittedFold]:
        """After early stopping: select questions again within each split, so that any row can be tested.

        A shared shortlist would have seen the other transcripts of a source that is left out. Only first samples are
        used, since which questions have more depends on every source.
        """
        if not splits:
            return []
        training_sets = [split.train for split in splits]
        shortlists = repeat_selection(
            self.matrix, self.cache, self.is_positive, self.selection, self.recipe, training_sets
        )
        recipe = replace(self.recipe, training_samples=1)
        return self._fit_each(recipe, splits, [shortlist.tolist() for shortlist in shortlists])

    def predict_out_of_fold(self, folds: Iterable[FittedFold]) -> FloatArray:
        """Return each row's logit under the fold that tests it, or NaN if none does."""
        logits = np.full(len(self.is_positive), np.nan)
        for fold in folds:
            fetch_probe_responses(self.matrix, self.cache, fold.classifier, fold.split.test)
            logits[fold.split.test] = fold.classifier.compute_logits(self.matrix)[fold.split.test]
        return logits

    @cached_property
    def _selection_rows(self) -> IntArray:
        return self.selection.order.get_rows(self.selection.rounds[find_last_selection_round(self.selection.rounds)])

    @cached_property
    def _leakage_filter(self) -> LeakageFilter:
        return LeakageFilter(self.matrix.transcripts)

    def _make_shortlist(self, rows: IntArray, round_count: int) -> list[int]:
        features = FeatureColumns(self.matrix, np.arange(len(self.matrix.questions)), rows)
        rounds_survived = np.minimum(self.selection.rounds_survived, round_count)
        ranking = self.recipe.rank_questions(features, self.is_positive[rows], rounds_survived)
        return list(ranking[: self.recipe.shortlist_size].tolist())

    def _fit_rows(self, recipe: Recipe, rows: IntArray, shortlist: Sequence[int]) -> Classifier:
        return recipe.fit_classifier(TrainingSet(self.matrix, rows, self.is_positive, self._leakage_filter), shortlist)

    def _fit_each(
        self, recipe: Recipe, splits: Sequence[Split], shortlists: Sequence[Sequence[int]]
    ) -> list[FittedFold]:
        return [
            FittedFold(self._fit_rows(recipe, split.train, shortlist), split)
            for split, shortlist in zip(splits, shortlists, strict=True)
        ]


def list_families(transcripts: Sequence[Transcript]) -> StringArray:
    """Return each transcript's family: the unit that is left out, and that counts as one independent source."""
    return np.array([transcript.family or transcript.source for transcript in transcripts])


def count_sources_per_class(transcripts: Sequence[Transcript]) -> int:
    """Return the number of families under the label that has fewer."""
    sources = set(zip((transcript.label for transcript in transcripts), list_families(transcripts), strict=True))
    return min(Counter(label for label, _ in sources).values())


def compute_reuse_fraction(splits: Sequence[Split]) -> float:
    """Return the fraction of the training rows that some split also tests."""
    training_rows = np.unique(np.concatenate([split.train for split in splits]))
    return float(np.isin(training_rows, np.concatenate([split.test for split in splits])).mean())


def fetch_probe_responses(matrix: ResponseMatrix, cache: ResponseCache, classifier: Classifier, rows: IntArray) -> None:
    columns = [matrix.columns[question] for question in classifier.questions]
    matrix.fetch_responses(cache, rows, columns, [probe.draws for probe in classifier.probes])


def make_folds(transcripts: Sequence[Transcript], is_positive: BoolArray, test_rows: IntArray) -> list[Split]:
    """Return folds that keep each group together, and that are stratified by source."""
    from sklearn.model_selection import StratifiedGroupKFold

    # Groups are numbered in order of appearance, so that the folds do not depend on their ids.
    group_indices: dict[str, int] = {}
    groups = [group_indices.setdefault(transcript.group, len(group_indices)) for transcript in transcripts]
    strata = [transcript.source for transcript in transcripts]
    if min(Counter(strata).values()) < FOLD_COUNT:
        strata = is_positive.tolist()
    splitter = StratifiedGroupKFold(min(FOLD_COUNT, len(group_indices), *Counter(strata).values()))
    left_out = (rows for _, rows in splitter.split(groups, strata, groups))
    return make_splits(transcripts, is_positive, left_out, test_rows)


def make_splits(
    transcripts: Sequence[Transcript], is_positive: BoolArray, left_out_sets: Iterable[IntArray], test_rows: IntArray
) -> list[Split]:
    """Leave out each set of rows, and with it every other row of their groups. Only `test_rows` are tested."""
    groups = np.array([transcript.group for transcript in transcripts])
    splits = (
        Split(np.flatnonzero(~np.isin(groups, groups[rows])), np.intersect1d(rows, test_rows)) for rows in left_out_sets
    )
    return [split for split in splits if len(split.test) and len(set(is_positive[split.train])) == 2]
