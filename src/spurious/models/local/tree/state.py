"""What the layers of a packed forward pass share, and what they keep for later passes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import Module

from spurious.models.local.tree.layout import Layout


@dataclass
class TreeCache:
    """Each layer's tensors, for one batch of prefixes."""

    prefix_states: dict[Module, tuple[Tensor, ...]] = field(default_factory=dict)
    conv_inputs: dict[Module, Tensor] = field(default_factory=dict)
    node_states: dict[Module, list[Tensor]] = field(default_factory=dict)
    node_capacity: int = 0  # 0 if no step follows, so that no node is stored


class TreePass:
    def __init__(self, layout: Layout, tree_cache: TreeCache) -> None:
        self.layout, self.cache = layout, tree_cache
        self.get_device_layout: Callable[[torch.device], Layout] = cache(layout.copy_to)
        self.prefix_slices = [slice(*bounds) for bounds in pairwise(layout.prefix_offsets.tolist())]
        self.node_slices = [slice(*bounds) for bounds in pairwise(layout.node_offsets.tolist())]

    def store_nodes(self, layer: Module, *states: Tensor) -> list[Tensor]:
        """Append the new nodes' `states` to those of earlier passes, and return them all."""
        if not self.cache.node_capacity:
            return list(states)
        if layer not in self.cache.node_states:
            capacity = self.cache.node_capacity
            self.cache.node_states[layer] = [state.new_empty(capacity, *state.shape[1:]) for state in states]
        buffers = self.cache.node_states[layer]
        for buffer, state in zip(buffers, states, strict=True):
            buffer[self.layout.node_start : self.layout.node_start + len(state)] = state
        return buffers
