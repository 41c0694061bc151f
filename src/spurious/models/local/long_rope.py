"""LongRoPE, whose frequencies depend on the length of the whole sequence, prefix included."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from spurious.models.local.decoder import Decoder, Prompt, Tokens
from spurious.models.local.fallback_decoders import PlainDecoder

LIMIT_KEY = "original_max_position_embeddings"


def get_long_rope_parameters(network: Any) -> dict[str, Any] | None:
    parameters = getattr(network.config.get_text_config(), "rope_parameters", None) or {}
    return parameters if parameters.get("rope_type") == "longrope" else None


class LongRopeDecoder:
    """Keeps prompts on either side of the length limit in separate passes, with separate prefix caches."""

    def __init__(self, network: Any, decoder_class: type[Decoder], length_limit: int) -> None:
        self._length_limit = length_limit
        self._short, self._long = decoder_class(network), decoder_class(network)
        self._crossing: Decoder = PlainDecoder(network)  # No cache stays valid for a reply that crosses the limit.
        self._active = self._short

    def plan_batches(self, prompts: Sequence[Prompt], step_count: int = 0) -> Iterator[list[int]]:
        for decoder in (self._short, self._crossing, self._long):
            indices = [index for index, prompt in enumerate(prompts) if self._route(prompt, step_count) is decoder]
            for batch in decoder.plan_batches([prompts[index] for index in indices], step_count):
                yield [indices[row] for row in batch]

    def start(self, prompts: Sequence[Prompt], step_count: int = 0) -> Tensor:
        decoders = {self._route(prompt, step_count) for prompt in prompts}
        self._active = decoders.pop() if len(decoders) == 1 else self._crossing
        return self._active.start(prompts, step_count)

    def step(self, rows: Sequence[int], tokens: Tokens) -> Tensor:
        return self._active.step(rows, tokens)

    def _route(self, prompt: Prompt, step_count: int) -> Decoder:
        length = len(prompt.prefix) + len(prompt.suffix)
        if length > self._length_limit:
            return self._long
        return self._short if length + step_count <= self._length_limit else self._crossing


def create_decoder(decoder_class: type[Decoder], network: Any) -> Decoder:
    parameters = get_long_rope_parameters(network)
    return LongRopeDecoder(network, decoder_class, parameters[LIMIT_KEY]) if parameters else decoder_class(network)
