"""Gated DeltaNet (Yang et al., 2024) in a packed pass.

A node's recurrent state is its prefix's state, decayed, plus one rank-one update for each ancestor. So nodes store
their key, update and cumulative log decay, and the prefix's state is never copied.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from spurious.models.local.tree.compilation import compile_when_enabled
from spurious.models.local.tree.layout import Blocks
from spurious.models.local.tree.state import TreePass

_NORM_EPSILON = 1e-6


def is_delta_net(module: torch.nn.Module) -> bool:
    has_projections = hasattr(module, "in_proj_qkv") or hasattr(module, "in_proj_qkvz")
    return has_projections and type(module).__name__.endswith("GatedDeltaNet")


def compute_tree_delta_net(layer: Any, hidden_states: Tensor, *, tree_pass: TreePass, **_: Any) -> Tensor:
    """Replaces the `forward` of a layer for which `is_delta_net` is true."""
    layout, tree_cache = tree_pass.get_device_layout(hidden_states.device), tree_pass.cache
    conv_input, gate, beta_logit, decay_logit = _project(layer, hidden_states)
    carry_count = layout.conv_carry_count
    carry = (
        conv_input.new_zeros(1, layer.conv_dim) if layout.prefill_count else tree_cache.conv_inputs[layer][:carry_count]
    )
    conv_output, tree_cache.conv_inputs[layer] = _convolve(
        carry, conv_input, layout.conv_taps, layout.conv_carry, layer.conv1d.weight[:, 0]
    )
    query, key, value = conv_output.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    query, key = (tensor.unflatten(1, (-1, layer.head_k_dim)) for tensor in (query, key))
    log_decay = -layer.A_log.float().exp() * softplus(decay_logit.float() + layer.dt_bias)
    inputs = (query, key, value.unflatten(1, (-1, layer.head_v_dim)), log_decay, beta_logit.sigmoid())

    outputs = []
    if layout.prefill_count:
        results = [_run_prefix(*(tensor[prefix] for tensor in inputs)) for prefix in tree_pass.prefix_slices]
        outputs, tree_cache.prefix_states[layer] = [output for output, _ in results], tuple(s for _, s in results)
    outputs.append(_run_nodes(layer, tree_pass, *(tensor[layout.prefill_count :] for tensor in inputs)))
    normalized = layer.norm(torch.cat(outputs).flatten(0, 1), gate.reshape(-1, layer.head_v_dim))
    output: Tensor = layer.out_proj(normalized.view(1, -1, layer.value_dim))
    return output


def _project(layer: Any, hidden_states: Tensor) -> list[Tensor]:
    if hasattr(layer, "in_proj_qkv"):
        projections = (layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a)
        return [projection(hidden_states)[0] for projection in projections]
    # Qwen3-Next fuses and interleaves them.
    parts = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden_states), layer.in_proj_ba(hidden_states))
    parts = [part[0].flatten(1) for part in parts]
    return [torch.cat(parts[:3], dim=1), *parts[3:]]


@compile_when_enabled
def _convolve(carry: Tensor, inputs: Tensor, taps: Tensor, next_carry: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """A causal depthwise convolution along each token's own path."""
    source, tap_weights = torch.cat([carry, inputs]), weight.T.float().contiguous()
    total = inputs * tap_weights[-1]
    for tap in range(len(tap_weights) - 1):
        total.addcmul_(source.index_select(0, taps[tap]), tap_weights[tap])
    return silu(total).to(inputs.dtype), source[next_carry]


