"""The prompt cache that determines each request's cost, and the minimum possible cost of a set of requests."""

from collections import defaultdict, deque
from itertools import accumulate
from typing import NamedTuple

LOOKBACK_BLOCKS = 20  # the number of blocks before a marker that Claude searches for a cache entry
ROUTING_CHARACTERS = 1024


class Usage(NamedTuple):
    uncached: int
    read: int = 0
    written: int = 0
    written_1h: int = 0  # the part of `written` that is kept for an hour

    def compute_cost(self, output, prices, flex):
        writes = (self.written - self.written_1h) * prices.write + self.written_1h * prices.write_1h
        total = self.uncached * prices.input + self.read * prices.read + writes + output * prices.output
        return total / (2e6 if flex else 1e6)


class Cache:
    def __init__(self):
        self.entries = {}  # prefix -> (last use, lifetime)
        self.arrivals = defaultdict(deque)

    def look_up_prompt(self, prompt, rules, now, overflow_rpm):
        """Return the usage, and the entries to store after responding. Until then, parallel requests also miss."""
        cumulative_tokens = list(accumulate(prompt.tokens))
        key = hash(
            (prompt.settings, prompt.cache_key, prompt.upstream, self._route_to_machine(prompt, now, overflow_rpm))
        )
        keys = [key := hash((key, block.role, block.text)) for block in prompt.blocks]
        is_automatic = rules.cache == "automatic"
        ttls = [rules.ttl if is_automatic else block.ttl for block in prompt.blocks]
        marker_indices = [index for index, ttl in enumerate(ttls) if ttl and cumulative_tokens[index] >= rules.minimum]
        lookback = LOOKBACK_BLOCKS if rules.cache == "blocks" else 1
        candidates = (
            index
            for marker_index in reversed(marker_indices)
            for index in range(marker_index, max(marker_index - lookback, -1), -1)
        )
        hit_index = next((index for index in candidates if self._is_live(keys[index], now)), None)
        read = 0 if hit_index is None else cumulative_tokens[hit_index] // rules.step * rules.step
        entries = {keys[index]: ttls[index] for index in (marker_indices if is_automatic else marker_indices[-4:])}
        if hit_index is not None:
            entries[keys[hit_index]] = self.entries[keys[hit_index]][1]
        if is_automatic or not marker_indices:
            return Usage(cumulative_tokens[-1] - read, read), entries
        written_1h = max([cumulative_tokens[index] - read for index in marker_indices if ttls[index] == 3600] + [0])
        return Usage(
            cumulative_tokens[-1] - cumulative_tokens[marker_indices[-1]],
            read,
            cumulative_tokens[marker_indices[-1]] - read,
            written_1h,
        ), entries

    def store_entries(self, entries, now):
        for key, ttl in entries.items():
            self.entries[key] = (now, ttl)

    def _is_live(self, key, now):
        entry = self.entries.get(key)
        return entry is not None and now - entry[0] <= entry[1]

    def _route_to_machine(self, prompt, now, overflow_rpm):
        """Each further `overflow_rpm` requests in a minute go to another machine, which has a separate cache."""
        if not overflow_rpm:
            return 0
        arrival_times = self.arrivals[prompt.cache_key, prompt.transcript[:ROUTING_CHARACTERS]]
        while arrival_times and arrival_times[0] <= now - 60:
            arrival_times.popleft()
        arrival_times.append(now)
        return (len(arrival_times) - 1) // overflow_rpm


class RequestHistory:
    """The successful requests. The minimum cost is independent of the cache and the markers, so it is a baseline."""

    def __init__(self):
        self.transcripts = defaultdict(list)

    def record_request(self, prompt, output):
        transcript = (prompt.digest, sum(prompt.tokens[: prompt.question_index]), prompt.flex)
        self.transcripts[transcript].append((sum(prompt.tokens[prompt.question_index :]), output))

    def compute_min_bill(self, rules):
        prices, total = rules.prices, 0.0
        for (_, prefix_tokens, flex), requests in list(self.transcripts.items()):
            cost = len(requests) * prefix_tokens * prices.input
            if rules.cache and prefix_tokens >= rules.minimum:
                cached_tokens = prefix_tokens - prefix_tokens % rules.step
                first_cost = prefix_tokens * (prices.input if rules.cache == "automatic" else prices.write)
                cost = min(
                    cost,
                    first_cost
                    + (len(requests) - 1)
                    * (cached_tokens * prices.read + (prefix_tokens - cached_tokens) * prices.input),
                )
            cost += sum(question_tokens * prices.input + output * prices.output for question_tokens, output in requests)
            total += cost / (2e6 if flex else 1e6)
        return total
