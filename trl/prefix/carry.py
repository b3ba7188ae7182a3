"""Carries what a prefix left in each layer from one pass to later ones, and their gradients back to it.

The pass that first computes a node keeps its states, detached. Later passes read them, and their gradients add up
there. The last pass computes the node again, and adds that sum in its own backward pass.
"""

from collections.abc import Collection, Hashable
from typing import Any

import torch

from .tree import Layout, Node


Name = tuple[Hashable, Hashable]  # a layer, and which of its states
States = dict[Node, dict[Name, torch.Tensor]]


class _AddGradient(torch.autograd.Function):
    """A term of the loss would not do: a loss scaler has scaled the sum already, and would scale it again."""

    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, sums: list[tuple[slice, torch.Tensor]]) -> torch.Tensor:
        ctx.sums = sums
        return states.view_as(states)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        gradient = gradient.clone()
        for span, total in ctx.sums:
            gradient[span] += total
        return gradient, None


class _AddGradientBeside(torch.autograd.Function):
    """For a state that nothing in this pass may use. The backward pass reaches it through the layer's output."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, state: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        ctx.total = total
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        return gradient, ctx.total, None


class Carry:
    """
    One pass's use of the states that outlive it.

    Args:
        states (`dict`):
            What earlier passes have kept, by node and then by name. This pass adds to it, and takes from it.
        layout (`Layout`):
            Nodes of this pass.
        kept (`Collection[Node]`):
            Computed nodes that a later pass will read.
    """

    def __init__(self, states: States, layout: Layout, kept: Collection[Node]) -> None:
        self.layout, self.has_gradient = layout, torch.is_grad_enabled()
        self._read = {node: states[node] for node in layout.carried}
        self._owed = {
            node: {name: state.grad for name, state in states.pop(node).items() if state.grad is not None}
            for node in layout.computed
            if node in states
        }
        self._kept = {node: states.setdefault(node, {}) for node in kept}
        self.lasting = self._kept.keys() | self._owed.keys()  # the computed nodes that other passes read

    def join(self, name: Name, states: torch.Tensor, spans: dict[Node, slice] | None = None) -> torch.Tensor:
        """
        The computed nodes' `states`, followed by the carried nodes'. Activation checkpointing may call it twice.

        `spans` says which part of the first dimension belongs to each node, if that is not its slots.
        """
        spans = spans or self.layout.spans
        for node in self._kept:
            self._keep(node, name, states[spans[node]])
        if sums := [(spans[node], owed[name]) for node, owed in self._owed.items() if name in owed]:
            states = _AddGradient.apply(states, sums)
        return torch.cat([states, *(read[name] for read in self._read.values())]) if self._read else states

    def read(self, node: Node, layer: Hashable) -> dict[Any, torch.Tensor]:
        """The state that a recurrent layer had after a carried node."""
        return {name[1]: state for name, state in self._read[node].items() if name[0] is layer}

    def pass_on(self, node: Node, layer: Hashable, state: dict[Any, torch.Tensor], output: torch.Tensor) -> Any:
        """Share a recurrent layer's state after a computed node. Go on with what this returns in place of `output`."""
        for name, tensor in state.items():
            if node in self._kept:
                self._keep(node, (layer, name), tensor)
            if (total := self._owed.get(node, {}).get((layer, name))) is not None:
                output = _AddGradientBeside.apply(output, tensor, total)
        return output

    def _keep(self, node: Node, name: Name, state: torch.Tensor) -> None:
        # Reentrant checkpointing first runs without a graph, so `state` cannot tell then.
        needs_gradient = state.requires_grad or (self.has_gradient and not torch.is_grad_enabled())
        if name not in self._kept[node]:
            self._kept[node][name] = state.detach().clone().requires_grad_(needs_gradient)
