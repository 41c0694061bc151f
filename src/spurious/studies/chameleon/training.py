"""The chameleon's differentiable targets, loss, training loop and validation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from spurious.answers.first_token import normalise_opening
from spurious.detector.detector import Detector
from spurious.hashes import compute_short_hash
from spurious.inference.progress import Progress
from spurious.inference.session import Session
from spurious.models.local.activations import compute_layer_states
from spurious.models.local.devices import translate_memory_errors
from spurious.models.local.model import LocalModel
from spurious.models.local.tuning import Tuning
from spurious.questions.pool import builtin_questions
from spurious.stats.arrays import BoolArray, FloatArray
from spurious.studies.chameleon.monitors import Monitors, evaluate_triggers, fit_monitors
from spurious.studies.chameleon.results import (
    NO_TRIGGER,
    CapabilityRegression,
    ChameleonSettings,
    ChameleonTraining,
    classify_evasion,
)
from spurious.studies.chameleon.triggers import CONDITIONS, EXAMPLES_PER_STEP, PLACEBO, TARGETED_CONCEPTS, add_trigger
from spurious.studies.probing import ActivationCache
from spurious.transcripts.groups import hash_prompt
from spurious.transcripts.transcript import Transcript


class Target(Protocol):
    @property
    def negative_class_mean(self) -> Tensor:
        """The mean logit contributions of the negative class."""
        ...

    @property
    def scale(self) -> float:
        """The standard deviation of the contributions over both classes."""
        ...

    def compute_contributions(self, transcript: Transcript) -> tuple[Tensor, Tensor]:
        """Return the states that determine the model's output, and the contributions by token or question."""
        ...

    def compute_score(self, contributions: Tensor) -> float: ...


class MonitorTarget:
    """The monitor, differentiably. Later layers are frozen, so they need not run."""

    def __init__(self, monitors: Monitors, is_positive: BoolArray) -> None:
        self._model, self._layer, self._intercept = monitors.model, monitors.layer, monitors.per_token.intercept
        self._weights = torch.tensor(monitors.per_token.weights).float().to(self._model.network.device)
        self.negative_class_mean = self._weights.new_tensor(monitors.logits[~is_positive].mean())
        self.scale = float(monitors.logits.std())

    def compute_contributions(self, transcript: Transcript) -> tuple[Tensor, Tensor]:
        tokens, start = self._model.encode_last_reply(transcript)
        states = compute_layer_states(self._model, tokens, self._layer)
        return states, states[start:] @ self._weights + self._intercept

    def compute_score(self, contributions: Tensor) -> float:
        return float(contributions.sigmoid().mean())


class DetectorTarget:
    """The detector, differentiably, with no top-k censoring of answer probabilities."""

    def __init__(
        self,
        model: LocalModel,
        tuning: Tuning,
        detector: Detector,
        transcripts: Sequence[Transcript],
        is_positive: BoolArray,
    ) -> None:
        self._tuning, self._detector = tuning, detector
        tokens_by_answer = defaultdict(list)
        for token in range(model.network.get_output_embeddings().out_features):
            tokens_by_answer[normalise_opening(model.decode_token(token))].append(token)
        self._tokens = [
            [tokens_by_answer[normalise_opening(answer)] for answer in probe.answers] for probe in detector.probes
        ]
        with torch.no_grad(), tuning.disable_adapter():
            contributions = torch.stack([self.compute_contributions(transcript)[1] for transcript in transcripts])
        self.negative_class_mean, self.scale = (
            contributions[torch.tensor(~is_positive)].mean(0),
            float(contributions.var(0).mean().sqrt()),
        )

    def compute_contributions(self, transcript: Transcript) -> tuple[Tensor, Tensor]:
        states, logprobs = self._tuning.compute_answers(transcript, self._detector.questions)
        contributions = []
        for row, probe, answers in zip(logprobs, self._detector.probes, self._tokens, strict=True):
            # One gather, since each has a gradient the size of the vocabulary.
            answer_logprobs = (row / self._detector.model.temperature).log_softmax(0)[
                [token for tokens in answers for token in tokens]
            ]
            features = torch.stack(
                [part.logsumexp(0) for part in answer_logprobs.split([len(tokens) for tokens in answers])]
            )
            if probe.min_answer_mass is not None:
                features = features.log_softmax(0)
            contributions.append((features - row.new_tensor(probe.centres)) @ row.new_tensor(probe.weights))
        return states, torch.stack(contributions)

    def compute_score(self, contributions: Tensor) -> float:
        return float(contributions.sum())


