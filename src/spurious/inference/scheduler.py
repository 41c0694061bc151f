"""Ordering, paying for, retrying and saving calls."""

import asyncio
import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from spurious.errors import InputError, SpuriousError, Stopped
from spurious.inference.budget import Ledger, Reservation
from spurious.inference.cache import Query
from spurious.inference.concurrency import CacheMonitor, ConcurrencyLimiter
from spurious.models.protocol import AttemptFailed, Cell, Missing, Model, Quote, Reading, Usage
from spurious.transcripts.transcript import Transcript

MAX_ATTEMPTS = 7
FIRST_RETRY_SECONDS = 0.25
_MAX_RETRY_AFTER_SECONDS = 900
_MAX_OPEN_QUEUES = 512
_MAX_FAILED_CALLS = 2  # of a transcript that has never been answered
_MAX_REJECTED_QUESTIONS = 5  # of such a transcript, if no other transcript has answered them either
_MAX_FAILING_TRANSCRIPTS = 3
_CACHE_TRIAL_CALLS = 3
_DRAIN_TIMEOUT_SECONDS = 3

SaveResponses = Callable[[Transcript, Sequence[Cell], Sequence[Reading]], None]
_CallTask = asyncio.Task[Sequence[Reading]]


@dataclass(slots=True)
class _Call:
    cells: Sequence[Cell]
    failure_count: int = 0
    not_before: float = 0.0


@dataclass(eq=False)
class _TranscriptQueue:
    """The remaining cells of one transcript."""

    transcript: Transcript
    cells: deque[Cell]
    retries: deque[_Call] = field(default_factory=deque)
    in_flight_count: int = 0
    answered_count: int = 0
    failed_count: int = 0
    started_at: float = -math.inf


@dataclass(frozen=True, slots=True)
class _InFlightRequest:
    queue: _TranscriptQueue
    call: _Call
    quote: Quote
    reservation: Reservation
    started_at: float
    is_cache_warm: bool


