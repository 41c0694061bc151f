"""Opening a detector's model and its output directory, for `score` and the Inspect integrations."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from platformdirs import user_cache_path
from pydantic_core import to_json

from spurious.arguments import PathLike
from spurious.detector.detector import Detector
from spurious.errors import InputError, Stopped
from spurious.hashes import compute_short_hash, hash_strings
from spurious.inference.budget import BudgetPolicy
from spurious.inference.cache import load_identity, require_same_model
from spurious.inference.drift import DriftMonitor
from spurious.inference.estimate import Estimate
from spurious.inference.options import InferenceOptions, build_model_request
from spurious.inference.session import Session
from spurious.models.protocol import IN_MEMORY_PROVIDER, Identity, Model, Remote, Trainable, get_presumed_identity
from spurious.models.registry import open_model


def open_scoring_model(detector: Detector, model: str | Model | None, options: InferenceOptions) -> Model:
    """Makes no call. A hosted model that is named gets a new capability check; any other is asked as in the screen."""
    if isinstance(model, Trainable):
        return model.pin_weights(detector.model)
    if not (model is None or isinstance(model, str)):
        return model
    if model is None and detector.model.spec.startswith(f"{IN_MEMORY_PROVIDER}/"):
        raise InputError(f"The detector is of {detector.model.spec}. In Python, pass an InMemoryModel as model=.")
    request = build_model_request(model or detector.model.spec, options, **detector.model_settings)
    return open_model(request, detector.model if model is None or request.provider == "hf" else None)


def open_output_directory(
    detector: Detector, model: Model, is_named: bool, out: PathLike | None, input_key: str, options: InferenceOptions
) -> tuple[Model, Path]:
    """Return the model, with any capabilities that the directory has stored, and the directory."""
    if detector.reference:  # A detector that was made after a swap must not find the earlier model's responses.
        input_key = hash_strings([input_key, compute_short_hash(to_json(detector.reference).decode())])
    default = user_cache_path("spurious") / f"score-{model.identity.key}-{input_key}"
    directory = default if out is None else Path(out).expanduser().absolute()
    stored = load_identity(directory)
    has_new_settings = is_named or options.get("reasoning_effort") or options.get("responses_api")
    if has_new_settings and stored and isinstance(model, Remote) and stored.key != model.identity.key:
        model = open_model(build_model_request(model.identity.spec, options, **detector.model_settings), stored)
    require_same_model(directory, stored, model)
    return model, directory


def open_model_directory(
    model: str | Model, command: str, out: PathLike | None, options: InferenceOptions, **settings: Any
) -> tuple[Model, Path]:
    """Open a model that has no detector. Its default directory serves all inputs, so no response is bought twice."""
    if isinstance(model, Trainable):
        model = model.pin_weights(Identity("", read=settings["read"], temperature=settings["temperature"]))
    request = build_model_request(model, options, **settings) if isinstance(model, str) else None
    opened = open_model(request) if request else cast(Model, model)
    identity = get_presumed_identity(opened)
    default = user_cache_path("spurious") / f"{command}-{hash_strings([identity.key, identity.address or ''])}"
    directory = default if out is None else Path(out).expanduser().absolute()
    stored = load_identity(directory)
    if request and stored and isinstance(opened, Remote):
        opened = open_model(request, stored)
    require_same_model(directory, stored, opened)
    return opened, directory


def make_drift_monitor(detector: Detector, model: Model) -> DriftMonitor:
    return DriftMonitor(detector.reference if model.identity.spec == detector.model.spec else ())


def require_same_output_mode(detector: Detector, model: Model) -> None:
    if model.identity.read != detector.model.read:
        raise InputError(f"The detector reads {detector.model.read}, and {model.identity.spec} does not give that.")


def set_batch_budget(session: Session, policy: BudgetPolicy, estimate: Estimate) -> None:
    """Apply the rules for a whole job to one batch of transcripts that arrive over time."""
    try:
        # A cap that was agreed for earlier batches may have no margin left for this one.
        session.set_budget(replace(estimate, expected=estimate.most) if policy.budget is None else estimate, policy)
    except InputError:
        if not session.ledger.spent_usd or estimate.most.dollars is None:
            raise
        raise Stopped(
            f"Stopped after ${session.ledger.spent_usd:.2f}, since the remaining input has no estimate and may cost "
            "more than is spent without confirmation. The work is saved: run again with --budget USD, or --yes."
        ) from None
