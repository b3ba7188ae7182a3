"""Takes single rows out of transformers' dynamic caches, and joins them into a batch that is padded on the left."""

import copy
from typing import Any

import torch
import torch.nn.functional as F


_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "RoomyLayer",
}
_PER_TOKEN, _PER_ROW = ("keys", "values"), ("conv_states", "recurrent_states")


def has_separable_rows(cache: Any) -> bool:
    return type(cache).__name__ == "DynamicCache" and all(type(layer).__name__ in _LAYERS for layer in cache.layers)


def _joined_layer(sources: list[tuple[Any, slice]], width: int) -> Any:
    """The given rows of each layer, cut or padded on the left to `width` tokens."""
    layer = copy.copy(sources[0][0])
    own = vars(layer)
    own.update({name: dict(value) for name, value in own.items() if isinstance(value, dict)})
    kept = min(width, own["sliding_window"] - 1) if "sliding_window" in own else width
    for name in _PER_TOKEN:
        if own.get(name) is not None:
            parts = [vars(source)[name][rows] for source, rows in sources]
            own[name] = torch.cat([F.pad(part, (0, 0, kept - part.size(-2), 0)) for part in parts])
    for name in _PER_ROW:
        for index, state in own.get(name, {}).items():
            if state is not None:
                own[name][index] = torch.cat([vars(source)[name][index][rows] for source, rows in sources])
    if "cumulative_length" in own:
        layer.cumulative_length = width
    if "cumulative_length_linear" in own:
        layer.cumulative_length_linear = torch.full_like(layer.cumulative_length_linear, width)
    return layer


def row_of(cache: Any, place: int, length: int) -> Any:
    """A cache of one row, without its padding."""
    row = copy.copy(cache)
    row.layers = [_joined_layer([(layer, slice(place, place + 1))], length) for layer in cache.layers]
    return row


def joined(caches: list[Any], width: int) -> Any:
    batch = copy.copy(caches[0])
    by_layer = zip(*(cache.layers for cache in caches), strict=True)
    batch.layers = [_joined_layer([(layer, slice(None)) for layer in layers], width) for layers in by_layer]
    return batch
