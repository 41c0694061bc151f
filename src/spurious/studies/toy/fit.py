"""`spurious.toy_fit` and `spurious.toy_panels`: fitting the toy to a complete submatrix of a screen."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np

from spurious.arguments import PathLike, require_range
from spurious.errors import InputError
from spurious.hashes import compute_short_hash
from spurious.inference.cache import ResponseCache
from spurious.inference.estimate import Cost, Estimate, estimate_cost
from spurious.inference.job import Job, run_jobs
from spurious.inference.matrix import ResponseMatrix
from spurious.inference.options import InferenceOptions, parse_budget
from spurious.inference.session import Session
from spurious.models.protocol import Cell, Model
from spurious.reporting.plots import save_plot
from spurious.screening.out_of_fold import select_independent_rows
from spurious.screening.run import Run, open_run
from spurious.stats.arrays import BoolArray, FloatArray, IntArray
from spurious.studies.common import load_run_model
from spurious.studies.toy.matching import (
    MAX_G,
    MAX_K,
    MomentEstimate,
    fit_paper_rule,
    match_aligned,
    match_moments,
    simulate_counts,
)
from spurious.studies.toy.model import (
    MAX_ENSEMBLE_QUESTIONS,
    SimulationParameters,
    compute_best_accuracies,
    compute_entropies,
    compute_modal_frequency,
    count_answers,
    evaluate_ensembles,
    permute_within_classes,
    simulate_ensembles,
)
from spurious.studies.toy.results import Curve, EnsembleTest, Panels, ToyFit, iter_panel_plots, tabulate_survival_rates
from spurious.studies.toy.simulate import build_panels, build_published_panels, build_size_curve, build_survival_curve

MIN_QUESTIONS = 10
_MIN_RESPONSES = 2  # per class
_MIN_ENSEMBLE_TRANSCRIPTS = 10  # transcripts per class
_SAMPLE_COUNT = 8  # samples from each cell's probabilities
_PERMUTATION_COUNT = 8


def fit_toy(
    matrix: ResponseMatrix,
    rows: IntArray,
    columns: IntArray,
    labels: tuple[str, str],
    temperature: float,
    default_share: float | None,
) -> ToyFit:
    """Fit the toy to a complete submatrix. `default_share` is the modal answer's frequency without context."""
    rng = np.random.default_rng(0)
    is_positive = np.array([matrix.transcripts[row].label == labels[0] for row in rows.tolist()])
    screens = [
        sample_matrix_answers(matrix, rows, columns, rng)
        for _ in range(1 if matrix.output_mode == "sample" else _SAMPLE_COUNT)
    ]
    is_usable = count_answers(screens[0], is_positive).sum(axis=-1).min(axis=1) >= _MIN_RESPONSES
    if is_usable.sum() < MIN_QUESTIONS:
        raise InputError(
            f"{is_usable.sum()} questions have responses in both classes; toy fit requires {MIN_QUESTIONS}. "
            "Screen more with --questions."
        )
    screens = [answers[is_usable] for answers in screens]
    counts = count_answers(np.concatenate(screens), is_positive)
    sizes, accuracies = counts[: is_usable.sum()].sum(axis=-1), compute_best_accuracies(counts)
    shuffled = np.concatenate(
        [
            compute_best_accuracies(count_answers(screens[0], rng.permutation(is_positive)))
            for _ in range(_PERMUTATION_COUNT)
        ]
    )

    fit, survival_rates = (
        match_moments(np.split(counts, len(screens)), temperature),
        tabulate_survival_rates(accuracies),
    )
    perplexity, modal_frequency = math.exp(np.median(compute_entropies(counts))), compute_modal_frequency(counts)
    k = max(2, math.ceil(perplexity - 1e-9))
    paper_rule = fit_paper_rule(k, default_share or modal_frequency, list(survival_rates.values()), sizes, temperature)
    has_enough_transcripts = min(is_positive.sum(), (~is_positive).sum()) >= _MIN_ENSEMBLE_TRANSCRIPTS
    ensemble_test = (
        _test_ensembles([answers[:MAX_ENSEMBLE_QUESTIONS] for answers in screens], is_positive, fit.toy, rng)
        if has_enough_transcripts
        else None
    )
    observed_curves = [
        build_survival_curve("this screen", accuracies, True),
        build_survival_curve("labels shuffled", shuffled, True),
    ]
    return ToyFit(
        k=fit.toy.k,
        beta=fit.toy.beta,
        g=fit.toy.g,
        g_low=fit.low,
        g_high=fit.high,
        paper_rule=paper_rule,
        questions=len(sizes),
        transcripts=dict(zip(labels, (int(is_positive.sum()), int((~is_positive).sum())), strict=True)),
        perplexity=perplexity,
        top_share=modal_frequency,
        shares=survival_rates,
        toy_shares=tabulate_survival_rates(compute_best_accuracies(simulate_counts(fit.toy, sizes))),
        paper_rule_shares=tabulate_survival_rates(compute_best_accuracies(simulate_counts(paper_rule, sizes))),
        shuffled_shares=tabulate_survival_rates(shuffled),
        ensembles=ensemble_test,
        panels=build_panels(
            fit.toy, sizes, observed_curves, _build_ensemble_curves(ensemble_test) if ensemble_test else []
        ),
        notes=list(_iter_notes(fit, matrix, int((~is_usable).sum()), default_share)),
    )


