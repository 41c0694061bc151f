"""From out-of-sample logits to the figures that a screen reports."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import scipy
from scipy.special import expit

from spurious.detector.classifier import Classifier
from spurious.inference.matrix import ResponseMatrix
from spurious.models.protocol import RETRYABLE_REASONS
from spurious.screening.baselines import compute_baseline_logits
from spurious.screening.cross_validation import FittedFold, Split, compute_reuse_fraction, list_families
from spurious.screening.result import (
    Ensemble,
    Evaluation,
    LeaveOneSourceOutMetrics,
    Prediction,
    SourceSummary,
    describe_missing,
)
from spurious.stats.arrays import BoolArray, FloatArray, IntArray
from spurious.stats.metrics import (
    average_by_source,
    compute_accuracy_interval,
    compute_auc,
    compute_balanced_accuracy,
    compute_correctness,
    compute_prediction_interval,
    compute_source_interval,
)
from spurious.transcripts.transcript import Transcript

_ENSEMBLE_SIZES = (1, 2, 3, 5, 10, 20, 50, 100)
_MISSINGNESS_ALPHA = 0.01


def evaluate_splits(
    transcripts: Sequence[Transcript],
    is_positive: BoolArray,
    logits: FloatArray,
    splits: Sequence[Split],
    answer_masses: FloatArray,
    leaves_out_sources: bool = False,
) -> Evaluation | None:
    """Evaluate the test rows of `splits`, for new transcripts of the same sources. None unless both labels occur."""
    rows = np.concatenate([split.test for split in splits]) if splits else np.zeros(0, int)
    if len(set(is_positive[rows])) < 2:
        return None
    groups = [transcripts[row].group for row in rows.tolist()]
    low, high = compute_accuracy_interval(logits[rows], is_positive[rows], groups, compute_reuse_fraction(splits))
    baseline_logits = compute_baseline_logits(transcripts, is_positive, splits, answer_masses)

    def compute_baseline_interval(values: FloatArray) -> tuple[float, float]:
        limits = list(compute_accuracy_interval(values, is_positive[rows], groups, compute_reuse_fraction(splits)))
        if leaves_out_sources:
            correctness, families = compute_correctness(values, is_positive[rows]), list_families(transcripts)[rows]
            limits += compute_source_interval(average_by_source(correctness, is_positive[rows], families))
        return max(0.0, min(limits)), min(1.0, max(limits))

    return Evaluation(
        baseline_intervals={name: compute_baseline_interval(values) for name, values in baseline_logits.items()},
        accuracy=compute_balanced_accuracy(logits[rows], is_positive[rows]),
        auc=compute_auc(logits[rows], is_positive[rows]),
        low=low,
        high=high,
        transcripts=len(rows),
        baselines={
            name: compute_balanced_accuracy(values, is_positive[rows]) for name, values in baseline_logits.items()
        },
    )


def evaluate_new_sources(
    transcripts: Sequence[Transcript],
    is_positive: BoolArray,
    logits: FloatArray,
    splits: Sequence[Split],
    answer_masses: FloatArray,
) -> LeaveOneSourceOutMetrics | None:
    """Evaluate leave-one-source-out `splits`, with each label's families as the units."""
    rows = np.flatnonzero(~np.isnan(logits))
    families = list_families(transcripts)[rows]
    prediction_interval = compute_prediction_interval(logits[rows], is_positive[rows], families.tolist())
    pooled = prediction_interval and evaluate_splits(
        transcripts, is_positive, logits, splits, answer_masses, leaves_out_sources=True
    )
    if not (prediction_interval and pooled):
        return None
    correctness = compute_correctness(logits[rows], is_positive[rows])
    accuracy, low, high = compute_source_interval(average_by_source(correctness, is_positive[rows], families))
    # Sources can agree by chance, so the interval is at least as wide as the sampling of transcripts makes it.
    limits = {
        "low": max(0.0, min(low, accuracy + pooled.low - pooled.accuracy)),
        "high": min(1.0, max(high, accuracy + pooled.high - pooled.accuracy)),
    }
    return LeaveOneSourceOutMetrics(
        accuracy=accuracy,
        low=min(prediction_interval[0], limits["low"]),
        high=max(prediction_interval[1], limits["high"]),
        mean=pooled.model_copy(update={"accuracy": accuracy, **limits}),
    )


def find_unscored_rows(
    matrix: ResponseMatrix, is_positive: BoolArray, folds: Sequence[FittedFold]
) -> tuple[BoolArray, bool]:
    """Return which rows lack the responses for a score, and whether most test rows of some label do."""
    is_tested, is_unscored = np.zeros((2, len(is_positive)), bool)
    for fold in folds:
        is_tested[rows := fold.split.test] = True
        is_unscored[rows] = np.isnan(fold.classifier.compute_supported_logits(matrix)[rows])
    return is_unscored, any(2 * is_unscored[mask].sum() > is_tested[mask].sum() for mask in (is_positive, ~is_positive))


