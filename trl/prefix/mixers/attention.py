"""Causal attention over a tree, with the model's own kernel.

The kernel gets a few branches at a time, with the keys and values of their prefixes gathered in front of their own.
Tensors are (1, heads, slots, head size) on the way in and (1, slots, heads, head size) on the way out, as for any
attention function in transformers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..carry import Carry
from ..tree import Layout
from .attention_calls import Call, calls_for


Kernel = Callable[..., tuple[torch.Tensor, Any]]
# Given a layer's window: for each slot, how many later ones it sees, if any does.
Ahead = Callable[[int | None], np.ndarray | None]

# Gathered keys, as a multiple of the tree's own, that exist at one time.
_MOST_COPIES = 4


def is_supported(implementation: str) -> bool:
    return implementation in ("sdpa", "eager") or "flash" in implementation


def gather(tokens: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """`tokens[slots]`, with a backward pass that is repeatable on a GPU, where indexing sums copies in any order."""
    return F.embedding(slots, tokens.flatten(1)).unflatten(1, tokens.shape[1:])


def _as_batch(tokens: torch.Tensor) -> torch.Tensor:
    return tokens.transpose(0, 1)[None]


@contextmanager
def without_cudnn() -> Iterator[None]:
    # cuDNN builds and keeps a graph for each input shape, and these shapes rarely repeat.
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _lacks_fused_grouped_heads(device: torch.device, dtype: torch.dtype) -> bool:
    """On CUDA only the flash kernel takes grouped heads, and SDPA would resort to the quadratic one."""
    return device.type == "cuda" and (dtype == torch.float32 or torch.cuda.get_device_capability(device)[0] < 8)


class _Round:
    """Calls whose inputs are gathered together. Its indices are copied to the device once, for all layers."""

    def __init__(
        self, calls: list[Call], layout: Layout, implementation: str, device: torch.device, ahead: Ahead
    ) -> None:
        self.calls, self.implementation, self.ahead = calls, implementation, cache(ahead)
        queries, keys = (np.concatenate(slots) for slots in zip(*((c.queries, c.keys) for c in calls), strict=True))
        self.query_sizes, self.key_sizes = [len(c.queries) for c in calls], [len(c.keys) for c in calls]
        self.queries, self.keys = torch.from_numpy(queries).to(device), torch.from_numpy(keys).to(device)
        if "flash" in implementation:
            self.lengths: dict[str, Any] = {}
            for side, sizes in {"q": self.query_sizes, "k": self.key_sizes}.items():
                offsets = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device)
                self.lengths |= {f"cu_seq_lens_{side}": offsets, f"max_length_{side}": max(sizes)}
        else:
            places = np.stack([layout.positions, *layout.ancestry()])[:, keys]
            self.places = torch.from_numpy(places).to(device).split(self.key_sizes, dim=1)
            self._masks: dict[Any, torch.Tensor] = {}

    def _mask(self, index: int, window: int | None, dtype: torch.dtype) -> torch.Tensor | None:
        """Additive, (1, 1, queries, keys). A call's queries are its last keys."""
        call, ahead = self.calls[index], self.ahead(window)
        is_causal = call.is_square and ahead is None and (window is None or len(call.keys) <= window)
        if is_causal and self.implementation == "sdpa":
            return None
        if (index, window, dtype) not in self._masks:
            position, rank, after = self.places[index]
            own_position, own_rank = position[-len(call.queries) :, None], rank[-len(call.queries) :, None]
            last_seen = own_rank
            if ahead is not None:
                last_seen = own_rank + torch.from_numpy(ahead[call.keys[-len(call.queries) :], None]).to(rank.device)
            hidden = (last_seen < rank) | (own_rank >= after)
            if window is not None:
                hidden |= position <= own_position - window
            with torch.no_grad():
                mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._masks[index, window, dtype] = mask[None, None]
        return self._masks[index, window, dtype]

    def attend(
        self, kernel: Kernel, options: dict[str, Any], query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        """(slots, heads, head size) -> (this round's slots, heads, head size)"""
        query, key, value = gather(query, self.queries), gather(key, self.keys), gather(value, self.keys)
        if "flash" in self.implementation:  # its causal mask aligns a sequence's queries with its last keys
            return kernel(*map(_as_batch, (query, key, value)), None, **options, **self.lengths)[0][0]

        device = query.device
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else query.dtype
        parts = zip(query.split(self.query_sizes), key.split(self.key_sizes), value.split(self.key_sizes), strict=True)
        outputs = []
        with without_cudnn():
            for index, (queries, *states) in enumerate(parts):
                mask = self._mask(index, options.get("sliding_window"), dtype)
                if mask is None and _lacks_fused_grouped_heads(device, dtype):
                    states = [each.repeat_interleave(queries.size(1) // each.size(1), dim=1) for each in states]
                output, _ = kernel(*map(_as_batch, (queries, *states)), mask, **options)
                outputs.append(output[0, -self.calls[index].owned :])
        return torch.cat(outputs)


class TreeAttention:
    """
    The attention of one pass, through all of a model's layers.

    Args:
        carry (`Carry`):
            The pass's nodes, and the keys and values that it shares with other passes.
        implementation (`str`):
            Name of the model's attention function.
        is_checkpointed (`bool`):
            Whether the layers keep nothing for the backward pass anyway.
    """

    def __init__(self, carry: Carry, implementation: str, is_checkpointed: bool) -> None:
        self.carry, self.implementation, self.is_checkpointed = carry, implementation, is_checkpointed
        self.ahead: Ahead = lambda window: None
        self._rounds: dict[torch.device, list[_Round]] = {}  # `device_map` spreads layers over devices

    def _rounds_on(self, device: torch.device) -> list[_Round]:
        if device not in self._rounds:
            layout, room = self.carry.layout, 0
            rounds: list[list[Call]] = []
            for call in calls_for(layout, device, has_masks="flash" not in self.implementation):
                if len(call.keys) > room:
                    rounds.append([])
                    room = _MOST_COPIES * len(layout.positions)
                rounds[-1].append(call)
                room -= len(call.keys)
            self._rounds[device] = [_Round(calls, layout, self.implementation, device, self.ahead) for calls in rounds]
        return self._rounds[device]

    def attend(
        self,
        module: nn.Module,
        kernel: Kernel,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        options: dict[str, Any],
    ) -> torch.Tensor:
        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        key, value = self.carry.join((module, "keys"), key), self.carry.join((module, "values"), value)
        rounds = self._rounds_on(query.device)
        # Copies of a prefix are gathered again in the backward pass, not kept. Checkpointed layers keep them only
        # briefly, so there that is worth its cost only if they would pile up.
        has_copies = sum(len(each.keys) for each in rounds) > len(key)
        gathers_again = self.carry.has_gradient and (len(rounds) > 1 if self.is_checkpointed else has_copies)
        run = partial(checkpoint, use_reentrant=False, preserve_rng_state=False) if gathers_again else _call
        outputs = [run(partial(each.attend, kernel, options), query, key, value) for each in rounds]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None]


def _call(function: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
    return function(*tensors)
