"""Says whether a tree gives a model's own results in a run, and if not, why."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import transformers
from accelerate.utils import is_peft_model
from packaging.version import Version
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from transformers import TrainingArguments

from .architectures import SHARED_PREFIXES
from .mixers import attention


_OLDEST_TRANSFORMERS = Version("5.0.0")
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "proportional", "yarn")


def without_adapters(model: Any) -> Any:
    # Every step asks, and `is_peft_model` reads the installed packages' metadata each time.
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_compiled(args: TrainingArguments) -> bool:
    return args.torch_compile or args.device.type not in ("cpu", "cuda", "mps", "xpu")


def is_sharded(wrapped: nn.Module) -> bool:
    """Whether its forward pass gathers weights from other processes."""
    under_fsdp = any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in wrapped.modules())
    return under_fsdp or any("ds_id" in vars(weight) for weight in wrapped.parameters())


def has_images(model: Any) -> bool:
    """Whether it can take any."""
    return "vision_config" in without_adapters(model).config.sub_configs


def fallback_reason(model: Any, args: TrainingArguments, noisy_module: str | None) -> str | None:
    """
    Args:
        model (`torch.nn.Module`):
            Model, with or without a PEFT adapter.
        args ([`~transformers.TrainingArguments`]):
            Configuration of the run.
        noisy_module (`str`, *optional*):
            Name of a module that will draw random noise.
    """
    return batching_fallback_reason(model, args, noisy_module, SHARED_PREFIXES) or next(_against_a_tree(model), None)


def batching_fallback_reason(
    model: Any, args: TrainingArguments, noisy_module: str | None, exact_types: frozenset[str]
) -> str | None:
    """Why rows may not be taken out of upstream's padded batch at all, whether into a tree or a smaller batch."""
    return next(chain(_against_the_model(model, exact_types), _against_the_run(args, noisy_module)), None)


def _against_the_run(args: TrainingArguments, noisy_module: str | None) -> Iterator[str]:
    if noisy_module is not None:
        yield f"`{noisy_module}` draws noise for each copy of a prompt (`disable_dropout=True` turns it off)"
    if args.neftune_noise_alpha:
        yield "NEFTune draws its noise for each copy of a prompt"
    if is_compiled(args):
        yield "the model is compiled for each input shape, and trees have ever new sizes"
    if args.parallelism_config is not None and args.parallelism_config.tp_enabled:
        yield "it does not support tensor parallelism"
    if args.parallelism_config is not None and args.parallelism_config.non_data_parallel_size > 1:
        yield "context and sequence parallelism cut the padded batch into pieces"


def _against_the_model(model: Any, exact_types: frozenset[str]) -> Iterator[str]:
    if Version(transformers.__version__) < _OLDEST_TRANSFORMERS:
        yield f"it needs transformers {_OLDEST_TRANSFORMERS} or newer"
    for adapter in model.peft_config.values() if is_peft_model(model) else []:
        if adapter.peft_type != "LORA" or adapter.alora_invocation_tokens:
            yield f"it supports plain LoRA, and this {type(adapter).__name__} adapter is something else"
    model = without_adapters(model)
    config = model.config
    if config.model_type not in exact_types:
        yield f"the architecture `{config.model_type}` is not one of those known to be exact"
    if not type(model.base_model).__module__.startswith("transformers.models."):
        yield f"{type(model.base_model).__name__} is not transformers' own code"
    declared = config.get_text_config().to_dict()
    if declared.get("is_causal") is False or declared.get("use_bidirectional_attention") in (True, "all"):
        yield "the model's attention is bidirectional"
    rope = declared.get("rope_parameters") or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:  # by layer type
        if parameters.get("rope_type", "default") not in _FIXED_ROPE_TYPES:
            yield f"`{parameters['rope_type']}` RoPE depends on the length of the batch"


def _against_a_tree(model: Any) -> Iterator[str]:
    implementation = without_adapters(model).config.get_text_config()._attn_implementation
    if not attention.is_supported(implementation):
        yield f"it supports SDPA, flash and eager attention, not `{implementation}`"
