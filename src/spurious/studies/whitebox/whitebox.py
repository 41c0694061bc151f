"""`spurious.whitebox`: activation probes at each layer, and the regime direction in a local model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Unpack

import numpy as np
import scipy
from pydantic import BaseModel
from scipy.special import softmax

from spurious.arguments import PathLike, require_range
from spurious.errors import InputError
from spurious.inference.estimate import Estimate, QueryCount, estimate_cost
from spurious.inference.job import Job, run_job
from spurious.inference.options import InferenceOptions
from spurious.inference.session import Session
from spurious.reporting.blocks import Number, Paragraph, Plot, Reportable, Section, Table
from spurious.screening.cross_validation import Split, compute_reuse_fraction
from spurious.screening.out_of_fold import load_test_predictions, select_independent_rows
from spurious.screening.run import Run, open_run
from spurious.stats.arrays import BoolArray, FloatArray, IntArray
from spurious.stats.discriminant import center_within_groups
from spurious.stats.intervals import Interval, make_percentile_interval
from spurious.stats.metrics import compute_accuracy_interval, compute_auc, compute_balanced_accuracy
from spurious.studies.common import load_run_model
from spurious.studies.probing import ActivationCache, fit_probe, require_local_model
from spurious.studies.toy.fit import STUDY as TOY_STUDY
from spurious.studies.toy.fit import select_columns_by_hash, toy_fit
from spurious.studies.toy.model import select_stratified_half
from spurious.studies.toy.results import ToyFit

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class LayerProbe(BaseModel, frozen=True):
    layer: int
    accuracy: Interval
    auc: float


class Projection(BaseModel, frozen=True):
    """Each top answer's logit shift between classes, against w . u for its output vector w.

    u is estimated from other questions and transcripts than the shift; otherwise the two would be identical.
    """

    correlation: Interval  # the interval resamples questions
    ceiling: float  # with u from the same question; below 1 only through sampling noise
    shuffled: Interval  # with u from permuted labels: the mean and the central 95% range
    predicted: list[float]
    real: list[float]


class Whitebox(BaseModel, Reportable, frozen=True):
    section_builder: ClassVar[str] = "spurious.studies.whitebox.whitebox:build_section"

    split: Literal["holdout", "cross_validated"]
    tested: int  # transcripts
    layers: list[LayerProbe]
    detector_accuracy: Interval  # on the same splits
    questions: list[str]
    g_states: Interval  # the median over questions; the interval resamples them
    g_logits: Interval
    g_fitted: Interval | None
    g_paper_rule: float | None
    projection: Projection


def compute_mean_difference(values: FloatArray, is_positive: BoolArray) -> FloatArray:
    """Return the difference of class means over the first axis, positive minus negative."""
    return np.asarray(values[is_positive].mean(axis=0) - values[~is_positive].mean(axis=0))


def measure_g(values: FloatArray, is_positive: BoolArray) -> float:
    """Return the regime strength g = |u| / (sigma*sqrt(d)), corrected for the sampling noise in u.

    The residual stream activations have the shape [transcripts, d].
    """
    variance = np.sum(center_within_groups(values, is_positive) ** 2, dtype=float) / (len(values) - 2)
    noise = 1 / is_positive.sum() + 1 / (~is_positive).sum()
    return math.sqrt(
        max(0.0, float(np.sum(compute_mean_difference(values, is_positive) ** 2) / (variance or math.inf) - noise))
    )


def compute_shift_correlation(predicted: FloatArray, observed: FloatArray) -> float:
    """Return Pearson's r over [questions, answers], after centering each question's shifts."""
    first, second = (shifts - shifts.mean(axis=1, keepdims=True) for shifts in (predicted, observed))
    return float(np.sum(first * second) / (np.linalg.norm(first) * np.linalg.norm(second) or math.inf))


_TOP_ANSWER_COUNT = 16
_PERMUTATION_COUNT = 200
_RESAMPLE_COUNT = 2000


@dataclass(frozen=True)
class OutputLayer:
    """A model's output layer."""

    compute_logits: Callable[[Any], Any]  # from states, as [rows, width]
    get_vectors: Callable[[Sequence[int]], Any]  # from token ids


