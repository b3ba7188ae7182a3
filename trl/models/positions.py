"""Gives a padded batch the positions at which its tokens were sampled."""

import inspect
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel


_TEXT_INPUTS = {"input_ids", "attention_mask", "support_ids", "output_router_logits"}


def language_model(wrapped: nn.Module) -> Any:
    """The transformers model inside any wrappers for PEFT or distributed training."""
    return next((module for module in wrapped.modules() if isinstance(module, PreTrainedModel)), wrapped)


def takes_positions(model: nn.Module) -> bool:
    """ALiBi and recurrent models take none."""
    return "position_ids" in inspect.signature(type(language_model(model)).forward).parameters


def position_inputs(model: nn.Module, inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """
    What to add to `model(**inputs)` so that each row counts from its first real token, as `generate` does.

    Args:
        model (`torch.nn.Module`):
            Language model, which may be wrapped for PEFT or distributed training.
        inputs (`dict[str, Any]`):
            Its inputs, with an `attention_mask` of shape `(batch, length)`.
    """
    if not takes_positions(model):
        return {}
    inner = language_model(model)
    if inputs.keys() - _TEXT_INPUTS and any("get_rope_index" in dir(type(each)) for each in (inner, inner.base_model)):
        return {}  # such a model lays images out on a grid, from the mask, unless it is given positions
    # Right padding repeats the last position, so that it stays within a table of learned positions.
    return {"position_ids": (inputs["attention_mask"].long().cumsum(1) - 1).clamp(min=0)}
