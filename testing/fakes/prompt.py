"""A protocol-independent request: a flat list of blocks, and the generation parameters."""

from dataclasses import dataclass
from hashlib import sha1
from math import ceil
from typing import NamedTuple

from .errors import require

TOKENS_PER_MESSAGE = 3
TOOL_NAME = r"[a-zA-Z0-9_-]{1,64}"
TTLS = {"5m": 300, "30m": 1800, "1h": 3600, "12h": 43_200}


class Block(NamedTuple):
    role: str  # a chat role, "call" for a tool call, or "tools" for the definitions
    text: str
    opens_message: bool
    ttl: float | None = None  # set where a cache marker follows it


@dataclass(kw_only=True)
class Prompt:
    blocks: list
    settings: tuple  # other parameters that must match for a cache hit
    limit: int | None
    uses_reasoning: bool
    prefilled: bool
    top_logprobs: int | None = None  # None if not requested
    n: int = 1
    seed: int | None = None
    flex: bool = False
    cache_key: str | None = None
    upstream: str | None = None
    allows_truncation: bool = True

    def count_tokens(self, bytes_per_token):
        """Count tokens, and split the blocks into the question (the last user text) and the preceding transcript."""
        blocks = self.blocks
        self.question_index = next(
            (index for index in reversed(range(len(blocks))) if blocks[index].role == "user"), None
        )
        require(self.question_index is not None, "messages must hold a user message.", "messages")
        self.tokens = [
            ceil(len(block.text.encode()) / bytes_per_token) + TOKENS_PER_MESSAGE * block.opens_message
            for block in blocks
        ]
        self.tokens[-1] -= TOKENS_PER_MESSAGE * self.prefilled  # A prefilled message has no end-of-turn tokens.
        self.question = blocks[self.question_index].text
        self.transcript = "\n".join([block.text for block in blocks[: self.question_index] if block.role != "tools"])
        self.digest = sha1(self.transcript.encode()).hexdigest()[:12]

    def truncate_to_context(self, context, overflow, bytes_per_token):
        excess_tokens = sum(self.tokens) - context
        if excess_tokens <= 0:
            return
        message = (
            f"The prompt is too long: {excess_tokens + context} tokens, and the maximum context length is {context}."
        )
        require(overflow != "reject" and self.allows_truncation, message, "messages", "context_length_exceeded")
        drop_order = [index for index in range(self.question_index) if self.blocks[index].role != "system"]
        if overflow == "drop-middle":
            drop_order.sort(key=lambda index: abs(index - self.question_index / 2))
        dropped_indices = set()
        for index in drop_order:
            if excess_tokens > 0:
                dropped_indices.add(index)
                excess_tokens -= self.tokens[index]
        self.blocks = [block for index, block in enumerate(self.blocks) if index not in dropped_indices]
        self.count_tokens(bytes_per_token)
