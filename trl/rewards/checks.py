"""Stops a run at a reward that would corrupt it, and keeps rounding from rewarding a group of equals."""

import math
from collections.abc import Iterable, Mapping, Set
from typing import Any

import torch


_CONTRACT = "It must return a list with a finite number for each completion, or `None` where it does not apply."
_LARGEST_REWARD = 1e18  # a standard deviation squares it, in float32


def _sample(row: int, prompts: list[Any], completions: list[Any]) -> str:
    return f"sample {row} of the batch (prompt {prompts[row]!r:.200}, completion {completions[row]!r:.200})"


def as_rewards(returned: Any, name: str, prompts: list[Any], completions: list[Any]) -> list[float]:
    """What a reward function returned, as floats, with NaN for `None`. Its length is the caller's to check."""
    is_scalar = getattr(returned, "ndim", None) == 0 or not isinstance(returned, Iterable)
    if is_scalar or isinstance(returned, str | bytes | Mapping | Set):
        raise TypeError(
            f"The reward function {name!r} returned {returned!r:.60} for a batch of {len(prompts)} completions, which "
            f"starts with {_sample(0, prompts, completions)}. {_CONTRACT}"
        )
    rewards = []
    for row, reward in enumerate(returned):
        try:
            # Unlike `float`, this takes no text.
            rewards.append(math.nan if reward is None else math.fsum([reward]))
        except (TypeError, ValueError, OverflowError):
            sample = _sample(min(row, len(prompts) - 1), prompts, completions)
            raise TypeError(
                f"The reward function {name!r} returned {reward!r:.60} for {sample}. {_CONTRACT}"
            ) from None
    return rewards


def check_finite(rewards_per_func: torch.Tensor, names: list[str], prompts: list[Any], completions: list[Any]) -> None:
    for row, func in (rewards_per_func.abs() > _LARGEST_REWARD).nonzero().tolist():
        raise ValueError(
            f"The reward function {names[func]!r} returned {rewards_per_func[row, func]:g} for "
            f"{_sample(row, prompts, completions)}. Rewards must be finite, and at most {_LARGEST_REWARD:g} in size. "
            "Use a finite penalty, or `None` where the function does not apply."
        )


def in_group_of_equals(rewards: torch.Tensor, generations: int) -> torch.Tensor:
    """(rows,) -> (rows,). Whether a row's group has at least two scores, all the same. NaN is no score."""
    groups = rewards.view(-1, generations)
    are_equal = groups.nan_to_num(-math.inf).amax(1) == groups.nan_to_num(math.inf).amin(1)
    return (are_equal & ((~groups.isnan()).sum(1) > 1)).repeat_interleave(generations)
