"""`spurious.compare`: cross-model transfer of detectors, and the Spearman rank correlation of question accuracies."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from typing import ClassVar, Unpack

import numpy as np
from pydantic import BaseModel
from scipy.stats import spearmanr

from spurious.arguments import PathLike, require_range
from spurious.errors import InputError
from spurious.hashes import compute_short_hash
from spurious.inference.cache import QueryBatch, ResponseCache, merge_queries
from spurious.inference.estimate import Estimate, estimate_cost
from spurious.inference.job import CommandUsage, Job, run_jobs
from spurious.inference.matrix import ResponseMatrix
from spurious.inference.options import InferenceOptions, parse_budget
from spurious.inference.session import Session
from spurious.models.assistant_prefill import FORMAT_INSTRUCTION
from spurious.models.protocol import Cell, Model
from spurious.reporting.blocks import Block, Paragraph, Reportable, Section, Table, format_number, format_usd
from spurious.screening.out_of_fold import OutOfFoldPredictions, compute_row_logits, load_test_predictions
from spurious.screening.result import format_reasons
from spurious.screening.run import Run, open_run
from spurious.stats.arrays import BoolArray, FloatArray, IntArray
from spurious.stats.rules import find_best_rule
from spurious.studies.common import MAX_CALLS, HeldOutMetrics, compute_held_out_metrics, format_metrics, load_run_model
from spurious.transcripts.transcript import Transcript

_MIN_QUESTIONS = 5
_SAMPLE_SIZE_PER_CLASS = 30
_SPLIT_COUNT = 10
_MIN_RELIABILITY = 0.1


class RankCorrelation(BaseModel, frozen=True):
    runs: tuple[str, str]
    questions: int | None = None  # that both models answered for most transcripts of each label; None in format 2
    spearman: float | None  # of those questions' accuracies; None if they are too few
    ceiling: float | None  # the expected correlation of two identical models on different transcripts
    corrected: float | None  # disattenuated, from disjoint halves; None if either ranking is unreliable


class DetectorTransfer(BaseModel, frozen=True):
    detector: str  # the run that fitted the detector
    model: str  # the run whose model is queried
    tested: HeldOutMetrics | None  # None if the output modes differ, or there are too few responses


class Comparison(BaseModel, Reportable, frozen=True):
    """The result of `spurious.compare`."""

    section_builder: ClassVar[str] = "spurious.studies.compare:build_section"

    runs: dict[str, str]  # the model of each run
    questions: int
    transcripts: int
    correlations: list[RankCorrelation]
    transfers: list[DetectorTransfer]
    missing: dict[str, dict[str, int]] = {}  # responses, by run and then reason
    new_calls: int
    dollars: float | None


@dataclass(frozen=True)
class QuestionAccuracies:
    overall: FloatArray  # [questions]; NaN if most responses of a label are missing
    split_halves: FloatArray  # [splits, 2, questions]

    def select_questions(self, mask: BoolArray) -> QuestionAccuracies:
        return QuestionAccuracies(self.overall[mask], self.split_halves[..., mask])


_ModelResults = tuple[QuestionAccuracies | None, list[DetectorTransfer], dict[str, int]]


def compare(
    *runs: Run | PathLike | Sequence[Run | PathLike],
    model: Model | Sequence[Model] = (),
    max_calls: int = MAX_CALLS,
    **options: Unpack[InferenceOptions],
) -> Comparison | Estimate:
    """Correlate the question accuracies of several screens, and test each detector on every screen's model.

    Args:
        *runs: Two or more completed screens, or their directories.
        model: The screened models that are your own `Model` objects.
        max_calls: The maximum number of calls, over all models.
        **options: The connection and budget flags, such as `base_url`, `budget` and `dry_run`.

    Returns:
        The `Comparison`, or an `Estimate` for a dry run.

    Raises:
        InputError: An argument or a run cannot be used.
        Stopped: The command ended early with its work saved. The same call again resumes.
    """
    parse_budget(options)
    require_range("--max-calls", max_calls, 1, 10**9)
    opened = [open_run(run) for item in runs for run in ([item] if isinstance(item, Run | str | os.PathLike) else item)]
    if len({run.folder.resolve() for run in opened}) < max(2, len(opened)):
        raise InputError("compare requires two or more run directories, with no duplicates.")
    names, plan = [str(run.folder) for run in opened], ComparePlan(list(map(load_test_predictions, opened)), max_calls)
    custom_models = {custom.identity.key: custom for custom in (model if isinstance(model, Sequence) else [model])}

    def build_job(index: int, run: Run) -> Job[_ModelResults]:
        queries = plan.build_queries(index)

        def estimate_queries(model: Model, cache: ResponseCache) -> Estimate:
            questions = {cell.question for _, cells in queries for cell in cells}
            return estimate_cost(model, cache.count_uncached(queries), questions)

        def evaluate_model(session: Session) -> _ModelResults:
            session.cache.fetch(queries)
            transfers = [
                DetectorTransfer(
                    detector=name,
                    model=names[index],
                    tested=plan.evaluate_transfer(detector_index, index, session.cache),
                )
                for detector_index, name in enumerate(names)
            ]
            missing_counts = dict(ResponseMatrix.load_queries(session.cache, queries).count_missing().most_common())
            return plan.evaluate_questions(index, session.cache) if plan.questions else None, transfers, missing_counts

        run_model = load_run_model(run, custom_models.get(run.record.detector.model.key), options)
        return Job("compare", run_model, run.folder, run.transcripts, estimate_queries, evaluate_model)

    def build_comparison(outputs: list[_ModelResults], usage: CommandUsage) -> Comparison:
        accuracies = {name: values for name, (values, _, _) in zip(names, outputs, strict=True) if values}
        transfers = [transfer for _, model_transfers, _ in outputs for transfer in model_transfers]
        return Comparison(
            runs={name: run.result.model for name, run in zip(names, opened, strict=True)},
            questions=len(plan.questions),
            transcripts=len(plan.transcripts),
            correlations=[
                _correlate_runs((first, second), accuracies[first], accuracies[second])
                for first, second in combinations(accuracies, 2)
            ],
            transfers=sorted(transfers, key=lambda transfer: names.index(transfer.detector)),
            missing={name: counts for name, (_, _, counts) in zip(names, outputs, strict=True) if counts},
            new_calls=usage.new_call_count,
            dollars=usage.cost_usd,
        )

    return run_jobs([build_job(index, run) for index, run in enumerate(opened)], options, build_comparison)


@dataclass(frozen=True)
class ComparePlan:
    """Every model gets the same queries, which are selected independently of any response."""

    predictions: Sequence[OutOfFoldPredictions]  # of each run
    max_calls: int

    def build_queries(self, model_index: int) -> QueryBatch:
        batches = (self._build_transfer_queries(index, model_index) for index in range(len(self.predictions)))
        return merge_queries([*self._build_rank_queries(model_index), *(query for batch in batches for query in batch)])

    def evaluate_transfer(self, detector_index: int, model_index: int, cache: ResponseCache) -> HeldOutMetrics | None:
        if not (queries := self._build_transfer_queries(detector_index, model_index)):
            return None
        predictions = self.predictions[detector_index]
        rows = predictions.rows[: len(queries)]
        logits = compute_row_logits(predictions.get_classifiers(rows), ResponseMatrix.load_queries(cache, queries))
        return compute_held_out_metrics(logits, predictions.run.is_positive[rows], predictions.reuse_fraction)

    def evaluate_questions(self, model_index: int, cache: ResponseCache) -> QuestionAccuracies:
        matrix = ResponseMatrix.load_queries(cache, self._build_rank_queries(model_index))
        positive_label = self.predictions[0].run.record.detector.labels[0]
        is_positive = np.array([transcript.label == positive_label for transcript in self.transcripts])
        subsets = [np.arange(len(is_positive)), *_split_halves(self.transcripts, is_positive)]

        def compute_accuracies(column: int) -> list[float]:
            features = matrix.get_first_sample_features(column)[1]
            is_missing = np.isnan(features).all(axis=1)
            if max(is_missing[is_positive].mean(), is_missing[~is_positive].mean()) > 0.5:
                return [math.nan] * len(subsets)
            rules = (find_best_rule(features[rows], is_positive[rows]) for rows in subsets)
            return [rule.accuracy if rule else 0.5 for rule in rules]

        accuracies = np.transpose([compute_accuracies(column) for column in range(len(self.questions))])
        return QuestionAccuracies(accuracies[0], accuracies[1:].reshape(_SPLIT_COUNT, 2, -1))

    @cached_property
    def transcripts(self) -> Sequence[Transcript]:
        """The first run's transcripts in screening order, which maximizes the number of cached responses."""
        run = self.predictions[0].run
        screening = run.screening_transcripts
        order = self.predictions[0].selection.order
        sizes = (_SAMPLE_SIZE_PER_CLASS, _SAMPLE_SIZE_PER_CLASS) if self._incomplete_run_count else order.sizes
        return [screening[row] for row in order.get_rows(sizes).tolist()]

    @cached_property
    def questions(self) -> Sequence[str]:
        """A random sample of the questions that all runs share, including those that early stopping eliminated."""
        shared = set.intersection(*(set(_get_question_texts(predictions.run)) for predictions in self.predictions))
        sample = sorted(shared, key=compute_short_hash)
        if self._incomplete_run_count:
            pairs = product(range(len(self.predictions)), repeat=2)
            transfer_calls = sum(len(cells) for pair in pairs for _, cells in self._build_transfer_queries(*pair))
            sample = sample[: (self.max_calls - transfer_calls) // (self._incomplete_run_count * len(self.transcripts))]
        return sample if len(sample) >= _MIN_QUESTIONS else []

    @cached_property
    def _incomplete_run_count(self) -> int:
        """The number of runs that did not ask every question for every transcript of the first run."""
        digests = [
            {transcript.digest for transcript in predictions.run.screening_transcripts}
            for predictions in self.predictions
        ]
        return sum(
            predictions.selection.stopped_early or not digests[0] <= run_digests
            for predictions, run_digests in zip(self.predictions, digests, strict=True)
        )

    def _build_rank_queries(self, model_index: int) -> QueryBatch:
        texts = _get_question_texts(self.predictions[model_index].run)
        cells = [Cell(texts[question]) for question in self.questions]
        return [(transcript, cells) for transcript in self.transcripts]

    def _build_transfer_queries(self, detector_index: int, model_index: int) -> QueryBatch:
        predictions = self.predictions[detector_index]
        if predictions.run.result.read != self.predictions[model_index].run.result.read:
            return []
        row_count = self.max_calls // (2 * len(self.predictions) ** 2 * predictions.recipe.call_count)
        return predictions.build_queries(predictions.rows[:row_count])


def _get_question_texts(run: Run) -> dict[str, str]:
    """Map each question without its format instruction to the text that the run sent."""
    return {question.text.removesuffix(FORMAT_INSTRUCTION): question.text for question in run.result.questions}


def _split_halves(transcripts: Sequence[Transcript], is_positive: BoolArray) -> list[IntArray]:
    """Return the rows of consecutive pairs of halves. Each half has half of the groups of each class."""
    from sklearn.model_selection import RepeatedStratifiedKFold

    names = [transcript.group for transcript in transcripts]
    _, first_rows, group_ids = np.unique(names, return_index=True, return_inverse=True)
    splitter = RepeatedStratifiedKFold(n_splits=2, n_repeats=_SPLIT_COUNT, random_state=0)
    return [np.flatnonzero(np.isin(group_ids, half)) for _, half in splitter.split(first_rows, is_positive[first_rows])]


def compute_spearman(first: FloatArray, second: FloatArray) -> float:
    """Return Spearman's rank correlation, or 0 if either array is constant."""
    return float(spearmanr(first, second).statistic) if np.ptp(first) and np.ptp(second) else 0.0


def compute_reliability(accuracies: QuestionAccuracies) -> float:
    """Return the expected correlation with the same model on a new sample of equal size (Spearman-Brown)."""
    correlation = max(0.0, _correlate_disjoint_halves(accuracies, accuracies))
    return 2 * correlation / (1 + correlation)


def _correlate_disjoint_halves(first: QuestionAccuracies, second: QuestionAccuracies) -> float:
    splits = zip(first.split_halves, second.split_halves, strict=True)
    return float(np.mean([compute_spearman(x[half], y[1 - half]) for x, y in splits for half in (0, 1)]))


def _correlate_runs(runs: tuple[str, str], first: QuestionAccuracies, second: QuestionAccuracies) -> RankCorrelation:
    is_answered = ~np.isnan(first.overall + second.overall)
    if (question_count := int(is_answered.sum())) < max(_MIN_QUESTIONS, len(is_answered) / 2):
        return RankCorrelation(runs=runs, questions=question_count, spearman=None, ceiling=None, corrected=None)
    first, second = first.select_questions(is_answered), second.select_questions(is_answered)
    within = _correlate_disjoint_halves(first, first), _correlate_disjoint_halves(second, second)
    between = _correlate_disjoint_halves(first, second)
    return RankCorrelation(
        runs=runs,
        questions=question_count,
        spearman=compute_spearman(first.overall, second.overall),
        ceiling=math.sqrt(compute_reliability(first) * compute_reliability(second)),
        corrected=between / math.sqrt(math.prod(within)) if min(within) > _MIN_RELIABILITY else None,
    )


def build_section(comparison: Comparison) -> Section:
    return Section("Comparison", list(_build_blocks(comparison)))


def _build_blocks(comparison: Comparison) -> Iterator[Block]:
    yield Table("compare-runs", ["run", "model"], list(comparison.runs.items()))
    if comparison.correlations:
        yield Paragraph(f"{comparison.questions:,} questions, on the same {comparison.transcripts:,} transcripts:")
        yield Table(
            "compare-ranks",
            ["run", "against", "rank correlation", "ceiling", "corrected for noise"],
            [
                [*pair.runs, *map(format_number, (pair.spearman, pair.ceiling, pair.corrected))]
                for pair in comparison.correlations
            ],
        )
        yield Paragraph(
            "The ceiling is the expected correlation of two identical models under sampling noise.", "quiet"
        )
        for pair in comparison.correlations:
            if pair.questions is not None and pair.questions < comparison.questions:
                yield Paragraph(
                    f"{' and '.join(pair.runs)}: {pair.questions:,} questions have responses for most "
                    "transcripts of each label."
                )
    else:
        yield Paragraph(
            f"No rank correlation: it requires {_MIN_QUESTIONS} questions that the runs share and --max-calls covers. "
            "Screen with the same --questions and --seed."
        )
    yield Table(
        "compare-detectors",
        ["detector of", "on the model of", "accuracy", "95% CI", "AUC"],
        [[transfer.detector, transfer.model, *format_metrics(transfer.tested)] for transfer in comparison.transfers],
    )
    for name, missing_counts in comparison.missing.items():
        yield Paragraph(f"Missing responses of {name}: {format_reasons(missing_counts)}.")
    if not all(transfer.tested for transfer in comparison.transfers):
        yield Paragraph("A blank means that the runs differ in --read, or that there are too few responses.", "quiet")
    yield Paragraph(f"{comparison.new_calls:,} new calls, {format_usd(comparison.dollars)}.", "quiet")