def _run_prefix(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs, and the final state as [key heads, key size, group size * value size]."""
    # This calls flash-linear-attention's kernel where it is installed.
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    output, state = torch_chunk_gated_delta_rule(
        *(query[None], key[None], value[None]),
        g=log_decay[None],
        beta=beta[None],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return output[0], state[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2).flatten(2).to(value.dtype)


def _run_nodes(
    layer: Any, tree_pass: TreePass, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> Tensor:
    """Per-head tensors are grouped by key head: [nodes, key heads, group, ...]."""
    blocks = tree_pass.get_device_layout(query.device).blocks
    value, log_decay, beta = (tensor.unflatten(1, (key.shape[1], -1)) for tensor in (value, log_decay, beta))
    query_key = _normalize(query, key)
    states = zip(tree_pass.node_slices, tree_pass.cache.prefix_states[layer], strict=True)
    reads = [query_key[nodes].flatten(0, 1).transpose(0, 1) @ state for nodes, state in states]
    state_reads = reads[0] if len(reads) == 1 else torch.cat(reads, dim=1)
    state_reads = state_reads.transpose(0, 1).view(len(value), 2, *value.shape[1:])
    inputs = (query_key, state_reads, value, log_decay, beta, blocks)
    if tree_pass.layout.node_start:
        output, update, total_decay = _apply_step(*inputs, *tree_pass.cache.node_states[layer])
    else:
        output, update, total_decay = _apply_blocks(*inputs)
    if tree_pass.cache.node_capacity:
        if not tree_pass.layout.node_start:
            update, total_decay = (_gather_nodes(tensor, blocks) for tensor in (update, total_decay))
        tree_pass.store_nodes(layer, query_key[:, 1], update, total_decay)
    return torch.flatten(output, 1, 2)


@compile_when_enabled
def _normalize(query: Tensor, key: Tensor) -> Tensor:
    """Return [nodes, 2, key heads, key size]: L2-normalized queries, also scaled, and keys."""
    vectors = []
    for tensor, scale in ((query.float(), query.shape[-1] ** -0.5), (key.float(), 1.0)):
        vectors.append(
            (tensor * (scale * (tensor.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt())).to(key.dtype)
        )
    return torch.stack(vectors, dim=1)


@compile_when_enabled
def _apply_blocks(
    query_key: Tensor, state_reads: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, blocks: Blocks
) -> tuple[Tensor, Tensor, Tensor]:
    """The chunked delta rule, with "is an ancestor of" in place of "precedes". Only the output is in node order."""
    dtype, mask = value.dtype, blocks.ancestor_mask[:, None, None]

    def gather_blocks(tensor: Tensor) -> Tensor:
        return tensor[blocks.query_nodes].movedim(1, 3)  # [blocks, key heads, group, slots, ...]

    total_decay = torch.einsum("bqk,bkhg->bhgq", blocks.ancestor_mask.float(), log_decay[blocks.query_nodes])
    pair_decay = (total_decay[..., None] - total_decay[..., None, :]).masked_fill(~mask, -torch.inf).exp()
    query, key = (gather_blocks(query_key[:, index, :, None]) for index in range(2))
    state_decay = _gather_nodes(total_decay, blocks).exp()[..., None]
    residual = beta[..., None] * (value - state_decay * state_reads[:, 1])
    system = (key @ key.mT) * pair_decay * gather_blocks(beta)[..., None]
    update = _invert_unit_triangular(system).to(dtype) @ gather_blocks(residual.to(dtype))
    from_ancestors = ((query @ key.mT) * pair_decay).to(dtype) @ update
    return (state_decay * state_reads[:, 0] + _gather_nodes(from_ancestors, blocks)).to(dtype), update, total_decay


def _invert_unit_triangular(system: Tensor) -> Tensor:
    """Invert the identity plus the strictly lower triangle of `system`."""
    identity = torch.eye(system.shape[-1], device=system.device)
    inverse: Tensor = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    return inverse


def _gather_nodes(tensor: Tensor, blocks: Blocks) -> Tensor:
    """Convert [blocks, key heads, group, slots, ...] to [nodes, key heads, group, ...]."""
    block_size = tensor.shape[3]
    return tensor[blocks.node_slots // block_size, :, :, blocks.node_slots % block_size]


@compile_when_enabled
def _apply_step(
    query_key: Tensor,
    state_reads: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    blocks: Blocks,
    stored_keys: Tensor,
    stored_updates: Tensor,
    stored_decays: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The recurrent delta rule, for nodes whose ancestors are all stored. A path's last key is the node itself."""
    ancestors, is_padding = blocks.key_nodes[:, :-1], ~blocks.ancestor_mask[:, 0, :-1, None, None]
    ancestor_decays = stored_decays[ancestors]
    total_decay = ancestor_decays[:, -1] + log_decay
    pair_decay = (total_decay[:, None] - ancestor_decays).masked_fill(is_padding, -torch.inf).exp()
    similarities = torch.einsum("bchd,bkhd->bckh", query_key, stored_keys[ancestors])
    weights = (similarities[..., None] * pair_decay[:, None]).to(value.dtype)
    reads = torch.einsum("bckhg,bkhgd->bchgd", weights, stored_updates[ancestors])
    reads = reads + total_decay.exp()[:, None, ..., None] * state_reads
    update = beta[..., None] * (value - reads[:, 1])
    own_similarity = (query_key[:, 0].float() * query_key[:, 1]).sum(-1)[..., None, None]
    return (reads[:, 0] + own_similarity * update).to(value.dtype), update.to(value.dtype), total_decay
