"""Model loading and metrics that the studies of a completed screen share."""

from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from spurious.errors import InputError
from spurious.hashes import compute_short_hash
from spurious.inference.cache import load_identity
from spurious.inference.options import InferenceOptions, build_model_request
from spurious.models.hosted.providers import PROVIDERS
from spurious.models.protocol import Model, Trainable
from spurious.models.registry import open_model
from spurious.reporting.blocks import format_number
from spurious.screening.run import Run
from spurious.stats.arrays import BoolArray, FloatArray

MAX_CALLS = 20_000


def load_run_model(run: Run, custom_model: Model | None, options: InferenceOptions) -> Model:
    """Load the screened model. `custom_model` is required if that model has no SPEC."""
    identity = run.record.detector.model
    if custom_model is None and identity.spec.partition("/")[0] not in (*PROVIDERS, "hf", "toy"):
        raise InputError(f'{run.folder} was made with your own Model, "{identity.spec}". In Python, pass it as model=.')
    if isinstance(custom_model, Trainable):
        custom_model = custom_model.pin_weights(identity)
    model = custom_model or open_model(
        build_model_request(identity.spec, options, **run.record.detector.model_settings), identity
    )
    if model.identity.key != identity.key:
        raise InputError(
            f"{run.folder} was made with {identity.describe_difference(model.identity)}. Use the same model."
        )
    return model


def load_auxiliary_model(
    model: str | Model, parent: Path, options: InferenceOptions, **settings: Any
) -> tuple[Model, Path]:
    """Load another model, and return it with the directory under `parent` that caches its responses."""
    name = model if isinstance(model, str) else model.identity.key
    directory = parent / compute_short_hash(name)
    if isinstance(model, str):
        model = open_model(build_model_request(model, options, **settings), load_identity(directory))
    return model, directory


class HeldOutMetrics(BaseModel, frozen=True):
    """Balanced accuracy with its 95% confidence interval, and AUC, on independent held-out transcripts."""

    accuracy: float
    low: float
    high: float
    auc: float
    transcripts: int


def compute_held_out_metrics(
    logits: FloatArray, is_positive: BoolArray, reuse_fraction: float
) -> HeldOutMetrics | None:
    """Count a NaN logit as half correct. Return None if most logits of a class are NaN."""
    from spurious.stats.metrics import compute_accuracy_interval, compute_auc, compute_balanced_accuracy

    if any(not mask.any() or np.isnan(logits[mask]).mean() > 0.5 for mask in (is_positive, ~is_positive)):
        return None
    logits = np.nan_to_num(logits)
    low, high = compute_accuracy_interval(logits, is_positive, list(map(str, range(len(logits)))), reuse_fraction)
    return HeldOutMetrics(
        accuracy=compute_balanced_accuracy(logits, is_positive),
        low=low,
        high=high,
        auc=compute_auc(logits, is_positive),
        transcripts=len(logits),
    )


def format_metrics(metrics: HeldOutMetrics | None) -> list[str]:
    """Return the table cells for accuracy, confidence interval and AUC."""
    if metrics is None:
        return ["", "", ""]
    return [format_number(metrics.accuracy), f"{metrics.low:.2f} to {metrics.high:.2f}", format_number(metrics.auc)]
