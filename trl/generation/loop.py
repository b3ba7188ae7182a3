"""The decoding loop. `model.generate` calls it, once it has built the logits processors and the stopping criteria."""

from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from ..prefix.carry import Carry
from ..prefix.model import PrefixModel
from ..prefix.tree import Layout, Tree
from .grouped_cache import GroupedCache
from .linears import prepared_linears
from .sampler import draw, next_scores


# Asking which rows have ended waits for an accelerator, which should instead be running behind the host.
STEPS_BETWEEN_CHECKS = {"cpu": 1, "accelerator": 8}


def generate_in_groups(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    **model_kwargs: Any,
) -> torch.Tensor:
    """Left-padded prompts (batch, length) -> the same followed by right-padded completions."""
    device, (batch, start) = input_ids.device, input_ids.shape
    mask = model_kwargs.get("attention_mask")
    lengths = torch.full((batch,), start, device=device) if mask is None else mask.sum(1)
    tree, shared = Tree(), PrefixModel(model)
    prompts = [
        tree.add(ids[start - size :]) for ids, size in zip(input_ids.cpu().numpy(), lengths.tolist(), strict=True)
    ]

    firsts: dict[Any, int] = {}
    first_copy = [firsts.setdefault(prompt, row) for row, prompt in enumerate(prompts)]
    places = {row: place for place, row in enumerate(firsts.values())}
    carry = Carry({}, layout := Layout(firsts), kept=())
    slots = [layout.slots(prompt.path) for prompt in firsts]
    live = list(range(batch)) if generation_config.do_sample else list(places)  # greedy copies would all end alike
    prompt_of_row = {row: places[first_copy[row]] for row in live}
    cache = GroupedCache(shared.attention(carry), slots, prompt_of_row, generation_config.max_length - start)

    sequences = input_ids.new_full((batch, generation_config.max_length), generation_config.pad_token_id)
    sequences[:, :start] = input_ids
    rows, has_ended = torch.tensor(live, device=device), torch.zeros(len(live), dtype=torch.bool, device=device)
    steps_between_checks = STEPS_BETWEEN_CHECKS["cpu" if input_ids.is_cpu else "accelerator"]
    # Quantized layers keep tensors from one call to the next, which training could not use after inference mode.
    with torch.no_grad() if vars(model).get("is_quantized") else torch.inference_mode():
        # A list, because a model that is spread over devices ends on another one than it starts on.
        last_slots = [int(own[-1]) for own in slots]
        logits = shared.run(model, carry, device, cache, logits_to_keep=last_slots).logits[
            0, [*prompt_of_row.values()]
        ]
        with prepared_linears(model, cache.max_new_tokens):
            for end in range(start, generation_config.max_length):
                scores = next_scores(logits_processor, sequences[:, :end], rows, logits)
                tokens = draw(scores) if generation_config.do_sample else scores.argmax(1)
                sequences[rows, end] = tokens.masked_fill(has_ended, generation_config.pad_token_id)
                has_ended = has_ended | stopping_criteria(sequences[:, : end + 1], None)[rows]
                if (end + 1 - start) % steps_between_checks == 0 or end + 1 == generation_config.max_length:
                    going = [row for row, ended in zip(cache.rows, has_ended.tolist(), strict=True) if not ended]
                    if not going:
                        break
                    if len(going) < len(rows):
                        cache.keep(going)
                        rows, has_ended = torch.tensor(going, device=device), has_ended.new_zeros(len(going))
                cache.advance()
                positions = lengths[rows, None] + (end - start)
                logits = shared.call(model, cache, sequences[rows, end, None], positions).logits[:, 0]
    return sequences[:, : end + 1] if generation_config.do_sample else sequences[first_copy, : end + 1]
