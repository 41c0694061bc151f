"""The interface of every strategy that computes next-token logits for prompts with shared prefixes."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from torch import Tensor

Tokens = Sequence[int]


class Prompt(NamedTuple):
    prefix: Tokens  # a transcript; prompts that share one are adjacent
    suffix: Tokens  # a question and the start of its reply; never empty


class Decoder(Protocol):
    def __init__(self, network: Any) -> None: ...

    def plan_batches(self, prompts: Sequence[Prompt], step_count: int = 0) -> Iterator[list[int]]:
        """Yield the indices of the prompts to start together, if each may grow by `step_count` tokens."""
        ...

    def start(self, prompts: Sequence[Prompt], step_count: int = 0) -> Tensor:
        """Return the logits that follow each prompt, and discard the previous batch."""
        ...

    def step(self, rows: Sequence[int], tokens: Tokens) -> Tensor:
        """Keep `rows` (ascending) of the last result, append a token to each, and return the logits that follow."""
        ...


def group_by_prefix(prompts: Sequence[Prompt]) -> list[list[int]]:
    """Return the indices of each run of prompts with equal prefixes."""
    return [list(group) for _, group in groupby(range(len(prompts)), key=lambda index: prompts[index].prefix)]
