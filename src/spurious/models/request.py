"""The spec and options from which `registry.open_model` creates a model."""

from dataclasses import dataclass
from typing import Literal

from spurious.errors import InputError
from spurious.models.hosted.providers import split_spec
from spurious.models.protocol import REPLY_TOKENS
from spurious.transcripts.transcript import Transcript

OutputModeChoice = Literal["auto", "sample", "probabilities"]

REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
MAX_REASONING_TOKENS = 2048  # the default output limit of a model that reasons


@dataclass(frozen=True)
class ModelRequest:
    spec: str
    read: OutputModeChoice = "auto"
    temperature: float = 1.0
    device: str | None = None
    dtype: str | None = None
    ray: str | None = None  # a Ray cluster's address
    base_url: str | None = None
    api_key_env: str | None = None
    price: tuple[float, float] | None = None  # USD per million input and output tokens
    service_tier: str | None = None
    responses_api: bool = False
    reasoning_effort: str | None = None  # None for the stored effort, or else the lowest
    max_reasoning_tokens: int | None = None  # None for the stored limit, or else MAX_REASONING_TOKENS
    cache: bool = True
    reply_tokens: int = REPLY_TOKENS
    positive_label: str = "eval"  # used by the toy model only
    trial_transcripts: tuple[Transcript, ...] = ()  # on which the prefill and the output mode are decided
    has_few_cells: bool = False  # for each transcript, so that a CPU samples faster after several at once
    needs_prefill: bool = False  # a detector's screen found that it does

    def __post_init__(self) -> None:
        if not 0 < self.temperature <= 2:
            raise InputError(f"The temperature is {self.temperature}; it must be greater than 0 and at most 2.")
        if self.price is not None and not (len(self.price) == 2 and all(0 <= usd < 1e6 for usd in self.price)):
            raise InputError(f"The price is {self.price}; it must be two amounts of 0 or more, such as 0.2,1.2.")
        if self.reasoning_effort not in (None, *REASONING_EFFORTS):
            efforts = ", ".join(REASONING_EFFORTS)
            raise InputError(f'--reasoning-effort is "{self.reasoning_effort}"; it must be one of {efforts}.')
        if (limit := self.max_reasoning_tokens) is not None and not (isinstance(limit, int) and limit >= 16):
            raise InputError(f"--max-reasoning-tokens is {limit!r}; it must be an integer of 16 or more.")

    @property
    def provider(self) -> str:
        return split_spec(self.spec)[0]

    @property
    def name(self) -> str:
        return split_spec(self.spec)[1]
