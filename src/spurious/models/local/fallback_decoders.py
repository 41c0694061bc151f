"""Decoders that use a network's own attention and cache, and so work for any architecture."""

import copy
from collections.abc import Iterator, Sequence
from itertools import batched, groupby
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from spurious.models.local.decoder import Prompt, Tokens, group_by_prefix
from spurious.models.local.devices import get_memory_budget

_MAX_ROWS = 128
# Eager attention holds the scores of one chunk at a time, so memory is linear in the prefix.
_PREFILL_CHUNK_TOKENS = 512


class BatchedDecoder:
    """Prefills a prefix once, and copies its cache for each prompt."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self._prefix: Tokens | None = None
        self._prefix_cache: Any = None
        self._cache: Any = None

    def plan_batches(self, prompts: Sequence[Prompt], step_count: int = 0) -> Iterator[list[int]]:
        def get_length(index: int) -> int:
            return len(prompts[index].suffix)

        for group in group_by_prefix(prompts):
            prefix = prompts[group[0]].prefix
            self._prefill(prefix)
            cache_bytes = sum(_count_bytes(vars(layer)) for layer in self._prefix_cache.layers)
            # Equal lengths need no padding, which recurrent layers would read as text.
            for length, indices in groupby(sorted(group, key=get_length), key=get_length):
                row_bytes = 1 + cache_bytes * (len(prefix) + length + step_count) // len(prefix)
                row_count = min(_MAX_ROWS, max(1, get_memory_budget(self._network) // row_bytes))
                yield from map(list, batched(indices, row_count, strict=False))

    def start(self, prompts: Sequence[Prompt], step_count: int = 0) -> Tensor:
        self._prefill(prompts[0].prefix)
        self._cache = copy.deepcopy(self._prefix_cache)
        return self._extend([0] * len(prompts), [prompt.suffix for prompt in prompts])

    def step(self, rows: Sequence[int], tokens: Tokens) -> Tensor:
        return self._extend(rows, [[token] for token in tokens])

    def _prefill(self, prefix: Tokens) -> None:
        if prefix != self._prefix:
            self._prefix = self._cache = None
            self._prefix_cache = DynamicCache(config=self._network.config)
            for chunk in batched(prefix, _PREFILL_CHUNK_TOKENS, strict=False):
                _compute_last_logits(self._network, [chunk], cache=self._prefix_cache, use_cache=True)
            self._prefix = prefix

    def _extend(self, rows: Sequence[int], token_rows: Sequence[Tokens]) -> Tensor:
        self._cache.reorder_cache(torch.tensor(rows, device=self._network.device))
        return _compute_last_logits(self._network, token_rows, cache=self._cache, use_cache=True)


class PlainDecoder:
    """Runs each prompt as a whole forward pass: the reference that other decoders must match."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self._sequences: list[list[int]] = []

    def plan_batches(self, prompts: Sequence[Prompt], step_count: int = 0) -> Iterator[list[int]]:
        return ([index] for index in range(len(prompts)))

    def start(self, prompts: Sequence[Prompt], step_count: int = 0) -> Tensor:
        return self._run([[*prefix, *suffix] for prefix, suffix in prompts])

    def step(self, rows: Sequence[int], tokens: Tokens) -> Tensor:
        return self._run([[*self._sequences[row], token] for row, token in zip(rows, tokens, strict=True)])

    def _run(self, sequences: list[list[int]]) -> Tensor:
        self._sequences = sequences
        return torch.cat([_compute_last_logits(self._network, [tokens], use_cache=False) for tokens in sequences])


def _compute_last_logits(network: Any, token_rows: Sequence[Tokens], **options: Any) -> Tensor:
    logits: Tensor = network(torch.tensor(token_rows, device=network.device), logits_to_keep=1, **options).logits
    return logits[:, -1]


def _count_bytes(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(_count_bytes, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_count_bytes, value))
    return value.nbytes if isinstance(value, Tensor) else 0