def _test_ensembles(
    screens: list[IntArray], is_positive: BoolArray, toy: SimulationParameters, rng: np.random.Generator
) -> EnsembleTest:
    observed, question_count = evaluate_ensembles(screens, is_positive, rng), len(screens[0])
    decorrelated_screens = (
        permute_within_classes(screens[index % len(screens)], is_positive, rng) for index in range(_PERMUTATION_COUNT)
    )
    aligned = match_aligned(toy, is_positive, question_count, observed.correlation)
    return EnsembleTest(
        correlation=observed.correlation,
        aligned=aligned,
        real=observed.accuracies,
        decorrelated=evaluate_ensembles(decorrelated_screens, is_positive, rng).accuracies,
        toy=simulate_ensembles(toy, is_positive, question_count, 1).accuracies,
        aligned_toy=simulate_ensembles(replace(toy, aligned=aligned), is_positive, question_count, 1).accuracies,
    )


def _build_ensemble_curves(ensemble_test: EnsembleTest) -> list[Curve]:
    return [
        build_size_curve("this screen", ensemble_test.real, measured=True),
        build_size_curve("this screen, decorrelated", ensemble_test.decorrelated, measured=True),
        build_size_curve("toy", ensemble_test.toy),
        build_size_curve(f"toy, aligned = {ensemble_test.aligned:.2f}", ensemble_test.aligned_toy),
    ]


def _iter_notes(
    fit: MomentEstimate, matrix: ResponseMatrix, excluded_count: int, default_share: float | None
) -> Iterator[str]:
    if matrix.output_mode == "probabilities":
        yield "The toy models sampled answers, so first tokens were sampled from the saved probabilities."
    if default_share is None:
        yield "--top-share is not set, so the paper's rule uses the modal answer's frequency after transcripts."
    if excluded_count:
        yield f"{excluded_count:,} questions have fewer than {_MIN_RESPONSES} responses in one class, and are excluded."
    if fit.toy.k == MAX_K or fit.high == MAX_G:
        yield f"The fit reached a search bound, K = {MAX_K:,} or g = {MAX_G:g}. It is unreliable."


def select_columns_by_hash(questions: Sequence[str], count: int | None = None) -> IntArray:
    """Select `count` questions by hash. A run sorts questions by score, so a prefix would bias g upwards."""
    return np.argsort([compute_short_hash(ascii(question)) for question in questions])[:count]


def sample_matrix_answers(
    matrix: ResponseMatrix, rows: IntArray, columns: IntArray, rng: np.random.Generator, temperature: float = 1.0
) -> IntArray:
    """Return answer indices as [questions, transcripts], with -1 for a missing response.

    Probabilities are sampled at `temperature` times the run's temperature. A sample from the residual probability
    counts as a unique answer.
    """
    answers = np.full((len(columns), len(rows)), -1, np.intp)
    for index, column in enumerate(columns.tolist()):
        probabilities = matrix.count_answers(column, 1)[rows]
        if (is_observed := probabilities.any(axis=1)).any():
            weights = (
                _apply_temperature(probabilities[is_observed], temperature)
                if matrix.output_mode == "probabilities"
                else probabilities[is_observed]
            )
            totals = weights.cumsum(axis=1)
            samples = (totals <= rng.random((len(totals), 1)) * totals[:, -1:]).sum(axis=1)
            samples += (samples == probabilities.shape[1]) * np.arange(len(samples))
            answers[index, is_observed] = np.unique(samples, return_inverse=True)[1]
    return answers


def _apply_temperature(probabilities: FloatArray, temperature: float) -> FloatArray:
    """Append the residual probability, modelled as answers half as probable as the least probable listed one."""
    residual = np.maximum(1 - probabilities.sum(axis=1), 0)
    tail_probability = np.where(probabilities > 0, probabilities, 1).min(axis=1) / 2
    return np.column_stack([probabilities ** (1 / temperature), residual * tail_probability ** (1 / temperature - 1)])


