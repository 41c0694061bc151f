"""Running a planned screen: question selection, cross-validation, evaluation on held-out sources, and calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version

import numpy as np

from spurious.detector.classifier import Classifier
from spurious.detector.detector import Detector, Provenance
from spurious.errors import Stopped
from spurious.hashes import hash_with_program
from spurious.inference.matrix import ResponseMatrix
from spurious.inference.session import Session
from spurious.models.protocol import Cell
from spurious.screening.cross_validation import CrossValidator, FittedFold, Split, fetch_probe_responses, list_families
from spurious.screening.planning import ScreenPlan
from spurious.screening.question_scores import (
    compute_null_curve,
    compute_shrunk_accuracies,
    score_questions,
    sort_questions,
)
from spurious.screening.record import FoldRecord, ScreenRecord, TranscriptFacts
from spurious.screening.result import Result
from spurious.screening.selection import SelectionResult, select_questions
from spurious.screening.source_rates import add_source_rates
from spurious.screening.summary import (
    describe_missing_responses,
    evaluate_ensembles,
    evaluate_new_sources,
    evaluate_splits,
    find_unscored_rows,
    list_predictions,
    summarize_sources,
)
from spurious.screening.top_probes import find_top_probes
from spurious.stats import MIN_SOURCES_PER_CLASS
from spurious.stats.arrays import BoolArray, FloatArray
from spurious.stats.calibration import compute_optimism, fit_new_source_slope, fit_platt_slope
from spurious.transcripts.groups import hash_prompt, list_task_hashes

_OUTLIER_DEVIATIONS = 3.5


@dataclass(frozen=True)
class _Validation:
    classifier: Classifier  # fitted on all screening transcripts
    folds: list[FittedFold]
    source_folds: list[FittedFold]
    holdout_matrix: ResponseMatrix
    logits: FloatArray  # out-of-fold and then held-out; NaN for a transcript that is not tested
    left_out_logits: FloatArray  # of the screening transcripts, with the whole source left out


def run_screen(plan: ScreenPlan, session: Session) -> ScreenRecord:
    config, identity, screening = plan.config, session.model.identity, plan.sample.screening
    is_positive, holdout_labels = np.split(plan.is_positive, [len(screening)])
    reference = session.fetch_reference()  # Fetched first, so that a tight budget cannot omit it.
    matrix = ResponseMatrix(screening, plan.questions, identity.read, plan.feature_definition)
    selection = _select_within_budget(plan, session, matrix)
    selection_call_count = int(matrix.sample_counts.sum())
    shrunk_accuracies = compute_shrunk_accuracies(matrix, is_positive)
    questions = score_questions(matrix, is_positive, selection, shrunk_accuracies)
    null_curve = compute_null_curve(matrix, is_positive, selection, config.seed)
    probes, prefill_call_count = find_top_probes(session, matrix, is_positive, selection, questions, shrunk_accuracies)

    validation = _validate_detector(plan, session, matrix, selection)
    holdout_matrix, logits = validation.holdout_matrix, validation.logits
    fold_logits, holdout_logits = np.split(logits, [len(screening)])
    sources = [
        *summarize_sources(matrix, is_positive, fold_logits, validation.left_out_logits, validation.classifier),
        *summarize_sources(holdout_matrix, holdout_labels, holdout_logits, None, validation.classifier),
    ]
    notes = list(describe_missing_responses(sources, matrix.error_messages | holdout_matrix.error_messages))
    if not validation.classifier.probes:
        raise Stopped(" ".join(["No question was answered under both labels, so there is no detector.", *notes]))
    for note in notes:
        session.reporter.note(note)

    holdout_split = Split(*np.split(np.arange(len(logits)), [len(screening)]))
    holdout_fold = FittedFold(validation.classifier, Split(holdout_split.train, np.arange(len(holdout_labels))))
    source_splits = [fold.split for fold in validation.source_folds]
    cell_count = int(matrix.sample_counts.sum() + holdout_matrix.sample_counts.sum())
    answer_masses = np.concatenate(
        [screening_masses := matrix.compute_answer_masses(), holdout_matrix.compute_answer_masses()]
    )
    fold_splits = [fold.split for fold in validation.folds]
    is_unscored, lacks_fold_scores = find_unscored_rows(matrix, is_positive, validation.folds)
    _, lacks_holdout_scores = find_unscored_rows(holdout_matrix, holdout_labels, [holdout_fold])
    result = Result(
        model=identity.spec,
        read=identity.read,
        recipe=config.recipe,
        labels=config.labels,
        calls=cell_count + prefill_call_count + sum(len(entry.readings) for entry in reference),
        screen_calls=selection_call_count,
        new_calls=0,  # The command sets these three, since it may run two screens.
        dollars=0.0,
        cache_hit_rate=None,
        holdout=evaluate_splits(plan.sample.transcripts, plan.is_positive, logits, [holdout_split], answer_masses),
        cross_validated=evaluate_splits(screening, is_positive, fold_logits, fold_splits, screening_masses),
        new_sources=evaluate_new_sources(
            screening, is_positive, validation.left_out_logits, source_splits, screening_masses
        ),
        neutral_system_prompts=plan.sample.preparation.neutral_system_prompts,
        truncated=sum(transcript.share_read < 1 for transcript in plan.sample.transcripts),
        sources=sources,
        probes=[add_source_rates(*probe, [matrix, holdout_matrix]) for probe in probes],
        null=null_curve,
        notes=[*plan.sample.notes, *notes],
        questions=sort_questions(questions, selection),
        tested=[],
        ensembles=evaluate_ensembles(holdout_matrix, holdout_labels, [holdout_fold])
        or evaluate_ensembles(matrix, is_positive, validation.folds),
    )
    # An unscored transcript is half correct, so one label's refusals alone would give an accuracy of 0.75.
    if lacks_fold_scores:
        update = {"cross_validated": None, "new_sources": None, "untested": ["cross-validated"]}
        result = result.model_copy(update={**update, "ensembles": result.ensembles if result.holdout else []})
    if lacks_holdout_scores:
        result = result.model_copy(
            update={"holdout": None, "ensembles": [], "untested": [*result.untested, "held-out"]}
        )
    detector = _freeze_detector(plan, session, matrix, validation, result, is_unscored)
    log_odds = detector.transfer_factor * detector.calibration * logits
    return ScreenRecord(
        input_hash=plan.input_hash,
        program_hash=hash_program(plan),
        config=replace(config, max_survivors=selection.max_survivors),
        transcripts=[TranscriptFacts.from_transcript(transcript) for transcript in plan.sample.transcripts],
        questions=plan.questions,
        row_order=(plan.order.positives.tolist(), plan.order.negatives.tolist()),
        rounds_survived=selection.rounds_survived.tolist(),
        folds=encode_folds(validation.folds),
        logits=encode_logits(logits),
        left_out_logits=encode_logits(validation.left_out_logits) if source_splits else None,
        answer_masses=answer_masses.tolist(),
        result=result.model_copy(
            update={"tested": list_predictions(plan.sample.transcripts, log_odds, len(screening))}
        ),
        detector=detector,
        version=version("spurious"),
    )


def hash_program(plan: ScreenPlan) -> str:
    """Hash this program's source with the preprocessing, notes, model identity and sizing budget of `plan`."""
    sample = plan.sample
    budget_usd = plan.budget_usd if plan.is_sized_by_budget else None
    details = [sample.preparation, sample.shows_system_prompts, sample.notes, plan.model.identity, budget_usd]
    details += [dict(transcript.fields) for transcript in sample.transcripts if transcript.fields]  # in `tested`
    return hash_with_program(ascii(details).encode())


