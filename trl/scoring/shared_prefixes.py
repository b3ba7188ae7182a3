"""Scores whole sequences with a reward model, running each common prefix through it once, and no padding.

The prefixes come from the tokens, so a pair needs no explicit prompt, and different pairs share a system prompt.
"""

from typing import Any

import torch
from accelerate.logging import get_logger
from accelerate.utils import is_peft_model
from torch import nn
from transformers import TrainingArguments
from transformers.modeling_outputs import SequenceClassifierOutputWithPast

from .attention_hook import PackedAttention, attention_hooks
from .prefix_packing import pack_prefixes
from .shared_prompts import checked_model, enable_prompt_sharing


logger = get_logger(__name__)


def _rows_up_to_their_score(inputs: dict[str, Any], pad_token_id: int) -> list[list[int]] | None:
    """Each row as far as the token that the head reads, or `None` unless the batch is right-padded text."""
    if inputs.keys() - {"margin", "use_cache"} != {"input_ids", "attention_mask"}:
        return None
    ids, mask = torch.stack([inputs["input_ids"], inputs["attention_mask"]]).cpu()
    columns = torch.arange(ids.size(1))
    # The head reads the last token that is not the pad token, even where that token also ends the text.
    last = (columns * (ids != pad_token_id)).argmax(1, keepdim=True)
    if not mask[columns <= last].all():
        return None
    return [row[: end + 1] for row, (end,) in zip(ids.tolist(), last.tolist(), strict=True)]


def head_obstacle(model: Any) -> str | None:
    model = model.get_base_model() if is_peft_model(model) else model
    if not type(model).forward.__module__.startswith("transformers.") or "score" not in dict(model.named_children()):
        return f"{type(model).__name__} does not score a sequence by its last token with transformers' own head"
    if model.config.output_hidden_states or model.config.output_attentions:
        return "the model's config asks for hidden states or attentions, which would be those of the packed row"
    return None


def enable_prefix_sharing(args: TrainingArguments, model: nn.Module) -> bool:
    """Allow [`score_with_shared_prefixes`] for a sequence classifier if it is exact, and log which path will run."""
    return enable_prompt_sharing(args, model, None, aux_loss=False, head_obstacle=head_obstacle(model))


def score_with_shared_prefixes(model: nn.Module, inputs: dict[str, Any]) -> SequenceClassifierOutputWithPast | None:
    """
    Do what `model(**inputs)` does. After the backward pass, call [`remove_attention_hooks`].

    Args:
        model (`torch.nn.Module`):
            Sequence classifier, whose first label is scored. It may be wrapped for distributed training.
        inputs (`dict[str, Any]`):
            `input_ids` and `attention_mask` of shape `(batch, length)`.

    Returns:
        [`~transformers.modeling_outputs.SequenceClassifierOutputWithPast`] or `None`: `logits` of shape `(batch, 1)`,
        or `None` if this call cannot share prefixes and the caller must run the model itself.
    """
    unwrapped: Any = checked_model(model)
    if unwrapped is None or (rows := _rows_up_to_their_score(inputs, unwrapped.config.pad_token_id)) is None:
        logger.warning_once("share_prompts: off for batches that are not right-padded, or have inputs besides text.")
        return None
    packed = pack_prefixes(rows)
    device = inputs["input_ids"].device

    def every_rows_score(module: nn.Module, args: Any, scores: torch.Tensor) -> torch.Tensor:
        # The model keeps the labels of one token in a row. So each token gets all the scores, as if they were labels.
        return scores[0, packed.last_slots, 0].expand(1, scores.size(1), -1)

    with attention_hooks(unwrapped), unwrapped.score.register_forward_hook(every_rows_score):
        outputs = model(**packed.model_inputs(device), **PackedAttention(packed.sequences).model_kwargs(device))
    return SequenceClassifierOutputWithPast(logits=outputs.logits.T)
