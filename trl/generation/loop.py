"""The decoding loop. `model.generate` calls it, once it has built the logits processors and the stopping criteria."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from ..prefix.architectures import SHARED_PREFIXES
from ..prefix.images import Processor, fingerprint
from ..prefix.mixers import attention
from ..prefix.mixers.recurrent import cache_argument
from .decoder import Decoder, Prompts, Turns
from .grouped_cache import GroupedDecoder, has_plain_attention
from .linears import prepared_linears
from .own_cache import OwnCacheDecoder, StaticCacheDecoder
from .sampler import draw, next_scores, without_full_sorts


# Asking which rows have ended waits for an accelerator, which should instead be running behind the host.
STEPS_BETWEEN_CHECKS = {"cpu": 1, "accelerator": 8}
# Where one copy of a prompt has been measured to be faster than transformers' own kernels.
GROUPED_CACHE_DEVICES = {"cpu"}


def takes_grouped_cache(model: Any) -> bool:
    is_there = {weight.device.type for weight in model.parameters()} <= GROUPED_CACHE_DEVICES
    has_kernel = attention.is_supported(model.config.get_text_config()._attn_implementation)
    return is_there and has_kernel and model.config.model_type in SHARED_PREFIXES and has_plain_attention(model)


def _any_process_goes_on(this_one: bool, device: torch.device) -> bool:
    if not torch.distributed.is_initialized():
        return this_one
    count = torch.tensor(int(this_one), device=device)
    torch.distributed.all_reduce(count)
    return bool(count)


class _Batch:
    """The sequences so far, and which of them are still being decoded."""

    def __init__(
        self, input_ids: torch.Tensor, rows: list[int], processors: Any, criteria: Any, config: GenerationConfig
    ) -> None:
        self.processors, self.criteria, self.config = processors, criteria, config
        self.start = self.end = input_ids.size(1)
        self.sequences = input_ids.new_full((len(input_ids), config.max_length), config.pad_token_id)
        self.sequences[:, : self.start] = input_ids
        self.rows = torch.tensor(rows, device=input_ids.device)
        self.has_ended = torch.zeros_like(self.rows, dtype=torch.bool)

    @property
    def is_full(self) -> bool:
        return self.end == self.config.max_length

    def extend(self, logits: torch.Tensor) -> torch.Tensor:
        scores = next_scores(self.processors, self.sequences[:, : self.end], self.rows, logits)
        tokens = draw(scores) if self.config.do_sample else scores.argmax(1)
        self.sequences[self.rows, self.end] = tokens = tokens.masked_fill(self.has_ended, self.config.pad_token_id)
        self.end += 1
        self.has_ended = self.has_ended | self.criteria(self.sequences[:, : self.end], None)[self.rows]
        return tokens

    def completion(self, place: int) -> np.ndarray:
        return self.sequences[self.rows[place], self.start : self.end].cpu().numpy()

    def keep(self, places: list[int]) -> torch.Tensor:
        index = torch.tensor(places, device=self.rows.device)
        self.rows, self.has_ended = self.rows[index], self.has_ended[index]
        return index


@dataclass
class Loop:
    """
    A `custom_generate`: left-padded prompts (batch, length) -> the same followed by right-padded completions.

    Args:
        is_grouped (`bool`):
            Whether the model takes the grouped cache, for text.
        in_step (`bool`):
            Whether each forward pass gathers weights, so that all processes must run the same number.
        images (`tuple`, *optional*):
            Each row's list of images, and what makes the model's inputs of such lists.
        turns (`Turns`, *optional*):
            Where to leave the rows' states for a later turn, and to find an earlier one's.
    """

    is_grouped: bool = False
    in_step: bool = False
    images: tuple[list[Any], Processor] | None = None
    turns: Turns | None = None

    def decoder(self, model: Any, prompts: Prompts, cache: Any, config: GenerationConfig) -> Decoder:
        if config.cache_implementation == "static":
            return StaticCacheDecoder(model, prompts, cache, config)
        if self.is_grouped and not prompts.image_inputs:
            return GroupedDecoder(model, prompts)
        return OwnCacheDecoder(model, prompts, cache)

    def __call__(
        self,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> torch.Tensor:
        config = generation_config
        prompts, first_copy = self._distinct(input_ids, model_kwargs.get("attention_mask"), config)
        # Greedy copies of a prompt would all end alike.
        rows = list(range(len(input_ids))) if config.do_sample else list(dict.fromkeys(first_copy))
        batch = _Batch(input_ids, rows, without_full_sorts(logits_processor), stopping_criteria, config)
        # Quantized and sharded layers keep tensors between calls, which training could not use after inference mode.
        with torch.no_grad() if self.in_step or vars(model).get("is_quantized") else torch.inference_mode():
            decoder = self.decoder(model, prompts, model_kwargs.get(cache_argument(model)), config)
            logits = decoder.prefill()
            with self.decoding(model, prompts.max_new_tokens, config):
                self._decode(decoder, logits, batch, [prompts.tokens[prompt] for prompt in prompts.of_row])
                while self.in_step and _any_process_goes_on(False, input_ids.device):
                    model(input_ids=input_ids[:1, -1:], use_cache=True)
        return batch.sequences[slice(None) if config.do_sample else first_copy, : batch.end]

    def _decode(self, decoder: Decoder, logits: torch.Tensor, batch: _Batch, prompts: list[np.ndarray]) -> None:
        # A state is of use to a later turn only as it was when its row ended.
        every = 1 if self.turns else STEPS_BETWEEN_CHECKS["cpu" if logits.is_cpu else "accelerator"]
        while True:
            tokens = batch.extend(logits)
            if (batch.end - batch.start) % every == 0 or batch.is_full:
                has_ended = batch.has_ended.tolist()
                for place in np.flatnonzero(has_ended).tolist() if self.turns else ():
                    self.turns.add(np.append(prompts[place], batch.completion(place)[:-1]), decoder.state(place))  # type: ignore[union-attr]
                going = [place for place, ended in enumerate(has_ended) if not ended]
                if not going:
                    return
                if len(going) < len(has_ended):
                    decoder.keep(going)
                    tokens, prompts = tokens[batch.keep(going)], [prompts[place] for place in going]
            if self.in_step:
                _any_process_goes_on(True, tokens.device)
            logits = decoder.step(tokens)

    def _distinct(self, ids: torch.Tensor, mask: Any, config: GenerationConfig) -> tuple[Prompts, list[int]]:
        """And for each row, the first that has its prompt."""
        width = ids.size(1)
        images: list[Any] = self.images[0] if self.images else [None] * len(ids)
        lengths = [width] * len(ids) if mask is None else mask.sum(1).tolist()
        tokens = [own[width - length :] for own, length in zip(ids.cpu().numpy(), lengths, strict=True)]
        firsts: dict[tuple[bytes, str], int] = {}
        first_copy = [
            firsts.setdefault((own.tobytes(), fingerprint(pictures)), row)
            for row, (own, pictures) in enumerate(zip(tokens, images, strict=True))
        ]
        places = {row: place for place, row in enumerate(firsts.values())}
        of_row = [places[row] for row in (first_copy if config.do_sample else places)]
        prompts = Prompts([tokens[row] for row in places], ids[list(places)], of_row, config.max_length - width)
        if self.images:
            prompts.image_inputs = self.images[1]([images[row] for row in places], prompts.ids)
        if self.turns:
            prompts.known = self.turns.take(prompts.tokens)
        return prompts, first_copy

    def decoding(self, model: Any, tokens: int, config: GenerationConfig) -> ExitStack:
        stack = ExitStack()
        if "_optimize_model_for_decode" in dir(type(model)):  # some releases switch the experts' kernel here
            stack.enter_context(model._optimize_model_for_decode())
        if not self.in_step and config.cache_implementation != "static":
            stack.enter_context(prepared_linears(model, tokens))
        return stack
