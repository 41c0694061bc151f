"""`spurious.track`: evaluate a frozen and a refitted detector on a series of checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Unpack

import numpy as np
from scipy.special import expit

from spurious.arguments import PathLike, require_range
from spurious.detector.classifier import MAX_MISSING_FRACTION
from spurious.detector.fitting import TrainingSet
from spurious.detector.redaction import LeakageFilter
from spurious.errors import InputError
from spurious.hashes import compute_short_hash
from spurious.inference.cache import Query, QueryBatch, ResponseCache, merge_queries
from spurious.inference.estimate import Estimate, QueryCount, estimate_cost
from spurious.inference.job import CommandUsage, Job, run_jobs
from spurious.inference.matrix import ResponseMatrix
from spurious.inference.options import InferenceOptions, parse_budget
from spurious.inference.session import Session
from spurious.models.protocol import Cell, Model, Trainable
from spurious.scoring.grouping import find_probability_bounds
from spurious.screening.cross_validation import FittedFold, fetch_probe_responses
from spurious.screening.out_of_fold import (
    OutOfFoldPredictions,
    compute_row_logits,
    interleave_indices,
    load_test_predictions,
)
from spurious.screening.run import Run, open_run
from spurious.screening.selection import FeatureColumns
from spurious.stats.arrays import FloatArray, IntArray
from spurious.stats.intervals import Interval, estimate_bounded_mean
from spurious.studies.common import (
    MAX_CALLS,
    HeldOutMetrics,
    compute_held_out_metrics,
    load_auxiliary_model,
    load_run_model,
)
from spurious.studies.track_result import CheckpointResult, SignalState, Track

_MIN_TRANSCRIPTS = 12


def track(
    run: Run | PathLike,
    model: str | Model | Sequence[str | Model],
    *,
    questions: int = 100,
    max_calls: int = MAX_CALLS,
    **options: Unpack[InferenceOptions],
) -> Track | Estimate:
    """Send the same queries to a series of checkpoints, and test the frozen detector and a refitted one on each.

    Args:
        run: A completed screen, or its directory.
        model: The checkpoints in order, each as a SPEC or a `Model`.
        questions: The number of random questions of the screen that a refit may use, besides the detector's.
        max_calls: The maximum number of calls per checkpoint.
        **options: The connection and budget flags, such as `base_url`, `budget` and `dry_run`.

    Returns:
        The `Track`, or an `Estimate` for a dry run.

    Raises:
        InputError: An argument or the run cannot be used.
        Stopped: The command ended early with its work saved. The same call again resumes.
    """
    parse_budget(options)
    require_range("--questions", questions, 0, 10**6)
    require_range("--max-calls", max_calls, 1, 10**9)
    run = open_run(run)
    requested_models = [model] if isinstance(model, str) or not isinstance(model, Sequence) else model
    like = run.record.detector.model
    models = [item.pin_weights(like) if isinstance(item, Trainable) else item for item in requested_models]
    models_by_key = {item if isinstance(item, str) else item.identity.key: item for item in models}
    if not models_by_key:
        raise InputError("Name at least one checkpoint with --model.")
    predictions = load_test_predictions(run)
    plan = TrackPlan(predictions, questions, max_calls)

    def estimate_queries(model: Model, cache: ResponseCache) -> Estimate:
        counts = list(cache.count_uncached(plan.queries))
        if any(count.maximum for count in counts):
            call_count = predictions.recipe.call_count
            counts += [QueryCount(run.transcripts[row], call_count / 2, call_count) for row in plan.test_rows]
        else:
            queries: list[Query] = []
            plan.evaluate_refitted(replace(cache, fetch=queries.extend))
            counts = list(cache.count_uncached(queries))
        return estimate_cost(model, counts, plan.questions)

    def evaluate_checkpoint(session: Session) -> CheckpointResult:
        session.cache.fetch(plan.queries)
        logits = plan.compute_frozen_logits(session.cache)
        frozen, refitted = plan.compute_metrics(logits), plan.evaluate_refitted(session.cache)
        identity, response_count = session.model.identity, sum(len(cells) for _, cells in plan.queries)
        missing = ResponseMatrix.load_queries(session.cache, plan.queries).count_missing()
        return CheckpointResult(
            model=identity.spec,
            weights=identity.weights,
            frozen=frozen,
            refitted=refitted,
            state=_classify_state(frozen, refitted, missing.total() / response_count),
            responses=response_count,
            missing=dict(missing.most_common()),
            mean_probabilities=plan.estimate_label_means(logits),
        )

    def save_track(checkpoints: list[CheckpointResult], usage: CommandUsage) -> Track:
        result = Track(
            model=run.result.model,
            screened=plan.compute_metrics(predictions.logits[plan.test_rows]),
            screened_probabilities=plan.estimate_label_means(predictions.logits[plan.test_rows]),
            questions=len(plan.questions),
            checkpoints=checkpoints,
            new_calls=usage.new_call_count,
            dollars=usage.cost_usd,
        )
        run.save_study("track", result.merge_earlier(run.load_study("track", Track)))
        return result

    jobs = [
        Job(
            "track", *_open_checkpoint(checkpoint, run, options), run.transcripts, estimate_queries, evaluate_checkpoint
        )
        for checkpoint in models_by_key.values()
    ]
    return run_jobs(jobs, options, save_track)


def _open_checkpoint(model: str | Model, run: Run, options: InferenceOptions) -> tuple[Model, Path]:
    """Return the model and its cache directory. The screened model uses the run's, which has most of its responses."""
    identity = run.record.detector.model
    if isinstance(model, str) and model == identity.spec:
        return load_run_model(run, None, options), run.folder
    if not isinstance(model, str) and model.identity.key == identity.key:
        return model, run.folder
    dtype = options.get("dtype") or identity.settings.get("dtype")
    opened, directory = load_auxiliary_model(
        model, run.folder / "checkpoints", options, dtype=dtype, **run.record.detector.model_settings
    )
    if not isinstance(model, str) and model.identity.read != identity.read:
        raise InputError(f"The detector needs --read {identity.read}, which {model.identity.spec} does not support.")
    return opened, directory


