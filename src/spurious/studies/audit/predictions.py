"""The out-of-sample predictions that an audit tests, and the refits that the screen's record lacks.

A refit is needed to leave one of two sources out, or to make the detector smaller.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from spurious.detector.classifier import MAX_MISSING_FRACTION, Classifier
from spurious.inference.cache import QueryBatch, ResponseCache, merge_queries
from spurious.inference.estimate import QueryCount
from spurious.inference.matrix import ResponseMatrix
from spurious.screening.cross_validation import CrossValidator, FittedFold
from spurious.screening.out_of_fold import OutOfFoldPredictions, compute_row_logits, load_out_of_fold_predictions
from spurious.screening.recipes import DefaultRecipe
from spurious.screening.run import Run
from spurious.stats.arrays import BoolArray, FloatArray, StringArray
from spurious.stats.hypothesis_tests import compute_contrast_weights, estimate_retained_effect
from spurious.stats.metrics import compute_auc, compute_balanced_accuracy
from spurious.studies.audit.result import InterventionResult
from spurious.transcripts.transcript import Transcript

_MIN_SOURCES_PER_CLASS = 2
_MIN_PAIRS_PER_CLASS = 3


@dataclass(frozen=True)
class ScoredVariant:
    """A prefix of the test transcripts, original or after one edit. A score is NaN if its responses are missing."""

    transcripts: Sequence[Transcript]
    scores: FloatArray


@dataclass(frozen=True)
class AuditTestSet(ScoredVariant):
    """The original test transcripts, one for each group, with their out-of-sample scores."""

    is_positive: BoolArray
    sources: StringArray

    def pair_scores(self, scores: FloatArray) -> tuple[FloatArray, FloatArray, BoolArray, StringArray] | None:
        """Return `scores`, the original scores, classes and sources where `scores` is not NaN. None if too few are."""
        rows = np.flatnonzero(~np.isnan(scores))
        is_positive = self.is_positive[rows]
        if min(is_positive.sum(), (~is_positive).sum()) < _MIN_PAIRS_PER_CLASS:
            return None
        return scores[rows], self.scores[rows], is_positive, self.sources[rows]

    def evaluate_intervention(self, name: str, scores: FloatArray) -> InterventionResult | None:
        if (paired := self.pair_scores(scores)) is None:
            return None
        after, before, is_positive, sources = paired
        weights = compute_contrast_weights(is_positive)
        effect, shifts = weights @ before, after - before
        return InterventionResult(
            name=name,
            transcripts=len(after),
            accuracy_before=compute_balanced_accuracy(before, is_positive),
            accuracy=compute_balanced_accuracy(after, is_positive),
            auc=compute_auc(after, is_positive),
            gap_left=estimate_retained_effect(after, weights, before, is_positive, sources),
            moved=(shifts[is_positive].mean() / effect, shifts[~is_positive].mean() / effect) if effect > 0 else None,
        )


@dataclass(frozen=True)
class AuditPredictions(OutOfFoldPredictions):
    matrix: ResponseMatrix  # of the screening transcripts
    left_out_logits: FloatArray  # from a classifier that was not fitted on the row's source
    has_nested_selection: bool  # that source had no influence on the choice of questions either


@dataclass
class ControlScorer:
    """Scores variants of a prefix of the test set, and records the controls that lack responses."""

    predictions: AuditPredictions
    cache: ResponseCache
    untested: list[str] = field(default_factory=list)

    def score_control(self, name: str, matrix: ResponseMatrix) -> ScoredVariant:
        """Missing responses shrink the effect as a confound would, so a control that loses many gets no scores."""
        rows = self.predictions.rows[: len(matrix.transcripts)]
        scores = compute_row_logits(self.predictions.get_classifiers(rows), matrix)
        before, after = self._original_weights[: len(rows)], self._compute_answered_weights(matrix)
        is_positive, is_asked = self.predictions.run.is_positive[rows], matrix.sample_counts.any(axis=0)
        masks = is_positive & is_asked, ~is_positive & is_asked
        if any(after[mask].sum() < (1 - MAX_MISSING_FRACTION) * before[mask].sum() for mask in masks):
            self.untested.append(name)
            scores[:] = np.nan
        return ScoredVariant(matrix.transcripts, scores)

    @cached_property
    def _original_weights(self) -> FloatArray:
        queries = self.predictions.build_queries(self.predictions.rows)
        return self._compute_answered_weights(ResponseMatrix.load_queries(self.cache, queries))

    def _compute_answered_weights(self, matrix: ResponseMatrix) -> FloatArray:
        rows, weights = self.predictions.rows[: len(matrix.transcripts)], np.zeros(len(matrix.transcripts))
        for fold in self.predictions.folds:
            is_missing = np.isnan(fold.classifier.compute_contributions(matrix))
            mask = np.isin(rows, fold.split.test)
            weights[mask] = 1 - fold.classifier.compute_missing_weights(is_missing[mask])
        return weights


@dataclass(frozen=True)
class RefitPlan:
    cached_predictions: AuditPredictions  # from the cells that are cached
    queries: QueryBatch
    call_count: int  # reserved for the refit; if it is 0, the cached cells are used as they are
    max_detector_calls: int | None  # set if the screen's detector exceeds the call limit
    setting_name: str

    def count_uncached(self, cache: ResponseCache) -> list[QueryCount]:
        return list(cache.count_uncached(self.queries)) if self.call_count else []

    def fetch_predictions(self, cache: ResponseCache) -> AuditPredictions:
        cache.store.set_setting(self.setting_name, self.call_count)
        if not any(count.maximum for count in self.count_uncached(cache)):
            return self.cached_predictions
        return compute_predictions(self.cached_predictions.run, cache, self.max_detector_calls)

    def get_notes(self) -> Iterator[str]:
        if self.cached_predictions.selection.stopped_early:
            yield "The screen stopped early, so its first transcripts selected the questions, and are not tested."
        if self.max_detector_calls:
            call_count = len(self.cached_predictions.run.record.detector.cells)
            yield (
                f"The detector takes {call_count:,} calls per transcript, so the audit refitted it with "
                f"{self.max_detector_calls:,}. Raise --max-calls or --budget to audit the full detector."
            )


def plan_refit(run: Run, cache: ResponseCache, call_limit: int, max_call_count: int) -> RefitPlan:
    """`call_limit` is for the detector on one transcript, and `max_call_count` for the whole refit."""
    max_detector_calls = call_limit if len(run.record.detector.cells) > call_limit else None
    batches: list[QueryBatch] = []
    predictions = compute_predictions(run, replace(cache, fetch=batches.append), max_detector_calls)
    queries = merge_queries(query for batch in batches for query in batch)
    # The first run's count is stored, because it sizes the other controls and a resumed run must decide the same.
    setting_name = f"{run.record.study_prefix}audit refit {max_call_count}"
    call_count = cache.store.get_setting(setting_name, int)
    if call_count is None:
        call_count = sum(count.maximum for count in cache.count_uncached(queries))
        # If training cells are missing, any probe may change once they are fetched.
        if batches and any(count.maximum for count in cache.count_uncached(batches[0])):
            call_count += 2 * predictions.recipe.call_count * len(run.screening_transcripts)
    return RefitPlan(
        predictions, queries, call_count if call_count <= max_call_count else 0, max_detector_calls, setting_name
    )


def compute_predictions(run: Run, cache: ResponseCache, max_detector_calls: int | None) -> AuditPredictions:
    """Return the record's predictions, and fit only those that the record lacks."""
    record, stored, screening = run.record, load_out_of_fold_predictions(run), run.screening_transcripts
    recipe, count = stored.recipe, len(screening)
    if isinstance(recipe, DefaultRecipe) and max_detector_calls:
        shortlist_size = min(max_detector_calls, recipe.shortlist_size)
        recipe = replace(recipe, shortlist_size=shortlist_size, call_count=max_detector_calls)
    matrix = stored.selection.load_matrix(cache, screening, record.questions, record.detector.feature_definition)
    validator = CrossValidator(matrix, cache, run.is_positive[:count], stored.selection, recipe)
    stored_folds = list(stored.folds[: len(record.folds)])
    splits = [fold.split for fold in stored_folds if max_detector_calls] if stored_folds else validator.make_folds()
    stored_left_out = None if max_detector_calls else record.left_out_logits
    source_splits = (
        [] if stored_left_out else validator.make_source_splits(_MIN_SOURCES_PER_CLASS, validator.testable_rows)
    )
    classifier: Classifier = record.detector
    fitted: list[FittedFold] = []
    if splits or source_splits or max_detector_calls:
        refitted, fitted = validator.fit_splits(splits + source_splits)
        classifier = refitted if max_detector_calls else classifier
    folds = fitted[: len(splits)] if splits or max_detector_calls else stored_folds
    fold_logits, holdout_logits = np.split(stored.logits, [count])
    if splits or max_detector_calls:
        fold_logits = validator.predict_out_of_fold(folds)
    left_out_logits = (
        np.array(stored_left_out, float) if stored_left_out else validator.predict_out_of_fold(fitted[len(splits) :])
    )
    if len(holdout_logits):
        folds.append(FittedFold(classifier, stored.folds[-1].split))
    if max_detector_calls:
        cache.fetch(queries := [(transcript, classifier.cells) for transcript in run.transcripts[count:]])
        holdout_logits = classifier.compute_logits(ResponseMatrix.load_queries(cache, queries))
    columns = sorted({matrix.columns[question] for fold in folds for question in fold.classifier.questions})
    matrix.fetch_responses(ResponseCache(cache.store, cache.identity), range(count), columns, recipe.training_samples)
    logits, left_out_logits = (np.concatenate([part, holdout_logits]) for part in (fold_logits, left_out_logits))
    has_nested_selection = bool(stored_left_out) or not stored.selection.stopped_early
    return AuditPredictions(run, recipe, stored.selection, folds, logits, matrix, left_out_logits, has_nested_selection)
