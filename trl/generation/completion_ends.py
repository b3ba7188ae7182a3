"""Ends a completion at a stop string or at the model's context, in the same way on every backend."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from ..extras.stop_strings import StopStrings
from ..models.context import context_length
from ..models.positions import counts_padding, is_bound_by_padded_width, language_model
from .by_length import generate_by_length


# Decoding waits for an accelerator. What a row generates past its stop string is cut off afterwards.
_ACCELERATOR_TOKENS_BETWEEN_CHECKS = 8


class _Ended(StoppingCriteria):
    """Unlike transformers' criterion, this finds no stop string that starts in the prompt, and has a limit by row."""

    def __init__(self, stops: StopStrings, start: int, room: torch.Tensor) -> None:
        self.stops, self.start, self.room = stops, start, room

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        completions = input_ids[:, self.start :]
        # Beam search has several rows for a prompt.
        has_ended = self.room.repeat_interleave(len(input_ids) // len(self.room)) <= completions.size(1)
        every = 1 if input_ids.is_cpu else _ACCELERATOR_TOKENS_BETWEEN_CHECKS
        if self.stops.strings and completions.size(1) % every == 0:
            tails = completions[:, -self.stops.most_tokens - every :].tolist()
            found = [
                self.stops.count(tail) and self.stops.count(completions[row].tolist())
                for row, tail in enumerate(tails)
            ]
            has_ended |= torch.tensor(found, device=input_ids.device).bool()
        return has_ended


class CompletionEnds:
    """
    Where the completions of a GRPO or RLOO trainer end, other than at an end token or at `max_completion_length`.

    Args:
        args ([`GRPOConfig`] or [`RLOOConfig`]):
            Configuration of the run.
        model (`torch.nn.Module`):
            Model being trained. Its mode tells training's stop strings from evaluation's.
        tokenizer ([`~transformers.PreTrainedTokenizerBase`]):
            Its tokenizer.
    """

    def __init__(self, args: Any, model: Any, tokenizer: Any) -> None:
        self.args, self.model, self.tokenizer = args, model, tokenizer
        self.context = context_length(model)

    @property
    def _stops(self) -> StopStrings:
        own = None if self.model.training else self.args.generation_kwargs_eval
        return StopStrings(self.tokenizer, (self.args.generation_kwargs or {}) | (own or {}))

    def _may_overflow(self, width: int, config: GenerationConfig) -> bool:
        return self.context is not None and width + (config.max_new_tokens or math.inf) > self.context

    def generate(self, model: Any, inputs: dict[str, Any], config: GenerationConfig) -> torch.Tensor:
        """Do what `model.generate(**inputs, generation_config=config)` does, and end each row by itself."""
        generate = partial(self._generate, model, config)
        if not (counts_padding(self.model) or is_bound_by_padded_width(self.model)):
            return generate(inputs)
        can_be_padded = not counts_padding(self.model) and not self._may_overflow(inputs["input_ids"].size(1), config)
        return generate_by_length(generate, inputs, config.pad_token_id, can_be_padded, model)

    def _generate(self, model: Any, config: GenerationConfig, inputs: dict[str, Any]) -> torch.Tensor:
        stops, mask = self._stops, inputs["attention_mask"]
        if stops.strings or self._may_overflow(mask.size(1), config):
            ended = _Ended(stops, mask.size(1), (self.context or math.inf) - mask.sum(1))
            inputs = inputs | {"stopping_criteria": StoppingCriteriaList([ended])}
        with self.generating(mask.size(1), config):
            return model.generate(**inputs, generation_config=config)

    @contextmanager
    def generating(self, prompt_width: int, config: GenerationConfig) -> Iterator[None]:
        """Generate in here, without vLLM."""
        with ExitStack() as stack:
            stack.callback(vars(config).update, stop_strings=config.stop_strings)
            config.stop_strings = None  # or transformers would add a criterion of its own
            if self._may_overflow(prompt_width, config):
                model = language_model(self.model)
                stack.enter_context(model.register_forward_pre_hook(self._clamp_positions, with_kwargs=True))
            yield

    def _clamp_positions(self, module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """A row that has ended may stay in the batch, and a table of learned positions has none past the context."""
        if self.context is None or kwargs.get("position_ids") is None:
            return args, kwargs
        return args, kwargs | {"position_ids": kwargs["position_ids"].clamp(max=self.context - 1)}

    def cut(self, prompt_ids: list[list[int]], completion_ids: list[list[int]]) -> list[list[int]]:
        """Drop what follows each completion's end: padding, or tokens that a backend went on to generate."""
        stops = self._stops
        return [
            stops.cut(completion[: self.context and self.context - len(prompt)])
            for prompt, completion in zip(prompt_ids, completion_ids, strict=True)
        ]

    def are_truncated(self, completion_ids: list[list[int]], end_tokens: list[int]) -> list[bool]:
        stops = self._stops
        return [ids[-1] not in end_tokens and not stops.end(ids) for ids in completion_ids]
