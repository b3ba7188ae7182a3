"""Runs transformers' own model code for a prefill, and then for one token of each row at a time."""

from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from ..scoring.attention_hook import attention_hooks
from ..scoring.prefix_packing import PackedPrefixes
from .cache import GroupedCache


_NAME = "trl_grouped_cache"


def _attend(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    if not torch.is_autocast_enabled(query.device.type):
        return options[_NAME].attend(module, query, key, value, options), None
    with torch.autocast(query.device.type, enabled=False):
        return options[_NAME].attend(module, query, key, value, options), None


AttentionInterface.register(_NAME, _attend)


def prefill(model: Any, packed: PackedPrefixes, cache: GroupedCache, device: torch.device) -> torch.Tensor:
    """The logits that follow each prompt, (prompts, vocabulary)."""
    with attention_hooks(model):
        inputs = packed.model_inputs(device) | cache.model_kwargs(device)
        # A list, because a model that is spread over devices ends on another one than it starts on.
        return model(**inputs, logits_to_keep=packed.last_slots, **_outputs_off(model)).logits[0]


def decode(model: Any, cache: GroupedCache, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """(rows, 1) -> (rows, vocabulary)"""
    cache.advance()
    implementation, model.config._attn_implementation = model.config._attn_implementation, _NAME
    try:
        return model(
            input_ids=tokens,
            position_ids=positions,
            attention_mask=tokens.new_empty(1, 1, 0, 0),  # given a 4D mask, transformers builds none
            use_cache=False,
            return_dict=True,
            **{_NAME: cache},
            **_outputs_off(model),
        ).logits[:, 0]
    finally:
        model.config._attn_implementation = implementation


def _outputs_off(model: Any) -> dict[str, bool]:
    # A config may ask for the router's logits, and the model then works out a loss from them and the mask.
    return {"output_router_logits": False} if vars(model.config).get("output_router_logits") else {}
