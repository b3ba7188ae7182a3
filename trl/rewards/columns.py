"""Refuses a reward function that needs a column which the data lacks, before anything is generated."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


_ALWAYS_GIVEN = {
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_extra",
    "log_metric",
    "environments",
}
_RENAMED = {"prompt": "prompts", "completion": "completions"}
# A subclass with its own version of one of these may add arguments on the way to the reward functions.
_ON_THE_WAY = {
    "get_train_dataloader",
    "get_eval_dataloader",
    "training_step",
    "prediction_step",
    "_prepare_inputs",
    "_generate_and_score_completions",
    "_roll_out",
    "_generate",
    "_calculate_rewards",
}


def reward_columns(trainer: Any, base: type, rollout_func: Any = None) -> list[Callable[[list[str], str], None]]:
    """The check of a dataset's columns, unless a `rollout_func` or a subclass of `base` may bring others."""
    added = [vars(each) for each in type(trainer).__mro__ if each not in base.__mro__]
    if rollout_func is not None or any(_ON_THE_WAY & methods.keys() for methods in added):
        return []
    return [partial(_check, trainer.reward_funcs, trainer.reward_func_names)]


def _check(functions: list[Any], names: list[str], columns: list[str], dataset: str) -> None:
    given = _ALWAYS_GIVEN | (set(columns) - _RENAMED.keys())
    for function, name in zip(functions, names, strict=False):
        for missing in (argument for argument in _required(function) if argument not in given):
            if missing in _RENAMED:
                raise ValueError(
                    f"The reward function {name!r} needs {missing!r}, but it is given a whole batch, as "
                    f"{_RENAMED[missing]!r}. Rename its argument. The {dataset} dataset has the columns {columns}."
                )
            raise ValueError(
                f"The reward function {name!r} needs a column {missing!r}, and the {dataset} dataset has only "
                f"{columns}. Add or rename the column, or give the argument a default."
            )


def _required(function: Any) -> list[str]:
    if isinstance(function, nn.Module):
        return []
    try:
        # A decorator may supply what the function inside it needs.
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):  # compiled code may have no signature
        return []
    by_keyword = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return [each.name for each in parameters if each.kind in by_keyword and each.default is each.empty]
