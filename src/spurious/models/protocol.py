"""The `Model` protocol, and the types of its queries, responses and failures."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from spurious.errors import Stopped
from spurious.hashes import compute_short_hash
from spurious.transcripts.transcript import Transcript

OutputMode = Literal["sample", "probabilities"]
Setting = str | int | float | bool | None

Missing = Literal["error", "rejected", "refusal", "empty", "tool_call", "reasoning", "no_probabilities"]
# The next run retries these. Retrying the others would be rejection sampling, which biases the answer distribution.
RETRYABLE_REASONS = ("error", "rejected")

IN_MEMORY_PROVIDER = "memory"  # begins the spec of a network that the caller has loaded
REPLY_TOKENS = 48  # the default output limit
WORD_TOKENS = 4  # the output limit after `Cell.prefill`


class Cell(NamedTuple):
    """One query about a transcript."""

    question: str
    sample_index: int = 0
    prefill: str = ""  # a first token to prefill, so that the response completes the word that it starts


@dataclass(frozen=True, slots=True)
class Usage:
    """The token counts and cost of one attempt. `prompt_tokens` includes `cached_tokens` and `written_tokens`."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    written_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0  # included in `output_tokens`
    dollars: float | None = 0.0  # None if the price is unknown
    served_by: str = ""  # the model name that the server reports


@dataclass(frozen=True, slots=True)
class Reading:
    """The model's response to one cell, before normalization."""

    reply: str | None = None
    top_logprobs: tuple[tuple[str, float], ...] = ()  # the top-k first tokens, with log-probabilities
    residual_probability: float = 0.0  # the residual probability of all other first tokens
    missing: Missing | None = None
    detail: str = ""  # the error message, if `missing` is set
    usage: Usage | None = None  # set on the first response of each attempt


@dataclass(frozen=True)
class Identity:
    """Everything that determines a model's responses. `spec` and `address` only locate the model."""

    spec: str
    weights: str = ""  # a commit, a hash of the files, or the name that a server reports
    read: OutputMode = "sample"
    temperature: float = 1.0
    settings: dict[str, Setting] = field(default_factory=dict)
    address: str | None = None

    @cached_property
    def key(self) -> str:
        """The model's part of a response's cache key."""
        hash_inputs = [self.weights or self.spec, self.read, float(self.temperature), self.settings]
        return compute_short_hash(json.dumps(hash_inputs, sort_keys=True))

    def describe_difference(self, other: Identity) -> str:
        """Describe the first field that differs between this identity and `other`."""
        if self.spec != other.spec and (self.weights != other.weights or not self.weights):
            return f"{self.spec}, not {other.spec}"
        own_fields, other_fields = (
            {"read": model.read, "temperature": model.temperature, "weights": model.weights, **model.settings}
            for model in (self, other)
        )
        # A requested setting comes first, since the other fields of a hosted model are unknown until it is called.
        requested = [name for name in ("responses_api", "reasoning") if other_fields.get(name)]
        name = next(
            name for name in [*requested, *own_fields, *other_fields] if own_fields.get(name) != other_fields.get(name)
        )
        return f"{self.spec} with {name} {own_fields.get(name)!r}, not {other_fields.get(name)!r}"


@dataclass(frozen=True)
class Limits:
    """A model's scheduling constraints and capabilities."""

    cells_per_call: int = 1
    concurrency: int = 1  # the maximum number of calls in flight; the scheduler adapts below it
    calls_per_minute_per_transcript: float | None = None  # above this rate the prompt cache may overflow
    cache_seconds: float | None = None  # the prompt cache's TTL
    context_tokens: int | None = None
    supports_batching: bool = False  # a call of many cells takes little longer than a call of one
    has_zero_marginal_cost: bool = False  # an additional question costs no money and little time
    supports_prefill: bool = False  # cells may have a `prefill`
    needs_format_instruction: bool = False  # built-in questions must request the answer only
    is_cache_best_effort: bool = False  # the provider does not guarantee prompt cache hits


@dataclass(frozen=True, slots=True)
class Quote:
    """The cost of one call in USD, estimated offline. None means that the price is unknown."""

    expected: float | None = 0.0  # with a prompt cache hit
    first: float | None = 0.0  # with a prompt cache miss
    longest: float | None = 0.0  # with a cache hit and a response that reaches the output limit
    worst: float | None = 0.0  # an upper bound
    prompt_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0.0
    cached: bool = False  # whether `expected` assumes a cache discount


class Model(Protocol):
    """A source of responses. The scheduler handles retries, concurrency and the budget."""

    @property
    def identity(self) -> Identity: ...

    @property
    def limits(self) -> Limits: ...

    def quote(self, transcript: Transcript, cells: Sequence[Cell]) -> Quote:
        """Estimate the cost of one call for `cells`, without making it."""
        ...

    async def ask(self, transcript: Transcript, cells: Sequence[Cell]) -> Sequence[Reading]:
        """Make one attempt, and return one response per cell or raise `AttemptFailed`."""
        ...


@runtime_checkable
class TokenCounter(Protocol):
    """A model that can count a transcript's tokens more exactly than its quotes do."""

    def count_tokens(self, transcript: Transcript) -> int: ...


@runtime_checkable
class Trainable(Protocol):
    """A model whose weights can change between commands, so that each access to its identity hashes them."""

    def pin_weights(self, like: Identity) -> Model:
        """Return a model for one command, with the output mode, temperature and reply format of `like`."""
        ...

    def pin_for_screen(self, trial_transcripts: tuple[Transcript, ...], stored: Identity | None) -> Model:
        """Return a model for one screen, whose reply format is that of `stored` or is decided on the transcripts."""
        ...


class TrialCallFailed(Stopped):
    """Every attempt at a trial call ended in a server error."""


SendTrialCall = Callable[[Model, Transcript, Cell], Reading]


@runtime_checkable
class Remote(Protocol):
    """A model on a server. Its identity is provisional until capability detection has run."""

    @property
    def host(self) -> str: ...

    def detect_capabilities(self, send_trial: SendTrialCall, longest: Transcript) -> Model:
        """Detect capabilities through `send_trial`, and return the configured model. `longest` must fit its context."""
        ...

    async def close(self) -> None: ...


Failure = Literal["busy", "passing", "final", "rejected", "billing", "denied", "changed"]


class AttemptFailed(Exception):
    """One attempt returned no responses.

    Args:
        kind: "busy" (rate limited) and "passing" (transient) failures are retried, "final" fails the call, "rejected"
            fails the transcript, and the others stop the run.
        message: The error message for the user.
        wait: The server's Retry-After delay, in seconds.
        usage: The billed usage, or None if the attempt may have been billed for an unknown amount.
    """

    def __init__(self, kind: Failure, message: str, *, wait: float | None = None, usage: Usage | None = None) -> None:
        super().__init__(message)
        self.kind, self.wait, self.usage = kind, wait, usage


def get_presumed_identity(model: Model) -> Identity:
    """Return the identity as far as it is known without loading a local model's weights."""
    return getattr(model, "presumed_identity", None) or model.identity
