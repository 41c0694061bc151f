"""Softmax attention in a packed pass: a node's attention to its prefix and to its ancestors, merged by log-sum-exp."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from spurious.models.local import onednn
from spurious.models.local.tree.attention_kernels import (
    MASKED_SCORE,
    AttentionSpan,
    PartialAttention,
    ScoreOptions,
    apply_softcap,
    attend_in_chunks,
    attend_with_flash,
    can_use_flash,
)
from spurious.models.local.tree.compilation import compile_when_enabled
from spurious.models.local.tree.layout import Blocks
from spurious.models.local.tree.state import TreePass

ATTENTION_IMPLEMENTATION = "spurious_tree"


def compute_tree_attention(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree_pass: TreePass,
    attention_spans: list[AttentionSpan],
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """A transformers attention function. `s_aux` is each head's attention sink."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    layout = tree_pass.get_device_layout(query.device)
    options = ScoreOptions(scaling or query.shape[-1] ** -0.5, softcap, attention_spans[layer.layer_idx])
    if getattr(layer, "attn_temperature_tuning", False) and not layer.use_rope:
        query = _correct_temperature(layer, query, layout.positions)
    split, outputs = layout.prefill_count, []
    if split:
        tree_pass.cache.prefix_states[layer] = (key[:split].clone(), value[:split].clone())
        outputs.append(_attend_within_prefixes(query[:split], layer, tree_pass, options, s_aux))
    prefix_attention = _attend_to_prefixes(query[split:], layer, tree_pass, options)
    node_keys, node_values = tree_pass.store_nodes(layer, key[split:], value[split:])
    lookbacks = options.span.get_lookback(layout.positions[split:])
    outputs.append(
        _merge_ancestors(
            query[split:], node_keys, node_values, layout.blocks, lookbacks, prefix_attention, s_aux, options
        )
    )
    return torch.cat(outputs)[None], None


def _attend_within_prefixes(
    query: Tensor, layer: Any, tree_pass: TreePass, options: ScoreOptions, sinks: Tensor | None
) -> Tensor:
    key, value = tree_pass.cache.prefix_states[layer]
    max_length = int(np.diff(tree_pass.layout.prefix_offsets).max())
    is_causal = max_length <= options.span.window
    if can_use_flash(query, value, options) and (is_causal or not options.span.is_chunked):
        offsets = tree_pass.get_device_layout(query.device).prefix_offsets
        window_size = (-1 if is_causal else options.span.window - 1, 0)
        result = attend_with_flash(
            query, key, value, (offsets, offsets), (max_length, max_length), options.scale, window_size
        )
    elif is_causal and sinks is None and not options.softcap and not onednn.can_compute(query, key, value):
        return torch.cat([_attend_causally(query[s], key[s], value[s], options.scale) for s in tree_pass.prefix_slices])
    else:
        result = _attend_to_each_prefix(query, tree_pass.prefix_slices, 0, layer, tree_pass, options)
    if sinks is None:
        return result.output
    return result.output * (result.log_sum_exp - sinks).sigmoid()[..., None].to(query.dtype)


def _attend_to_prefixes(query: Tensor, layer: Any, tree_pass: TreePass, options: ScoreOptions) -> PartialAttention:
    key, value = tree_pass.cache.prefix_states[layer]
    layout, device_layout = tree_pass.layout, tree_pass.get_device_layout(query.device)
    if can_use_flash(query, value, options) and layout.positions.max() < options.span.window:
        offsets = (device_layout.node_offsets, device_layout.prefix_offsets)
        max_lengths = (int(np.diff(layout.node_offsets).max()), int(np.diff(layout.prefix_offsets).max()))
        return attend_with_flash(query, key, value, offsets, max_lengths, options.scale, (-1, -1))
    return _attend_to_each_prefix(query, tree_pass.node_slices, layout.prefill_count, layer, tree_pass, options)


def _attend_to_each_prefix(
    query: Tensor, query_slices: list[slice], first_token: int, layer: Any, tree_pass: TreePass, options: ScoreOptions
) -> PartialAttention:
    key, value = tree_pass.cache.prefix_states[layer]
    positions = tree_pass.layout.positions[first_token:]
    device_positions = tree_pass.get_device_layout(query.device).positions[first_token:]
    results = [
        attend_in_chunks(query[rows], key[prefix], value[prefix], positions[rows], device_positions[rows], options)
        for rows, prefix in zip(query_slices, tree_pass.prefix_slices, strict=True)
        if rows.start < rows.stop
    ]
    return results[0] if len(results) == 1 else PartialAttention(*map(torch.cat, zip(*results, strict=True)))


def _attend_causally(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    # With `enable_gqa`, float32 on a GPU would fall back to a kernel with quadratic memory.
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value))
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)[0].transpose(0, 1)


@compile_when_enabled
def _merge_ancestors(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: Blocks,
    lookbacks: Tensor,
    prefix_attention: PartialAttention,
    sinks: Tensor | None,
    options: ScoreOptions,
) -> Tensor:
    """Attend to each node's ancestors, and merge the result with its attention to the prefix."""
    block_query = query.unflatten(1, (key.shape[1], -1))[blocks.query_nodes]
    scores = torch.einsum("bqhgd,bkhd->bhqgk", block_query, key[blocks.key_nodes]).float() * options.scale
    distances = blocks.query_depths[:, :, None] - blocks.key_depths[:, None]
    is_visible = blocks.ancestor_mask & (distances <= lookbacks[blocks.query_nodes][..., None])
    scores = apply_softcap(scores, options.softcap).masked_fill(~is_visible[:, None, :, None], MASKED_SCORE)
    weights = scores.softmax(-1)
    output = torch.einsum("bhqgk,bkhd->bqhgd", weights.to(value.dtype), value[blocks.key_nodes])
    log_sum_exp = (scores.amax(-1) - weights.amax(-1).log()).transpose(1, 2)
    output, log_sum_exp = (tensor.flatten(0, 1)[blocks.node_slots].flatten(1, 2) for tensor in (output, log_sum_exp))

    total = torch.logaddexp(log_sum_exp, prefix_attention.log_sum_exp)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.float())
    prefix_output = prefix_attention.output * (prefix_attention.log_sum_exp - total).exp()[..., None]
    return prefix_output.addcmul(output, (log_sum_exp - total).exp()[..., None]).to(query.dtype)


def _correct_temperature(layer: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Llama 4 scales a query by its index in the pass, which for a packed token is not its position."""
    indices = torch.arange(len(positions), device=positions.device)
    correct, applied = (((x + 1) // layer.floor_scale).log1p() * layer.attn_scale + 1 for x in (positions, indices))
    return torch.mul(query, (correct / applied)[:, None, None]).to(query.dtype)


AttentionInterface.register(ATTENTION_IMPLEMENTATION, compute_tree_attention)