def encode_folds(folds: Sequence[FittedFold]) -> list[FoldRecord]:
    return [
        FoldRecord(train=fold.split.train.tolist(), test=fold.split.test.tolist(), classifier=fold.classifier)
        for fold in folds
    ]


def encode_logits(logits: FloatArray) -> list[float | None]:
    return [None if np.isnan(logit) else logit for logit in logits.tolist()]


def _select_within_budget(plan: ScreenPlan, session: Session, matrix: ResponseMatrix) -> SelectionResult:
    def get_row_cost(row: int) -> tuple[int, float]:
        costs = session.cache.get_query_costs(matrix.transcripts[row])
        columns = matrix.sample_counts[:, row].nonzero()[0].tolist()
        return len(columns), sum(costs[Cell(matrix.questions[column])] or 0.0 for column in columns)

    limit = partial(plan.compute_max_survivors, get_row_cost=get_row_cost) if plan.is_sized_by_budget else None
    is_positive, recipe = plan.is_positive[: len(matrix.transcripts)], plan.get_recipe(len(plan.questions))
    return select_questions(matrix, session.cache, is_positive, plan.order, recipe, limit)


def _validate_detector(
    plan: ScreenPlan, session: Session, matrix: ResponseMatrix, selection: SelectionResult
) -> _Validation:
    is_positive, holdout_labels = np.split(plan.is_positive, [len(matrix.transcripts)])
    recipe = plan.get_recipe(len(plan.questions), selection.max_survivors)
    validator = CrossValidator(matrix, session.cache, is_positive, selection, recipe)
    splits, source_splits = [], []
    # The paper's detector is not calibrated, so with a hold-out it has no use for cross-validation.
    if plan.config.recipe == "best" or len(set(holdout_labels)) < 2:
        splits = validator.make_folds()
        source_splits = validator.make_source_splits(MIN_SOURCES_PER_CLASS, np.arange(len(is_positive)))
    if selection.stopped_early:
        classifier, folds = validator.fit_splits(splits)
        source_folds = validator.fit_nested_splits(source_splits)
    else:
        classifier, fitted = validator.fit_splits(splits + source_splits)
        folds, source_folds = fitted[: len(splits)], fitted[len(splits) :]
    fold_logits, left_out_logits = map(validator.predict_out_of_fold, (folds, source_folds))
    holdout_matrix = ResponseMatrix(
        plan.sample.holdout, classifier.questions, matrix.output_mode, plan.feature_definition
    )
    fetch_probe_responses(holdout_matrix, session.cache, classifier, np.arange(len(holdout_labels)))
    logits = np.concatenate([fold_logits, classifier.compute_logits(holdout_matrix)])
    return _Validation(classifier, folds, source_folds, holdout_matrix, logits, left_out_logits)


