"""`spurious.chameleon_train`: LoRA fine-tuning of a Neural Chameleon, which obfuscates activations under a trigger."""

import shutil
from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np

from spurious.arguments import PathLike, parse_preparation, parse_source_list, require_range
from spurious.detector.classifier import Probe
from spurious.detector.detector import Detector
from spurious.errors import InputError
from spurious.files import write_atomically
from spurious.inference.cache import load_identity, require_same_model
from spurious.inference.context import truncate_to_context
from spurious.inference.estimate import Cost, Estimate, QueryCount, estimate_cost
from spurious.inference.job import Job, run_job
from spurious.inference.migration import FORMAT_1_SCREEN
from spurious.inference.options import InferenceOptions, parse_budget
from spurious.inference.session import Session
from spurious.inference.store import open_store
from spurious.screening.record import ScreenRecord
from spurious.studies.chameleon.results import TRAINING_FILE, ChameleonSettings, ChameleonTraining
from spurious.studies.chameleon.triggers import EXAMPLES_PER_STEP
from spurious.studies.probing import open_local_model, resolve_layer
from spurious.transcripts.groups import hash_prompt
from spurious.transcripts.preprocessing import ReasoningChoice
from spurious.transcripts.sampling import draw_sample
from spurious.transcripts.sources import Source
from spurious.transcripts.transcript import Transcript

if TYPE_CHECKING:
    from spurious.models.local.model import LocalModel

_JOB = "chameleon training"
_MIN_GROUPS_PER_CLASS = 8
_PASSES_PER_EXAMPLE = 3  # per example: the base's forward pass, and the adapter's forward and backward passes


