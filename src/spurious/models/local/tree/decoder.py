"""The decoder that packs prompts into token trees."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import get_layer_types_and_kwargs

from spurious.models.local.decoder import Prompt, Tokens, group_by_prefix
from spurious.models.local.devices import get_memory_budget
from spurious.models.local.patching import override_attribute
from spurious.models.local.tree.attention import ATTENTION_IMPLEMENTATION
from spurious.models.local.tree.attention_kernels import AttentionSpan
from spurious.models.local.tree.compilation import (
    compile_when_enabled,
    enable_compilation,
    is_compilable,
    should_compile,
)
from spurious.models.local.tree.delta_net import compute_tree_delta_net, is_delta_net
from spurious.models.local.tree.layout import TokenTree
from spurious.models.local.tree.state import TreeCache, TreePass

_WINDOW_ATTRIBUTES = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_MIN_BLOCK_SIZE = 32
_MAX_CPU_TOKENS = 2560  # of suffixes in a pass; larger activations fall out of the processor's cache
_MAX_ACCELERATOR_TOKENS = 2**15
_LOGIT_COPIES = 4  # float32 tensors of the vocabulary's size that are alive for each prompt


class UnsupportedArchitectureError(ValueError):
    """The network has layers that cannot be packed."""


class TreeDecoder:
    def __init__(self, network: Any) -> None:
        self._network, self._config = network, network.config.get_text_config()
        modules = list(network.get_decoder().modules())
        self._delta_layers = list(filter(is_delta_net, modules))
        self._compiled_modules = list(filter(is_compilable, modules))
        layer_types = getattr(self._config, "layer_types", None) or get_layer_types_and_kwargs(self._config)[0]
        supported_types = {"full_attention", *_WINDOW_ATTRIBUTES, *(["linear_attention"] if self._delta_layers else [])}
        if unsupported_types := set(layer_types) - supported_types:
            raise UnsupportedArchitectureError(f"it has layers of type {', '.join(sorted(unsupported_types))}")
        self._spans = list(map(_get_span, layer_types, self._config.per_layer_config, strict=False))
        self._cached_prefixes: list[Tokens] = []
        self._cache = TreeCache()

    def plan_batches(self, prompts: Sequence[Prompt], step_count: int = 0) -> Iterator[list[int]]:
        """Pack whole prefixes together while they fit. The prompts of a prefix that does not fit alone are split."""
        self._cache.node_states = {}
        budget = get_memory_budget(self._network)
        max_tokens = _MAX_CPU_TOKENS if self._network.device.type == "cpu" else _MAX_ACCELERATOR_TOKENS
        node_bytes, activation_bytes = self._estimate_token_bytes()
        batch: list[int] = []
        batch_load = 0.0
        for group in group_by_prefix(prompts):
            # A load is a fraction of what one batch may hold.
            token_count = sum(len(prompts[index].suffix) for index in group)
            stored_count = token_count + step_count * len(group) if step_count else 0
            logit_bytes = len(group) * self._config.vocab_size * 4 * _LOGIT_COPIES
            byte_count = logit_bytes + stored_count * node_bytes + token_count * activation_bytes
            suffix_load = max(token_count / max_tokens, byte_count / budget)
            prefix_length = len(prompts[group[0]].prefix)
            load = suffix_load + prefix_length * max(1 / max_tokens, (node_bytes + activation_bytes) / budget)
            if batch and batch_load + load > 1:
                yield batch
                batch, batch_load = [], 0.0
            if load <= 1:
                batch, batch_load = batch + group, batch_load + load
            else:
                group.sort(key=lambda index: tuple(prompts[index].suffix))
                yield from (part.tolist() for part in np.array_split(group, min(len(group), int(suffix_load) + 1)))
        if batch:
            yield batch

    def start(self, prompts: Sequence[Prompt], step_count: int = 0) -> Tensor:
        groups = group_by_prefix(prompts)
        prefixes = [prompts[group[0]].prefix for group in groups]
        needs_prefill = prefixes != self._cached_prefixes
        self._tree = TokenTree(
            prefixes,
            [[prompts[index].suffix for index in group] for group in groups],
            needs_prefill=needs_prefill,
            min_block_size=_MIN_BLOCK_SIZE,
            conv_size=self._delta_layers[0].conv_kernel_size if self._delta_layers else 1,
        )
        if needs_prefill:
            self._cache = TreeCache()
        self._cache.node_states = {}
        self._cache.node_capacity = self._tree.node_count + step_count * len(prompts) if step_count else 0
        self._cached_prefixes = []  # An interrupted pass leaves the cache incomplete.
        logits = self._run_pass()
        self._cached_prefixes = prefixes
        return logits

    def step(self, rows: Sequence[int], tokens: Tokens) -> Tensor:
        self._tree.extend(rows, tokens)
        return self._run_pass()

    def _run_pass(self) -> Tensor:
        tree_pass = TreePass(self._tree.layout, self._cache)
        layout = tree_pass.get_device_layout(self._network.device)
        with self._patch_network(not torch.is_grad_enabled() and should_compile(self._network, len(layout.token_ids))):
            logits: Tensor = self._network(
                layout.token_ids[None],
                position_ids=layout.positions[None],
                logits_to_keep=layout.output_indices,
                use_cache=False,
                tree_pass=tree_pass,
                attention_spans=self._spans,
            ).logits
        return logits[0]

    @contextmanager
    def _patch_network(self, use_compiler: bool) -> Iterator[None]:
        forwards: dict[torch.nn.Module, Callable[..., Any]] = dict.fromkeys(self._delta_layers, compute_tree_delta_net)
        if use_compiler:
            forwards |= {module: compile_when_enabled(type(module).forward) for module in self._compiled_modules}
        with enable_compilation(use_compiler), ExitStack() as patches:
            patches.enter_context(override_attribute(self._config, "_attn_implementation", ATTENTION_IMPLEMENTATION))
            for module, forward in forwards.items():
                patches.enter_context(override_attribute(module, "forward", partial(forward, module)))
            yield

    def _estimate_token_bytes(self) -> tuple[int, int]:
        """Return the bytes that all layers store for a token, and the peak bytes of one layer's activations."""
        config, item_size = self._config.per_layer_config[0], self._network.dtype.itemsize
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        key_size = head_size * (getattr(config, "num_key_value_heads", None) or config.num_attention_heads)
        stored_size = 2 * key_size * (len(self._spans) - len(self._delta_layers))
        stored_size += sum(layer.key_dim + layer.value_dim for layer in self._delta_layers)
        return stored_size * item_size, 24 * config.hidden_size * item_size


def _get_span(layer_type: str, layer_config: Any) -> AttentionSpan:
    window = getattr(layer_config, _WINDOW_ATTRIBUTES[layer_type]) if layer_type in _WINDOW_ATTRIBUTES else None
    return AttentionSpan(window, is_chunked=layer_type == "chunked_attention") if window else AttentionSpan()
