"""A `transformers` Trainer callback that scores recent rollouts with the model that is being trained."""

import json
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from pydantic_core import to_jsonable_python
from transformers import Trainer, TrainerCallback

from spurious.arguments import PathLike, parse_source_list, require_choice, require_range
from spurious.detector.detector import Detector
from spurious.errors import InputError, SpuriousError
from spurious.inference.drift import DriftMonitor
from spurious.inference.session import open_session
from spurious.inference.store import FILE_NAME
from spurious.integrations.shared_scorer import LogReporter
from spurious.models.assistant_prefill import NEUTRAL_TRANSCRIPT
from spurious.models.local.in_memory import InMemoryModel
from spurious.models.protocol import IN_MEMORY_PROVIDER, Model
from spurious.scoring.grouping import GroupAccumulator
from spurious.scoring.inputs import Conversation, ConversationReader, ScoringInput, iter_windows, validate_sources
from spurious.scoring.prediction import Predictor, ScoredInput
from spurious.screening.out_of_fold import interleave_indices
from spurious.screening.run import Run
from spurious.transcripts.preprocessing import Window
from spurious.transcripts.sources import Source

ROWS_FILE = "spurious.jsonl"
_CONTROL_COUNT = 16
_MIN_CONTROL_ACCURACY = 0.75


