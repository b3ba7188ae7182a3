"""Decodes with the model's own cache in stretches of fixed shapes and addresses, so that a step can be replayed."""

import copy
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from ..prefix.mixers.attention import without_cudnn
from ..prefix.model import attention_named
from .cache_rows import has_separable_rows
from .cuda_graphs import Graphs, Step
from .decoder import Prompts
from .own_cache import SlottedDecoder


# Room for this many tokens is set aside at a time, and rows that have ended are then cut out.
STRETCH = 128
# Recording costs about as much as it saves over fewer.
FEWEST_TOKENS = 8
_NAME = "trl_decoding_attention"
_NOT_PLAIN = ("softcap", "s_aux", "position_bias")


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> tuple[Any, None]:
    """Query heads that share a key head count as further queries. Under a mask, transformers would copy the keys."""
    if name := next((name for name in _NOT_PLAIN if options.get(name) is not None), None):
        raise NotImplementedError(f"its attention takes `{name}`")
    folded = query.reshape(len(query), key.size(1), -1, query.size(-1))
    output = F.scaled_dot_product_attention(folded, key, value, attention_mask, scale=options.get("scaling"))
    return output.reshape(len(query), 1, query.size(1), -1), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, sdpa_mask)


class _WithRoom:
    """Stands in for a dynamic layer of attention. It writes into spare room, and counts its tokens on the device."""

    is_compileable = True

    def __init__(self, layer: Any, tokens: int) -> None:
        vars(self).update(vars(layer))
        self.layer, self.held = layer, layer.keys.size(-2)
        self.dropped = layer.get_seq_length() - self.held  # by a window
        self.place = torch.full((1,), self.held, device=layer.keys.device)
        # The two differ only under autocast, which would cast the wider one for each token.
        dtype = min(layer.keys.dtype, layer.values.dtype, key=lambda each: each.itemsize)
        room = tokens + -(self.held + tokens) % 8  # or the kernel pads the mask in each layer
        self.keys, self.values = (F.pad(each.to(dtype), (0, 0, 0, room)) for each in (layer.keys, layer.values))
        self.hand_back(0)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self.keys.index_copy_(2, self.place, keys.to(self.keys))
        self.values.index_copy_(2, self.place, values.to(self.values))
        self.place.add_(1)
        return self.keys, self.values

    def get_seq_length(self) -> torch.Tensor:
        return self.place[0] + self.dropped

    def get_mask_sizes(self, *args: Any) -> tuple[int, int]:
        return self.keys.size(-2), self.dropped

    def hand_back(self, decoded: int) -> None:
        """Make the dynamic layer a view of what has been written."""
        start, end = 0, self.held + decoded
        if self.layer.is_sliding:
            start, self.layer.cumulative_length = max(end - self.layer.sliding_window + 1, 0), self.dropped + end
        self.layer.keys, self.layer.values = self.keys[:, :, start:end], self.values[:, :, start:end]


@cache
def _with_room(layer_class: Any) -> type:
    return type(layer_class.__name__, (_WithRoom, layer_class), {})  # a layer may have a recurrent state as well


class ReplayedDecoder(SlottedDecoder):
    """A stretch's first step runs as usual, which warms up its kernels. The second is recorded."""

    def __init__(self, model: Any, prompts: Prompts, cache: Any, graphs: Graphs) -> None:
        super().__init__(model, prompts, cache)
        self.graphs, self._stretch = graphs, range(0)
        self._layers: list[_WithRoom] = []
        self._replay: Step | None = None

    def size_for(self, rows: int) -> int:
        return len(self.lengths) if self.decoded in self._stretch else rows

    def _hand_back(self) -> None:
        for layer in self._layers:
            layer.hand_back(self.decoded - self._stretch.start)

    def _begin_stretch(self) -> None:
        if not has_separable_rows(self.cache):
            raise NotImplementedError("its cache has layers of its own")
        self._stretch = range(self.decoded, min(self.decoded + STRETCH, self.prompts.max_new_tokens))
        self._fixed = copy.copy(self.cache)
        self._fixed.layers = [
            layer if vars(layer).get("keys") is None else _with_room(layer.__class__)(layer, len(self._stretch))
            for layer in self.cache.layers
        ]
        self._layers = [layer for layer in self._fixed.layers if isinstance(layer, _WithRoom)]
        self._positions = self.positions + self.decoded
        self._tokens = torch.zeros_like(self._positions)

    def _end_stretch(self) -> None:
        self._hand_back()
        self._layers, self._replay = [], None
        del self._fixed

    def _fixed_step(self) -> torch.Tensor:
        inputs = {"input_ids": self._tokens, "attention_mask": self.mask, "position_ids": self._positions}
        with attention_named(self.model.config.get_text_config(), _NAME), without_cudnn():
            logits, _ = self._run(self.forward, self._fixed, **inputs)
        self._positions.add_(1)
        return logits

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        if self.decoded not in self._stretch:
            self.keep(list(range(len(tokens))))
            self._begin_stretch()
        self._tokens.index_copy_(0, self.index, tokens[:, None])
        if self.decoded == self._stretch.start + 1 and len(self._stretch) > FEWEST_TOKENS:
            self._replay = self.graphs.record(self._fixed_step)
        logits = (self._replay or self._fixed_step)().index_select(0, self.index)
        self.decoded += 1
        if self.decoded not in self._stretch:
            self._end_stretch()
        return logits

    def state(self, place: int) -> Any:
        self._hand_back()
        return super().state(self.slots[place])
