"""Recurrent layers over a tree: the gated delta rule, Mamba and short convolutions.

All that such a layer knows of a prefix is what it leaves in transformers' cache. So the layer runs once for a prefix,
and once for the branches that start from copies of that state.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ..carry import Carry
from ..tree import Layout, Node
from .attention import gather


State = dict[tuple[str, int], torch.Tensor]  # by kind and index, each (rows, ...)

# Given one token and a state, a layer takes its decoding kernels, which have no backward pass.
FEWEST_TOKENS = 2
# Kernels pad each row to chunks of about this many tokens.
CHUNK = 64
# What one more call of a layer costs, in tokens.
_CPU_CALL_COST = 48
_ACCELERATOR_CALL_COST = 512


@cache
def _cache_argument(forward: Callable[..., Any]) -> str:
    parameters = inspect.signature(forward).parameters
    return next((name for name in ("cache", "cache_params", "past_key_values") if name in parameters), "")


def cache_argument(module: nn.Module) -> str:
    """Its name, which differs between releases of transformers, or nothing if `module` takes no cache."""
    return _cache_argument(type(module).forward)


def recurrent_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The innermost modules that take a cache and have a convolution, as every recurrent layer does."""
    if inner := [layer for child in module.children() for layer in recurrent_layers(child)]:
        yield from inner
    elif "layer_idx" in vars(module) and cache_argument(module):
        if any(isinstance(each, nn.Conv1d) for each in module.modules()):
            yield module


@cache
def _layer_class() -> type:
    from transformers.cache_utils import LinearAttentionLayer  # newer than the oldest transformers that TRL takes

    base: Any = LinearAttentionLayer  # its signatures differ between releases

    class Layer(base):
        """Assigns where transformers' own layer copies in place, which would cut the gradient."""

        def __init__(self, state: State) -> None:
            super().__init__()
            self.state, self.record_past = dict(state), False
            by_kind: dict[str, dict[int, Any]] = defaultdict(lambda: defaultdict(lambda: None))
            for (kind, index), tensor in state.items():
                by_kind[kind][index] = tensor
            self.conv_states, self.recurrent_states = by_kind["conv"], by_kind["recurrent"]
            self.has_previous_state = defaultdict(lambda: bool(state), {0: bool(state)})

        def update_conv_state(self, inputs: Any, state_idx: int = 0, conv_kernel_size: Any = None, **_: Any) -> Any:
            before = self.conv_states[state_idx]
            inputs = inputs if before is None else torch.cat([before, inputs], -1)
            width = conv_kernel_size or inputs.size(-1)
            self.state["conv", state_idx] = F.pad(inputs, (width - inputs.size(-1), 0))
            return inputs

        def update_recurrent_state(self, state: Any, state_idx: int = 0, **_: Any) -> Any:
            self.state["recurrent", state_idx] = state
            return state

    return Layer


@dataclass(frozen=True)
class _Run:
    """Nodes that go through the layer in one piece."""

    origin: Node | None  # whose state it starts from
    nodes: list[Node]

    def __len__(self) -> int:
        return sum(map(len, self.nodes))


def _runs(layout: Layout, forks: Collection[Node], call_cost: int) -> tuple[list[_Run], list[_Run]]:
    """Those that end in a state, parents first, and the leaves. A short prefix is cheaper to repeat than to fork."""
    children: dict[Node | None, int] = defaultdict(int)
    leaves_under: dict[Node | None, int] = defaultdict(int)
    for node in reversed(layout.computed):
        children[node.parent] += 1
        leaves_under[node.parent] += leaves_under[node] or 1
    so_far: dict[Node | None, _Run] = {node: _Run(node, []) for node in layout.carried}
    stems, leaves = [], []
    for node in layout.computed:
        before = so_far.get(node.parent, _Run(None, []))
        so_far[node] = run = _Run(before.origin, [*before.nodes, node])
        pays = children[node] > 1 and len(run) >= FEWEST_TOKENS and len(run) * (leaves_under[node] - 1) > call_cost
        if pays or node in forks:
            stems.append(run)
            so_far[node] = _Run(node, [])
        elif not children[node]:
            leaves.append(run)
    return stems, leaves