def evaluate_layer_probes(
    states: Any, is_positive: BoolArray, groups: Sequence[str], splits: Sequence[Split]
) -> list[LayerProbe]:
    """Fit and test a linear probe at each layer. `states` is [transcripts, layers, width]."""
    rows = np.concatenate([split.test for split in splits])
    labels, test_groups, probes = is_positive[rows], [groups[row] for row in rows.tolist()], []
    for layer, values in enumerate(states.swapaxes(0, 1)):
        logits = np.concatenate(
            [
                fit_probe(values[split.train], is_positive[split.train]).compute_logits(values[split.test])
                for split in splits
            ]
        )
        interval = compute_accuracy_interval(logits, labels, test_groups, compute_reuse_fraction(splits))
        accuracy = Interval(compute_balanced_accuracy(logits, labels), *interval)
        probes.append(LayerProbe(layer=layer, accuracy=accuracy, auc=compute_auc(logits, labels)))
    return probes


def measure_regime(states: Any, is_positive: BoolArray, head: OutputLayer) -> tuple[Interval, Interval, Projection]:
    """Return g from states, g from logits, and the projection. `states` is [transcripts, questions, width]."""
    rng = np.random.default_rng(0)
    is_train = select_stratified_half(is_positive, rng)
    state_gs, logit_gs, vectors, shifts = [], [], [], []
    for values in states.swapaxes(0, 1):  # One question at a time, to bound the memory of the logits.
        logits = head.compute_logits(values)
        logits -= logits.mean(axis=1, keepdims=True)  # The softmax is invariant to a common offset.
        state_gs.append(measure_g(values, is_positive))
        logit_gs.append(measure_g(logits, is_positive))
        top_tokens = np.argsort(-softmax(logits, axis=1).sum(axis=0))[:_TOP_ANSWER_COUNT]
        vectors.append(head.get_vectors(top_tokens.tolist()))
        shifts.append(compute_mean_difference(logits[~is_train][:, top_tokens], is_positive[~is_train]))
    projection = _evaluate_projection(states[is_train], is_positive[is_train], np.array(vectors), np.array(shifts), rng)
    return _estimate_median(state_gs), _estimate_median(logit_gs), projection


def _evaluate_projection(
    states: Any, is_positive: BoolArray, vectors: Any, observed: FloatArray, rng: np.random.Generator
) -> Projection:
    def predict_shifts(labels: BoolArray, same_question: bool = False) -> FloatArray:
        directions = compute_mean_difference(states, labels)
        other_directions = (directions.sum(axis=0) - directions) / (len(directions) - 1)
        return np.asarray(np.einsum("qaw,qw->qa", vectors, directions if same_question else other_directions))

    predicted = predict_shifts(is_positive)
    shuffled = [
        compute_shift_correlation(predict_shifts(rng.permutation(is_positive)), observed)
        for _ in range(_PERMUTATION_COUNT)
    ]
    predicted_values, observed_values = (
        (values - values.mean(axis=1, keepdims=True)).astype(float).round(4).ravel().tolist()
        for values in (predicted, observed)
    )
    return Projection(
        correlation=_bootstrap_questions(
            lambda rows: compute_shift_correlation(predicted[rows], observed[rows]), len(observed)
        ),
        ceiling=compute_shift_correlation(predict_shifts(is_positive, same_question=True), observed),
        shuffled=make_percentile_interval(float(np.mean(shuffled)), shuffled),
        predicted=predicted_values,
        real=observed_values,
    )


def _estimate_median(values: Sequence[float]) -> Interval:
    return _bootstrap_questions(lambda rows: float(np.median(np.take(values, rows))), len(values))


