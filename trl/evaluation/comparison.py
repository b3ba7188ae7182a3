"""Pairs two results prompt by prompt, which takes the prompts' difficulty out of the noise."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

import torch

from .estimates import Estimate, standard_error
from .result import Result


CONFIDENCE = 0.95
# Five prompts move the same way by chance once in 16 times, however small their standard error is.
_FEWEST_MOVED = 6


@dataclass
class Change:
    before: float
    size: float
    stderr: float
    margin: float  # half the width of the confidence interval
    moved: int  # prompts whose own value differs

    @property
    def is_beyond_noise(self) -> bool:
        return abs(self.size) > self.margin and self.moved >= _FEWEST_MOVED


@cache
def _critical_value(freedom: int) -> float:
    """Of Student's t. Written as √freedom · tan(angle), it has a density in proportion to cos(angle)^(freedom − 1)."""
    edges = torch.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 200_001, dtype=torch.float64)
    mass = ((edges[:-1] + edges[1:]) / 2).cos().pow(freedom - 1).cumsum(0)
    return math.sqrt(freedom) * math.tan(edges[1:][torch.searchsorted(mass, CONFIDENCE * mass[-1])])


def paired_change(before: Estimate, after: Estimate) -> Change:
    """Both are over the same prompts, in the same order."""
    fewest = int(min(before.is_scored.sum(), after.is_scored.sum()))
    stderr = margin = math.nan
    if fewest > 1:
        stderr = standard_error(after.residuals - before.residuals, int((before.is_scored | after.is_scored).sum()))
        margin = _critical_value(fewest - 1) * stderr
    moved = ~torch.isclose(before.prompt_means, after.prompt_means, rtol=1e-6, atol=0, equal_nan=True)
    return Change(before.mean, after.mean - before.mean, stderr, margin, int(moved.sum()))


def check_same_prompts(earlier: Result, prompts: list[str], folder: str) -> None:
    shared = (Counter(earlier.prompts) & Counter(prompts)).total()
    if not shared == len(prompts) == len(earlier.prompts):
        raise ValueError(
            f"The result in {folder} is of other prompts: it has {len(earlier.prompts)}, this dataset has "
            f"{len(prompts)}, and {shared} are in both. Evaluate both models on the same prompts, or leave out "
            "`compare_to`."
        )


def check_shared_rewards(earlier: Result, names: list[str], folder: str) -> None:
    if set(names).isdisjoint(earlier.names):
        raise ValueError(
            f"The result in {folder} has the rewards {earlier.names}, and this run has {names}. Use the same reward "
            "functions for both, or leave out `compare_to`."
        )


def compare(earlier: Result, result: Result) -> tuple[dict[str, Change], list[str]]:
    """The change of each estimate that both have, and remarks on what differs beside the model."""
    has_same_rows = Counter(earlier.rows) == Counter(result.rows)
    # Whole rows tell apart equal prompts, such as one question about several documents.
    order = _pairing(earlier.rows, result.rows) if has_same_rows else _pairing(earlier.prompts, result.prompts)
    rewards = torch.full((len(order), earlier.rewards.size(1), len(result.names)), math.nan)
    for place, name in enumerate(result.names):
        if name in earlier.names:
            rewards[:, :, place] = earlier.rewards[order, :, earlier.names.index(name)]
    before = replace(result, rewards=rewards).estimates()  # by this run's weights and threshold
    new = [name for name in result.names if name not in earlier.names]
    if any(weight for name, weight in zip(result.names, result.weights, strict=True) if name in new):
        del before["reward"]
    changes = {key: paired_change(before[key], after) for key, after in result.estimates().items() if key in before}

    remarks = []
    if settings := [
        f"`{name}` was {earlier.settings.get(name)!r} and is {result.settings.get(name)!r}"
        for name in earlier.settings | result.settings
        if earlier.settings.get(name) != result.settings.get(name)
    ]:
        remarks.append(f"The sampling settings differ, so a change may not be the model's: {'; '.join(settings)}.")
    if not has_same_rows:
        remarks.append("The prompts are the same, but the dataset's other columns differ.")
    if new:
        total = "" if "reward" in before else ", so the total is not compared either"
        remarks.append(f"The earlier result has no {', '.join(new)}{total}.")
    if _scoring(earlier) != _scoring(result):
        remarks.append("Its figures are worked out again with this run's `reward_weights` and `pass_threshold`.")
    return {key: change for key, change in changes.items() if not math.isnan(change.size)}, remarks


def _pairing(earlier: list[str], later: list[str]) -> list[int]:
    """The place in `earlier` of each item of `later`. Equal items keep their order."""
    in_earlier, in_later = (sorted(range(len(keys)), key=keys.__getitem__) for keys in (earlier, later))
    return [place for _, place in sorted(zip(in_later, in_earlier, strict=True))]


def _scoring(result: Result) -> tuple[dict[str, float], float]:
    weights = {name: weight for name, weight in zip(result.names, result.weights, strict=True) if weight}
    return weights, result.pass_threshold
