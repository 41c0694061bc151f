"""Adapting to a server: how many calls it accepts at once, and whether its prompt cache hits."""

import time
from collections import deque
from collections.abc import Callable

from spurious.models.protocol import Limits, Usage

Clock = Callable[[], float]

_INITIAL_LIMIT = 8
_DECREASE_FACTOR = 0.7
_QUEUEING_SECONDS = 30  # A server this slow is queueing the calls, so more concurrency would not help.
_OVERFLOW_MISSES = 3
_CACHE_TRIAL_CALLS = 12
_BROKEN_CACHE_MISSES = 4  # After these, a guaranteed cache that has never hit is projected never to hit.
_WINDOW_CALLS = 4000
# Misses that are not projected onto the remaining calls.
_MISS_ALLOWANCE = 100
_OVERFLOW_MISS_ALLOWANCE = 800  # more than can be in flight when a cache first overflows


class ConcurrencyLimiter:
    """AIMD with slow start, as in TCP: the limit doubles each round trip until the first rate limit."""

    def __init__(self, max_limit: int, slow_start: bool = True, clock: Clock = time.monotonic) -> None:
        self._max_limit, self._clock = max_limit, clock
        self._limit = float(min(_INITIAL_LIMIT, max_limit) if slow_start else max_limit)
        self._decreased_at: float | None = None
        self.paused_until = 0.0

    @property
    def limit(self) -> int:
        return int(self._limit)

    def record_success(self, started_at: float, in_flight_count: int) -> None:
        # The limit is not increased while less than half of it is in use.
        if self._clock() - started_at < _QUEUEING_SECONDS and 2 * in_flight_count >= self.limit:
            self._limit = min(self._max_limit, self._limit + (1 if self._decreased_at is None else 1 / self._limit))

    def record_rate_limit(self, started_at: float, in_flight_count: int) -> None:
        # Calls that were sent before the last decrease are ignored.
        if self._decreased_at is None or started_at > self._decreased_at:
            self._limit = max(1.0, _DECREASE_FACTOR * min(self._limit, in_flight_count))
            self._decreased_at = self._clock()

    def pause_for(self, seconds: float) -> None:
        self.paused_until = max(self.paused_until, self._clock() + seconds)


class CacheMonitor:
    """Tracks the prompt cache that the estimate assumes."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._has_hit = limits, False
        self._recent_misses: deque[bool] = deque(maxlen=_WINDOW_CALLS)
        self._recent_miss_count = self._miss_count_since_first_hit = 0

    def record_usage(self, usage: Usage) -> None:
        """Record a call whose transcript should have been in the prompt cache."""
        is_miss, recent = not usage.cached_tokens, self._recent_misses
        self._recent_miss_count += is_miss - (len(recent) == _WINDOW_CALLS and recent[0])
        self._miss_count_since_first_hit += is_miss and self._has_hit
        self._has_hit |= not is_miss
        recent.append(is_miss)

    @property
    def is_untested(self) -> bool:
        """Whether a few more calls should test a guaranteed cache before a burst relies on it."""
        is_settled = self._has_hit or len(self._recent_misses) >= _CACHE_TRIAL_CALLS
        return not (is_settled or self._limits.is_cache_best_effort)

    @property
    def is_overflowing(self) -> bool:
        return self._miss_count_since_first_hit >= _OVERFLOW_MISSES

    @property
    def miss_rate(self) -> float:
        """A low estimate of the fraction of the remaining calls that will miss."""
        if not (self._has_hit or self._limits.is_cache_best_effort):
            return float(self._recent_miss_count >= _BROKEN_CACHE_MISSES)
        allowance = _OVERFLOW_MISS_ALLOWANCE if self._limits.calls_per_minute_per_transcript else _MISS_ALLOWANCE
        return max(0, self._recent_miss_count - allowance) / max(1, len(self._recent_misses))
