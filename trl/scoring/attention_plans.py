"""Causal attention over a packed row, sequence by sequence, with the model's own kernel.

A plan holds the indices that regroup the packed queries, keys and values for that kernel. It is built once for a
forward pass and serves every layer. Tensors are (1, heads, packed length, head size) on the way in and
(1, packed length, heads, head size) on the way out, as for any attention function in transformers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from .packing import Sequence


Kernel = Callable[..., tuple[torch.Tensor, Any]]

# What one more kernel call costs, in query-key pairs. Sequences share a call until their padding would cost more.
_CPU_CALL_COST = 2**12
_ACCELERATOR_CALL_COST = 2**21


def _gather(tokens: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """(tokens, heads, head size) -> (slots, heads, head size)"""
    # An embedding's backward pass is repeatable on a GPU, where `index_select` sums a stem's copies in any order.
    return F.embedding(slots, tokens.flatten(1)).unflatten(1, tokens.shape[1:])


def _gather_heads(states: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    return _gather(states[0].transpose(0, 1), slots)


class VarlenPlan:
    """One call to a flash attention kernel, whose causal mask aligns a sequence's queries with its last keys."""

    def __init__(self, sequences: list[Sequence], device: torch.device) -> None:
        query_slots = torch.cat([sequence.slots[sequence.borrowed :] for sequence in sequences])
        self.query_slots = query_slots.to(device)
        self.output_order = query_slots.argsort().to(device)
        self.key_slots = torch.cat([sequence.slots for sequence in sequences]).to(device)
        self.lengths: dict[str, Any] = {}
        for side, lengths in {"q": [s.owned for s in sequences], "k": [len(s.slots) for s in sequences]}.items():
            offsets = [0, *accumulate(lengths)]
            self.lengths[f"cu_seq_lens_{side}"] = torch.tensor(offsets, dtype=torch.int32, device=device)
            self.lengths[f"max_length_{side}"] = max(lengths)

    def attend(
        self, kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **kwargs: Any
    ) -> torch.Tensor:
        regrouped = (
            _gather_heads(states, slots).transpose(0, 1)[None]
            for states, slots in ((query, self.query_slots), (key, self.key_slots), (value, self.key_slots))
        )
        output, _ = kernel(*regrouped, None, **kwargs, **self.lengths)
        return _gather(output[0], self.output_order)[None]


def _skipped_queries(sequence: Sequence) -> int:
    # Behind a short stem, redoing the stem's queries is cheaper than a mask: causal kernels skip half of a square.
    return sequence.borrowed if sequence.borrowed > sequence.owned else 0


def _query_count(sequence: Sequence) -> int:
    return len(sequence.slots) - _skipped_queries(sequence)


class _Block:
    """Sequences of similar size, right-padded to go through one kernel call."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self.sequences = sequences
        self.key_slots = pad_sequence([s.slots for s in sequences], batch_first=True)
        self.query_slots = pad_sequence([s.slots[_skipped_queries(s) :] for s in sequences], batch_first=True)
        self.is_square = not any(map(_skipped_queries, sequences))
        self._masks: dict[tuple[int | None, torch.dtype], torch.Tensor] = {}

    def mask(self, window: int | None, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """An additive mask, (sequences, 1, queries, keys)."""
        if (window, dtype) not in self._masks:
            bounds = torch.tensor([(_skipped_queries(s), len(s.slots) - 1) for s in self.sequences], device=device)
            first, last = bounds[:, :1], bounds[:, 1:]
            # Padding repeats the last query, because a query that sees no key gives NaN.
            queries = (first + torch.arange(self.query_slots.size(1), device=device)).minimum(last)[:, None, :, None]
            keys = torch.arange(self.key_slots.size(1), device=device)
            hidden = keys > queries
            if window is not None:
                hidden |= keys <= queries - window
            self._masks[window, dtype] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self._masks[window, dtype]


def _split_into_blocks(sequences: list[Sequence], call_cost: int) -> Iterator[_Block]:
    for is_square in (True, False):
        alike = [sequence for sequence in sequences if (_skipped_queries(sequence) == 0) == is_square]
        block: list[Sequence] = []
        most_queries = most_keys = pairs = 0
        for sequence in sorted(alike, key=lambda s: (len(s.slots), _query_count(s)), reverse=True):
            queries, keys = _query_count(sequence), len(sequence.slots)
            padding = (len(block) + 1) * max(most_queries, queries) * most_keys - pairs - queries * keys
            if padding > call_cost:
                yield _Block(block)
                block, most_queries, most_keys, pairs = [], 0, 0, 0
            block.append(sequence)
            most_queries, most_keys, pairs = max(most_queries, queries), max(most_keys, keys), pairs + queries * keys
        if block:
            yield _Block(block)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    # cuDNN builds and keeps a graph for each input shape, and these shapes rarely repeat.
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


class BlockPlan:
    """A few calls to SDPA or eager attention, which need rectangular batches."""

    def __init__(self, sequences: list[Sequence], device: torch.device, kernel_is_causal: bool) -> None:
        self.kernel_is_causal = kernel_is_causal
        call_cost = _CPU_CALL_COST if device.type == "cpu" else _ACCELERATOR_CALL_COST
        self.blocks = list(_split_into_blocks(sequences, call_cost))
        self.query_slots = torch.cat([block.query_slots.flatten() for block in self.blocks]).to(device)
        self.key_slots = torch.cat([block.key_slots.flatten() for block in self.blocks]).to(device)

        output_order = torch.empty(sum(sequence.owned for sequence in sequences), dtype=torch.long)
        offset = 0
        for block in self.blocks:
            for sequence in block.sequences:
                end = offset + _query_count(sequence)
                output_order[sequence.slots[sequence.borrowed :]] = torch.arange(end - sequence.owned, end)
                offset += block.query_slots.size(1)
        self.output_order = output_order.to(device)

    def attend(
        self, kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **kwargs: Any
    ) -> torch.Tensor:
        device = query.device
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else query.dtype
        query_sizes = [block.query_slots.numel() for block in self.blocks]
        key_sizes = [block.key_slots.numel() for block in self.blocks]
        queries = _gather_heads(query, self.query_slots).split(query_sizes)
        keys = _gather_heads(key, self.key_slots).split(key_sizes)
        values = _gather_heads(value, self.key_slots).split(key_sizes)

        window = kwargs.get("sliding_window")
        outputs = []
        with _without_cudnn():
            for block, *states in zip(self.blocks, queries, keys, values, strict=True):
                rows, length = block.key_slots.shape
                is_causal = block.is_square and (window is None or length <= window)
                mask = None if is_causal and self.kernel_is_causal else block.mask(window, dtype, device)
                output, _ = kernel(*(s.unflatten(0, (rows, -1)).transpose(1, 2) for s in states), mask, **kwargs)
                outputs.append(output.flatten(0, 1))
        return _gather(torch.cat(outputs), self.output_order)[None]
