"""Scoring for a framework that submits one conversation at a time, from many tasks at once."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import anyio
from filelock import FileLock
from platformdirs import user_cache_path

from spurious.arguments import require_choice
from spurious.detector.detector import Detector
from spurious.errors import InputError, SpuriousError
from spurious.hashes import hash_strings
from spurious.inference.cache import ResponseCache
from spurious.inference.estimate import Estimate, estimate_cost
from spurious.inference.job import Job
from spurious.inference.options import InferenceOptions, parse_budget
from spurious.inference.progress import Progress
from spurious.inference.session import Session, open_session
from spurious.models.protocol import Model
from spurious.scoring.inputs import ConversationReader, ScoringInput, iter_windows
from spurious.scoring.prediction import MAX_BATCH_SIZE, Predictor
from spurious.scoring.result import Score
from spurious.scoring.setup import (
    make_drift_monitor,
    open_output_directory,
    open_scoring_model,
    require_same_output_mode,
    set_batch_budget,
)
from spurious.text import escape_control_characters
from spurious.transcripts.preprocessing import Window
from spurious.transcripts.sources import Source
from spurious.transcripts.transcript import Skipped

_LOG = logging.getLogger("spurious")


@dataclass
class _PendingScore:
    record: object
    score: Score | None = None


@dataclass
class LogReporter:
    """The framework owns the terminal, so nothing is asked or drawn."""

    logged: set[str] = field(default_factory=set)

    def note(self, message: str) -> None:
        if message not in self.logged:
            self.logged.add(message)
            _LOG.warning(escape_control_characters(message))

    def confirm(self, question: str) -> None:
        return None

    def update_progress(self, progress: Progress) -> None:
        pass


class SharedScorer:
    """One model and one budget for all callers. The caller that holds the lock scores every pending conversation.

    The directory is locked for one batch at a time, so that other processes can share it and its budget. A failure
    becomes the flag of the affected scores, since it should not end the framework's own run.
    """

    def __init__(
        self, detector: str, model: str | None, out: str | None, window: Window, mask: bool, options: InferenceOptions
    ) -> None:
        require_choice("window", window, Window)
        if options.get("dry_run") or options.get("ray"):
            raise InputError("A scorer takes no dry_run or ray. For those, run spurious score on a finished log.")
        path = Path(detector).expanduser().resolve()
        self._policy, self.detector = parse_budget(options), Detector.load(path)
        key, opened = (
            hash_strings(["shared", *self.detector.questions]),
            open_scoring_model(self.detector, model, options),
        )
        self._model, self._directory = open_output_directory(self.detector, opened, True, out, key, options)
        self._job_name, self._drift_monitor = f"score {key}", make_drift_monitor(self.detector, self._model)
        self._reader = ConversationReader(self.detector, self._model, self.detector.scoring_preparation, window, mask)
        self._arguments = str(path), model, str(self._directory), window, mask, options
        self._lock_path = user_cache_path("spurious") / f"{hash_strings([str(self._directory.resolve())])}.lock"
        self._reporter, self._lock = LogReporter(), anyio.Lock()
        self._pending: list[_PendingScore] = []
        self.error: SpuriousError | None = None

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        """Scout pickles scanners for its worker processes."""
        return type(self), self._arguments

    async def score_messages(self, messages: Sequence[object]) -> Score:
        self._pending.append(request := _PendingScore({"messages": list(messages)}))
        try:
            async with self._lock:
                while request.score is None:
                    batch, self._pending = self._pending[:MAX_BATCH_SIZE], self._pending[MAX_BATCH_SIZE:]
                    # The framework has few worker threads, and this one is held for a long time.
                    await anyio.to_thread.run_sync(partial(self._serve_batch, batch), limiter=anyio.CapacityLimiter(1))
        finally:
            self._pending = [other for other in self._pending if other is not request]
        return request.score

    def _serve_batch(self, batch: Sequence[_PendingScore]) -> None:
        try:
            if self.error is None:
                self._score_batch(batch, [self._read_record(request.record) for request in batch])
        except SpuriousError as error:
            self.error = error
            self._reporter.note(f"No more transcripts are scored. {error}")
        finally:
            for request in batch:
                flag = str(self.error or "scoring failed")
                request.score = request.score or Score("", None, None, flag=flag, doubtful=True)

    def _read_record(self, record: object) -> ScoringInput:
        try:
            [item] = self._reader.read_conversations([Source([record])], _LOG.info)
        except InputError:
            return Skipped("", "it has no messages")
        return item

    def _score_batch(self, batch: Sequence[_PendingScore], inputs: Sequence[ScoringInput]) -> None:
        detector, windows = self.detector, list(iter_windows(inputs))
        for request, item in zip(batch, inputs, strict=True):
            if isinstance(item, Skipped):
                request.score = Score("", None, None, flag=item.reason, doubtful=True)
        if not windows:
            return

        def estimate_queries(model: Model, cache: ResponseCache) -> Estimate:
            counts = cache.count_uncached((window, detector.cells) for window in windows)
            return estimate_cost(model, counts, detector.questions)

        def score_inputs(session: Session) -> None:
            require_same_output_mode(detector, session.model)
            for request, scored in zip(batch, Predictor(session, detector).predict_inputs(inputs), strict=True):
                request.score = scored.row

        # The job never completes, because a framework does not say when its last conversation has been submitted.
        monitor = self._drift_monitor
        job = Job(self._job_name, self._model, self._directory, windows, estimate_queries, score_inputs, (), monitor)
        with (
            FileLock(self._lock_path),
            open_session(job.model, job.directory, job.name, self._reporter, monitor) as session,
        ):
            job.prepare_session(session, partial(set_batch_budget, session, self._policy))
            self._model = session.model
            job.execute(session)
