"""Decodes with one copy of each prompt's keys and values, for models with nothing but full attention, on a CPU.

The cache has a group of slots for each prompt. A group's queries read the prompt together, and each slot has its own
preallocated capacity for generated tokens. A slot stays empty when its row ends, until enough are to be worth a move.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from ..prefix.carry import Carry, States
from ..prefix.model import PrefixModel
from ..prefix.tree import Layout, Node, Tree
from .decoder import Prompts
from .own_cache import new_cache


# A limit of thousands of tokens is rarely reached by many rows, so capacity grows by this much at a time.
_CAPACITY_STEP = 128
_SHRINK_BELOW = 0.75
_PARTS = ("keys", "values")
# With any of these, transformers' cache is smaller than all of a layer's keys, or its attention is not a plain one.
_NOT_PLAIN = ("kv_lora_rank", "num_kv_shared_layers", "attn_logit_softcapping", "sliding_window", "attention_sinks")


def has_plain_attention(model: Any) -> bool:
    declared = model.config.get_text_config().to_dict()
    layers = {type(layer).__name__ for layer in new_cache(model).layers}
    has_sinks = any(name.endswith("sinks") for name, _ in model.named_parameters())
    return layers == {"DynamicLayer"} and not has_sinks and not any(map(declared.get, _NOT_PLAIN))


class _Groups:
    def __init__(self, prompt_of_row: dict[int, int]) -> None:
        rows_by_prompt = defaultdict(list)
        for row, prompt in prompt_of_row.items():
            rows_by_prompt[prompt].append(row)
        self.width = max(map(len, rows_by_prompt.values()))
        if self.width * len(rows_by_prompt) > 2 * len(prompt_of_row):  # a lone large group is cut into several
            self.width = math.ceil(len(prompt_of_row) / len(rows_by_prompt))
        self.prompts: list[int] = []  # of each group
        self.slots: dict[int, int] = {}  # of each row
        for prompt, rows in rows_by_prompt.items():
            self.slots |= {row: len(self.prompts) * self.width + place for place, row in enumerate(rows)}
            self.prompts += [prompt] * math.ceil(len(rows) / self.width)
        self.size = len(self.prompts) * self.width

    def by_slot(self, value_of_row: dict[int, int]) -> torch.Tensor:
        """An empty slot gets 0, so that it mirrors another and its numbers stay finite."""
        values = [0] * self.size
        for row, value in value_of_row.items():
            values[self.slots[row]] = value
        return torch.tensor(values)


@dataclass
class _Layer:
    """Keys and values, in float32, in which a CPU multiplies small matrices fastest."""

    prompt: list[torch.Tensor]  # (heads, groups, prompt length, head size), padded on the left
    generated: list[torch.Tensor]  # (heads, slots, capacity, head size)
    dtypes: list[torch.dtype]  # that the model gave them


def _tree_of(prompts: Prompts) -> tuple[list[Node], States]:
    """The last node of each prompt, and what earlier turns have computed."""
    tree, last_nodes, states = Tree(), [], {}
    known, prompts.known = prompts.known or [(0, None)] * len(prompts.tokens), []
    for tokens, (length, state) in zip(prompts.tokens, known, strict=True):
        if state is None:
            last_nodes.append(tree.add(tokens))
        else:
            states[earlier := Node(tokens[:length], 0, tree.root)] = state
            last_nodes.append(Node(tokens[length:], length, earlier))
    return last_nodes, states


class GroupedDecoder:
    """Prefills a tree of the prompts, and is then the model's attention for one token of each row at a time."""

    def __init__(self, model: Any, prompts: Prompts) -> None:
        self.model, self.prompts = PrefixModel(model), prompts
        self.rows = list(range(len(prompts.of_row)))
        self.layers: dict[nn.Module, _Layer] = {}
        self.decoded, self.capacity = 0, min(_CAPACITY_STEP, prompts.max_new_tokens)
        self.groups = _Groups(dict(enumerate(prompts.of_row)))

    def prefill(self) -> torch.Tensor:
        last_nodes, states = _tree_of(self.prompts)
        layout = Layout(last_nodes, states)
        self._in_tree = [layout.slots(node.path) for node in last_nodes]
        tensors = list(map(torch.from_numpy, self._in_tree))
        self._padded = pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side="left")
        carry = Carry(states, layout, kept=())
        self._prefill: Any = self.model.attention(carry)
        last_slots = [int(slots[-1]) for slots in self._in_tree]
        logits = self.model.run(self.model.inner, carry, torch.device("cpu"), self, logits_to_keep=last_slots).logits
        self._prefill = None
        self.keep(self.rows)
        return logits[0, self.prompts.of_row]

    def keep(self, places: list[int]) -> None:
        self.rows = [self.rows[place] for place in places]
        if len(self.rows) <= _SHRINK_BELOW * self.groups.size:
            if (groups := self._regrouped()).size <= _SHRINK_BELOW * self.groups.size:
                self._move(groups, self.capacity)
        self._index_rows()

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        if self.decoded == self.capacity:
            self._move(self._regrouped(), min(self.capacity + _CAPACITY_STEP, self.prompts.max_new_tokens))
            self._index_rows()
        inputs: dict[str, Any] = {"input_ids": tokens[:, None], "position_ids": self._lengths + self.decoded}
        self.decoded += 1
        return self.model.call(self.model.inner, self, **inputs).logits[:, 0]

    def state(self, place: int) -> Any:
        slot, length = self.groups.slots[self.rows[place]], int(self._lengths[place])
        state = {}
        for module, layer in self.layers.items():
            for part, prompt, generated, dtype in zip(
                _PARTS, layer.prompt, layer.generated, layer.dtypes, strict=True
            ):
                own = [prompt[:, slot // self.groups.width, -length:], generated[:, slot, : self.decoded]]
                state[module, part] = torch.cat(own, 1).transpose(0, 1).to(dtype)
        return state

    def _regrouped(self) -> _Groups:
        return _Groups({row: self.prompts.of_row[row] for row in self.rows})

    def _move(self, groups: _Groups, capacity: int) -> None:
        kept_groups = torch.tensor([self.groups.prompts.index(prompt) for prompt in groups.prompts])
        slots = groups.by_slot({row: self.groups.slots[row] for row in self.rows})
        for layer in self.layers.values():
            if groups.prompts != self.groups.prompts:
                layer.prompt = [states.index_select(1, kept_groups) for states in layer.prompt]
            for part, old in enumerate(layer.generated):
                layer.generated[part] = new = old.new_empty(len(old), groups.size, capacity, old.size(-1))
                new[:, :, : self.decoded] = old[:, slots, : self.decoded]
        self.groups, self.capacity = groups, capacity

    def _index_rows(self) -> None:
        slots = [self.groups.slots[row] for row in self.rows]
        self._slot_of_row = None if slots == list(range(self.groups.size)) else torch.tensor(slots)
        self._row_of_slot = self.groups.by_slot({row: place for place, row in enumerate(self.rows)})
        self._lengths = torch.tensor([[len(self._in_tree[self.prompts.of_row[row]])] for row in self.rows])
        self._masks: dict[int, torch.Tensor] = {}

    def attend(
        self,
        module: nn.Module,
        kernel: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        options: dict[str, Any],
    ) -> torch.Tensor:
        if self._prefill is not None:
            self._keep_prompts(module, key, value)
            return self._prefill.attend(module, kernel, query, key, value, options)
        if self._slot_of_row is not None:
            query, key, value = (states.index_select(0, self._row_of_slot) for states in (query, key, value))
        layer = self.layers[module]
        for generated, states in zip(layer.generated, (key, value), strict=True):
            generated.narrow(2, self.decoded - 1, 1).copy_(states.transpose(0, 1))
        with torch.autocast("cpu", enabled=False):
            output = self._decode(layer, query, options.get("scaling") or query.size(-1) ** -0.5)
        if self._slot_of_row is not None:
            output = output.index_select(0, self._slot_of_row)
        return output.to(value.dtype, memory_format=torch.contiguous_format).reshape(len(output), 1, query.size(1), -1)

    def _keep_prompts(self, module: nn.Module, key: torch.Tensor, value: torch.Tensor) -> None:
        slots, prompt = self._padded[self.groups.prompts], []
        for part, states in zip(_PARTS, (key, value), strict=True):
            with_earlier_turns = self._prefill.carry.join((module, part), states[0].transpose(0, 1)).transpose(0, 1)
            prompt.append(with_earlier_turns[:, slots].float().contiguous())
        generated = [each.new_empty(len(each), self.groups.size, self.capacity, each.size(-1)) for each in prompt]
        self.layers[module] = _Layer(prompt, generated, [key.dtype, value.dtype])

    def _padding_mask(self, heads: int) -> torch.Tensor:
        """Additive, (heads × groups, 1, prompt length)."""
        if heads not in self._masks:
            is_padding = self._padded[self.groups.prompts] < 0
            self._masks[heads] = torch.where(is_padding, -math.inf, 0.0).repeat(heads, 1)[:, None]
        return self._masks[heads]

    def _decode(self, layer: _Layer, query: torch.Tensor, scaling: float) -> torch.Tensor:
        """(slots, query heads, 1, head size) -> (slots, heads, query heads for each, head size)"""
        heads, groups, slots = len(layer.prompt[0]), len(self.groups.prompts), self.groups.size
        prompt_keys, prompt_values = (states.flatten(0, 1) for states in layer.prompt)
        own_keys, own_values = (states.flatten(0, 1)[:, : self.decoded] for states in layer.generated)

        # Query heads that share a key head count as further queries.
        query = query.reshape(slots, heads, -1, query.size(-1)).transpose(0, 1)
        query = (query.to(torch.float32, memory_format=torch.contiguous_format) * scaling).flatten(0, 1)
        by_group = query.reshape(heads * groups, -1, query.size(2))
        prompt_scores = torch.baddbmm(self._padding_mask(heads), by_group, prompt_keys.mT)
        own_scores = torch.bmm(own_keys, query.mT).mT  # with so few queries, this way round is faster
        weights = torch.cat([prompt_scores.view(*query.shape[:2], -1), own_scores], 2).softmax(2)

        prompt_weights, own_weights = weights.split([prompt_keys.size(1), self.decoded], 2)
        output = torch.bmm(own_weights, own_values).view(*by_group.shape[:2], -1)
        output.baddbmm_(prompt_weights.view(*by_group.shape[:2], -1), prompt_values)
        return output.view(heads, slots, query.size(1), -1).transpose(0, 1)
