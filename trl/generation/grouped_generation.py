"""Decides whether a call to `model.generate` can be served by our loop."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
from accelerate.logging import get_logger
from transformers import GenerationConfig, GenerationMixin, StaticCache
from transformers.generation.configuration_utils import GenerationMode

from ..models.noise import noisy_module
from ..prefix.architectures import GROUPED_ROLLOUTS
from ..prefix.images import SHARED_IMAGES, Processor
from ..prefix.mixers.recurrent import cache_argument
from ..prefix.self_check import BRANCH, STEM, difference, failure, sample_rows
from ..prefix.support import batching_fallback_reason, has_images, without_adapters
from .decoder import Prompts, Turns
from .loop import Loop, takes_grouped_cache
from .own_cache import has_fixed_shapes


logger = get_logger(__name__)

# Each asks for another loop or another kind of output.
_UNSERVED = ("prefill_chunk_size", "token_healing", "guidance_scale", "return_dict_in_generate", "use_mtp")


def _against_the_setup(args: Any, model: Any, is_sharded: bool) -> str | None:
    base = without_adapters(model)
    if reason := batching_fallback_reason(model, args, noisy_module(model), GROUPED_ROLLOUTS):
        return reason
    if type(base).generate is not GenerationMixin.generate or "generate" in vars(base):
        return f"{type(base).__name__} has a `generate` of its own"
    if not type(base).forward.__module__.startswith("transformers."):
        return f"{type(base).__name__} has a `forward` of its own"
    if is_sharded and has_images(base) and base.config.model_type not in SHARED_IMAGES:
        return "it does not serve this architecture's images, and sharded processes must all take one loop"
    return None


def _against_the_settings(model: Any, config: GenerationConfig) -> str | None:
    if name := next(filter(vars(config).get, _UNSERVED), None):
        return f"it does not serve `{name}`"
    if config.use_cache is False:
        return "it does not serve `use_cache=False`"
    if config.cache_implementation not in (None, "dynamic", "static"):
        return f"it does not serve the {config.cache_implementation} cache"
    if config.cache_implementation == "static" and not has_fixed_shapes(StaticCache(model.config, max_cache_len=1)):
        return "it does not serve a static cache with sliding windows"
    mode = config.get_generation_mode()
    if mode not in (GenerationMode.SAMPLE, GenerationMode.GREEDY_SEARCH):
        return f"it does not serve {mode.value.replace('_', ' ')}"
    return None


def _centred(logits: torch.Tensor) -> torch.Tensor:
    logits = logits.float().clamp(min=-1e4)
    return logits - logits.mean(1, keepdim=True)


def check_loop(loop: Loop, model: Any, input_ids: torch.Tensor, generation_config: Any, **kwargs: Any) -> str | None:
    """A `custom_generate` that forks, pads and cuts a small batch, and compares its logits with a plain pass."""
    rows, short = sample_rows(model.config), STEM // 2
    ids = torch.from_numpy(rows).to(input_ids.device)
    expected = model(input_ids=ids, use_cache=False).logits
    padded = torch.stack([ids[0, :STEM], ids[0, :STEM].roll(STEM - short)])
    generation_config.disable_compile = True
    prompts = Prompts([rows[0, :STEM], rows[0, :short]], padded, of_row=[0, 0, 1], max_new_tokens=BRANCH)
    decoder = loop.decoder(model, prompts, kwargs.get(cache_argument(model)), generation_config)
    texts, ends = [0, 1, 0], torch.tensor([STEM, STEM, short]) - 1
    steps = [(decoder.prefill(), expected[texts, ends])]
    with loop.decoding(model, BRANCH, generation_config):
        for step in range(BRANCH):
            if step == 2:
                decoder.keep([1, 2])
                texts, ends = texts[1:], ends[1:]
            ends = ends + 1
            steps.append((decoder.step(ids[texts, ends]), expected[texts, ends]))
    found = (difference("logits", _centred(ours), _centred(plain), model) for ours, plain in steps)
    return next(filter(None, found), None)


def over_all_turns(generate: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates the method of a trainer with `tools` that generates every turn, all on the same weights."""

    @wraps(generate)
    def generate_and_forget(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        trainer._grouped_generation.turns = Turns() if trainer.tools else None
        try:
            return generate(trainer, *args, **kwargs)
        finally:
            trainer._grouped_generation.turns = None

    return generate_and_forget


class GroupedGeneration:
    """
    Gives `model.generate` our loop wherever that draws from the same distribution, and logs which loop runs.

    Args:
        args ([`GRPOConfig`] or [`RLOOConfig`]):
            Configuration of the run.
        model (`torch.nn.Module`):
            Model being trained, with or without a PEFT adapter.
        backend (`DistributedBackend`):
            Engine of the run.
    """

    def __init__(self, args: Any, model: Any, backend: Any) -> None:
        self.is_wanted, self.model, self.device = args.grouped_generation, without_adapters(model), args.device
        # Each forward pass of generation then gathers weights from other processes.
        self.is_sharded = backend.is_fsdp or (backend.is_zero3 and not args.ds3_gather_for_generation)
        self.reason = _against_the_setup(args, model, self.is_sharded) if self.is_wanted else None
        self.turns: Turns | None = None
        self._checked: dict[str | None, tuple[Loop, str | None]] = {}  # by cache: the loop, and how it failed
        self._logged: set[str | None] = set()

    def _failure(self, loop: Loop, model: Any, cache: str | None) -> str | None:
        """Inside `generate`, since only there does every engine have the weights at hand."""
        config = GenerationConfig(max_new_tokens=STEM + BRANCH, cache_implementation=cache, pad_token_id=0)
        ones = torch.ones(1, 1, dtype=torch.long, device=self.device)
        run = partial(model.generate, input_ids=ones, attention_mask=ones, generation_config=config)
        return failure(self.model, self.device, partial(run, custom_generate=partial(check_loop, loop)))

    def _check(self, model: Any, cache: str | None) -> tuple[Loop, str | None]:
        loop = Loop(is_grouped=not self.is_sharded and takes_grouped_cache(self.model), in_step=self.is_sharded)
        return loop, self._failure(loop, model, cache)

    def generate_kwargs(
        self, model: Any, inputs: dict[str, Any], config: GenerationConfig, images: Any, process: Processor
    ) -> dict[str, Any]:
        """What to add to `model.generate(**inputs, generation_config=config)`, where `inputs` lacks the images."""
        cache, reason = config.cache_implementation, self.reason or _against_the_settings(self.model, config)
        if self.is_wanted and not reason:
            if cache not in self._checked:
                self._checked[cache] = self._check(model, cache)
            loop, reason = self._checked[cache]
        if images is not None and self.model.config.model_type not in SHARED_IMAGES:
            reason = reason or f"it does not serve images on `{self.model.config.model_type}`"
        if self.is_wanted and reason not in self._logged:
            self._logged.add(reason)
            # Warnings, because Python shows nothing lower by default, and the loops differ severalfold in speed.
            logger.warning(
                f"grouped_generation: off, because {reason}. Rollouts take transformers' own loop."
                if reason
                else "grouped_generation: on, so a prompt is prefilled once and finished rows leave the batch."
            )
        if reason or not self.is_wanted:
            return {} if images is None else process(images, inputs["input_ids"])
        turns = self.turns if images is None and not self.is_sharded else None
        return {"custom_generate": replace(loop, images=None if images is None else (images, process), turns=turns)}
