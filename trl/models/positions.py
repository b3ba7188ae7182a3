"""Gives a padded batch the positions at which its tokens were sampled."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel


_TEXT_INPUTS = {"input_ids", "attention_mask", "support_ids", "output_router_logits"}
_BY_COLUMN = {"input_ids", "inputs_embeds", "attention_mask", "position_ids"}
# They take no positions, and need none: ALiBi and rotations go by distance, and Mamba's state skips padding.
_BLIND_TO_PADDING = ("bloom", "falcon_mamba", "mamba", "mamba2", "moss_transcribe_diarize", "mpt", "roformer")
# They keep a mask or a table that is only as wide as their context.
_BOUND_BY_PADDED_WIDTH = ("big_bird", "gpt_neo", "mpt", "openai-gpt")


def language_model(wrapped: nn.Module) -> Any:
    """The transformers model inside any wrappers for PEFT or distributed training."""
    return next((module for module in wrapped.modules() if isinstance(module, PreTrainedModel)), wrapped)


def takes_positions(model: nn.Module) -> bool:
    """ALiBi and recurrent models take none."""
    return "position_ids" in inspect.signature(type(language_model(model)).forward).parameters


def counts_padding(model: nn.Module) -> bool:
    """Whether left padding changes a row's result: BART's decoder counts columns, and RWKV reads every token."""
    return not takes_positions(model) and language_model(model).config.model_type not in _BLIND_TO_PADDING


def is_bound_by_padded_width(model: nn.Module) -> bool:
    return language_model(model).config.model_type in _BOUND_BY_PADDED_WIDTH


def _positions(mask: torch.Tensor) -> torch.Tensor:
    """Right padding repeats the last position, so that it stays within a table of learned positions."""
    return (mask.long().cumsum(1) - 1).clamp(min=0)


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
    return {"position_ids": _positions(inputs["attention_mask"])}


def _columns(values: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """(batch, length, ...), (batch, count) -> (batch, count, ...)"""
    rows = torch.arange(len(values), device=values.device)[:, None]
    return values[rows, columns.to(values.device)]


class _PaddingLast:
    """Hooks that give a backbone its rows from the first column on, and put its states back where the rows were."""

    places: torch.Tensor | None = None

    def move(self, backbone: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        tensors = {name: value for name, value in kwargs.items() if torch.is_tensor(value)}
        mask, self.places = tensors.get("attention_mask"), None
        # Images and an adapter's prefix are tied to the columns as they are.
        if mask is None or tensors.keys() - _BY_COLUMN or kwargs.get("past_key_values") is not None:
            return args, kwargs
        real = (mask == 0).byte().argsort(dim=1, stable=True)[:, : int(mask.sum(1).max())]
        self.places = _positions(mask)
        return args, kwargs | {name: _columns(values, real) for name, values in tensors.items()}

    def restore(self, backbone: nn.Module, args: Any, outputs: Any) -> None:
        if self.places is not None:
            outputs.last_hidden_state = _columns(outputs.last_hidden_state, self.places)


@contextmanager
def at_true_positions(model: nn.Module, inputs: dict[str, Any]) -> Iterator[None]:
    """Score `inputs` in here, and each row gets the result that it has alone. Adds [`position_inputs`] to them."""
    inputs |= position_inputs(model, inputs)
    with ExitStack() as stack:
        if counts_padding(model) or is_bound_by_padded_width(model):
            backbone, hooks = language_model(model).base_model, _PaddingLast()
            stack.enter_context(backbone.register_forward_pre_hook(hooks.move, with_kwargs=True))
            stack.enter_context(backbone.register_forward_hook(hooks.restore))
        yield
