"""A completed screen's out-of-fold predictions, as studies use them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from spurious.detector.classifier import Classifier
from spurious.errors import InputError
from spurious.inference.cache import QueryBatch
from spurious.inference.matrix import ResponseMatrix
from spurious.screening.cross_validation import FittedFold, Split
from spurious.screening.recipes import Recipe, choose_recipe
from spurious.screening.run import Run
from spurious.screening.selection import RowOrder, SelectionResult
from spurious.stats.arrays import FloatArray, IntArray
from spurious.transcripts.transcript import Transcript


@dataclass(frozen=True)
class OutOfFoldPredictions:
    run: Run
    recipe: Recipe
    selection: SelectionResult
    folds: Sequence[FittedFold]  # the cross-validation folds, then the hold-out
    logits: FloatArray  # of each of `run.transcripts`; NaN if it is not tested

    @cached_property
    def rows(self) -> IntArray:
        """The tested rows: one from each group, ordered so that every prefix is stratified."""
        return interleave_indices(self.run.transcripts, self.deduplicate_groups(np.flatnonzero(~np.isnan(self.logits))))

    @property
    def reuse_fraction(self) -> float:
        """The fraction of the screening transcripts that are both trained on and tested."""
        return float(np.isin(np.arange(len(self.run.screening_transcripts)), self.rows).mean())

    def deduplicate_groups(self, rows: IntArray) -> IntArray:
        return rows[select_independent_rows([self.run.transcripts[row] for row in rows.tolist()])]

    def get_classifiers(self, rows: IntArray) -> list[Classifier]:
        by_row = {row: fold.classifier for fold in self.folds for row in fold.split.test.tolist()}
        return [by_row[row] for row in rows.tolist()]

    def build_queries(self, rows: IntArray, variants: Sequence[Transcript] | None = None) -> QueryBatch:
        """Return the cells of each row's own classifier, for the row or for its edited copy in `variants`."""
        transcripts = [self.run.transcripts[row] for row in rows.tolist()] if variants is None else variants
        return list(zip(transcripts, (classifier.cells for classifier in self.get_classifiers(rows)), strict=True))


def load_out_of_fold_predictions(run: Run) -> OutOfFoldPredictions:
    """Read the folds and the hold-out from the screen's record."""
    record, screening = run.record, run.screening_transcripts
    order = RowOrder(*map(np.array, record.row_order))
    recipe = choose_recipe(record.config, order.sizes, len(record.questions), record.detector.model.read)
    folds = [FittedFold(fold.classifier, Split(np.array(fold.train), np.array(fold.test))) for fold in record.folds]
    if len(screening) < len(run.transcripts):
        folds.append(FittedFold(record.detector, Split(*np.split(np.arange(len(run.transcripts)), [len(screening)]))))
    selection = SelectionResult(recipe.stopping.rounds, order, np.array(record.rounds_survived))
    return OutOfFoldPredictions(run, recipe, selection, folds, np.array(record.logits, float))


def load_test_predictions(run: Run) -> OutOfFoldPredictions:
    """Return only the hold-out if it has both labels, and otherwise every tested transcript."""
    predictions = load_out_of_fold_predictions(run)
    if run.result.holdout:
        is_held_out = np.arange(len(run.transcripts)) >= len(run.screening_transcripts)
        logits = np.where(is_held_out, predictions.logits, np.nan)
        predictions = replace(predictions, folds=predictions.folds[-1:], logits=logits)
    if not len(predictions.rows):
        raise InputError(
            f"Run {run.folder} has 0 out-of-fold transcripts: early stopping used every group for question selection. "
            "Screen again with --full or --holdout."
        )
    return predictions


def compute_row_logits(classifiers: Sequence[Classifier], matrix: ResponseMatrix) -> FloatArray:
    """Return each row's logit under its own classifier, or NaN if most of its weight has no response."""
    logits = np.full(len(classifiers), np.nan)
    for classifier in {id(classifier): classifier for classifier in classifiers}.values():
        mask = np.array([other is classifier for other in classifiers])
        logits[mask] = classifier.compute_supported_logits(matrix)[mask]
    return logits


def select_independent_rows(transcripts: Sequence[Transcript]) -> IntArray:
    """Return the first row of each group under each label."""
    first_rows = {
        (transcript.group, transcript.label): row for row, transcript in reversed(list(enumerate(transcripts)))
    }
    return np.array(sorted(first_rows.values()), np.intp)


def interleave_indices(transcripts: Sequence[Transcript], indices: Iterable[int]) -> IntArray:
    """Order `indices` round-robin by label, and by source within a label."""
    ordered = list(indices)
    for field_name in ("source", "label"):
        counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
        ranks = {index: next(counters[getattr(transcripts[index], field_name)]) for index in ordered}
        ordered.sort(key=ranks.__getitem__)
    return np.array(ordered, np.intp)
