"""A transformers model that the caller has already loaded, and may still be training."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from xxhash import xxh3_128

from spurious.errors import InputError
from spurious.models.local.checkpoint import Checkpoint
from spurious.models.local.loading import select_kernels
from spurious.models.local.model import LocalModel
from spurious.models.local.self_check import DecoderChoice
from spurious.models.protocol import IN_MEMORY_PROVIDER, Cell, Identity, Limits, Quote, Reading
from spurious.models.request import ModelRequest, OutputModeChoice
from spurious.transcripts.transcript import Transcript

_HASH_CHUNK_BYTES = 2**26  # copied from an accelerator at a time
_TRAINING_SETTINGS = ("use_cache", "transformers_version", "architectures", "dtype")  # which a Trainer changes


class InMemoryModel:
    """A `Model` for a network in this process. It is neither saved nor copied, and is left as it was found.

    Its identity is a hash of the current weights, so it can be used again after further training.

    Args:
        network: A transformers causal language model. It may have LoRA adapters, or be wrapped by DDP or
            `torch.compile`.
        tokenizer: Its tokenizer, with a chat template.
        read: What a screen reads. `score` uses its detector's setting instead, and `ask` its own.
        temperature: The sampling temperature of a screen.

    Raises:
        InputError: `network` is sharded or has an unsupported adapter, or `tokenizer` has no chat template.
    """

    def __init__(
        self, network: Any, tokenizer: Any, *, read: OutputModeChoice = "auto", temperature: float = 1.0
    ) -> None:
        self._owner, self._tokenizer = network, getattr(tokenizer, "tokenizer", tokenizer)
        self._decoder_choices: dict[str, DecoderChoice] = {}  # The self-check is slow, and training cannot change it.
        name = _unwrap_network(network).config.name_or_path or "model"
        self._request = ModelRequest(f"{IN_MEMORY_PROVIDER}/{name}", read, temperature)
        self._model = self._open_model(self._request, self._hash_weights(), None)

    @property
    def identity(self) -> Identity:
        """Hashes on each access: PyTorch's version counters miss writes through `.data`."""
        if (weights := self._hash_weights()) != self._model.checkpoint.weights:
            self._model = self._open_model(self._request, weights, None)
        return self._model.identity

    @property
    def limits(self) -> Limits:
        return self._model.limits

    def quote(self, transcript: Transcript, cells: Sequence[Cell]) -> Quote:
        return self._model.quote(transcript, cells)

    def count_tokens(self, transcript: Transcript) -> int:
        return self._model.count_tokens(transcript)

    async def ask(self, transcript: Transcript, cells: Sequence[Cell]) -> Sequence[Reading]:
        return await self._model.ask(transcript, cells)

    def pin_weights(self, like: Identity) -> LocalModel:
        """Return a model for one command, during which the weights must not change. They are hashed once."""
        request = replace(self._request, read=like.read, temperature=like.temperature, has_few_cells=True)
        return self._open_model(request, self._hash_weights(), like)

    def pin_for_screen(self, trial_transcripts: tuple[Transcript, ...], stored: Identity | None) -> LocalModel:
        request = replace(self._request, trial_transcripts=trial_transcripts)
        return self._open_model(request, self._hash_weights(), stored)

    def _hash_weights(self) -> str:
        return f"{IN_MEMORY_PROVIDER}@{_hash_network(_unwrap_network(self._owner), self._tokenizer)}"

    def _open_model(self, request: ModelRequest, weights: str, like: Identity | None) -> LocalModel:
        network = _unwrap_network(self._owner)
        return _BorrowedModel(network, self._tokenizer, request, weights, like, self._decoder_choices)


class _BorrowedModel(LocalModel):
    """Patches the network for one batch at a time, and keeps no state that depends on its weights."""

    def __init__(
        self,
        network: Any,
        tokenizer: Any,
        request: ModelRequest,
        weights: str,
        like: Identity | None,
        decoder_choices: dict[str, DecoderChoice],
    ) -> None:
        self.network, self.tokenizer, self._decoder_choices = network, tokenizer, decoder_choices
        self._device, self._dtype = network.device, str(network.dtype).removeprefix("torch.")
        self._config, self._text_config = network.config, network.config.get_text_config()
        self.checkpoint = Checkpoint(request.name, weights, weights)
        self._configure(request, self.checkpoint, like)

    @cached_property
    def decoder_choice(self) -> DecoderChoice:
        if (key := f"{self._device} {self._dtype}") not in self._decoder_choices:
            self._decoder_choices[key] = super().decoder_choice
        return self._decoder_choices[key]

    def describe_fallback(self) -> str | None:
        """Only the first of the many decoders that are created gives the warning."""
        return None if self._decoder_choices else super().describe_fallback()

    def _read_probabilities(self, prompts: Any) -> list[Reading]:
        with self._borrow_network():
            return super()._read_probabilities(prompts)

    def _sample(self, queries: Any) -> list[Reading]:
        with self._borrow_network():
            return super()._sample(queries)

    @contextmanager
    def _borrow_network(self) -> Iterator[None]:
        network = self.network
        modules = list(network.modules())
        attributes = [vars(module) for module in modules] + [module._buffers for module in modules]
        attributes += [vars(network.config), vars(network.config.get_text_config())]
        snapshots = list(map(copy.copy, attributes))
        try:
            # Mixed-precision training wraps `forward` in autocast, which would round the logits.
            select_kernels(extract_model_from_parallel(network, keep_fp32_wrapper=False).eval())
            yield
        finally:
            vars(self).pop("decoder", None)  # Its prefix cache would be stale after a training step.
            for current, snapshot in zip(attributes, snapshots, strict=True):
                current.clear()
                current.update(snapshot)


def _unwrap_network(owner: Any) -> Any:
    if not isinstance(owner, torch.nn.Module):
        raise InputError(f"network is a {type(owner).__name__}, and must be a transformers model.")
    for weight in owner.parameters():
        if weight.is_meta or not weight.numel() or hasattr(weight, "placements") or hasattr(weight, "_fsdp_flattened"):
            raise InputError("network has sharded or offloaded weights. Save a checkpoint, and use hf/DIRECTORY.")
    network = extract_model_from_parallel(owner, keep_torch_compile=False)
    if hasattr(network, "get_base_model"):
        # These adapters act in the wrapper's `forward`, which the decoders do not call.
        configs = network.peft_config.values()
        if any(config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None) for config in configs):
            raise InputError("network has a prompt-learning or activated-LoRA adapter, which is not supported.")
        network = network.get_base_model()
    if not hasattr(network, "generation_config") or network.get_output_embeddings() is None:
        raise InputError(f"network is a {type(network).__name__}, and must be a causal language model.")
    return network


def _hash_network(network: Any, tokenizer: Any) -> str:
    """Hash every weight, with the config, the chat template and the state of each adapter."""
    digest, config = xxh3_128(), network.config.to_dict()
    settings = {name: value for name, value in config.items() if not name.startswith(("_", *_TRAINING_SETTINGS))}
    adapters = [
        (module.active_adapters, module.disable_adapters, module.merged_adapters, getattr(module, "scaling", None))
        for module in network.modules()
        if hasattr(module, "merged_adapters")
    ]
    digest.update(ascii([settings, tokenizer.chat_template, len(tokenizer), adapters]).encode())
    tensors = [*network.named_parameters(), *network.named_buffers()]
    for name, tensor in tensors:
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        for chunk in tensor.detach().reshape(-1).view(torch.uint8).split(_HASH_CHUNK_BYTES):
            digest.update(chunk.cpu().numpy())
    return digest.hexdigest()[:16]
