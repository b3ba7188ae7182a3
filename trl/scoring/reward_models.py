"""Runs a group's prompt once through a reward model that serves as a reward function."""

from typing import Any

import torch
from accelerate.logging import get_logger
from torch import nn
from transformers import PreTrainedModel, TrainingArguments

from .exactness import model_obstacle, run_obstacle
from .shared_prefixes import head_obstacle, score_with_shared_prefixes
from .shared_prompts import allow_sharing, checked_model


logger = get_logger(__name__)


def enable_reward_sharing(args: TrainingArguments, reward_funcs: list[Any], names: list[str]) -> None:
    """Allow sharing for each reward model for which it is exact, and log which path it takes."""
    for name, model in zip(names, reward_funcs, strict=True):
        if not isinstance(model, PreTrainedModel):
            continue
        if obstacle := model_obstacle(model) or head_obstacle(model) or run_obstacle(args):
            logger.warning(f"share_prompts: off for the reward model {name}, because {obstacle}.")
        else:
            logger.warning(f"share_prompts: on for the reward model {name}.")
            allow_sharing(model)


def reward_model_scores(model: nn.Module, inputs: dict[str, Any], args: Any) -> torch.Tensor:
    """The first label's score for each row of `inputs`. `model` may be wrapped for distributed training."""
    outputs: Any = score_with_shared_prefixes(model, inputs) if args.share_prompts and checked_model(model) else None
    return (model(**inputs) if outputs is None else outputs).logits[:, 0]
