"""Says why scoring a packed row would not give what scoring the padded batch gives."""

from typing import Any

import transformers
from accelerate.utils import is_peft_model
from packaging.version import Version
from torch import nn
from transformers import TrainingArguments

from ..models.noise import noise_sources
from .attention_hook import is_supported_implementation


# Tokens meet only in causal attention, whose every option reaches the attention function. A config cannot promise
# that, so each of these has a parity test, and any other architecture falls back.
EXACT_MODEL_TYPES = frozenset(
    {
        "apertus",
        "cohere",
        "cohere2",
        "deepseek_v3",
        "ernie4_5",
        "exaone4",
        "gemma",
        "gemma2",
        "gemma3_text",
        "glm",
        "glm4",
        "glm4_moe",
        "gpt2",
        "gpt_neox",
        "gpt_oss",
        "granite",
        "granitemoe",
        "llama",
        "ministral",
        "ministral3",
        "mistral",
        "mixtral",
        "olmo",
        "olmo2",
        "olmo3",
        "phi",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "seed_oss",
        "smollm3",
        "starcoder2",
    }
)

_OLDEST_TRANSFORMERS = Version("5.0.0")
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def is_compiled(args: TrainingArguments) -> bool:
    return args.torch_compile or args.device.type not in ("cpu", "cuda", "mps", "xpu")


def run_obstacle(args: TrainingArguments, aux_loss: bool = False, entropy_quantile: float = 1.0) -> str | None:
    if Version(transformers.__version__) < _OLDEST_TRANSFORMERS:
        return f"it needs transformers {_OLDEST_TRANSFORMERS} or newer"
    if aux_loss:
        return "the experts' auxiliary loss counts every copy of a prompt (`router_aux_loss_coef=0` turns it off)"
    if entropy_quantile < 1.0:
        return "`top_entropy_quantile` compares entropies that tie within a group, and packing rounds them apart"
    if args.neftune_noise_alpha:
        return "NEFTune draws its noise for each copy of a prompt"
    if is_compiled(args):
        return "the model is compiled for each input shape, and packed rows have ever new lengths"
    if args.parallelism_config is not None and args.parallelism_config.tp_enabled:
        return "it does not support tensor parallelism"
    if args.parallelism_config is not None and args.parallelism_config.non_data_parallel_size > 1:
        return "context and sequence parallelism cut the padded batch into pieces"
    return None


def model_obstacle(model: Any) -> str | None:
    if is_peft_model(model):
        for adapter in model.peft_config.values():
            if adapter.peft_type != "LORA" or adapter.alora_invocation_tokens:
                return f"it supports plain LoRA, and this {type(adapter).__name__} adapter is something else"
        model = model.get_base_model()
    config = model.config
    if config.model_type not in EXACT_MODEL_TYPES:
        return f"the architecture `{config.model_type}` is not one of those known to be exact"
    if not type(model.base_model).__module__.startswith("transformers.models."):
        return f"{type(model.base_model).__name__} is not transformers' own code"
    if not is_supported_implementation(config._attn_implementation):
        return f"it supports SDPA, flash and eager attention, not `{config._attn_implementation}`"
    declared = config.to_dict()
    if declared.get("is_causal") is False or declared.get("use_bidirectional_attention"):
        return "the model's attention is bidirectional"
    rope = declared.get("rope_parameters") or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:  # by layer type
        if parameters.get("rope_type", "default") not in _FIXED_ROPE_TYPES:
            return f"`{parameters['rope_type']}` RoPE depends on the length of the batch"
    return None


def noise_obstacle(model: nn.Module) -> str | None:
    """Random noise is drawn for each copy of a prompt, so one copy would give another gradient."""
    for name, _, _ in noise_sources(model):
        return f"`{name}` draws noise for each copy of a prompt (`disable_dropout=True` turns it off)"
    return None
