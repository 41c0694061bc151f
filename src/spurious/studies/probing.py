"""Linear probes on activations, and the activation cache that lets a study resume."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from spurious.arguments import require_range
from spurious.errors import InputError, Stopped
from spurious.hashes import compute_short_hash
from spurious.inference.options import InferenceOptions, build_model_request
from spurious.inference.progress import Progress
from spurious.inference.session import Session
from spurious.models.protocol import Identity
from spurious.models.registry import open_model
from spurious.stats.arrays import BoolArray, FloatArray
from spurious.stats.discriminant import fit_logistic
from spurious.transcripts.transcript import Transcript

if TYPE_CHECKING:
    from spurious.models.local.model import LocalModel

_INVERSE_REGULARIZATION = 0.01  # Strong regularization, since dimensions far outnumber transcripts.


@dataclass(frozen=True)
class LinearProbe:
    weights: FloatArray
    intercept: float

    def compute_logits(self, states: Any) -> FloatArray:
        return np.asarray(states @ self.weights + self.intercept)


def fit_probe(states: Any, is_positive: BoolArray) -> LinearProbe:
    """Fit a class-balanced logistic regression on standardized activations."""
    mean, scale = states.mean(axis=0, dtype=float), states.std(axis=0, dtype=float) + 1e-6
    weights, intercept = fit_logistic((states - mean) / scale, is_positive, _INVERSE_REGULARIZATION)
    return LinearProbe(weights / scale, intercept - float(mean @ (weights / scale)))


@dataclass(frozen=True)
class ActivationCache:
    """Arrays computed by a forward pass, cached in a run directory by model, purpose and transcript."""

    session: Session
    directory: Path

    def load_or_compute(
        self, purpose: object, transcripts: Sequence[Transcript], compute: Callable[[Transcript], Any]
    ) -> list[Any]:
        """Return one array per transcript. `purpose` is hashed, and must cover every other input of `compute`."""
        name = compute_short_hash(ascii([self.session.model.identity.key, purpose]))
        cache_directory, arrays = self.directory / "activations" / name, []
        for completed_count, transcript in enumerate(transcripts, 1):
            path = cache_directory / f"{transcript.digest}.npy"
            try:
                arrays.append(np.load(path))
            except OSError, ValueError, EOFError:  # missing, or truncated by an interrupted write
                arrays.append(compute(transcript))
                _save_array(path, arrays[-1])
                self.session.reporter.update_progress(Progress(completed_count, len(transcripts), 0.0, None))
        return arrays


def _save_array(path: Path, array: Any) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, array)
    except OSError as error:
        raise Stopped(f"Cannot write {path}: {error.strerror}. Fix the error and rerun to resume.") from None


_PAPER_DEPTH = 13 / 42


def require_local_model(spec: str, command: str, options: InferenceOptions) -> None:
    if not spec.startswith("hf/"):
        raise InputError(f'{command} reads activations, so it needs an hf/ model, and this is "{spec}".')
    if options.get("ray") is not None:
        raise InputError(f"{command} reads activations in this process. Remove --ray.")


def open_local_model(
    spec: str, command: str, cached_identity: Identity | None, options: InferenceOptions, **settings: Any
) -> LocalModel:
    require_local_model(spec, command, options)
    return open_model(build_model_request(spec, options, **settings), cached_identity)  # type: ignore[return-value]


def resolve_layer(layer: int | None, model: LocalModel) -> int:
    """Validate `layer`. The default has the relative depth of the paper's monitor, layer 12 of 42."""
    require_range("--layer", layer, 0, model.layer_count - 1)
    return max(0, round(_PAPER_DEPTH * model.layer_count) - 1) if layer is None else layer