class Scheduler:
    """Orders calls by transcript, which is the expensive shared prefix.

    A transcript's first call is sent alone, to fill the prompt cache. The rest follow in a burst, or round-robin with
    other transcripts if the provider limits the rate of one prefix. All times are those of the running event loop.
    """

    def __init__(self, model: Model, ledger: Ledger, save_responses: SaveResponses) -> None:
        self._model, self._limits, self._ledger, self._save_responses = model, model.limits, ledger, save_responses
        self._limiter = ConcurrencyLimiter(self._limits.concurrency, not self._limits.supports_batching, _get_time)
        self._cache_monitor = CacheMonitor(self._limits)
        self._answered_at: dict[str, float] = {}
        self._answered_questions: set[str] = set()
        self._failed_transcripts: dict[str, Reading] = {}
        self._recent_failures: set[tuple[str, str]] = set()  # digests and questions, since the last response
        self._queues: deque[_TranscriptQueue] = deque()
        self._cache_trial: _TranscriptQueue | None = None
        self._in_flight: dict[_CallTask, _InFlightRequest] = {}
        self._error: BaseException | None = None
        self.sent_cell_count = 0  # excludes cells that were marked as failed without a call

    async def run_queries(self, queries: Iterator[Query]) -> None:
        completed: asyncio.Queue[_CallTask] = asyncio.Queue()
        try:
            while True:
                wake_at = math.inf if self._error else self._dispatch_calls(queries, completed)
                self._ledger.commit()  # No new call is sent before the next await, so one commit covers them all.
                if not self._in_flight and (self._error or not self._queues):
                    break  # Calls in flight are paid for, so even an error waits for them.
                try:
                    async with asyncio.timeout_at(None if wake_at == math.inf else wake_at):
                        self._handle_completion(await completed.get())
                except TimeoutError:
                    continue
                while not completed.empty():
                    self._handle_completion(completed.get_nowait())
        finally:
            for task in list(self._in_flight):
                if task.done() and not task.cancelled():
                    self._handle_completion(task)
                task.cancel()
            self._ledger.commit()
        if self._error:
            raise self._error

    async def drain_requests(self) -> None:
        """Start no more calls, and wait briefly for those in flight, since they are paid for."""
        self._record_error(Stopped())
        if self._in_flight:
            await asyncio.wait(self._in_flight, timeout=_DRAIN_TIMEOUT_SECONDS)
        await asyncio.sleep(0)

    def _record_error(self, error: BaseException | None) -> None:
        self._error = self._error or error

    def _dispatch_calls(self, queries: Iterator[Query], completed: asyncio.Queue[_CallTask]) -> float:
        """Start every call that may start, and return the time at which another may."""
        while len(self._in_flight) < self._limiter.limit:
            queue, ready_at = self._select_queue(queries)
            ready_at = max(ready_at, self._limiter.paused_until)
            if queue is None or ready_at > _get_time():
                return ready_at if self._queues else math.inf
            request = self._reserve_call(queue)
            if request is None:
                break
            task = asyncio.create_task(self._model.ask(queue.transcript, request.call.cells))
            task.add_done_callback(completed.put_nowait)
            self._in_flight[task] = request
        return math.inf

    def _select_queue(self, queries: Iterator[Query]) -> tuple[_TranscriptQueue | None, float]:
        now = _get_time()
        if (trial := self._cache_trial) and self._cache_monitor.is_untested:
            if trial in self._queues and trial.answered_count < _CACHE_TRIAL_CALLS:
                return trial, math.inf if trial.in_flight_count else self._get_ready_time(trial)
            self._cache_trial = None  # The misses may be specific to this transcript, so another is tried first.
            if queue := self._open_queue(queries):
                return queue, now
        is_round_robin = self._limits.calls_per_minute_per_transcript is not None
        if is_round_robin and (queue := self._open_queue(queries)):
            return queue, now
        earliest = math.inf
        for index, queue in enumerate(self._queues):
            if (ready_at := self._get_ready_time(queue)) <= now:
                self._queues.rotate(-index - 1 if is_round_robin else 0)
                return queue, now
            earliest = min(earliest, ready_at)
        queue = self._open_queue(queries)
        return queue, now if queue else earliest

    def _open_queue(self, queries: Iterator[Query]) -> _TranscriptQueue | None:
        if len(self._queues) >= _MAX_OPEN_QUEUES:
            return None
        for transcript, cells in queries:
            if failure := self._failed_transcripts.get(transcript.digest):
                self._save_responses(transcript, cells, [failure] * len(cells))
                continue
            self._queues.append(queue := _TranscriptQueue(transcript, deque(cells)))
            if self._cache_monitor.is_untested and len(cells) > 1 and self._model.quote(transcript, cells[:1]).cached:
                self._cache_trial = queue  # Nothing else is sent until its cache is seen to hit.
            return queue
        return None

    def _get_ready_time(self, queue: _TranscriptQueue) -> float:
        if (queue.in_flight_count and not self._is_cache_warm(queue)) or not (queue.cells or queue.retries):
            return math.inf
        rate = self._limits.calls_per_minute_per_transcript
        rate_limited_until = queue.started_at + 60 / rate if rate and self._cache_monitor.is_overflowing else 0.0
        # Until a transcript has been answered, only its failing call is tried.
        is_backing_off = queue.retries and not (queue.cells and queue.answered_count)
        return max(rate_limited_until, queue.retries[0].not_before if is_backing_off else 0.0)

    def _is_cache_warm(self, queue: _TranscriptQueue) -> bool:
        answered_at = self._answered_at.get(queue.transcript.digest)
        lifetime = 0.9 * (self._limits.cache_seconds or math.inf)  # The margin is for network latency.
        return answered_at is not None and _get_time() - answered_at < lifetime

    def _reserve_call(self, queue: _TranscriptQueue) -> _InFlightRequest | None:
        now, ledger = _get_time(), self._ledger
        if queue.retries and queue.retries[0].not_before <= now:
            call = queue.retries.popleft()
        else:
            call = _Call([queue.cells.popleft() for _ in range(min(len(queue.cells), self._limits.cells_per_call))])
        quote = self._model.quote(queue.transcript, call.cells)
        worst_case_usd = None if quote.worst is None else max(quote.worst, quote.expected or 0.0)
        reservation = ledger.reserve_cost(queue.transcript.digest, len(call.cells), worst_case_usd)
        if reservation is None:
            queue.retries.appendleft(call)
            if not self._in_flight:
                self._error = Stopped(
                    f"Stopped at the budget: ${ledger.spent_usd:.4g} of ${ledger.cap_usd:.4g} is spent, and the next "
                    "call might exceed it. The work is saved: run again with a larger --budget."
                )
            return None
        queue.in_flight_count += 1
        queue.started_at = now
        return _InFlightRequest(queue, call, quote, reservation, now, self._is_cache_warm(queue))

    def _handle_completion(self, task: _CallTask) -> None:
        request = self._in_flight.pop(task)
        queue = request.queue
        queue.in_flight_count -= 1
        error = task.exception()
        if isinstance(error, AttemptFailed):
            self._record_error(self._ledger.settle_reservation(request.reservation, error.kind, error.usage))
            self._handle_failure(request, error)
        elif error is not None:
            self._record_error(error)
        else:
            self._handle_responses(request, task.result())
        if not (queue.cells or queue.retries or queue.in_flight_count):
            self._queues.remove(queue)

    def _handle_responses(self, request: _InFlightRequest, responses: Sequence[Reading]) -> None:
        queue, cells, quote = request.queue, request.call.cells, request.quote
        if len(responses) != len(cells):
            raise SpuriousError(f"Model.ask returned {len(responses)} readings for {len(cells)} cells.")
        usage = responses[0].usage
        quoted_usage = Usage(quote.prompt_tokens, output_tokens=quote.output_tokens, dollars=quote.expected)
        self.sent_cell_count += len(cells)
        self._save_responses(queue.transcript, cells, responses)
        self._record_error(self._ledger.settle_reservation(request.reservation, "answered", usage or quoted_usage))
        self._limiter.record_success(request.started_at, len(self._in_flight) + 1)
        self._answered_at[queue.transcript.digest] = request.started_at
        self._answered_questions.update(cell.question for cell in cells)
        self._recent_failures.clear()
        queue.answered_count += 1
        if usage and request.is_cache_warm and quote.cached:
            self._cache_monitor.record_usage(usage)
            self._record_error(self._ledger.check_projection(self._cache_monitor.miss_rate))

    def _handle_failure(self, request: _InFlightRequest, error: AttemptFailed) -> None:
        queue, call = request.queue, request.call
        call.failure_count += 1
        if error.kind == "denied":
            self._record_error((Stopped if self._answered_at else InputError)(str(error)))
        elif error.kind in ("billing", "changed") or (error.wait or 0) > _MAX_RETRY_AFTER_SECONDS:
            self._record_error(Stopped(f"{error} The work so far is saved."))
        elif error.kind == "rejected":
            self._mark_failed(queue, call, "rejected", str(error))
        else:
            if error.kind == "busy":
                self._limiter.record_rate_limit(request.started_at, len(self._in_flight) + 1)
            if error.wait:
                self._limiter.pause_for(error.wait)
            if call.failure_count >= MAX_ATTEMPTS or error.kind == "final":
                self._mark_failed(queue, call, "error", str(error))
            else:
                backoff = FIRST_RETRY_SECONDS * 2 ** (call.failure_count - 1) * random.uniform(0.75, 1.25)
                # A rate limit with no Retry-After is usually per minute.
                backoff_multiplier = call.failure_count if error.kind == "busy" else 1
                call.not_before = _get_time() + (error.wait or backoff * backoff_multiplier)
                queue.retries.append(call)

    def _mark_failed(self, queue: _TranscriptQueue, call: _Call, reason: Missing, detail: str) -> None:
        failure, cells, digest = Reading(missing=reason, detail=detail), list(call.cells), queue.transcript.digest
        queue.failed_count += 1
        self.sent_cell_count += len(cells)
        question, is_transcript_answered = cells[0].question, digest in self._answered_at
        # A rejection may be caused by the question, as with a content filter, until that is answered elsewhere.
        is_question_cleared = reason == "rejected" and question in self._answered_questions
        if not is_transcript_answered:
            if is_question_cleared or (reason == "error" and queue.failed_count >= _MAX_FAILED_CALLS):
                self._failed_transcripts[digest] = failure
            if digest in self._failed_transcripts or queue.failed_count >= _MAX_REJECTED_QUESTIONS:
                cells += queue.cells
                queue.cells.clear()
        if reason == "rejected" and not is_question_cleared:
            cells += [cell for cell in queue.cells if cell.question == question]
            # Next is a question that has been answered, or else the one farthest from this in sorted order.
            other_cells = (cell for cell in reversed(queue.cells) if cell.question != question)
            queue.cells = deque(sorted(other_cells, key=lambda cell: cell.question not in self._answered_questions))
        self._save_responses(queue.transcript, cells, [failure] * len(cells))
        if reason == "error" or (is_question_cleared and is_transcript_answered):
            self._recent_failures.add((digest, question))
        # One failing transcript or one failing question does not show that the server is down.
        digests, questions = ({pair[index] for pair in self._recent_failures} for index in (0, 1))
        if len(digests) >= _MAX_FAILING_TRANSCRIPTS and len(questions) > 1:
            self._record_error(Stopped(f"Calls keep failing. {detail} The work is saved: run again to resume."))


def _get_time() -> float:
    return asyncio.get_running_loop().time()
