"""Decodes with the model's own cache and kernels: it is filled once for each prompt, forked, and cut as rows end."""

import inspect
import math
from collections import defaultdict
from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig

from ..models.positions import position_inputs, takes_positions
from ..prefix.mixers.recurrent import cache_argument
from .cache_rows import has_separable_rows, joined, row_of
from .decoder import Prompts
from .roomy_cache import make_room


# What one more forward pass costs, in tokens.
_CPU_PASS_COST = 16
_ACCELERATOR_PASS_COST = 256
# The compiled step takes a batch, or a half, a quarter or an eighth of it.
_COMPILED_SIZES = 4
_MOST_COMPILATIONS = 64


def new_cache(model: Any) -> Any:
    return DynamicCache(config=model.config.get_text_config(decoder=True))


class OwnCacheDecoder:
    """
    Args:
        model ([`~transformers.PreTrainedModel`]):
            Language model.
        prompts (`Prompts`):
            What to continue.
        cache ([`~transformers.Cache`], *optional*):
            Empty cache that `generate` has made.
    """

    def __init__(self, model: Any, prompts: Prompts, cache: Any = None) -> None:
        self.model, self.prompts, self.cache = model, prompts, cache
        self.forward, self.device = model.__call__, prompts.ids.device
        self.width = prompts.ids.size(1)
        self.lengths = [len(tokens) for tokens in prompts.tokens]  # without what has been decoded
        self.decoded = 0
        self._cache_name = cache_argument(model)
        self._takes_positions = takes_positions(model)
        takes_last = "logits_to_keep" in inspect.signature(type(model).forward).parameters
        self._options = {"use_cache": True, "return_dict": True} | ({"logits_to_keep": 1} if takes_last else {})

    def _mask(self, lengths: list[int], width: int, capacity: int) -> torch.Tensor | None:
        """Of rows that are padded on the left to `width`. Like transformers, it leaves out a mask of ones."""
        if min(lengths) == width:
            return None
        return (torch.arange(capacity) >= width - torch.tensor(lengths)[:, None]).long().to(self.device)

    def _run(self, forward: Any, cache: Any, **inputs: Any) -> tuple[torch.Tensor, Any]:
        if not self._takes_positions:
            inputs.pop("position_ids", None)
        outputs = forward(**inputs, **{self._cache_name: cache}, **self._options)
        return outputs.logits[:, -1], outputs[self._cache_name]

    def prefill(self) -> torch.Tensor:
        logits, order = self._resume() or (self._prefill_all(), list(range(len(self.lengths))))
        self.positions = torch.tensor(self.lengths, device=self.device)[:, None]
        if self.prompts.image_inputs and (shifts := vars(self.model.base_model).get("rope_deltas")) is not None:
            self.positions = self.positions + shifts.to(self.device)  # images lie on a grid
        self.mask = self._mask(self.lengths, self.width, self._capacity())
        places = [order.index(prompt) for prompt in self.prompts.of_row]
        self.keep(places)
        make_room(self.cache)
        return logits[places]

    def _capacity(self) -> int:
        return self.width + self.prompts.max_new_tokens

    def _prefill_all(self) -> torch.Tensor:
        mask = self._mask(self.lengths, self.width, self.width)
        inputs = {"input_ids": self.prompts.ids, **self.prompts.image_inputs}
        ones = torch.ones_like(self.prompts.ids)
        inputs |= position_inputs(self.model, inputs | {"attention_mask": ones if mask is None else mask})
        logits, self.cache = self._run(self.model, self.cache, attention_mask=mask, **inputs)
        return logits

    def _resume(self) -> tuple[torch.Tensor, list[int]] | None:
        """Prompts with as many new tokens go together: padding between old and new would reach a window or a state."""
        known, self.prompts.known = self.prompts.known, []
        if not known or any(state is None for _, state in known):
            return None
        by_new_tokens = defaultdict(list)
        for prompt, (length, _) in enumerate(known):
            by_new_tokens[self.lengths[prompt] - length].append(prompt)
        pass_cost = _CPU_PASS_COST if self.device.type == "cpu" else _ACCELERATOR_PASS_COST
        if (len(by_new_tokens) - 1) * pass_cost > sum(length for length, _ in known):
            return None
        states, results = {prompt: state for prompt, (_, state) in enumerate(known)}, []
        del known
        for count, prompts in by_new_tokens.items():
            lengths = [self.lengths[prompt] for prompt in prompts]
            results.append(
                self._run(
                    self.model,
                    joined([states.pop(prompt) for prompt in prompts], max(lengths) - count),
                    input_ids=self.prompts.ids[prompts, -count:],
                    attention_mask=self._mask(lengths, max(lengths), max(lengths)),
                    position_ids=(torch.tensor(lengths)[:, None] + torch.arange(-count, 0)).to(self.device),
                )
            )
        order = [prompt for prompts in by_new_tokens.values() for prompt in prompts]
        self.cache, self.lengths = (
            joined([cache for _, cache in results], self.width),
            [self.lengths[p] for p in order],
        )
        return torch.cat([logits for logits, _ in results]), order

    def keep(self, places: list[int]) -> None:
        if places == list(range(len(self.lengths))):
            return
        index = torch.tensor(places, device=self.device)
        self.cache.reorder_cache(index)
        self.lengths, self.positions = [self.lengths[place] for place in places], self.positions[index]
        self.mask = None if self.mask is None else self.mask[index]

    def _mask_so_far(self) -> torch.Tensor | None:
        return None if min(self.lengths) == self.width else self.mask[:, : self.width + self.decoded]  # type: ignore[index]

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        positions = self.positions + self.decoded
        self.decoded += 1
        inputs = {"input_ids": tokens[:, None], "attention_mask": self._mask_so_far(), "position_ids": positions}
        logits, self.cache = self._run(self.forward, self.cache, **inputs)
        return logits

    def state(self, place: int) -> Any:
        return (
            row_of(self.cache, place, self.lengths[place] + self.decoded) if has_separable_rows(self.cache) else None
        )


