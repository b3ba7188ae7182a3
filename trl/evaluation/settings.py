"""Refuses evaluation settings that cannot work, before anything is trained."""

import inspect
import math
import re
from collections.abc import Callable
from typing import Any

from transformers import GenerationConfig


_Rule = tuple[Callable[[Any], bool], str]
_POSITIVE_COUNT: _Rule = (lambda value: isinstance(value, int) and value >= 1, "a whole number from 1 up")
_RULES: dict[str, _Rule] = {
    "num_generations_eval": _POSITIVE_COUNT,
    "max_completion_length_eval": _POSITIVE_COUNT,
    "temperature_eval": (lambda value: 0 <= value < math.inf, "0 for greedy decoding, or a positive number"),
    "top_p_eval": (lambda value: 0 < value <= 1, "a number above 0, up to 1"),
    "top_k_eval": (lambda value: isinstance(value, int) and value >= 0, "0 for no limit, or a positive whole number"),
}


def check_evaluation_settings(args: Any, vllm_returns_candidates: bool = False) -> None:
    """
    Check the evaluation options of a [`GRPOConfig`] or [`RLOOConfig`].

    Args:
        args ([`GRPOConfig`] or [`RLOOConfig`]):
            Configuration to check. A lone `pass_at_k` becomes a list.
        vllm_returns_candidates (`bool`, *optional*, defaults to `False`):
            Whether training may run vLLM with `return_sampling_mask`, under which every request needs a `top_k`.
    """
    for name, (is_valid, valid_values) in _RULES.items():
        value = getattr(args, name)
        if value is not None and not (isinstance(value, int | float) and is_valid(value)):
            raise ValueError(f"`{name}` is {value!r}. Use {valid_values}, or leave it unset to follow training.")
    if vllm_returns_candidates and args.top_k_eval == 0 and args.temperature_eval != 0:
        raise ValueError(
            "`top_k_eval` is 0, but with `top_k` and the importance sampling correction, vLLM needs a limit in every "
            "request. Use a large one, such as `top_k_eval=512`."
        )
    generations = args.num_generations_eval or args.num_generations
    if args.eval_strategy != "no" or args.eval_on_start or args.num_generations_eval is not None:
        check_whole_groups(args, generations)
    _check_generation_kwargs(args.generation_kwargs_eval or {}, args.use_vllm)
    _check_pass_at_k(args, generations)


def check_whole_groups(args: Any, generations: int) -> None:
    # Tensor parallel ranks share a batch, and its rows come back once from each, so a group cannot span processes.
    is_tensor_parallel = args.parallelism_config is not None and args.parallelism_config.tp_enabled
    processes = 1 if is_tensor_parallel else args.world_size
    per_device = args.per_device_eval_batch_size
    batch = per_device * processes
    if batch % generations:
        divisors = [count for count in range(1, batch + 1) if batch % count == 0]
        step = generations // math.gcd(generations, processes)
        raise ValueError(
            f"The global eval batch size ({per_device} * {processes}) must be divisible by the number of generations "
            f"used for evaluation ({generations}), so that a batch holds whole groups. Set `num_generations_eval` to "
            f"one of {divisors}, or `per_device_eval_batch_size` to a multiple of {step}, such as "
            f"{math.ceil(per_device / step) * step}."
        )


def _check_generation_kwargs(kwargs: Any, use_vllm: bool) -> None:
    if not isinstance(kwargs, dict):
        raise ValueError(f'`generation_kwargs_eval` is {kwargs!r}. Use a dict or JSON, such as {{"min_p": 0.1}}.')
    if counts := kwargs.keys() & {"n", "num_return_sequences"}:
        raise ValueError(f"`generation_kwargs_eval` cannot set `{counts.pop()}`. Use `num_generations_eval`.")
    if not use_vllm and (unknown := kwargs.keys() - vars(GenerationConfig()).keys()):
        raise ValueError(
            f"`generation_kwargs_eval` has {sorted(unknown)}, which transformers does not know. Without vLLM, use the "
            "arguments of `transformers.GenerationConfig`."
        )


def _check_pass_at_k(args: Any, generations: int) -> None:
    if args.pass_at_k is not None and not isinstance(args.pass_at_k, list | tuple):
        args.pass_at_k = [args.pass_at_k]  # as in YAML's `pass_at_k: 4`
    for k in args.pass_at_k or []:
        if not isinstance(k, int) or k < 1:
            raise ValueError(f"`pass_at_k` has {k!r}. Use a list of whole numbers from 1 up, such as [1, 4].")
        if k > generations:
            raise ValueError(
                f"`pass_at_k` has {k}, but evaluation generates only {generations} for each prompt. Use a k up to "
                f"{generations}, or raise `num_generations_eval` to {k} or more."
            )
    if not isinstance(args.pass_threshold, int | float) or not math.isfinite(args.pass_threshold):
        raise ValueError(f"`pass_threshold` is {args.pass_threshold!r}. Use the lowest reward that passes, such as 1.")
    wanted = re.search(r"rewards/.+/pass[@^](\d+)$", args.metric_for_best_model or "")
    if wanted and int(wanted[1]) not in (args.pass_at_k or []):
        raise ValueError(
            f"`metric_for_best_model` is {args.metric_for_best_model!r}, which evaluation will not log. Add "
            f"{wanted[1]} to `pass_at_k`."
        )


def check_compute_metrics(compute_metrics: Callable[..., Any]) -> None:
    parameters = inspect.signature(compute_metrics).parameters.values()
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise TypeError(
            "`compute_metrics` must accept `**kwargs`. Like a reward function, it gets keyword arguments and not an "
            "`EvalPrediction`: define it as `def compute_metrics(prompts, completions, rewards, **kwargs)`."
        )
