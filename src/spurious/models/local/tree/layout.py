"""The index arrays that describe one packed forward pass. Its tokens are the uncached prefixes, then the new nodes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from spurious.models.local.decoder import Tokens

IntArray = NDArray[np.int64]
Array = Any  # a NumPy array, or a tensor after `copy_to`

_PADDING = -1


@dataclass(frozen=True)
class Blocks:
    """Groups of new nodes, each with all of its ancestors, so that each is a small dense problem."""

    query_nodes: Array  # [blocks, queries]: indices among the new nodes
    key_nodes: Array  # [blocks, keys]: indices among all nodes
    query_depths: Array  # [blocks, queries]
    key_depths: Array  # [blocks, keys]
    ancestor_mask: Array  # [blocks, queries, keys]; a node is its own ancestor
    node_slots: Array  # [new nodes]: indices into the flattened `query_nodes`

    def copy_to(self, device: torch.device) -> Blocks:
        return _copy_arrays(self, device)


@dataclass(frozen=True)
class Layout:
    token_ids: Array  # [tokens]
    positions: Array  # [tokens]
    output_indices: Array  # [prompts]: the tokens whose logits are read
    prefill_count: int  # the number of prefix tokens: all of them, or 0 if they are cached
    node_start: int  # the number of nodes in earlier passes
    prefix_offsets: Array  # [prefixes + 1]: cumulative lengths
    node_offsets: Array  # [prefixes + 1]: cumulative counts of new nodes
    blocks: Blocks
    conv_carry_count: int  # the number of convolution inputs that are carried from the previous pass
    conv_taps: Array  # [kernel size, tokens]: indices into the carried inputs followed by this pass's inputs
    conv_carry: Array  # indices, as in `conv_taps`, of the inputs to carry to the next pass

    def copy_to(self, device: torch.device) -> Layout:
        return replace(_copy_arrays(self, device), blocks=self.blocks.copy_to(device))


class TokenTree:
    """A prefix tree of suffixes for each prefix. `layout` describes the pass that computes its newest nodes."""

    def __init__(
        self,
        prefixes: Sequence[Tokens],
        suffix_groups: Sequence[Sequence[Tokens]],
        *,
        needs_prefill: bool,
        min_block_size: int,
        conv_size: int,
    ) -> None:
        self._prefix_lengths = np.array([len(prefix) for prefix in prefixes])
        self._conv_size = conv_size
        self._owners = np.repeat(np.arange(len(prefixes)), [len(group) for group in suffix_groups])
        suffixes = list(chain.from_iterable(suffix_groups))
        self._lengths = np.array([len(suffix) for suffix in suffixes])
        columns = np.arange(self._lengths.max())
        is_token = columns < self._lengths[:, None]
        tokens = np.full(is_token.shape, _PADDING)
        tokens[is_token] = list(chain.from_iterable(suffixes))

        # In sorted order, a suffix shares the most tokens with the one before it.
        order = np.lexsort((*tokens.T[::-1], self._owners))
        tokens, is_token, lengths = tokens[order], is_token[order], self._lengths[order]
        matches = (tokens[1:] == tokens[:-1]) & is_token[1:] & (np.diff(self._owners) == 0)[:, None]
        shared_counts = np.append(0, matches.cumprod(axis=1).sum(axis=1))
        is_new = is_token & (columns >= shared_counts[:, None])
        paths = _number_paths(is_new, np.cumsum(is_new).reshape(is_new.shape) - 1)
        rows, depths = np.nonzero(is_new)
        self.node_count = len(rows)
        blocks = _build_blocks(paths, lengths, shared_counts, max(min_block_size, 8 * -(-len(columns) // 8)))

        # Each prompt's nodes, right-aligned, in the order of `suffix_groups`.
        shifted = columns - (len(columns) - lengths[:, None])
        aligned = np.where(shifted >= 0, np.take_along_axis(paths, shifted, axis=1), _PADDING)
        self._paths = aligned[np.argsort(order)]

        prefix_tokens = list(chain.from_iterable(prefixes)) if needs_prefill else []
        # Before the prefill, the only carried input is a row of zeros.
        carry_count = 1 if needs_prefill else len(prefixes) * (conv_size - 1)
        first_node = carry_count + len(prefix_tokens)
        parents = np.maximum(np.arange(first_node) - 1, 0)
        prefix_ends = self._get_carried_ends(np.arange(len(prefixes)))
        if needs_prefill:
            prefix_ends = np.cumsum(self._prefix_lengths)
            parents[prefix_ends - self._prefix_lengths + 1] = 0
        node_parents = np.where(depths > 0, first_node + paths[rows, depths - 1], prefix_ends[self._owners[rows]])
        self.layout = self._build_layout(
            np.append(np.array(prefix_tokens, np.int64), tokens[is_new]),
            self._owners[rows],
            depths,
            blocks,
            np.append(parents, node_parents),
            prefix_ends,
        )

    def extend(self, rows: Sequence[int], tokens: Tokens) -> None:
        """Keep the prompts at `rows`, and append one node to each."""
        prefix_count, new_nodes = len(self._prefix_lengths), np.arange(len(rows))
        carry_count = (prefix_count + len(self._paths)) * (self._conv_size - 1)
        parents = np.append(np.arange(carry_count) - 1, self._get_carried_ends(prefix_count + np.array(rows)))
        depths = self._lengths[list(rows)]
        self._owners, self._lengths = self._owners[list(rows)], depths + 1
        self._paths = np.column_stack([self._paths[list(rows)], self.node_count + new_nodes])
        self.node_count += len(rows)
        key_depths = depths[:, None] + np.arange(1 - self._paths.shape[1], 1)
        mask = self._paths[:, None] != _PADDING
        blocks = Blocks(new_nodes[:, None], self._paths.clip(0), depths[:, None], key_depths, mask, new_nodes)
        prefix_ends = self._get_carried_ends(np.arange(prefix_count))
        self.layout = self._build_layout(np.array(tokens), self._owners, depths, blocks, parents, prefix_ends)

    def _get_carried_ends(self, indices: IntArray) -> IntArray:
        """The carry holds the last `conv_size - 1` inputs of each prefix, and then those of each prompt."""
        return (indices + 1) * (self._conv_size - 1) - 1

    def _build_layout(
        self,
        token_ids: IntArray,
        node_owners: IntArray,
        depths: IntArray,
        blocks: Blocks,
        parents: IntArray,
        prefix_ends: IntArray,
    ) -> Layout:
        """`parents` and `prefix_ends` index the carried inputs followed by `token_ids`."""
        prefill_count, node_start = len(token_ids) - len(depths), self.node_count - len(depths)
        carry_count = len(parents) - len(token_ids)
        prefix_positions = map(np.arange, self._prefix_lengths if prefill_count else ())
        output_indices = prefill_count + self._paths[:, -1] - node_start
        taps = [np.arange(len(parents))]
        for _ in range(self._conv_size - 1):
            taps.insert(0, parents[taps[0]])
        all_taps = np.stack(taps)
        return Layout(
            token_ids=token_ids,
            positions=np.concatenate([*prefix_positions, self._prefix_lengths[node_owners] + depths]),
            output_indices=output_indices,
            prefill_count=prefill_count,
            node_start=node_start,
            prefix_offsets=_accumulate(self._prefix_lengths),
            node_offsets=_accumulate(np.bincount(node_owners, minlength=len(self._prefix_lengths))),
            blocks=blocks,
            conv_carry_count=carry_count,
            conv_taps=all_taps[:, carry_count:].copy(),
            conv_carry=all_taps[1:, np.append(prefix_ends, carry_count + output_indices)].T.flatten(),
        )


def _build_blocks(paths: IntArray, lengths: IntArray, shared_counts: IntArray, block_size: int) -> Blocks:
    """Fill blocks with sorted suffixes. The first suffix of a block repeats the nodes that it shares."""
    first_slots, shared_counts, slot_count = [], shared_counts.copy(), 0
    for row, (length, shared_count) in enumerate(zip(lengths.tolist(), shared_counts.tolist(), strict=True)):
        free_count = -slot_count % block_size
        if length - shared_count > free_count:
            slot_count, shared_count = slot_count + free_count, 0
            shared_counts[row] = 0
        first_slots.append(slot_count - shared_count)
        slot_count += length - shared_count
    columns = np.arange(paths.shape[1])
    is_new = (columns >= shared_counts[:, None]) & (columns < lengths[:, None])
    slot_paths = _number_paths(is_new, np.array(first_slots)[:, None] + columns)
    (rows, depths), slots = np.nonzero(is_new), slot_paths[is_new]

    nodes, slot_depths = np.zeros((2, -(-slot_count // block_size), block_size), np.int64)
    nodes.flat[slots], slot_depths.flat[slots] = paths[is_new], depths
    mask = np.tile(np.eye(block_size, dtype=bool), (len(nodes), 1))
    ancestors = np.where(columns <= depths[:, None], slot_paths[rows], slots[:, None])
    mask[slots[:, None], ancestors % block_size] = True
    node_slots = np.empty(paths.max() + 1, np.int64)
    node_slots[paths[is_new]] = slots
    return Blocks(nodes, nodes, slot_depths, slot_depths, mask.reshape(-1, block_size, block_size), node_slots)


def _number_paths(is_new: NDArray[np.bool_], numbers: IntArray) -> IntArray:
    """Give each new token its entry of `numbers`, which ascend, and each shared token that of the row above."""
    return np.maximum.accumulate(np.where(is_new, numbers, 0), axis=0)


def _accumulate(counts: IntArray) -> NDArray[np.int32]:
    return np.cumulative_sum(counts, include_initial=True, dtype=np.int32)


def _copy_arrays[T: (Blocks, Layout)](value: T, device: torch.device) -> T:
    arrays = {name: array for name, array in vars(value).items() if isinstance(array, np.ndarray)}
    tensors: dict[str, Any] = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    return replace(value, **tensors)