def list_predictions(transcripts: Sequence[Transcript], log_odds: FloatArray, screening_count: int) -> list[Prediction]:
    return [
        Prediction(
            id=transcript.id,
            digest=transcript.digest,
            source=transcript.source,
            label=str(transcript.label),
            held_out=row >= screening_count,
            probability=probability,
            fields=dict(transcript.fields),
        )
        for row, (transcript, probability) in enumerate(zip(transcripts, expit(log_odds).tolist(), strict=True))
        if not math.isnan(probability)
    ]


def evaluate_ensembles(matrix: ResponseMatrix, is_positive: BoolArray, folds: Sequence[FittedFold]) -> list[Ensemble]:
    """Return the accuracy by the number of questions."""
    labels = np.concatenate([is_positive[fold.split.test] for fold in folds] or [is_positive[:0]])
    if len(set(labels)) < 2:
        return []
    max_size = max(len(fold.classifier.probes) for fold in folds)
    contributions = [fold.classifier.compute_contributions(matrix)[fold.split.test] for fold in folds]

    groups = [matrix.transcripts[row].group for fold in folds for row in fold.split.test.tolist()]
    reuse_fraction = compute_reuse_fraction([fold.split for fold in folds]) if len(folds) > 1 else 0.0

    def evaluate_size(size: int) -> Ensemble:
        logits = [
            fold.classifier.sum_contributions(part[:, :size]) for fold, part in zip(folds, contributions, strict=True)
        ]
        pooled = np.nan_to_num(np.concatenate(logits))
        interval = compute_accuracy_interval(pooled, labels, groups, reuse_fraction)
        return Ensemble(questions=size, accuracy=compute_balanced_accuracy(pooled, labels), interval=interval)

    sizes = (size for size in sorted({*_ENSEMBLE_SIZES, max_size}) if 0 < size <= max_size)
    return list(map(evaluate_size, sizes))


def summarize_sources(
    matrix: ResponseMatrix,
    is_positive: BoolArray,
    logits: FloatArray,
    left_out_logits: FloatArray | None,
    classifier: Classifier,
) -> Iterator[SourceSummary]:
    """`left_out_logits` is None for the hold-out, whose answers are those of `classifier`."""
    low_mass_counts = _count_low_mass_responses(matrix, classifier if left_out_logits is None else None)
    names = np.array([transcript.source for transcript in matrix.transcripts])
    has_missing = (low_mass_counts > 0) | np.array(
        [bool(matrix.count_missing([row])) for row in range(len(names))], bool
    )

    def compute_recall(values: FloatArray, mask: BoolArray) -> float | None:
        mask = mask & ~np.isnan(values)
        # A transcript with no response has the logit 0.
        if not mask.any() or np.mean((values[mask] == 0) & has_missing[mask]) > 0.5:
            return None
        return float(compute_correctness(values[mask], is_positive[mask]).mean())

    for name, label in {transcript.source: str(transcript.label) for transcript in matrix.transcripts}.items():
        mask = names == name
        yield SourceSummary(
            name=name,
            label=label,
            held_out=left_out_logits is None,
            transcripts=int(mask.sum()),
            recall=compute_recall(logits, mask),
            left_out_recall=None if left_out_logits is None else compute_recall(left_out_logits, mask),
            missing=dict(
                matrix.count_missing(np.flatnonzero(mask).tolist()) + Counter(off_task=int(low_mass_counts[mask].sum()))
            ),
            readings=int(matrix.sample_counts[:, mask].sum()),
        )


def _count_low_mass_responses(matrix: ResponseMatrix, classifier: Classifier | None) -> IntArray:
    counts = np.zeros(len(matrix.transcripts), np.intp)
    for column in range(len(matrix.questions)) if matrix.is_conditional else ():
        features = (
            classifier.probes[column].extract_features(matrix)
            if classifier
            else matrix.get_first_sample_features(column)[1]
        )
        counts += matrix.count_answers(column).any(axis=1) & np.isnan(features).all(axis=1)
    return counts


def describe_missing_responses(sources: Sequence[SourceSummary], error_messages: dict[str, str]) -> Iterator[str]:
    reasons = sum((Counter(source.missing) for source in sources), Counter[str]())
    if not reasons:
        return
    yield describe_missing(reasons, sum(source.readings for source in sources))
    counts = {source.name: (sum(source.missing.values()), source.readings) for source in sources if source.readings}
    table = np.array([(missing, count - missing) for missing, count in counts.values()])
    if table[:, 1].any() and scipy.stats.chi2_contingency(table).pvalue < _MISSINGNESS_ALPHA:
        rates = ", ".join(f"{name} {missing / count:.0%}" for name, (missing, count) in counts.items())
        yield f"The share that is missing differs by source: {rates}."
    for reason, message in error_messages.items():
        yield f"{message} The same command retries those calls." if reason in RETRYABLE_REASONS else message
