"""A frozen detector: the schema of `detector.json`."""

import json
import os
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from spurious.detector.classifier import Classifier, Probe
from spurious.errors import InputError
from spurious.inference.drift import Reference
from spurious.inference.matrix import FeatureDefinition
from spurious.models.assistant_prefill import ASSISTANT_PREFILL
from spurious.models.protocol import Identity
from spurious.transcripts.masking import mask_text
from spurious.transcripts.preprocessing import SYSTEM_FRACTION, PreprocessingConfig

FORMAT_VERSION = 3  # A reader of format 2 would ignore `Probe.min_answer_mass`.
FILE_NAME = "detector.json"

SplitName = Literal["leave-one-source-out", "held-out", "cross-validated", "out-of-sample"]
Scope = Literal["new sources", "screened sources only"]


class Provenance(BaseModel, frozen=True):
    """Where a detector came from, and its screen's headline figure."""

    sources: dict[str, str]  # each name's label
    recipe: str
    accuracy: float | None
    accuracy_low: float | None = None  # the lower limit of its 95% confidence interval
    split: SplitName = "out-of-sample"  # Format 1 did not record which split it was.
    matching_baseline: str | None = None  # a text-only baseline that is about as accurate
    failed_holdout_recall: float | None = None  # below 0.5, on a hold-out of one label
    scope: Scope = "screened sources only"  # what the probabilities are calibrated for
    verdict: str | None = None  # an audit's

    @property
    def is_above_chance(self) -> bool:
        return self.accuracy_low is not None and self.accuracy_low > 0.5


class Detector(Classifier, frozen=True):
    """A classifier with all that is needed to apply it to new transcripts.

    The detector's own scale is `calibration` * logit: the log odds of the first label within the screened sources.
    """

    format_version: int = FORMAT_VERSION
    probes: Annotated[list[Probe], Field(min_length=1)]
    model: Identity
    labels: tuple[str, str]
    preparation: PreprocessingConfig  # as in the screen
    shows_system_prompts: bool  # `score` shows system prompts, although the screen dropped them
    calibration: Annotated[FiniteFloat, Field(gt=0)]
    transfer_factor: Annotated[FiniteFloat, Field(gt=0, le=1)]  # from its own scale to the log odds for `origin.scope`
    negative_mean: FiniteFloat  # of the second label's out-of-fold scores, on its own scale
    negative_std: Annotated[FiniteFloat, Field(ge=0)]
    outlier_threshold: FiniteFloat
    optimism: FiniteFloat = 0.0  # the in-sample margin less the out-of-fold margin, on its own scale
    origin: Provenance
    reference: list[Reference]  # a served model's responses to a fixed conversation
    screened: list[str] = Field(default_factory=list)  # hashes of its training transcripts and their prompts
    out_of_fold: dict[str, FiniteFloat] = Field(default_factory=dict)  # by digest, on its own scale

    @property
    def feature_definition(self) -> FeatureDefinition:
        return "raw" if self.probes[0].min_answer_mass is None else "conditional"

    @property
    def scoring_preparation(self) -> PreprocessingConfig:
        if self.shows_system_prompts:
            return replace(self.preparation, system="keep", system_fraction=SYSTEM_FRACTION)
        return self.preparation

    @property
    def model_settings(self) -> dict[str, Any]:
        """The `ModelRequest` fields under which a model's responses match this detector."""
        return {
            "read": self.model.read,
            "temperature": self.model.temperature,
            "positive_label": self.labels[0],
            "needs_prefill": str(self.model.settings.get("lead_in")).endswith(ASSISTANT_PREFILL),
        }

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Load a detector of any released format.

        Args:
            path: A `detector.json`, or the run directory that holds it.

        Returns:
            The detector, with the feature definition that it was fitted with.

        Raises:
            InputError: The file is missing, damaged, not a detector, or of a newer format.
        """
        location = Path(path).expanduser()
        file = location / FILE_NAME if location.is_dir() else location
        try:
            data = json.loads(file.read_bytes())
            version = data["format_version"]
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{file} has format {version}, and this spurious reads up to {FORMAT_VERSION}. Upgrade it."
                )
            return cls.model_validate(migrate_detector(data) if version == 1 else data)
        except OSError as error:
            remedy = " If its screen stopped, run the same screen command again." * location.is_dir()
            raise InputError(f"Cannot read the detector {file}: {error.strerror}.{remedy}") from None
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{file} is damaged, at {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
        except ValueError, KeyError, TypeError, RecursionError:
            raise InputError(f"{file} is not a detector. Give the {FILE_NAME} that a screen wrote.") from None


def migrate_detector(data: dict[str, Any]) -> dict[str, Any]:
    """Convert the JSON of a format 1 detector. Its weights and its calibration are unchanged."""
    preparation, origin = data["preparation"], data["origin"]
    # Calibrated log odds of two normal classes, d standard deviations apart, have mean -d^2/2 and deviation d.
    separation = 2 * NormalDist().inv_cdf(min(0.99, max(0.55, origin["accuracy"] or 0.5)))
    return data | {
        "format_version": 2,
        "preparation": preparation
        | {"system_fraction": 0.5, "system_prompt": mask_text(preparation["system_prompt"])[0]},
        "shows_system_prompts": preparation["system"] == "drop" and origin["recipe"] != "paper",
        "transfer_factor": 1.0,
        "negative_mean": -(separation**2) / 2,
        "negative_std": separation,
        "outlier_threshold": data["strangeness_limit"],
    }