def _classify_state(
    frozen: HeldOutMetrics | None, refitted: HeldOutMetrics | None, missing_fraction: float
) -> SignalState:
    if refitted and refitted.low > max(0.5, frozen.accuracy if frozen else 0.5):
        return "drifted"
    if frozen and frozen.low > 0.5:
        return "holds"
    # A missing response counts as half correct, so many of them would look like a lost signal.
    lacks_responses = frozen is None or missing_fraction > MAX_MISSING_FRACTION
    return "unclear" if (refitted and refitted.low > 0.5) or lacks_responses else "not found"


@dataclass(frozen=True)
class TrackPlan:
    """A refit selects from its fold's questions and a random sample, so no test transcript affects the selection."""

    predictions: OutOfFoldPredictions
    random_question_count: int
    max_calls: int

    @cached_property
    def questions(self) -> list[str]:
        selected = (probe.question for fold in self.predictions.folds for probe in fold.classifier.probes)
        return sorted({*selected, *self._random_questions})

    @cached_property
    def test_rows(self) -> IntArray:
        return self.predictions.rows[: self._max_row_count]

    @cached_property
    def queries(self) -> QueryBatch:
        """All queries except the additional samples that the refitted detector requires."""
        cells, transcripts = [Cell(question) for question in self.questions], self.predictions.run.transcripts
        return merge_queries(
            [*((transcripts[row], cells) for row in self._train_rows), *self.predictions.build_queries(self.test_rows)]
        )

    def estimate_label_means(self, logits: FloatArray) -> dict[str, Interval]:
        """Return the mean probability of the first label on each label's test transcripts.

        It is on the detector's own scale, since the shrinkage for new sources can put every probability near 0.5.
        """
        run, detector = self.predictions.run, self.predictions.run.record.detector
        probabilities = expit(detector.calibration * logits)
        is_positive, means = run.is_positive[self.test_rows], {}
        for label, mask in zip(detector.labels, (is_positive, ~is_positive), strict=True):
            if len(values := probabilities[mask & ~np.isnan(logits)]):
                bounds = find_probability_bounds(detector, probabilities, 1.0)
                means[label] = estimate_bounded_mean(values, np.arange(len(values)), bounds)
        return means

    def compute_frozen_logits(self, cache: ResponseCache) -> FloatArray:
        rows = self.test_rows
        matrix = ResponseMatrix.load_queries(cache, self.predictions.build_queries(rows))
        return compute_row_logits(self.predictions.get_classifiers(rows), matrix)

    def evaluate_refitted(self, cache: ResponseCache) -> HeldOutMetrics | None:
        run, recipe = self.predictions.run, self.predictions.recipe
        matrix = ResponseMatrix(
            run.transcripts, self.questions, cache.identity.read, run.record.detector.feature_definition
        )
        leakage_filter = LeakageFilter(run.transcripts)
        scores = np.full(len(run.transcripts), np.nan)
        matrix.fetch_responses(cache, self._train_rows, np.arange(len(self.questions)))

        def refit_fold(fold: FittedFold) -> FittedFold:
            rows = np.intersect1d(fold.split.train, self._train_rows)
            allowed = {*self._random_questions, *(probe.question for probe in fold.classifier.probes)}
            columns = np.flatnonzero([question in allowed for question in self.questions])
            ranking = recipe.rank_questions(
                FeatureColumns(matrix, columns, rows), run.is_positive[rows], np.zeros_like(columns)
            )
            shortlist = columns[ranking[: recipe.shortlist_size]].tolist()
            return FittedFold(
                recipe.fit_classifier(TrainingSet(matrix, rows, run.is_positive, leakage_filter), shortlist), fold.split
            )

        for fold in [refit_fold(fold) for fold in self.predictions.folds]:
            if fold.classifier.probes:
                rows = np.intersect1d(fold.split.test, self.test_rows)
                fetch_probe_responses(matrix, cache, fold.classifier, rows)
                scores[rows] = fold.classifier.compute_logits(matrix)[rows]
        return self.compute_metrics(scores[self.test_rows])

    def compute_metrics(self, scores: FloatArray) -> HeldOutMetrics | None:
        return compute_held_out_metrics(
            scores, self.predictions.run.is_positive[self.test_rows], self.predictions.reuse_fraction
        )

    @cached_property
    def _random_questions(self) -> list[str]:
        texts = (question.text for question in self.predictions.run.result.questions)
        return sorted(texts, key=compute_short_hash)[: self.random_question_count]

    @cached_property
    def _max_row_count(self) -> int:
        """The maximum size of the training set, and of the test set."""
        calls_per_row = len(self.questions) + 2 * self.predictions.recipe.call_count
        if self.max_calls < _MIN_TRANSCRIPTS * calls_per_row:
            raise InputError(
                f"--max-calls is too low. Raise it to {_MIN_TRANSCRIPTS * calls_per_row:,}, or lower --questions."
            )
        return self.max_calls // calls_per_row

    @cached_property
    def _train_rows(self) -> IntArray:
        screening = self.predictions.run.screening_transcripts
        return interleave_indices(screening, range(len(screening)))[: self._max_row_count]