def _batches(leaves: list[_Run], call_cost: int) -> Iterator[list[_Run]]:
    """Leaves are padded on the right, which changes only their last state. Much padding costs more than a call."""
    batch: list[_Run] = []
    padding = 0
    for run in sorted(leaves, key=lambda run: (run.origin is None, -len(run))):
        padding += len(batch[0]) - len(run) if batch else 0
        is_wasteful = bool(batch) and padding > max(call_cost, len(batch) * len(batch[0]) // 4)
        if is_wasteful or (batch and (run.origin is None) != (batch[0].origin is None)):
            yield batch
            batch, padding = [], 0
        batch.append(run)
    if batch:
        yield batch


class _Plan:
    """The calls of a layer. Their indices are copied to the device once, for all layers."""

    def __init__(self, carry: Carry, device: torch.device) -> None:
        layout, call_cost = carry.layout, _CPU_CALL_COST if device.type == "cpu" else _ACCELERATOR_CALL_COST
        stems, leaves = _runs(layout, carry.lasting, call_cost)
        self.stems, self.calls = len(stems), [[run] for run in stems] + list(_batches(leaves, call_cost))
        self.shapes = [
            (len(runs), len(runs[0]) if index < self.stems else max(len(runs[0]), FEWEST_TOKENS))
            for index, runs in enumerate(self.calls)
        ]
        inputs: list[np.ndarray] = []
        outputs, place = np.zeros(layout.length, dtype=np.int64), 0
        for runs, (_, width) in zip(self.calls, self.shapes, strict=True):
            for run in runs:
                slots = layout.slots(run.nodes)
                inputs.append(np.pad(slots, (0, width - len(slots)), mode="edge"))
                outputs[slots] = np.arange(place, place + len(slots))
                place += width
        self.inputs, self.outputs = (torch.from_numpy(each).to(device) for each in (np.concatenate(inputs), outputs))


class TreeRecurrence:
    """
    The recurrent layers of one pass.

    Args:
        carry (`Carry`):
            The pass's nodes, and the states that it shares with other passes.
    """

    def __init__(self, carry: Carry) -> None:
        self.carry = carry
        self._plans: dict[torch.device, _Plan] = {}  # `device_map` spreads layers over devices

    def calls(self, layer: Any, hidden: torch.Tensor) -> Generator[tuple[torch.Tensor, Any], torch.Tensor, Any]:
        """Yields inputs and a cache for each call, is sent its output, and returns the tree's, (1, slots, size)."""
        from transformers import Cache

        if hidden.device not in self._plans:
            self._plans[hidden.device] = _Plan(self.carry, hidden.device)
        plan, outputs = self._plans[hidden.device], []
        states = {node: self.carry.read(node, layer) for node in self.carry.layout.carried}
        parts = gather(hidden[0], plan.inputs).split([rows * width for rows, width in plan.shapes])
        for index, (runs, inputs, shape) in enumerate(zip(plan.calls, parts, plan.shapes, strict=True)):
            origins = [states[run.origin] for run in runs if run.origin is not None]
            start = {name: torch.cat([each[name] for each in origins]) for name in (origins[0] if origins else ())}
            own = _layer_class()(start)
            output = yield inputs.unflatten(0, shape), Cache(layers=[own] * (layer.layer_idx + 1))
            if index < plan.stems:
                states[node := runs[0].nodes[-1]] = own.state
                output = self.carry.pass_on(node, layer, own.state, output)
            outputs.append(output.flatten(0, 1))
        return gather(torch.cat(outputs), plan.outputs.to(outputs[0].device))[None]
