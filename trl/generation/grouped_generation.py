"""Decides whether a call to `model.generate` can be served by the grouped loop."""

from typing import Any

from accelerate.logging import get_logger
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.configuration_utils import GenerationMode

from ..models.noise import noisy_module
from ..prefix.support import fallback_reason, without_adapters
from .loop import generate_in_groups


logger = get_logger(__name__)

# Each asks for another loop, another cache or another kind of output.
_UNSERVED = (
    "cache_implementation",
    "prefill_chunk_size",
    "token_healing",
    "guidance_scale",
    "return_dict_in_generate",
    "use_mtp",
)


def _setup_obstacle(args: Any, model: Any, is_sharded: bool) -> str | None:
    base = without_adapters(model)
    if is_sharded:
        return "the weights stay sharded during generation, so every process must take the same steps"
    if obstacle := fallback_reason(model, args, noisy_module(model)):
        return obstacle
    if type(base).generate is not GenerationMixin.generate or "generate" in vars(base):
        return f"{type(base).__name__} has a `generate` of its own"
    if not type(base).forward.__module__.startswith("transformers."):
        return f"{type(base).__name__} has a `forward` of its own"
    return None


def _settings_obstacle(model: Any, config: GenerationConfig) -> str | None:
    # `generate` fills what is unset from the model's own config.
    settings = {
        name: value
        for each in (model.generation_config, config)
        for name, value in vars(each).items()
        if value is not None
    }
    if name := next(filter(settings.get, _UNSERVED), None):
        return f"it does not serve `{name}`"
    merged = GenerationConfig()
    vars(merged).update(settings)
    mode = merged.get_generation_mode()
    if mode not in (GenerationMode.SAMPLE, GenerationMode.GREEDY_SEARCH):
        return f"it does not serve {mode.value.replace('_', ' ')}"
    return None


class GroupedGeneration:
    """
    Gives `model.generate` the grouped loop wherever that draws from the same distribution, and logs which loop runs.

    Args:
        args ([`GRPOConfig`] or [`RLOOConfig`]):
            Configuration of the run.
        model (`torch.nn.Module`):
            Model being trained, with or without a PEFT adapter.
        is_sharded (`bool`):
            Whether each forward pass of generation gathers weights from other processes.
    """

    def __init__(self, args: Any, model: Any, is_sharded: bool) -> None:
        self.is_wanted = args.grouped_generation
        self.obstacle = _setup_obstacle(args, model, is_sharded) if self.is_wanted else None
        self._logged: set[str | None] = set()

    def generate_kwargs(self, model: Any, inputs: dict[str, Any], config: GenerationConfig) -> dict[str, Any]:
        """What to add to `model.generate(**inputs, generation_config=config)`."""
        if not self.is_wanted:
            return {}
        obstacle = self.obstacle or _settings_obstacle(model, config)
        if inputs.keys() - {"stopping_criteria"} != {"input_ids", "attention_mask"}:
            obstacle = obstacle or "the batch has inputs other than text"
        if obstacle not in self._logged:
            self._logged.add(obstacle)
            # Warnings, because Python shows nothing lower by default, and the loops differ severalfold in speed.
            logger.warning(
                f"grouped_generation: off, because {obstacle}. Rollouts take transformers' own loop."
                if obstacle
                else "grouped_generation: on, so a prompt is prefilled once and finished rows leave the batch."
            )
        return {} if obstacle else {"custom_generate": generate_in_groups}