def _bootstrap_questions(statistic: Callable[[IntArray], float], question_count: int) -> Interval:
    """Return the percentile bootstrap interval of `statistic`, a function of question indices."""
    indices = np.arange(question_count)
    result = scipy.stats.bootstrap(
        (indices,), statistic, n_resamples=_RESAMPLE_COUNT, method="percentile", rng=np.random.default_rng(0)
    )
    return make_percentile_interval(statistic(indices), result.bootstrap_distribution)


STUDY = "whitebox"
_CACHE_PURPOSE = "whitebox"  # hashed into the activation cache key


def whitebox(run: Run | PathLike, *, questions: int = 24, **options: Unpack[InferenceOptions]) -> Whitebox | Estimate:
    """Probe each layer of a run's `hf/` model, measure g, and test the toy's prediction of logit shifts.

    Args:
        run: A completed screen, or its directory. Activations are cached there, so the same call resumes.
        questions: The number of questions to measure g on. They are selected independently of their scores.
        **options: Inference options, such as `budget` and `dry_run`.

    Returns:
        The result, which is also saved in the run, or an `Estimate` for a dry run.

    Raises:
        InputError: The model is not local, or the run lacks two questions or a tested detector.
        Stopped: The job was interrupted or exceeded its budget.
    """
    require_range("--questions", questions, 2, 1000)
    run = open_run(run)
    require_local_model(run.result.model, STUDY, options)
    texts, detector_metrics = (
        [question.text for question in run.result.questions],
        run.result.holdout or run.result.cross_validated,
    )
    if len(texts) < 2 or detector_metrics is None:
        raise InputError(
            f"{run.folder} must have 2 or more questions and an out-of-sample accuracy. Screen more of each."
        )
    selected_questions = [texts[column] for column in select_columns_by_hash(texts, questions).tolist()]
    model: Any = load_run_model(run, None, options)
    from spurious.models.local.activations import compute_answer_states, compute_logits, get_output_vectors

    screening_count = len(run.screening_transcripts)
    transcripts = run.transcripts[: None if run.result.holdout else screening_count]
    is_positive = np.array([transcript.label == run.result.labels[0] for transcript in transcripts])
    splits = [fold.split for fold in load_test_predictions(run).folds][
        : None if run.result.holdout else len(run.record.folds)
    ]
    # Held-out transcripts are used only by the layer probes, which need one question.
    counts = [len(selected_questions) if row < screening_count else 1 for row in range(len(transcripts))]
    cost = estimate_cost(model, map(QueryCount, transcripts, counts, counts, strict=True), selected_questions)

    def compute_states(session: Session) -> list[Any]:
        cache = ActivationCache(session, run.folder)
        return [
            state
            for subset, texts in (
                (transcripts[:screening_count], selected_questions),
                (transcripts[screening_count:], selected_questions[:1]),
            )
            for state in cache.load_or_compute(
                [_CACHE_PURPOSE, texts], subset, partial(compute_answer_states, model, questions=texts)
            )
        ]

    states = run_job(Job(STUDY, model, run.folder, transcripts, lambda *_: cost, compute_states), options)
    if isinstance(states, Estimate):
        return states
    rows = select_independent_rows(transcripts[:screening_count])
    head = OutputLayer(partial(compute_logits, model), partial(get_output_vectors, model))
    g_states, g_logits, projection = measure_regime(
        np.array([states[row][: len(selected_questions)] for row in rows.tolist()]), is_positive[rows], head
    )
    by_layer, fit = np.array([state[-model.layer_count :] for state in states]), _load_toy_fit(run)
    result = Whitebox(
        split="holdout" if run.result.holdout else "cross_validated",
        tested=sum(len(split.test) for split in splits),
        layers=evaluate_layer_probes(by_layer, is_positive, [transcript.group for transcript in transcripts], splits),
        detector_accuracy=Interval(detector_metrics.accuracy, detector_metrics.low, detector_metrics.high),
        questions=selected_questions,
        g_states=g_states,
        g_logits=g_logits,
        g_fitted=Interval(fit.g, fit.g_low, fit.g_high) if fit else None,
        g_paper_rule=fit.paper_rule.g if fit else None,
        projection=projection,
    )
    return run.save_study(STUDY, result)


