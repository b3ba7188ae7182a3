"""Generates without padding, for models that would count it."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import gather_object
from torch.nn.utils.rnn import pad_sequence
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from ..models.positions import language_model


_TEXT_INPUTS = {"input_ids", "attention_mask"}
# In a cached step, transformers broadcasts each row's state over the whole batch.
_MIXES_ROWS = ("rwkv",)


def generate_by_length(
    generate: Callable[[dict[str, Any]], torch.Tensor],
    inputs: dict[str, Any],
    pad_token_id: Any,
    can_be_padded: bool,
    model: torch.nn.Module,
) -> torch.Tensor:
    """What `generate(inputs)` gives, from one call for each length of prompt unless the batch `can_be_padded`."""
    ids, lengths = inputs["input_ids"], inputs["attention_mask"].sum(1)
    has_images = any(torch.is_tensor(value) for name, value in inputs.items() if name not in _TEXT_INPUTS)
    if can_be_padded or has_images:
        lengths = torch.full_like(lengths, ids.size(1))
    calls = [(width, (lengths == width).nonzero()[:, 0]) for width in lengths.unique().tolist()]
    if language_model(model).config.model_type in _MIXES_ROWS:
        calls = [(width, row) for width, rows in calls for row in rows.split(1)]
    if is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model):  # each call needs the other processes' weights
        calls += calls[:1] * (max(gather_object([len(calls)])) - len(calls))
    completions: dict[int, torch.Tensor] = {}
    for width, rows in calls:
        sequences = generate(inputs | {name: inputs[name][rows, -width:] for name in _TEXT_INPUTS})
        completions.update(zip(rows.tolist(), sequences[:, width:], strict=True))
    in_order = [completions[row] for row in range(len(ids))]
    return torch.cat([ids, pad_sequence(in_order, batch_first=True, padding_value=pad_token_id)], 1)
