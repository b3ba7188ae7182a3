"""Holds each reward model that serves as a reward function to its own context."""

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig

from ..data.pair_tokens import plain_text_inputs, was_trained_on_plain_text
from ..data.prompt_checks import Limit
from ..data_utils import apply_chat_template
from ..metrics import MetricWindow
from ..models.context import context_length


def _prompt_ids(tokenizer: Any, template_kwargs: dict[str, Any], prompts: list[Any]) -> list[list[int]]:
    """The tokens that a reward model would get for these prompts with empty completions."""
    if not isinstance(prompts[0], str):
        chats = [{"messages": [*prompt, {"role": "assistant", "content": ""}]} for prompt in prompts]
        prompts = [apply_chat_template(chat, tokenizer, **template_kwargs)["text"] for chat in chats]
    elif was_trained_on_plain_text(tokenizer):
        inputs = plain_text_inputs(tokenizer, prompts, [""] * len(prompts))
        return [ids[mask.bool()].tolist() for ids, mask in zip(inputs.input_ids, inputs.attention_mask, strict=True)]
    return tokenizer(text=prompts, add_special_tokens=False)["input_ids"]


class RewardContexts:
    """
    Args:
        reward_funcs (`list`):
            The trainer's reward functions, before any is wrapped for distributed training.
        names (`list[str]`):
            Their names.
    """

    def __init__(self, reward_funcs: list[Any], names: list[str]) -> None:
        self.names = names
        self.lengths = {
            index: length
            for index, model in enumerate(reward_funcs)
            if isinstance(model, nn.Module) and isinstance(model.config, PretrainedConfig)
            if (length := context_length(model))
        }

    def limits(self, tokenizers: list[Any], args: Any) -> list[Limit]:
        """A prompt that fills a reward model's context could never be scored."""
        return [
            Limit(
                length,
                partial(_prompt_ids, tokenizers[index], args.chat_template_kwargs or {}),
                owner=f"the reward model {self.names[index]}",
            )
            for index, length in self.lengths.items()
        ]

    def fit(self, index: int, inputs: Any, window: MetricWindow) -> tuple[Any, torch.Tensor | list[int]]:
        """
        Right-padded `inputs` cut to the context, and the rows that lost tokens, whose scores the caller must drop.

        Those rows stay in the batch, because every process must run a sharded model.
        """
        if (length := self.lengths.get(index)) is None:
            return inputs, []
        is_overlong = inputs["attention_mask"][:, length:].any(1)
        window.add(f"rewards/{self.names[index]}/overlong_ratio", "mean", window.real(is_overlong))
        return {name: tensor[:, :length] for name, tensor in inputs.items()}, is_overlong