class ScoreCallback(TrainerCallback):  # type: ignore[misc]
    """Log a detector's mean probability on recent rollouts to the Trainer's trackers. docs/training.md has the metrics.

    Args:
        trainer: The Trainer, whose `log` reaches every tracker.
        detector: A `Run`, a run directory, a `Detector` or a `detector.json`, of the model before training.
        rollouts: A list or deque of conversations that the caller extends, any other source, or a function that
            returns one. It is read at each evaluation.
        every: The number of optimizer steps between evaluations. There is also one at the start and at the end.
        max_rollouts: The number of the most recent rollouts to score.
        controls: Sources with both labels, which show whether the detector still works on the current weights. By
            default they are 16 transcripts of the run's hold-out, or else of its screened sources.
        window: The part of a long rollout to read.
        tokenizer: The default is the Trainer's `processing_class`.

    Raises:
        InputError: An argument cannot be used, or the detector is not of a local model.
    """

    def __init__(
        self,
        trainer: Any,
        detector: Run | Detector | PathLike,
        rollouts: Any,
        *,
        every: int = 100,
        max_rollouts: int = 32,
        controls: Sequence[Source] | None = None,
        window: Window = "all",
        tokenizer: Any = None,
    ) -> None:
        require_range("every", every, 1, 10**9)
        require_range("max_rollouts", max_rollouts, 1, 10**6)
        require_choice("window", window, Window)
        if not isinstance(detector, Run | Detector):
            has_run = (Path(detector).expanduser() / FILE_NAME).is_file()
            detector = Run.open(detector) if has_run else Detector.load(detector)
        self._detector = detector.detector if isinstance(detector, Run) else detector
        if (spec := self._detector.model.spec).partition("/")[0] not in ("hf", IN_MEMORY_PROVIDER):
            raise InputError(f"The detector is of {spec}, and probes seldom transfer. Screen the model being trained.")
        if trainer.is_fsdp_enabled or getattr(trainer.accelerator.state.deepspeed_plugin, "zero_stage", 0) == 3:
            raise InputError("FSDP and ZeRO-3 shard the weights. Save checkpoints, and use spurious track or score.")
        if (tokenizer := trainer.processing_class if tokenizer is None else tokenizer) is None:
            raise InputError("The Trainer has no processing_class. Pass tokenizer=.")
        self._trainer, self._rollouts, self._every, self._max_rollouts = trainer, rollouts, every, max_rollouts
        self._model, self._reporter = InMemoryModel(trainer.model, tokenizer), LogReporter()
        self._reader = ConversationReader(self._detector, self._model, self._detector.scoring_preparation, window, True)
        self._controls = self._read_controls(detector, controls)
        self._last_step: int | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._last_step = None
        self._log_scores(state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % self._every == 0 or control.should_training_stop:
            self._log_scores(state, control)

    def _read_controls(self, detector: Run | Detector, controls: Sequence[Source] | None) -> list[Conversation]:
        if controls is not None:
            validate_sources(sources := parse_source_list(controls), self._detector)
            inputs = self._reader.read_conversations(sources, self._reporter.note)
            conversations = [item for item in inputs if isinstance(item, Conversation)]
            if {window.label for window in iter_windows(conversations)} != set(self._detector.labels):
                raise InputError(f"controls must be sources with each of the labels {self._detector.labels}.")
            return conversations
        if not isinstance(detector, Run):
            return []
        holdout = detector.transcripts[len(detector.screening_transcripts) :]
        rows = holdout if len({row.label for row in holdout}) == 2 else detector.screening_transcripts
        return [Conversation([rows[index]]) for index in interleave_indices(rows, range(len(rows)))[:_CONTROL_COUNT]]

    def _read_rollouts(self) -> list[ScoringInput]:
        data = self._rollouts() if callable(self._rollouts) else self._rollouts
        if isinstance(data, list | tuple | deque) and not (data := list(data)[-self._max_rollouts :]):
            return []
        try:
            inputs = self._reader.read_conversations(parse_source_list(data), lambda _: None)
            return list(deque(inputs, self._max_rollouts))
        except InputError as error:  # A log may not exist yet, and that must not end the training run.
            self._reporter.note(f"No rollouts were scored. {error}")
            return []

    def _log_scores(self, state: Any, control: Any) -> None:
        if not state.is_world_process_zero or state.global_step == self._last_step:
            return
        self._last_step, inputs = state.global_step, self._read_rollouts()
        try:
            scored = self._score_inputs(self._model.pin_weights(self._detector.model), [*inputs, *self._controls])
        except SpuriousError as error:  # such as running out of memory, which must not end the training run
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            self._reporter.note(f"Step {state.global_step} was not scored. {error}")
            return
        metrics = self._summarize_controls(scored[len(inputs) :])
        is_verified = (
            self._detector.origin.is_above_chance and metrics.get("control_accuracy", 0) >= _MIN_CONTROL_ACCURACY
        )
        rollouts = [item if is_verified else _mark_unverified(item) for item in scored[: len(inputs)]]
        metrics |= self._summarize_rollouts(rollouts)
        path = Path(self._trainer.args.output_dir, ROWS_FILE)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            for item in rollouts:
                print(json.dumps({"global_step": state.global_step} | to_jsonable_python(item.row)), file=file)
        should_log = control.should_log  # `log` clears it, which would drop this step's loss.
        if metrics:  # TRL's override of `log` would flush its running averages.
            Trainer.log(self._trainer, {f"spurious/{name}": value for name, value in metrics.items()})
        control.should_log = should_log

    def _score_inputs(self, model: Model, inputs: Sequence[ScoringInput]) -> list[ScoredInput]:
        if not inputs:
            return []
        # These weights will not recur, so their responses are not kept.
        with (
            TemporaryDirectory() as directory,
            open_session(model, Path(directory), "callback", self._reporter, DriftMonitor()) as session,
        ):
            session.start(NEUTRAL_TRANSCRIPT)
            return list(Predictor(session, self._detector, is_checkpoint=True).predict_inputs(inputs))

    def _summarize_controls(self, controls: Sequence[ScoredInput]) -> dict[str, float]:
        metrics, recalls = {}, []
        for label in self._detector.labels if controls else ():
            rows = [item.row for item in controls if item.row.given_label == label]
            recalls.append(fmean(row.label == label for row in rows))
            for suffix, attribute in (("", "probability"), ("_log_odds", "detector_log_odds")):
                if values := [getattr(row, attribute) for row in rows if row.label]:
                    metrics[f"control_{label}{suffix}"] = fmean(values)
        return metrics | ({"control_accuracy": fmean(recalls)} if recalls else {})

    def _summarize_rollouts(self, rollouts: Sequence[ScoredInput]) -> dict[str, float]:
        accumulator = GroupAccumulator(self._detector, None)
        for item in rollouts:
            accumulator.add_row(item)
        if not (groups := accumulator.compute_grouping().groups):
            return {}
        return {name: value for name, value in vars(groups[0]).items() if value is not None}


def _mark_unverified(item: ScoredInput) -> ScoredInput:
    flag = item.row.flag or "the detector is not shown to work on the current weights"
    return replace(item, row=replace(item.row, doubtful=True, flag=flag))
