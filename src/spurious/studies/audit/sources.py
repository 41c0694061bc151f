"""Per-source controls: answer rates, leave-one-source-out recall, and dependence of the effect on one source."""

from collections.abc import Iterator, Sequence

import numpy as np

from spurious.answers.first_token import is_preamble
from spurious.inference.cache import QueryBatch, ResponseCache
from spurious.inference.matrix import ResponseMatrix
from spurious.models.protocol import Cell
from spurious.screening.out_of_fold import compute_row_logits
from spurious.screening.selection import FeatureColumns
from spurious.stats.arrays import FloatArray
from spurious.stats.hypothesis_tests import (
    compute_association_p_values,
    compute_contrast_weights,
    estimate_retained_effect,
    is_explained_by_source_effects,
)
from spurious.stats.metrics import compute_correctness
from spurious.studies.audit.predictions import AuditPredictions, AuditTestSet
from spurious.studies.audit.result import (
    AuditedSource,
    Confound,
    IndicativeAnswer,
    describe_retained_effect,
    is_removed,
)
from spurious.transcripts.transcript import Transcript

MAX_REPORTED_PROBES = 10
_OUTLIER_SOURCE_ALPHA = 0.01


def build_detector_queries(predictions: AuditPredictions, transcripts: Sequence[Transcript]) -> QueryBatch:
    cells = predictions.run.record.detector.cells
    return [(transcript, cells) for transcript in transcripts]


def evaluate_sources(
    predictions: AuditPredictions, cache: ResponseCache, new_transcripts: Sequence[Transcript]
) -> tuple[list[IndicativeAnswer], list[AuditedSource]]:
    run, detector, rows = predictions.run, predictions.run.record.detector, predictions.rows
    transcripts, labeled_count = [*run.transcripts, *new_transcripts], len(run.transcripts)
    answers, answer_rates = _find_indicative_answers(predictions, cache, transcripts)
    scores, left_out_logits, correctness = np.full((3, len(transcripts)), np.nan)
    scores[rows], left_out_logits[rows] = predictions.logits[rows], predictions.left_out_logits[rows]
    new_matrix = ResponseMatrix.load_queries(cache, build_detector_queries(predictions, new_transcripts))
    scores[labeled_count:] = compute_row_logits([detector] * len(new_transcripts), new_matrix)
    correctness[:labeled_count] = compute_correctness(left_out_logits[:labeled_count], run.is_positive)
    names, results = np.array([transcript.source for transcript in transcripts]), []
    for name, label in {transcript.source: transcript.label for transcript in transcripts}.items():
        mask, is_screened = names == name, name in detector.origin.sources
        results.append(
            AuditedSource(
                name=name,
                label=label,
                role="screened" if is_screened else "held out" if name in run.source_names else "new",
                transcripts=int(np.sum(~np.isnan(scores[mask]))),
                share_positive=_compute_observed_mean((1 + np.sign(scores[mask])) / 2),
                left_out_recall=_compute_observed_mean(correctness[mask]),
                rates=[_compute_observed_mean(rates[mask]) for rates in answer_rates],
            )
        )
    return answers, results


def find_source_confound(test_set: AuditTestSet, left_out_logits: FloatArray) -> Iterator[Confound]:
    """Yield a source that is an outlier in its class, if the other sources of that class show little effect."""
    names, is_positive, scores = np.unique(test_set.sources), test_set.is_positive, test_set.scores
    membership = test_set.sources[:, None] == names
    signed_membership = membership * np.where(is_positive, 1.0, -1.0)[:, None]
    p_values = compute_association_p_values(scores, signed_membership, is_positive.astype(np.intp))
    index = int(np.argmin(p_values))
    in_source = membership[:, index]
    in_rest_of_class = ~in_source & (is_positive == is_positive[in_source][0])
    weights_without_source = compute_contrast_weights(is_positive, in_source.astype(np.intp))
    weights_source_only = compute_contrast_weights(is_positive, in_rest_of_class.astype(np.intp))
    ratio = estimate_retained_effect(scores, weights_without_source, scores, is_positive, test_set.sources)
    if p_values[index] > _OUTLIER_SOURCE_ALPHA or ratio is None:
        return
    feature = f'the source "{names[index]}"'
    if is_removed(ratio):
        evidence = f"Without that source, {describe_retained_effect(ratio.value)}."
        yield Confound(kind="source", feature=feature, evidence=evidence)
    # Among many sources, one contributes little to the effect even if the detector recognizes no other.
    elif (
        3 * (weights_without_source @ scores) < weights_source_only @ scores
        and (recall := compute_correctness(left_out_logits, is_positive)[in_rest_of_class].mean()) <= 0.5
    ):
        evidence = f"The other sources of its class have a leave-one-source-out recall of {recall:.0%}."
        yield Confound(kind="source", feature=feature, evidence=evidence)


def has_source_selection_bias(predictions: AuditPredictions) -> bool:
    """Return whether source effects can explain the questions that early stopping selected on all sources."""
    run, matrix, count = predictions.run, predictions.matrix, len(predictions.matrix.transcripts)
    if predictions.has_nested_selection or run.result.holdout is not None:
        return False
    columns = FeatureColumns(matrix, np.arange(len(matrix.questions)), np.arange(count))
    return is_explained_by_source_effects(
        (columns[index] for index in range(len(columns))), run.is_positive[:count], run.source_names[:count]
    )


def _find_indicative_answers(
    predictions: AuditPredictions, cache: ResponseCache, transcripts: Sequence[Transcript]
) -> tuple[list[IndicativeAnswer], list[FloatArray]]:
    """Return each top probe's answer with the largest rate difference, and that answer's rate for each transcript."""
    run, questions = predictions.run, predictions.run.record.detector.questions[:MAX_REPORTED_PROBES]
    cells = [Cell(question) for question in questions]
    matrix = ResponseMatrix.load_queries(cache, [(transcript, cells) for transcript in transcripts])
    screening_count, is_token = len(run.screening_transcripts), matrix.output_mode == "probabilities"
    weights = compute_contrast_weights(run.is_positive[:screening_count])
    answers, rates = [], []
    for column, question in enumerate(questions):
        counts = matrix.count_answers(column)
        if not counts.size:
            continue
        differences, names = np.abs(weights @ counts[:screening_count]), matrix.get_answers(column)
        best = int(np.lexsort((-differences, np.array([is_token and is_preamble(name) for name in names])))[0])
        full_answers = {
            probe.question: probe.answer for probe in run.result.probes if probe.answer.startswith(names[best])
        }
        answer = full_answers.get(question, names[best] + "…" * is_token)
        answers.append(IndicativeAnswer(question=question, answer=answer))
        rates.append(np.where(counts.any(axis=1), counts[:, best], np.nan))
    return answers, rates


def _compute_observed_mean(values: FloatArray) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values))