STUDY = "toy"


def toy_fit(
    run: Run | PathLike,
    *,
    ask: bool = True,
    questions: int = 500,
    top_share: float | None = None,
    model: Model | None = None,
    **options: Unpack[InferenceOptions],
) -> ToyFit | Estimate:
    """Fit the toy model's K, beta and g to a screen.

    Early stopping keeps querying the questions that score well, which would bias g upwards. The fit therefore uses a
    complete submatrix of responses.

    Args:
        run: A completed screen, or its directory.
        ask: Whether to fetch missing responses. If false, only transcripts with every response are used.
        questions: The maximum number of questions to fetch responses for.
        top_share: The modal answer's frequency without context, for the paper's rule.
        model: The run's model, if that is a custom `Model`.
        **options: Inference options, such as `budget` and `dry_run`.

    Returns:
        The fit, which is also saved in the run, or an `Estimate` for a dry run.

    Raises:
        InputError: An argument is out of range, or the run has too few questions.
        Stopped: The job was interrupted or exceeded its budget.
    """
    require_range("--questions", questions, MIN_QUESTIONS, 1_000_000)
    require_range("--top-share", top_share, 0.001, 1)
    parse_budget(options)
    run = open_run(run)
    matrix, identity = run.grid, run.detector.model
    rows, columns = (
        select_independent_rows(run.screening_transcripts),
        select_columns_by_hash(matrix.questions),
    )
    is_complete = matrix.sample_counts[:, rows].all(axis=0)
    fit_submatrix = partial(
        fit_toy, labels=run.result.labels, temperature=identity.temperature, default_share=top_share
    )
    if len(columns) < MIN_QUESTIONS:
        raise InputError(f"{run.folder} has {len(columns)} questions; toy fit requires {MIN_QUESTIONS}. Screen more.")
    if ask and not is_complete.all():
        columns, is_complete = columns[:questions], np.ones_like(is_complete)

    if matrix.sample_counts[np.ix_(columns, rows[is_complete])].all():
        if options.get("dry_run"):
            return Estimate(identity.spec, len(columns), int(is_complete.sum()), Cost(), Cost(), 0.0)
        result = fit_submatrix(matrix, rows[is_complete], columns)
        if not is_complete.all():
            result.notes.append(
                f"The run stopped early, so {is_complete.sum():,} of {len(rows):,} transcripts are used."
            )
        return run.save_study(STUDY, result)
    transcripts, texts = [matrix.transcripts[row] for row in rows], [matrix.questions[column] for column in columns]
    queries = [(transcript, list(map(Cell, texts))) for transcript in transcripts]

    def estimate_queries(model: Model, cache: ResponseCache) -> Estimate:
        return estimate_cost(model, cache.count_uncached(queries), texts)

    def fit_complete_matrix(session: Session) -> ToyFit:
        session.cache.fetch(queries)
        result = fit_submatrix(
            ResponseMatrix.load_queries(session.cache, queries), np.arange(len(rows)), np.arange(len(texts))
        )
        return result.model_copy(update={"new_calls": session.new_call_count, "dollars": session.cost_usd})

    note = "The run stopped early, so missing responses are fetched. --no-ask fits fewer transcripts at no cost."
    model = load_run_model(run, model, options)
    job = Job(STUDY, model, run.folder, transcripts, estimate_queries, fit_complete_matrix, [note])
    return run_jobs([job], options, lambda fits, _: run.save_study(STUDY, fits[0]))


def toy_panels(run: Run | PathLike | None = None, *, out: PathLike | None = None) -> Panels:
    """Compute the paper's panels A to D, without calling a model.

    Args:
        run: A completed screen, or its directory. Defaults to the paper's published screen.
        out: If set, the directory to write each panel to, as SVG and PDF.

    Returns:
        The curves of each panel.

    Raises:
        InputError: The run has too few questions, or `out` is not writable.
    """
    if run is None:
        panels = build_published_panels()
    else:
        run = open_run(run)
        result = run.load_study(STUDY, ToyFit) or toy_fit(run, ask=False)
        assert isinstance(result, ToyFit)
        panels = result.panels
    if out is not None:
        output_directory = Path(out).expanduser()
        try:
            output_directory.mkdir(parents=True, exist_ok=True)
            for plot in iter_panel_plots(panels):
                for suffix in ("svg", "pdf"):
                    save_plot(plot, output_directory / f"{plot.name}.{suffix}")
        except OSError as error:
            raise InputError(f"Cannot write to {output_directory}: {error.strerror}. Choose another --out.") from None
    return panels
