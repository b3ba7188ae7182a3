"""Keeps the sampling settings that a model was published with out of its rollouts.

They are advice for chatting. The loss scores the model's whole distribution, so that is what a rollout must draw from,
unless the run itself asks for something else.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.logging import get_logger
from transformers import GenerationConfig


logger = get_logger(__name__)

# A vLLM server takes whatever a request leaves out from the model's generation config.
_NO_VLLM_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0}

_KEPT = {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "max_length", "max_new_tokens"}
_BOOKKEEPING = ("_", "transformers_version", "use_cache", "cache_", "output_", "return_dict", "disable_compile")


def _published_settings(config: GenerationConfig) -> dict[str, tuple[Any, Any]]:
    """Each setting that `generate` would take from `config`, with its value there and its value when unset."""
    return {
        name: (vars(config)[name], unset)
        for name, unset in vars(GenerationConfig()).items()
        if name not in _KEPT and not name.startswith("_") and vars(config).get(name, unset) != unset
    }


def own_vllm_settings(args: Any) -> dict[str, Any]:
    return _NO_VLLM_PENALTIES | (args.generation_kwargs or {})


def log_unused_settings(model: Any, args: Any) -> None:
    """Name the model's sampling settings that the run does not share."""
    used = {name: vars(args)[name] for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
    used |= {"do_sample": True} | own_vllm_settings(args)
    settings = {name: value for name, (value, _) in _published_settings(model.generation_config).items()}
    settings |= {name: value for name, value in vars(model.generation_config).items() if name in _NO_VLLM_PENALTIES}
    unused = [
        f"{name}={value!r:.60}"
        for name, value in settings.items()
        if value and used.get(name) != value and not name.startswith(_BOOKKEEPING)
    ]
    if unused:
        logger.warning(
            f"Rollouts do not use {', '.join(unused)} from the model's generation config. Only this run's own "
            "options, such as `temperature` and `generation_kwargs`, shape sampling."
        )


@contextmanager
def without_published_settings(model: Any) -> Iterator[None]:
    """`generate` fills what it is not told from the model's generation config, which is saved and must come back."""
    config = model.generation_config
    settings = _published_settings(config)
    vars(config).update({name: unset for name, (_, unset) in settings.items()})
    try:
        yield
    finally:
        vars(config).update({name: value for name, (value, _) in settings.items()})
