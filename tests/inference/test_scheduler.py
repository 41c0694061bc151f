"""The scheduler, the concurrency limiter and the cache monitor, on a virtual clock."""

import asyncio
import selectors
from collections import Counter
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path

import pytest

import spurious as sp
from spurious.inference import scheduler
from spurious.inference.budget import Ledger
from spurious.inference.concurrency import CacheMonitor, ConcurrencyLimiter
from spurious.inference.estimate import Cost, Estimate
from spurious.inference.store import open_store
from spurious.transcripts.transcript import Message

LATENCY = 10


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """Instead of sleeping, it advances its clock to the next timer."""

    def __init__(self):
        self.now, selector = 0.0, selectors.DefaultSelector()
        poll = selector.select

        def advance_clock(timeout):
            assert timeout is not None, "deadlock"
            self.now += timeout
            return poll(0)

        selector.select = advance_clock
        super().__init__(selector)

    def time(self):
        return self.now


class RecordingModel:
    def __init__(self, get_failure=lambda number: None, get_cached_tokens=None, **limits):
        self.limits, self.calls = sp.Limits(**{"concurrency": 8} | limits), []
        self.get_failure, self.get_cached_tokens = get_failure, get_cached_tokens

    def quote(self, transcript, cells):
        return sp.Quote(expected=1, worst=1, cached=self.get_cached_tokens is not None)

    async def ask(self, transcript, cells):
        number = len(self.calls)
        self.calls.append((transcript.id, asyncio.get_running_loop().time()))
        await asyncio.sleep(LATENCY)
        if failure := self.get_failure(number):
            raise failure
        cached_tokens = self.get_cached_tokens(number) if self.get_cached_tokens else 0
        return [sp.Reading("frog", usage=sp.Usage(100, cached_tokens, dollars=1))]

    def get_start_times(self, transcript_id):
        return [time for called_id, time in self.calls if called_id == transcript_id]


def run_queries(model, transcript_ids, cell_count, cap_usd=None):
    saved, cells = [], [sp.Cell(f"Question {index}") for index in range(cell_count)]
    queries = ((sp.Transcript(name, (Message("user", name),)), cells) for name in transcript_ids)
    with open_store(Path("run")) as store:
        ledger = Ledger(store, "test")
        ledger.cap_usd, call_count = cap_usd, len(transcript_ids) * cell_count
        expected, most = Cost(call_count, dollars=call_count), Cost(call_count, dollars=1.5 * call_count)
        ledger.set_estimate(Estimate("", cell_count, len(transcript_ids), expected, most, 10 * call_count), cap_usd)
        instance = scheduler.Scheduler(model, ledger, lambda transcript, cells, responses: saved.extend(responses))
        asyncio.run(instance.run_queries(queries), loop_factory=VirtualTimeLoop)
    return saved


def test_a_transcripts_first_call_fills_the_cache_before_the_rest_are_sent():
    run_queries(model := RecordingModel(), "ab", 4)
    assert model.get_start_times("a") == model.get_start_times("b") == [0, 10, 10, 10]


def test_an_expired_cache_is_filled_again_by_one_call():
    run_queries(model := RecordingModel(cache_seconds=LATENCY / 2), "a", 3)
    assert model.get_start_times("a") == [0, 10, 20]


def test_retry_after_pauses_every_transcript():
    model = RecordingModel(lambda number: sp.AttemptFailed("busy", "Slow down.", wait=60) if number == 0 else None)
    assert len(run_queries(model, "ab", 2)) == 4
    assert [time for _, time in model.calls[:3]] == [0, 0, 70]


def test_retries_back_off_exponentially_and_are_bounded(monkeypatch):
    monkeypatch.setattr(scheduler, "FIRST_RETRY_SECONDS", 1)
    [response] = run_queries(model := RecordingModel(lambda number: sp.AttemptFailed("passing", "Reset.")), "a", 1)
    delays = [later - earlier - LATENCY for earlier, later in pairwise(model.get_start_times("a"))]
    assert delays == pytest.approx([1, 2, 4, 8, 16, 32], rel=0.25) and response.missing == "error"


def test_calls_in_flight_count_against_the_cap():
    with pytest.raises(sp.Stopped, match="budget"):
        run_queries(model := RecordingModel(), "abcdefgh", 1, cap_usd=3.5)
    assert len(model.calls) == 3