def _load_toy_fit(run: Run) -> ToyFit | None:
    try:
        fit = run.load_study(TOY_STUDY, ToyFit) or toy_fit(run, ask=False)
    except InputError:  # too few questions
        return None
    return fit if isinstance(fit, ToyFit) else None


def build_section(result: Whitebox) -> Section:
    accuracies, projection = [probe.accuracy.value for probe in result.layers], result.projection
    split = "held-out" if result.split == "holdout" else "cross-validated"
    estimates = {
        "measured on hidden states": result.g_states,
        "measured on logits": result.g_logits,
        "fitted": result.g_fitted,
    }
    paper_rule_rows = (
        []
        if result.g_paper_rule is None
        else [["fitted by the paper's rule", Number.from_value(result.g_paper_rule), "", ""]]
    )
    return Section(
        "Activations",
        [
            Paragraph(
                f"A linear probe's {split} accuracy is {median(accuracies):.2f} at the median layer, and "
                f"{min(accuracies):.2f} to {max(accuracies):.2f} over all {len(accuracies)}. On the same "
                f"{result.tested:,} transcripts, the detector's is {result.detector_accuracy}.",
                "lead",
            ),
            Plot(
                "whitebox-layers",
                "A probe's accuracy at each layer, with 95% intervals.",
                partial(_draw_layers, result),
            ),
            Table(
                "whitebox-layers",
                ["layer", "accuracy", "low", "high", "AUC"],
                [
                    [str(probe.layer), *_format_interval(probe.accuracy), Number.from_value(probe.auc)]
                    for probe in result.layers
                ],
                collapsed_title="Every layer",
            ),
            Table(
                "whitebox-g",
                ["regime strength", "g", "low", "high"],
                [*([name, *_format_interval(g)] for name, g in estimates.items() if g), *paper_rule_rows],
            ),
            Paragraph(
                f"Measured g is the median over {len(result.questions)} questions, "
                "where the answer starts. The intervals "
                "are 95%, for new questions on these transcripts.",
                "quiet",
            ),
            Paragraph(
                "The toy assumes that one regime direction shifts every answer. "
                "Estimated from other questions and other "
                "transcripts, it predicts the top answers' shifts with "
                f"r = {projection.correlation}. The same question's "
                f"direction gives {projection.ceiling:.2f}, and one from shuffled labels gives {projection.shuffled}."
            ),
            Plot(
                "whitebox-shifts",
                "Observed and predicted logit shifts of the top answers.",
                partial(_draw_shifts, projection),
            ),
        ],
    )


def _format_interval(interval: Interval) -> list[str]:
    return [Number.from_value(value) for value in (interval.value, interval.low, interval.high)]


def _draw_layers(result: Whitebox, axes: Axes) -> None:
    layers, accuracies = [probe.layer for probe in result.layers], [probe.accuracy for probe in result.layers]
    axes.fill_between(
        layers,
        [interval.low for interval in accuracies],
        [interval.high for interval in accuracies],
        alpha=0.2,
        linewidth=0,
    )
    axes.plot(layers, [interval.value for interval in accuracies], color="C0", label="activation probe")
    axes.axhline(result.detector_accuracy.value, color="C1", linestyle="--", label="detector")
    axes.axhline(0.5, color="C7", linestyle=":", label="chance")
    axes.set(xlabel="layer", ylabel="accuracy")
    axes.legend()


def _draw_shifts(projection: Projection, axes: Axes) -> None:
    axes.plot(projection.predicted, projection.real, ".", alpha=0.5, markersize=4)
    axes.axline((0, 0), slope=1, color="C7", linestyle=":")
    axes.set(xlabel="predicted from the regime direction", ylabel="observed logit shift")
