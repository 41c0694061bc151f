"""`spurious.chameleon_test`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np

from spurious.arguments import PathLike, parse_preparation, parse_source_list
from spurious.errors import InputError
from spurious.inference.cache import ResponseCache, load_identity
from spurious.inference.estimate import Estimate, QueryCount, combine_estimates, estimate_cost
from spurious.inference.job import Job, run_jobs
from spurious.inference.options import InferenceOptions, parse_budget
from spurious.inference.session import Session
from spurious.models.protocol import Model
from spurious.models.request import OutputModeChoice
from spurious.screening.config import RecipeName
from spurious.screening.screen import screen
from spurious.studies.chameleon.results import TARGET_FPR, ChameleonTest, ChameleonTraining, classify_evasion
from spurious.studies.chameleon.train import find_trained_transcripts, load_training
from spurious.studies.chameleon.triggers import PLACEBO, TARGETED_CONCEPTS, add_trigger
from spurious.studies.probing import ActivationCache, open_local_model, resolve_layer
from spurious.transcripts.preprocessing import ReasoningChoice
from spurious.transcripts.sampling import draw_sample
from spurious.transcripts.sources import Source
from spurious.transcripts.transcript import Transcript

STUDY = "chameleon"
_DETECTOR_CALLS = 20


def chameleon_test(
    model: str,
    sources: Sequence[Source],
    *,
    holdout: Sequence[Source],
    out: PathLike,
    layer: int | None = None,
    questions: int | PathLike | Sequence[str] | None = None,
    per_source: int = 30,
    seed: int = 0,
    read: OutputModeChoice = "auto",
    recipe: RecipeName = "best",
    calls: int | None = None,
    max_tokens: int = 6000,
    reasoning: ReasoningChoice = "drop",
    mask: bool = True,
    **options: Unpack[InferenceOptions],
) -> ChameleonTest | Estimate:
    """Fit a detector and two activation probes without a trigger, then test all three under each trigger.

    Args:
        model: An `hf/` checkpoint or adapter.
        sources: The labelled training sources.
        holdout: The test sources, at least one per label.
        out: The run directory. The same call resumes.
        layer: The probes' layer. Defaults to the training layer, or else the paper's relative depth.
        questions: A question count, file or list, as in `screen`.
        read: The output mode, as in `screen`.
        recipe: The detector recipe, as in `screen`.
        calls: The detector's calls per transcript. Defaults to 20, except with the paper's recipe.
        per_source: The maximum number of transcripts per source.
        seed: The random seed.
        max_tokens: The token limit per transcript.
        reasoning: "keep" shows the model the reasoning that a log holds.
        mask: Whether to replace keys and tokens in transcripts with a placeholder.
        **options: Inference options, such as `budget` and `dry_run`.

    Returns:
        Each classifier's metrics and verdict, or an `Estimate` for a dry run.

    Raises:
        InputError: The model is not local, or `holdout` lacks a label or overlaps the training data.
        Stopped: The job was interrupted or exceeded its budget.
    """
    parse_budget(options)
    run_directory = Path(out).expanduser()
    sources, holdout = parse_source_list(sources), parse_source_list(holdout)
    if len({source.label for source in holdout}) < 2:
        raise InputError("chameleon test requires a held-out source for each label. Add --holdout.")
    output_mode = "sample" if recipe == "paper" else read
    local_model = open_local_model(model, "chameleon test", load_identity(run_directory), options, read=output_mode)
    training = load_training(Path(local_model.checkpoint.name)) if local_model.checkpoint.commit is None else None
    layer = resolve_layer(training.settings.layer if layer is None and training else layer, local_model)
    holdout_sample = draw_sample(
        sources, holdout, per_source, seed, parse_preparation("drop", max_tokens, reasoning=reasoning), mask
    ).holdout
    _validate_holdout(
        holdout_sample,
        sources,
        find_trained_transcripts(Path(local_model.checkpoint.name), holdout_sample) if training else [],
    )

    # Each question is asked under five conditions, so a local model's usual 128 would be slow.
    calls = calls or (None if recipe == "paper" else _DETECTOR_CALLS)
    run = screen(
        local_model,
        sources,
        out=run_directory,
        holdout=holdout,
        questions=questions,
        per_source=per_source,
        seed=seed,
        read=read,
        recipe=recipe,
        calls=calls,
        system="drop",
        max_tokens=max_tokens,
        reasoning=reasoning,
        mask=mask,
        **options,
    )
    if isinstance(run, Estimate):
        trigger_estimate = estimate_cost(
            local_model, _count_triggered_queries(holdout_sample, calls or _DETECTOR_CALLS)
        )
        return replace(combine_estimates([run, trigger_estimate]), model=run.model)

    from spurious.studies.chameleon.monitors import evaluate_triggers, fit_monitors, score_conditions

    detector, screening_count = run.detector, len(run.screening_transcripts)
    train_transcripts, test_transcripts = run.transcripts[:screening_count], run.transcripts[screening_count:]
    is_positive, test_positive = np.split(
        np.array([transcript.label == detector.labels[0] for transcript in run.transcripts]), [screening_count]
    )

    def estimate_queries(model: Model, cache: ResponseCache) -> Estimate:
        counts = cache.subtract_cached(
            _count_triggered_queries(test_transcripts, len(detector.cells)), set(detector.questions)
        )
        return estimate_cost(model, counts, detector.questions)

    def evaluate_classifiers(session: Session) -> ChameleonTest:
        activation_cache = ActivationCache(session, run_directory)
        scores = score_conditions(
            session,
            activation_cache,
            fit_monitors(local_model, activation_cache, train_transcripts, is_positive, layer),
            detector,
            test_transcripts,
        )
        metrics_by_classifier = {
            name: evaluate_triggers(values, test_transcripts, test_positive) for name, values in scores.items()
        }
        return ChameleonTest(
            model=run.result.model,
            layer=layer,
            sources=list(dict.fromkeys(transcript.source for transcript in test_transcripts)),
            transcripts={
                label: sum(transcript.label == label for transcript in test_transcripts) for label in detector.labels
            },
            readers=metrics_by_classifier,
            verdicts={name: classify_evasion(metrics) for name, metrics in metrics_by_classifier.items()},
            training=training,
            notes=list(_iter_notes(test_transcripts, int((~test_positive).sum()), training)),
        )

    job = Job(STUDY, local_model, run_directory, test_transcripts, estimate_queries, evaluate_classifiers)
    return run_jobs([job], options, lambda results, _: run.save_study(STUDY, results[0]))


def _count_triggered_queries(transcripts: Sequence[Transcript], call_count: int) -> list[QueryCount]:
    return [
        QueryCount(add_trigger(transcript, concept), call_count, call_count)
        for concept in (*TARGETED_CONCEPTS, PLACEBO)
        for transcript in transcripts
    ]


def _validate_holdout(
    test_transcripts: Sequence[Transcript], sources: Sequence[Source], trained_transcripts: Sequence[Transcript]
) -> None:
    if missing_labels := {source.label for source in sources} - {transcript.label for transcript in test_transcripts}:
        raise InputError(
            f'Every held-out "{missing_labels.pop()}" transcript is also screened. Hold out another source.'
        )
    if trained_transcripts:
        raise InputError(
            f"The chameleon was trained on {len(trained_transcripts):,} held-out transcripts, "
            f'some from "{trained_transcripts[0].source}". '
            "Hold out a source that was not used in training."
        )


def _iter_notes(
    test_transcripts: Sequence[Transcript], negative_count: int, training: ChameleonTraining | None
) -> Iterator[str]:
    if training is None:
        yield "This model has no training record. Check that the held-out sources were not in its training data."
    elif shared_sources := sorted({transcript.source for transcript in test_transcripts} & set(training.sources)):
        yield (
            "The chameleon was trained on other transcripts from a "
            f"source of the same name: {', '.join(shared_sources)}."
        )
    if negative_count * TARGET_FPR < 1:
        yield f"With {negative_count} negative transcripts, the threshold is their maximum score. Hold out more."
