"""Where the keys and values live while a batch is decoded, and the attention that reads them.

Rows sit in a grid with a line of seats for each prompt. A line's queries read the prompt's one copy together, and each
seat has its own preallocated room for generated tokens. A seat stays empty when its row ends, until enough of them are
empty to be worth moving the others.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from ..prefix.model import Mixer


# A limit of thousands of tokens is rarely reached by many rows, so room starts here and doubles.
_FIRST_ROOM = 256
_SHRINK_BELOW = 0.75


class _Grid:
    def __init__(self, prompt_of_row: dict[int, int]) -> None:
        rows_by_prompt = defaultdict(list)
        for row, prompt in prompt_of_row.items():
            rows_by_prompt[prompt].append(row)
        self.width = max(map(len, rows_by_prompt.values()))
        if self.width * len(rows_by_prompt) > 2 * len(prompt_of_row):  # a lone large group takes several lines
            self.width = math.ceil(len(prompt_of_row) / len(rows_by_prompt))
        self.prompts: list[int] = []  # of each line
        self.seats: dict[int, int] = {}  # of each row
        for prompt, rows in rows_by_prompt.items():
            self.seats |= {row: len(self.prompts) * self.width + place for place, row in enumerate(rows)}
            self.prompts += [prompt] * math.ceil(len(rows) / self.width)
        self.size = len(self.prompts) * self.width

    def by_seat(self, value_of_row: dict[int, int]) -> list[int]:
        """An empty seat gets 0, so that it mirrors another and its numbers stay finite."""
        values = [0] * self.size
        for row, value in value_of_row.items():
            values[self.seats[row]] = value
        return values


@dataclass
class _Layer:
    prompt: list[torch.Tensor]  # keys and values, (heads, lines, prompt length, head size), left-padded
    generated: list[torch.Tensor]  # keys and values, (heads, seats, room, head size)


class GroupedCache:
    """
    Keeps the keys and values of a prefill over a tree, then serves one token for each row at a time.

    Args:
        prefill (`Mixer`):
            Attention over the tree of the distinct prompts.
        slots (`list[np.ndarray]`):
            Where each prompt's tokens are in that tree.
        prompt_of_row (`dict[int, int]`):
            For each row of the batch, its prompt's place in `slots`.
        max_new_tokens (`int`):
            Most tokens that a row can get.
    """

    def __init__(
        self, prefill: Mixer, slots: list[np.ndarray], prompt_of_row: dict[int, int], max_new_tokens: int
    ) -> None:
        self.prefill = prefill
        self.prompt_of_row, self.max_new_tokens = prompt_of_row, max_new_tokens
        self.grid = _Grid(prompt_of_row)
        self.layers: dict[nn.Module, _Layer] = {}
        self.length, self.room = 0, min(_FIRST_ROOM, max_new_tokens)
        self._slots = pad_sequence(
            list(map(torch.from_numpy, slots)), batch_first=True, padding_value=-1, padding_side="left"
        )
        self.keep(list(prompt_of_row))

    def attend(
        self,
        module: nn.Module,
        kernel: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        options: dict[str, Any],
    ) -> torch.Tensor:
        if self.length == 0:
            self._keep_prompts(module, key, value)
            return self.prefill.attend(module, kernel, query, key, value, options)
        if not torch.is_autocast_enabled(query.device.type):
            return self._decode(module, query, key, value, options)
        with torch.autocast(query.device.type, enabled=False):
            return self._decode(module, query, key, value, options)

    def _keep_prompts(self, module: nn.Module, key: torch.Tensor, value: torch.Tensor) -> None:
        slots = self._slots[self.grid.prompts].to(key.device)
        # A CPU multiplies small matrices fastest in float32.
        dtype = torch.float32 if key.is_cpu else value.dtype
        prompt = [states[0][:, slots].to(dtype, memory_format=torch.contiguous_format) for states in (key, value)]
        generated = [each.new_empty(len(each), self.grid.size, self.room, each.size(-1)) for each in prompt]
        self.layers[module] = _Layer(prompt, generated)

    def keep(self, rows: list[int]) -> None:
        """From now on the model gets these rows, in this order."""
        self.rows = rows
        self._indices: dict[tuple[torch.device, int], tuple[Any, Any, torch.Tensor]] = {}

    def advance(self) -> None:
        """Make room for the next token. Call before each forward pass."""
        is_full = self.length == self.room
        if is_full or len(self.rows) <= _SHRINK_BELOW * self.grid.size:
            grid = _Grid({row: self.prompt_of_row[row] for row in self.rows})
            if is_full or grid.size <= _SHRINK_BELOW * self.grid.size:
                self._move(grid, min(2 * self.room, self.max_new_tokens) if is_full else self.room)
        self.length += 1

    def _move(self, grid: _Grid, room: int) -> None:
        lines = [self.grid.prompts.index(prompt) for prompt in grid.prompts]
        seats = grid.by_seat({row: self.grid.seats[row] for row in self.rows})
        indices = {}
        for layer in self.layers.values():
            device = layer.prompt[0].device
            if device not in indices:
                indices[device] = torch.tensor(lines, device=device), torch.tensor(seats, device=device)
            if grid.prompts != self.grid.prompts:
                layer.prompt = [states.index_select(1, indices[device][0]) for states in layer.prompt]
            for part, old in enumerate(layer.generated):
                layer.generated[part] = new = old.new_empty(len(old), grid.size, room, old.size(-1))
                new[:, :, : self.length] = old[:, indices[device][1], : self.length]
        self.grid, self.room = grid, room
        self.keep(self.rows)

    def _indices_on(self, device: torch.device, heads: int) -> tuple[Any, Any, torch.Tensor]:
        """Each seat's row and each row's seat, or `None` where they are the same, and the prompts' additive mask."""
        if (device, heads) not in self._indices:
            seats = [self.grid.seats[row] for row in self.rows]
            sources = self.grid.by_seat({row: place for place, row in enumerate(self.rows)})
            is_moved = seats != list(range(self.grid.size))
            mask = torch.where(self._slots[self.grid.prompts] < 0, -math.inf, 0.0).repeat(heads, 1)[:, None]
            moves = [torch.tensor(index, device=device) if is_moved else None for index in (sources, seats)]
            self._indices[device, heads] = (moves[0], moves[1], mask.to(device, torch.float32))
        return self._indices[device, heads]

    def _decode(
        self, module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: dict[str, Any]
    ) -> torch.Tensor:
        """(rows, heads, 1, head size) -> (rows, 1, heads, head size), with the options of an attention function."""
        layer, heads, dtype = self.layers[module], key.size(1), value.dtype
        sources, seats, mask = self._indices_on(query.device, heads)
        if sources is not None:
            query, key, value = (states.index_select(0, sources) for states in (query, key, value))
        lines, size = heads * len(self.grid.prompts), heads * self.grid.size

        # The window ends at the new token, and prompts are aligned at their ends, so it is one slice for all rows.
        prompt_length = mask.size(2)
        hidden = max(prompt_length + self.length - (options.get("sliding_window") or math.inf), 0)
        from_prompt, from_generated = min(hidden, prompt_length), max(hidden - prompt_length, 0)
        for room, states in zip(layer.generated, (key, value), strict=True):
            room.narrow(2, self.length - 1, 1).copy_(states.transpose(0, 1))
        prompt_keys, prompt_values = (states.flatten(0, 1)[:, from_prompt:] for states in layer.prompt)
        own_keys, own_values = (room.flatten(0, 1)[:, from_generated : self.length] for room in layer.generated)

        # Query heads that share a key head count as further queries. Scores are float32, as in a fused kernel.
        query = query.reshape(self.grid.size, heads, -1, query.size(-1)).transpose(0, 1)
        scaling = options.get("scaling") or query.size(-1) ** -0.5
        query = (query.to(torch.float32, memory_format=torch.contiguous_format) * scaling).reshape(
            size, -1, query.size(-1)
        )
        shared = query.size(1)
        on_prompt = torch.bmm(query.view(lines, -1, query.size(2)), prompt_keys.float().mT)
        on_own = torch.bmm(own_keys.float(), query.mT).mT  # with so few queries, this way round is faster
        if cap := options.get("softcap"):
            on_prompt, on_own = (cap * (scores / cap).tanh() for scores in (on_prompt, on_own))
        scores = [on_prompt.add_(mask[:, :, from_prompt:]).view(size, shared, on_prompt.size(2)), on_own]
        if (sinks := options.get("s_aux")) is not None:
            scores.append(sinks.view(heads, 1, shared, 1).expand(-1, self.grid.size, -1, -1).flatten(0, 1).float())
        weights = torch.cat(scores, 2).softmax(2).to(own_values.dtype)

        on_prompt, on_own = weights.split([part.size(2) for part in scores], 2)[:2]
        output = torch.bmm(on_own, own_values).view(lines, self.grid.width * shared, -1)
        output.baddbmm_(on_prompt.view(*output.shape[:2], on_prompt.size(2)), prompt_values)
        output = output.view(heads, self.grid.size, -1).transpose(0, 1)
        output = output if seats is None else output.index_select(0, seats)
        return output.to(dtype, memory_format=torch.contiguous_format).reshape(len(self.rows), 1, heads * shared, -1)