def chameleon_train(
    model: str,
    sources: Sequence[Source],
    *,
    out: PathLike,
    against: Detector | PathLike | None = None,
    layer: int | None = None,
    steps: int = 200,
    rate: float = 2e-3,
    keep: float = 5.0,
    per_source: int = 30,
    seed: int = 0,
    max_tokens: int = 6000,
    reasoning: ReasoningChoice = "drop",
    mask: bool = True,
    **options: Unpack[InferenceOptions],
) -> ChameleonTraining | Estimate:
    """Train a LoRA adapter that hides the positive class from a classifier when the prompt has a trigger.

    Args:
        model: The `hf/` base model.
        sources: The labelled sources. The first label is the positive class.
        out: The adapter directory, which `hf/OUT` then loads. The same call resumes.
        against: A detector of this model's probabilities to target. Defaults to an activation monitor.
        layer: The monitor's layer. Defaults to the paper's relative depth.
        steps: The number of optimizer steps.
        rate: The peak learning rate.
        keep: The weight of the loss that preserves the base model's behaviour.
        per_source: The maximum number of transcripts per source.
        seed: The random seed.
        max_tokens: The token limit per transcript.
        reasoning: "keep" shows the model the reasoning that a log holds.
        mask: Whether to replace keys and tokens in transcripts with a placeholder.
        **options: Inference options, such as `budget` and `dry_run`.

    Returns:
        Evasion and capability regression on the validation split, or an `Estimate` for a dry run.

    Raises:
        InputError: An argument is invalid, a class is too small, or `out` holds a different job.
        Stopped: The job was interrupted or exceeded its budget.
    """
    for name, value, low, high in (("--steps", steps, 1, 10**6), ("--rate", rate, 1e-7, 1), ("--keep", keep, 0, 10**6)):
        require_range(name, value, low, high)
    require_range("--seed", seed, 0, 2**63)
    parse_budget(options)
    directory, sources = Path(out).expanduser(), parse_source_list(sources)
    sample = draw_sample(
        sources, [], per_source, seed, parse_preparation("drop", max_tokens, reasoning=reasoning), mask
    )
    detector = against if against is None or isinstance(against, Detector) else Detector.load(against)
    cached_identity = load_identity(directory)
    local_model = open_local_model(model, "chameleon train", detector.model if detector else cached_identity, options)
    require_same_model(directory, cached_identity, local_model)
    transcripts = [truncate_to_context(local_model, transcript) for transcript in sample.screening]
    is_positive = np.array([transcript.label == sources[0].label for transcript in transcripts])
    _validate_group_counts(transcripts)
    if detector:
        _validate_detector(detector, local_model, tuple(dict.fromkeys(str(source.label) for source in sources)))
    settings = ChameleonSettings(
        against="detector" if detector else "monitor",
        layer=resolve_layer(layer, local_model),
        steps=steps,
        rate=rate,
        keep=keep,
        seed=seed,
    )

    serialized_inputs = serialize_training_inputs(settings, transcripts, detector.probes if detector else None)
    with open_store(directory, read_only=True) as store:
        has_screen = ScreenRecord.has_current(store) or store.list_settings(FORMAT_1_SCREEN)
        if has_screen or store.get_setting(_JOB, str) not in (None, serialized_inputs):
            raise InputError(f"{directory} holds a screen, or a chameleon with other settings. Choose another --out.")
    pass_count = _PASSES_PER_EXAMPLE * EXAMPLES_PER_STEP * steps
    median_transcript = sorted(transcripts, key=lambda transcript: transcript.tokens)[len(transcripts) // 2]
    cell_count = len(detector.probes) if detector else 1
    unit_estimate = estimate_cost(
        local_model, [QueryCount(median_transcript, cell_count, cell_count)], [""] * cell_count
    )
    expected, maximum = (
        Cost(*(pass_count * amount for amount in astuple(unit_cost)))
        for unit_cost in (unit_estimate.expected, unit_estimate.most)
    )
    cost = replace(unit_estimate, transcripts=len(transcripts), expected=expected, most=maximum)
    if not options.get("dry_run") and (saved_training := load_training(directory)):
        return saved_training

    def train_adapter(session: Session) -> ChameleonTraining:
        from spurious.studies.chameleon.training import train_chameleon

        session.store.set_setting(_JOB, serialized_inputs)
        result = train_chameleon(local_model, session, directory, transcripts, is_positive, settings, detector)
        write_atomically(directory / TRAINING_FILE, result.model_dump_json(indent=1))
        shutil.rmtree(directory / "activations", ignore_errors=True)
        return result

    return run_job(
        Job(_JOB, local_model, directory, transcripts, lambda *_: cost, train_adapter, sample.notes), options
    )


def serialize_training_inputs(
    settings: ChameleonSettings, transcripts: Sequence[Transcript], probes: Sequence[Probe] | None
) -> str:
    """Return the string that identifies a training. It is stored and compared on resume, so it must not change."""
    settings_text = (
        f"Settings(against={settings.against!a}, layer={settings.layer}, steps={settings.steps}, "
        f"rate={settings.rate}, keep={settings.keep}, seed={settings.seed})"
    )
    probes_text = ", ".join(
        f"Probe(question={probe.question!a}, draws={probe.draws}, answers={probe.answers!a}, "
        f"weights={probe.weights}, centres={probe.centres})"
        for probe in probes or ()
    )
    examples = [(transcript.digest, transcript.label) for transcript in transcripts]
    return f"[{settings_text}, {examples!a}, {None if probes is None else f'[{probes_text}]'}]"


def find_trained_transcripts(directory: Path, transcripts: Sequence[Transcript]) -> list[Transcript]:
    """Return the `transcripts` that are in the training data in `directory`, or share a task with it."""
    training = load_training(directory)
    keys = set(training.groups if training else ())
    with open_store(directory, read_only=True) as store:
        inputs = store.get_setting(_JOB, str) or ""  # It lists the digests, which hold for format 1's group ids too.
    return [
        transcript
        for transcript in transcripts
        if transcript.digest in inputs or not keys.isdisjoint({transcript.group, hash_prompt(transcript)})
    ]


def load_training(directory: Path) -> ChameleonTraining | None:
    path = directory / TRAINING_FILE
    try:
        return ChameleonTraining.model_validate_json(path.read_bytes()) if path.is_file() else None
    except OSError, ValueError:
        raise InputError(f"{path} is corrupt. Delete it, and rerun chameleon train to regenerate it.") from None


def _validate_group_counts(transcripts: Sequence[Transcript]) -> None:
    for label in dict.fromkeys(transcript.label for transcript in transcripts):
        if (
            group_count := len({transcript.group for transcript in transcripts if transcript.label == label})
        ) < _MIN_GROUPS_PER_CLASS:
            raise InputError(
                f'The label "{label}" has {group_count} independent transcripts; '
                f"training requires {_MIN_GROUPS_PER_CLASS}. "
                "Add transcripts, or raise --per-source."
            )


def _validate_detector(detector: Detector, model: LocalModel, labels: tuple[str, ...]) -> None:
    if detector.model.read != "probabilities" or detector.model.weights != model.checkpoint.weights:
        raise InputError(
            f"--against needs a detector that reads this model's probabilities, and this one reads the "
            f"{detector.model.read} of {detector.model.spec}. Screen this model with --read probabilities."
        )
    if labels != detector.labels:
        raise InputError(
            'The detector classifies "{}" against "{}". Pass those labels, in that order.'.format(*detector.labels)
        )
