"""What a trainer calls to run each prompt through the model once."""

from typing import Any
from weakref import WeakSet

import torch
from accelerate.logging import get_logger
from accelerate.utils import is_peft_model
from torch import nn
from transformers import TrainingArguments

from ..trainer.utils import FusedCausalLMOutput
from .attention_hook import PackedAttention, attention_hooks
from .exactness import model_obstacle, noise_obstacle, run_obstacle
from .packing import pack


logger = get_logger(__name__)

# The head's default tiles suit a GPU. On a CPU their temporaries outgrow the cache and are mapped afresh each time.
_CPU_VOCAB_CHUNK_SIZE = 2048

# A subclass may score with a model of its own, such as a teacher, which nothing has checked.
_checked_models: WeakSet[nn.Module] = WeakSet()


def enable_prompt_sharing(
    args: TrainingArguments,
    model: nn.Module,
    ref_model: nn.Module | None,
    aux_loss: bool,
    entropy_quantile: float = 1.0,
    head_obstacle: str | None = None,
) -> bool:
    """
    Allow [`score_with_shared_prompts`] for the models if it is exact for them, and log which path will run.

    Args:
        args ([`~transformers.TrainingArguments`]):
            Configuration of the run.
        model (`torch.nn.Module`):
            Model being trained, with or without a PEFT adapter.
        ref_model (`torch.nn.Module`, *optional*):
            Reference model, which runs in evaluation mode.
        aux_loss (`bool`):
            Whether the loss has a mixture-of-experts load-balancing term.
        entropy_quantile (`float`, *optional*, defaults to `1.0`):
            Share of the tokens, by highest entropy, that the loss keeps.
        head_obstacle (`str`, *optional*):
            Why the model's head cannot score a packed row, if it cannot.

    Returns:
        `bool`: Whether prompts can be shared.
    """
    models: list[Any] = [model] if ref_model is None else [model, ref_model]
    obstacles = [*map(model_obstacle, models), noise_obstacle(model), head_obstacle]
    obstacles.append(run_obstacle(args, aux_loss, entropy_quantile))
    # Both are warnings because Python shows nothing lower by default, and the paths differ severalfold in speed.
    if obstacle := next(filter(None, obstacles), None):
        logger.warning(f"share_prompts: off, because {obstacle}. Each completion gets its own copy of the prompt.")
        return False
    logger.warning("share_prompts: on, so a prompt goes through the model once for its completions in a batch.")
    allow_sharing(*models)
    return True


def allow_sharing(*models: Any) -> None:
    for model in (each.get_base_model() if is_peft_model(each) else each for each in models):
        _checked_models.add(model)


def checked_model(wrapped: nn.Module) -> nn.Module | None:
    """The model inside `wrapped` for which sharing is enabled."""
    return next((module for module in wrapped.modules() if module in _checked_models), None)


def score_with_shared_prompts(
    model: nn.Module, model_inputs: dict[str, Any], labels: torch.Tensor, completion_length: int
) -> FusedCausalLMOutput | None:
    """
    Do what `model(**model_inputs, labels=labels, fused_lm_head=True)` does, on each distinct prompt once.
    After the backward pass, call [`remove_attention_hooks`].

    Args:
        model (`torch.nn.Module`):
            Model with a fused LM head, which may be wrapped for distributed training.
        model_inputs (`dict[str, Any]`):
            `input_ids` and `attention_mask` of shape `(batch, length)`, and optionally `support_ids`.
        labels (`torch.Tensor`):
            Tokens to score, aligned with `input_ids`, and `-100` elsewhere.
        completion_length (`int`):
            Number of trailing columns that hold the completions.

    Returns:
        [`FusedCausalLMOutput`] or `None`: `log_probs` and `entropy` of shape `(batch, completion_length)`, or `None`
        if this call cannot share prompts and the caller must run the model itself.
    """
    input_ids = model_inputs["input_ids"]
    is_plain_text = model_inputs.keys() <= {"input_ids", "attention_mask", "position_ids", "support_ids"}
    unwrapped = checked_model(model)
    options = {
        "output_router_logits": False,  # a config may ask for them although no loss uses them
        "vocab_chunk_size": _CPU_VOCAB_CHUNK_SIZE if input_ids.is_cpu else None,
        "fused_lm_head": True,
    }
    if (
        unwrapped is None
        or not is_plain_text
        or (batch := pack(input_ids, model_inputs["attention_mask"], completion_length)) is None
    ):
        logger.warning_once(
            "share_prompts: off for batches with an empty prompt, a gap in the attention mask, inputs other than "
            "text, or a model that the trainer did not set up."
        )
        return None

    support_ids = model_inputs.get("support_ids")
    with attention_hooks(unwrapped):
        outputs = model(
            input_ids=batch.inputs(input_ids),
            position_ids=batch.inputs(model_inputs["attention_mask"].cumsum(1) - 1),
            **PackedAttention(batch.sequences).model_kwargs(input_ids.device),
            shift_labels=batch.labels(labels),
            support_ids=None if support_ids is None else batch.labels(support_ids),
            **options,
        )
    return FusedCausalLMOutput(
        log_probs=batch.unpack(outputs.log_probs),
        entropy=None if outputs.entropy is None else batch.unpack(outputs.entropy),
    )
