"""Puts evaluation's sampling settings in place of training's, for the length of one rollout.

They replace the very attributes that training's rollouts read, so every backend, the turns after a tool call and a
user's `rollout_func` all follow them.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from random import Random
from typing import Any

from .randomness import derive_seed


_DISTRIBUTION = ("temperature", "top_p", "top_k")
# transformers warns of any other values for greedy decoding.
_GREEDY = {"do_sample": False, "temperature": 1.0, "top_p": 1.0, "top_k": 50, "min_p": None}


def _own_settings(args: Any) -> dict[str, Any]:
    settings = {name: getattr(args, f"{name}_eval") for name in (*_DISTRIBUTION, "max_completion_length")}
    return {name: value for name, value in settings.items() if value is not None}


def _own_kwargs(args: Any, length_name: str) -> dict[str, Any]:
    """Evaluation's settings in a backend's terms. They go on top of training's `generation_kwargs`."""
    kwargs = {name if name in _DISTRIBUTION else length_name: value for name, value in _own_settings(args).items()}
    return kwargs | (args.generation_kwargs_eval or {})


def samples_unlike_training(args: Any) -> bool:
    """Whether evaluation may draw a token from another distribution than training would."""
    return bool(_own_kwargs(args, "max_tokens").keys() - {"max_tokens"})


def _transformers_settings(trainer: Any) -> dict[str, Any]:
    kwargs = _own_kwargs(trainer.args, "max_new_tokens")
    if "temperature" in kwargs:
        temperature = float(kwargs["temperature"])  # transformers refuses YAML's `2`
        kwargs = {"do_sample": temperature > 0} | kwargs | {"temperature": temperature}
    if kwargs.get("do_sample") is False:
        kwargs |= _GREEDY
    config = copy.deepcopy(trainer.generation_config)
    config.update(**kwargs)
    return {"generation_config": config, "generation_kwargs": trainer.generation_kwargs | kwargs}


def _vllm_settings(trainer: Any, seed: int) -> dict[str, Any]:
    vllm = trainer.vllm_generation
    kwargs = vllm.generation_kwargs | _own_kwargs(trainer.args, "max_tokens")
    if vllm.return_sampling_mask and kwargs.get("temperature") == 0:
        kwargs |= {"temperature": 1.0, "top_k": 1}  # an engine that can return candidate sets refuses temperature 0
    # The ranks of one colocated engine must send it the same requests.
    engine = trainer.accelerator.process_index // vllm.tensor_parallel_size
    return {
        "generation_kwargs": kwargs,
        "return_sampling_mask": vllm.return_sampling_mask and not samples_unlike_training(trainer.args),
        "seeds": Random(derive_seed(seed, engine, kwargs.get("seed"))),
    }


@contextmanager
def _replaced(owner: Any, attributes: dict[str, Any]) -> Iterator[None]:
    originals = {name: vars(owner)[name] for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(originals)


def with_evaluation_sampling(generate: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates the `_generate` of a GRPO or RLOO trainer."""

    @wraps(generate)
    def generate_for_mode(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.model.training:
            return generate(trainer, *args, **kwargs)
        if trainer.use_vllm:
            backend = _replaced(trainer.vllm_generation, _vllm_settings(trainer, trainer._evaluation.batch_seed))
        else:
            backend = _replaced(trainer, _transformers_settings(trainer))
        with backend, _replaced(trainer, _own_settings(trainer.args)):
            return generate(trainer, *args, **kwargs)

    return generate_for_mode