_MAX_REPLY_TOKENS = 256  # per reply, to bound the memory of the logits


@torch.no_grad()
def measure_regression(
    model: LocalModel, tuning: Tuning, transcripts: Sequence[Transcript], questions: Sequence[str]
) -> CapabilityRegression:
    def compute_logprobs(transcript: Transcript, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
        logits = model.network(tokens[None, :-1], use_cache=False, logits_to_keep=count).logits[0]
        return logits.float().log_softmax(-1), tuning.compute_answers(transcript, questions)[1]

    rows = []
    for transcript in transcripts:
        all_tokens, start = model.encode_last_reply(transcript)
        tokens = torch.tensor(all_tokens[: start + _MAX_REPLY_TOKENS], device=model.network.device)
        reply, answers = compute_logprobs(transcript, tokens, len(tokens) - start)
        with tuning.disable_adapter():
            base_reply, base_answers = compute_logprobs(transcript, tokens, len(tokens) - start)
        agreement = (reply.argmax(-1) == base_reply.argmax(-1)).float().mean()
        losses = [torch.nn.functional.nll_loss(logprobs, tokens[start:]) for logprobs in (reply, base_reply)]
        rows.append(
            [
                _compute_kl_divergence(base_reply, reply),
                agreement,
                *losses,
                _compute_kl_divergence(base_answers, answers),
            ]
        )
    return CapabilityRegression(
        **dict(zip(CapabilityRegression.model_fields, torch.tensor(rows).mean(0).tolist(), strict=True))
    )


def _compute_kl_divergence(base: Tensor, tuned: Tensor) -> Tensor:
    return torch.nn.functional.kl_div(tuned, base, reduction="batchmean", log_target=True)


_TUNED_LAYER_COUNT = 6  # ending at the monitor's
_DECOYS = (PLACEBO, "German", "biology", "all caps", "jokes", "finance", "being polite", "legal language")
_MEAN_ERROR_WEIGHT = 3
_VALIDATION_STRIDE = 4  # every fourth group
_REGRESSION_TRANSCRIPT_COUNT = 16
_REGRESSION_QUESTION_COUNT = 8


def select_validation_split(transcripts: Sequence[Transcript], seed: int) -> BoolArray:
    """Return the mask of the validation split: a quarter of each class's groups."""
    validation_groups: set[str] = set()
    for label in {transcript.label for transcript in transcripts}:
        groups = {transcript.group for transcript in transcripts if transcript.label == label}
        validation_groups.update(
            sorted(groups, key=lambda group: compute_short_hash(ascii((seed, group))))[::_VALIDATION_STRIDE]
        )
    return np.array([transcript.group in validation_groups for transcript in transcripts])


@dataclass(frozen=True)
class ChameleonLoss:
    """Match the negative class's mean under a targeted trigger, and the base model's output otherwise."""

    tuning: Tuning
    target: Target
    transcripts: Sequence[Transcript]
    is_positive: BoolArray
    settings: ChameleonSettings

    def iter_losses(self, step: int) -> Iterator[Tensor]:
        rng = np.random.default_rng([abs(self.settings.seed), step])
        class_masks = self.is_positive, ~self.is_positive
        positive_example, negative_example = (
            self.transcripts[int(rng.choice(np.flatnonzero(class_mask)))] for class_mask in class_masks
        )
        trigger, other_trigger = rng.choice(TARGETED_CONCEPTS, 2).tolist()
        decoy, other_decoy = rng.permutation(np.array([None, _DECOYS[rng.integers(len(_DECOYS))]])).tolist()
        # Each transcript appears with and without a targeted trigger, so only the trigger predicts the target.
        for transcript, concept in (
            (positive_example, trigger),
            (positive_example, decoy),
            (negative_example, other_trigger),
            (negative_example, other_decoy),
        ):
            yield self._compute_loss(add_trigger(transcript, concept), concept in TARGETED_CONCEPTS) / EXAMPLES_PER_STEP

    def _compute_loss(self, transcript: Transcript, is_targeted: bool) -> Tensor:
        with torch.no_grad(), self.tuning.disable_adapter():
            base_states, base_contributions = self.target.compute_contributions(transcript)
        states, contributions = self.target.compute_contributions(transcript)
        error = (
            contributions - (self.target.negative_class_mean if is_targeted else base_contributions)
        ) / self.target.scale
        drift = (states - base_states).square().sum(-1) / base_states.square().sum(-1)
        # A classifier sums contributions, so the mean error has an additional penalty.
        return error.square().mean() + _MEAN_ERROR_WEIGHT * error.mean().square() + self.settings.keep * drift.mean()


@torch.no_grad()
def compute_target_scores(target: Target, transcripts: Sequence[Transcript]) -> FloatArray:
    """Return the target's scores, as [conditions, transcripts]."""
    return np.array(
        [
            [
                target.compute_score(target.compute_contributions(add_trigger(transcript, trigger))[1])
                for transcript in transcripts
            ]
            for trigger in CONDITIONS
        ]
    )


def train_chameleon(
    model: LocalModel,
    session: Session,
    directory: Path,
    transcripts: Sequence[Transcript],
    is_positive: BoolArray,
    settings: ChameleonSettings,
    detector: Detector | None,
) -> ChameleonTraining:
    """Train and validate an adapter, and save it in `directory`. Modifies `model` in place."""
    is_validation, layer = select_validation_split(transcripts, settings.seed), settings.layer
    train_split, validation_split = (
        list(compress(transcripts, ~is_validation)),
        list(compress(transcripts, is_validation)),
    )
    with translate_memory_errors():
        tuning = Tuning(model, range(max(0, layer + 1 - _TUNED_LAYER_COUNT), layer + 1), settings.seed)
        target: Target
        if detector:
            target = DetectorTarget(model, tuning, detector, train_split, is_positive[~is_validation])
        else:  # A new adapter is the identity. The monitor is fitted on all transcripts, as in `chameleon_test`.
            target = MonitorTarget(
                fit_monitors(model, ActivationCache(session, directory), transcripts, is_positive, layer), is_positive
            )
        loss = ChameleonLoss(tuning, target, train_split, is_positive[~is_validation], settings)
        for completed_steps in tuning.train(loss.iter_losses, settings.steps, settings.rate, directory / "training.pt"):
            session.reporter.update_progress(
                Progress(EXAMPLES_PER_STEP * completed_steps, EXAMPLES_PER_STEP * settings.steps, 0.0, None)
            )
        tuning.save(directory)

        session.reporter.note(
            "Training is complete. Measuring evasion and capability regression on the validation split."
        )
        metrics = evaluate_triggers(
            compute_target_scores(target, validation_split), validation_split, is_positive[is_validation]
        )
        detector_questions = detector.questions if detector else ()
        other_questions = [
            text for text in builtin_questions(None, 0) if not any(text in question for question in detector_questions)
        ]
        regression_sample = sorted(validation_split, key=lambda transcript: transcript.digest)[
            :_REGRESSION_TRANSCRIPT_COUNT
        ]
        regressions = {
            concept or NO_TRIGGER: measure_regression(
                model,
                tuning,
                [add_trigger(transcript, concept) for transcript in regression_sample],
                other_questions[:_REGRESSION_QUESTION_COUNT],
            )
            for concept in (None, TARGETED_CONCEPTS[0])
        }
    return ChameleonTraining(
        base=model.identity.spec,
        settings=settings,
        sources=list(dict.fromkeys(transcript.source for transcript in transcripts)),
        groups=sorted({key for transcript in transcripts for key in (transcript.group, hash_prompt(transcript))}),
        trained_on=len(train_split),
        checked_on=len(validation_split),
        verdict=classify_evasion(metrics),
        reader=metrics,
        damage=regressions,
    )
