"""Lets a dynamic cache take a token without copying all the earlier ones."""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer


# Small, so that the unused room stays a small part of the cache.
_SPARE_TOKENS = 32


def _appended(states: Any, new: torch.Tensor) -> torch.Tensor:
    """(rows, heads, tokens, size). The view names its room, so that a tensor put in its place frees that."""
    length, total = states.size(2), states.size(2) + new.size(2)
    room = getattr(states, "room", None)
    if room is None or room.size(2) < total:
        room = states.new_empty(*states.shape[:2], total + _SPARE_TOKENS, states.size(3))
        room[:, :, :length] = states
    room[:, :, length:total] = new
    view: Any = room[:, :, :total]
    view.room = room
    return view


class RoomyLayer(DynamicLayer):
    keys: Any
    values: Any

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.keys, self.values = _appended(self.keys, key_states), _appended(self.values, value_states)
        return self.keys, self.values


def make_room(cache: Any) -> None:
    """For each layer of plain attention that has been prefilled."""
    for layer in getattr(cache, "layers", ()):
        if type(layer) is DynamicLayer and layer.keys is not None and layer.keys.dim() == 4:
            layer.__class__ = RoomyLayer