class SlottedDecoder(OwnCacheDecoder):
    """Keeps the slots of rows that have ended for a while, so that a step sees few shapes."""

    slots: list[int] = []  # where in the batch the rows that are left lie

    def size_for(self, rows: int) -> int:
        raise NotImplementedError

    def keep(self, places: list[int]) -> None:
        slots = [self.slots[place] for place in places] if self.slots else places
        size = self.size_for(len(slots))
        if not self.slots or size < len(self.lengths):
            super().keep(slots + slots[:1] * (size - len(slots)))
            slots = list(range(len(slots)))
        self.slots, self.index = slots, torch.tensor(slots, device=self.device)


def has_fixed_shapes(cache: Any) -> bool:
    """Transformers' static layer for a window counts its tokens on the host, so each token would be compiled."""
    return cache.is_compileable and not any(cache.is_sliding)


class StaticCacheDecoder(SlottedDecoder):
    """For `cache_implementation="static"`. Its step is compiled wherever transformers' would be."""

    def __init__(self, model: Any, prompts: Prompts, cache: Any, config: GenerationConfig) -> None:
        super().__init__(model, prompts, cache)
        self._sizes = [math.ceil(len(prompts.of_row) / 2**halvings) for halvings in range(_COMPILED_SIZES)]
        if model._valid_auto_compile_criteria({self._cache_name: cache}, config):
            compiled = model.get_compiled_call(config.compile_config)
            self.forward = torch._dynamo.config.patch(recompile_limit=_MOST_COMPILATIONS)(compiled)

    def _capacity(self) -> int:
        return max(layer.get_max_length() for layer in self.cache.layers if "max_cache_len" in vars(layer))

    def _mask(self, lengths: list[int], width: int, capacity: int) -> torch.Tensor:
        return (torch.arange(capacity) >= width - torch.tensor(lengths)[:, None]).long().to(self.device)

    def _mask_so_far(self) -> torch.Tensor | None:
        return self.mask  # the causal mask hides the rest

    def size_for(self, rows: int) -> int:
        return min(size for size in self._sizes if size >= rows)

    def keep(self, places: list[int]) -> None:
        super().keep(places)
        for layer in self.cache.layers:  # or a CUDA graph would copy them in for each token
            for value in vars(layer).values():
                for tensor in value.values() if isinstance(value, dict) else [value]:
                    if isinstance(tensor, torch.Tensor):
                        torch._dynamo.mark_static_address(tensor)

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        in_slots = tokens.new_zeros(len(self.lengths)).index_copy_(0, self.index, tokens)
        return super().step(in_slots).index_select(0, self.index)

    def state(self, place: int) -> Any:
        return None