def test_an_overflowing_cache_holds_a_transcript_to_its_rate():
    model = RecordingModel(
        get_cached_tokens=lambda number: 90 * (number == 1), calls_per_minute_per_transcript=2, concurrency=1
    )
    run_queries(model, "a", 8)
    assert [later - earlier for earlier, later in pairwise(model.get_start_times("a"))] == [10] * 4 + [30] * 3


def test_a_cache_that_never_hits_stops_the_run_before_a_burst():
    with pytest.raises(sp.Stopped, match="cache is not hitting"):
        run_queries(model := RecordingModel(get_cached_tokens=lambda number: 0), "abc", 50)
    assert len(model.calls) == 6


def test_a_cache_that_never_hits_does_not_stop_a_run_whose_budget_covers_the_full_price():
    assert len(run_queries(RecordingModel(get_cached_tokens=lambda number: 0), "abcdefgh", 20, cap_usd=1600)) == 160


@pytest.mark.parametrize(("cap_usd", "is_stopped"), [(6000, True), (12_000, False)])
def test_a_best_effort_cache_is_judged_by_the_projected_bill(cap_usd, is_stopped):
    # Half of 2,000 calls miss, at ten times the price: $11,000.
    model = RecordingModel(get_cached_tokens=lambda number: 90 * (number > 5 and number % 2), is_cache_best_effort=True)
    with pytest.raises(sp.Stopped, match=r"\$6,000.00 is allowed") if is_stopped else nullcontext():
        run_queries(model, "abcde", 400, cap_usd)
    assert len(model.calls) < 500 if is_stopped else len(model.calls) == 2000


class FilteringModel(RecordingModel):
    def __init__(self, is_rejected):
        super().__init__()
        self.is_rejected = is_rejected

    async def ask(self, transcript, cells):
        responses = await super().ask(transcript, cells)
        if self.is_rejected(transcript.id, int(cells[0].question.split()[1])):
            raise sp.AttemptFailed("rejected", "Filtered.", usage=sp.Usage())
        return responses


@pytest.mark.parametrize("filtered", [{0}, {0, 19}, set(range(10))])
def test_a_rejected_question_costs_only_that_question(filtered):
    responses = run_queries(FilteringModel(lambda name, index: index in filtered), "abcdefghijkl", 20)
    assert Counter(response.missing for response in responses)["rejected"] == 12 * len(filtered)


def test_transcripts_that_are_all_rejected_take_few_calls():
    responses = run_queries(model := FilteringModel(lambda name, index: True), "abc", 100)
    assert len(responses) == 300 and len(model.calls) == 15


def test_rejections_of_transcripts_and_questions_that_were_answered_stop_the_run():
    model = FilteringModel(lambda name, index: len(model.calls) > 100)
    with pytest.raises(sp.Stopped, match="keep failing"):
        run_queries(model, "abcdefghijkl", 50)


def test_the_limit_doubles_each_round_trip_and_then_follows_aimd():
    clock = [0.0]
    limiter = ConcurrencyLimiter(100, clock=lambda: clock[0])
    for _ in range(8):
        limiter.record_success(0, 8)
    assert limiter.limit == 16
    clock[0] = 1
    for _ in range(5):  # Calls of one round trip decrease it once.
        limiter.record_rate_limit(0, 16)
    assert limiter.limit == 11
    for _ in range(11):
        limiter.record_success(1, 11)
    assert limiter.limit == 12


@pytest.mark.parametrize(("now", "in_flight_count"), [(31, 8), (1, 3)], ids=["queueing", "mostly unused"])
def test_the_limit_does_not_grow_without_evidence(now, in_flight_count):
    limiter = ConcurrencyLimiter(100, clock=lambda: now)
    limiter.record_success(0, in_flight_count)
    assert limiter.limit == 8


def test_misses_mean_a_broken_cache_before_the_first_hit_and_an_overflow_after_it():
    cold, warm = CacheMonitor(sp.Limits()), CacheMonitor(sp.Limits())
    warm.record_usage(sp.Usage(100, 90))
    for monitor in (cold, warm) * 4:
        monitor.record_usage(sp.Usage(100, 0))
    assert cold.miss_rate > 0 and not cold.is_overflowing
    assert warm.miss_rate == 0 and warm.is_overflowing
