"""Attention over one source of keys. Tensors are [tokens, heads, head size]."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from spurious.models.local import onednn
from spurious.models.local.tree.compilation import compile_when_enabled
from spurious.models.local.tree.layout import IntArray

MASKED_SCORE = -1e30  # finite, so that a query with no visible key gets weight 0 and not NaN
_UNLIMITED_WINDOW = 2**30
_CPU_CHUNK_ROWS = 384  # queries of one key head at a time, so that their scores stay in the processor's cache
_ACCELERATOR_CHUNK_SCORES = 2**26


class PartialAttention(NamedTuple):
    output: Tensor
    log_sum_exp: Tensor  # [tokens, heads], of the scores, in float32


@dataclass(frozen=True)
class AttentionSpan:
    """The keys that a layer's queries see: all earlier ones, a sliding window, or those in the query's chunk."""

    window: int = _UNLIMITED_WINDOW
    is_chunked: bool = False

    def get_lookback(self, positions: Any) -> Any:
        """Return the largest visible distance, for an integer or a tensor of query positions."""
        return positions % self.window if self.is_chunked else 0 * positions + self.window - 1

    def get_start(self, positions: Any) -> Any:
        """Return the first visible position, which may be negative."""
        return positions - self.get_lookback(positions)


@dataclass(frozen=True)
class ScoreOptions:
    scale: float
    softcap: float | None
    span: AttentionSpan


def can_use_flash(query: Tensor, value: Tensor, options: ScoreOptions) -> bool:
    head_size = query.shape[-1]
    is_supported = head_size == value.shape[-1] and head_size <= 256 and head_size % 8 == 0 and not options.softcap
    is_half_on_cuda = query.is_cuda and query.itemsize == 2 and torch.cuda.get_device_capability(query.device) >= (8, 0)
    return is_supported and is_half_on_cuda and not torch.is_grad_enabled()


def attend_with_flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: tuple[Tensor, Tensor],
    max_lengths: tuple[int, int],
    scale: float,
    window_size: tuple[int, int],
) -> PartialAttention:
    """Attend for all sequences in one kernel. `offsets` and `max_lengths` describe the queries and the keys."""
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        output, log_sum_exp = varlen_attn(
            *(query, key, value, *offsets, *max_lengths),
            return_aux=AuxRequest(lse=True),
            scale=scale,
            window_size=window_size,
            enable_gqa=True,
        )
    return PartialAttention(output, log_sum_exp.T)


def attend_in_chunks(
    query: Tensor, key: Tensor, value: Tensor, positions: IntArray, device_positions: Tensor, options: ScoreOptions
) -> PartialAttention:
    """Attend from queries at `positions` to one prefix, in memory that is linear in the prefix's length."""
    key_count, key_head_count = key.shape[:2]
    group_size = query.shape[1] // key_head_count
    use_onednn = onednn.can_compute(query, key, value)
    key, value = (tensor.transpose(0, 1).contiguous() for tensor in (key, value))
    query = (query * options.scale).unflatten(1, (key_head_count, group_size)).transpose(0, 1)
    chunk_size = max(64, _CPU_CHUNK_ROWS // group_size)
    if not query.is_cpu:
        chunk_size = max(64, _ACCELERATOR_CHUNK_SCORES // (key_head_count * group_size * key_count))
    chunks = []
    # Last chunk first, so that each chunk's scores fit in the memory that the previous one freed.
    for first in reversed(range(0, len(positions), chunk_size)):
        rows = slice(first, first + chunk_size)
        min_position, max_position = int(positions[rows].min()), int(positions[rows].max())
        stop = min(key_count, max_position + 1)
        start = min(max(0, options.span.get_start(min_position)), stop - 1)
        # Only keys at the edges are hidden from some queries.
        edges = ((start, min(stop, options.span.get_start(max_position))), (max(start, min_position + 1), stop))
        biases = [
            (slice(low - start, high - start), _build_bias(device_positions[rows], low, high, options.span))
            for low, high in edges
            if low < high
        ]
        inputs = (query[:, rows], key[:, start:stop], value[:, start:stop])
        if use_onednn:
            heads = [_attend_dense(*head, biases, options.softcap) for head in zip(*inputs, strict=True)]
            chunks.append([torch.stack(tensors, dim=1) for tensors in zip(*heads, strict=True)])
        else:
            chunks.append([tensor.transpose(0, 1) for tensor in _attend_dense(*inputs, biases, options.softcap)])
    return PartialAttention(*(torch.cat(tensors[::-1]).flatten(1, 2) for tensors in zip(*chunks, strict=True)))


def apply_softcap(scores: Tensor, softcap: float | None) -> Tensor:
    if not softcap:
        return scores
    return (scores / softcap).tanh() * softcap if scores.requires_grad else scores.div_(softcap).tanh_().mul_(softcap)


def _build_bias(positions: Tensor, start: int, stop: int, span: AttentionSpan) -> Tensor:
    positions = positions[:, None, None]
    key_positions = torch.arange(start, stop, device=positions.device)
    return torch.where((key_positions > positions) | (key_positions < span.get_start(positions)), MASKED_SCORE, 0.0)


def _attend_dense(
    query: Tensor, key: Tensor, value: Tensor, biases: list[tuple[slice, Tensor]], softcap: float | None
) -> tuple[Tensor, Tensor]:
    """`query` is [key heads, tokens, group, head size], or one key head's part, which goes through oneDNN."""
    multiply = onednn.apply_linear if key.ndim == 2 else _multiply_transposed
    scores = multiply(query.flatten(-3, -2).contiguous(), key).float().unflatten(-2, query.shape[-3:-1])
    scores = apply_softcap(scores, softcap)
    for columns, bias in biases:
        scores[..., columns] += bias
    weights, log_sum_exp = _normalize_scores(scores, value.dtype)
    return multiply(weights.flatten(-3, -2), value.mT).unflatten(-2, query.shape[-3:-1]), log_sum_exp


def _multiply_transposed(left: Tensor, right: Tensor) -> Tensor:
    return left @ right.mT


@compile_when_enabled
def _normalize_scores(scores: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The largest score and the largest weight give the log-sum-exp, with no second exponentiation."""
    max_scores = scores.amax(-1)
    weights = torch.softmax(scores, -1, out=scores) if onednn.can_compute(scores) else scores.softmax(-1)
    return weights.to(dtype), max_scores - weights.amax(-1).log()