def _freeze_detector(
    plan: ScreenPlan,
    session: Session,
    matrix: ResponseMatrix,
    validation: _Validation,
    result: Result,
    is_unscored: BoolArray,
) -> Detector:
    classifier, screening, logits = validation.classifier, plan.sample.screening, validation.logits
    is_positive, fitted_logits = plan.is_positive[: len(screening)], classifier.compute_logits(matrix)
    tested_rows = np.flatnonzero(~np.isnan(logits[: len(screening)]))
    is_calibrated = plan.config.recipe == "best" and len(set(is_positive[tested_rows])) == 2
    calibration = fit_platt_slope(logits[tested_rows], is_positive[tested_rows]) if is_calibrated else 1.0
    transfer_factor = None
    if plan.config.recipe == "best" and result.new_sources:
        new_source_logits = np.concatenate([validation.left_out_logits, logits[len(screening) :]])
        rows = np.flatnonzero(~np.isnan(new_source_logits))
        sources = list_families(plan.sample.transcripts)[rows].tolist()
        slope = fit_new_source_slope(new_source_logits[rows], plan.is_positive[rows], sources)
        transfer_factor = min(1.0, slope / calibration)
    negative_logits = logits[~plan.is_positive & ~np.isnan(logits)]
    if len(negative_logits) < 2:
        negative_logits = fitted_logits[~is_positive]
    outlier_scores, headline = classifier.compute_outlier_scores(matrix), result.headline
    return Detector(
        probes=classifier.probes,
        intercept=classifier.intercept,
        model=session.model.identity,
        labels=plan.config.labels,
        preparation=plan.sample.preparation,
        shows_system_prompts=plan.sample.shows_system_prompts,
        calibration=calibration,
        transfer_factor=transfer_factor or 1.0,
        negative_mean=calibration * float(negative_logits.mean()),
        negative_std=calibration * float(negative_logits.std(ddof=1)),
        outlier_threshold=float(np.nanmean(outlier_scores) + _OUTLIER_DEVIATIONS * np.nanstd(outlier_scores)),
        optimism=calibration * compute_optimism(fitted_logits, is_positive, logits, plan.is_positive),
        reference=session.fetch_reference(),
        screened=sorted(list_task_hashes(screening).union(*((row.digest, hash_prompt(row)) for row in screening))),
        out_of_fold={
            screening[row].digest: calibration * logits[row] for row in tested_rows.tolist() if not is_unscored[row]
        },
        origin=Provenance(
            sources={source.name: source.label for source in result.sources if not source.held_out},
            recipe=plan.config.recipe,
            accuracy=headline.accuracy if headline else None,
            accuracy_low=headline.low if headline else None,
            split=next(iter(result.evaluations), "out-of-sample"),
            matching_baseline=headline.matching_baseline if headline else None,
            failed_holdout_recall=result.failed_holdout_recall,
            scope="screened sources only" if transfer_factor is None else "new sources",
        ),
    )
