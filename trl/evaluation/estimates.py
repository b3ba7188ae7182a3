"""Estimates over prompts. A prompt's completions are not independent, so each prompt is one sample."""

import math
from collections.abc import Iterator, Sequence

import torch

from ..metrics.records import total_rewards


class Estimate:
    """
    A mean, and each prompt's part in its error.

    Args:
        values (`torch.Tensor`):
            Of shape (prompts, values), with NaN where one is missing.
    """

    def __init__(self, values: torch.Tensor) -> None:
        values, counts = values.double(), (~values.isnan()).sum(1)
        self.mean = float(values.nanmean())
        self.is_scored = counts > 0
        self.prompt_means = values.nanmean(1)
        self.residuals = (values - self.mean).nansum(1) / counts.sum()

    @property
    def stderr(self) -> float:
        return standard_error(self.residuals, int(self.is_scored.sum()))


def standard_error(residuals: torch.Tensor, prompts: int) -> float:
    return math.sqrt(prompts / (prompts - 1)) * float(residuals.norm()) if prompts > 1 else math.nan


def _share_of_subsets(among: torch.Tensor, scored: torch.Tensor, k: int) -> torch.Tensor:
    """For each prompt, the share of the subsets of `k` of its `scored` completions that lie within `among` of them."""
    pairs = list(zip(among.tolist(), scored.tolist(), strict=True))
    # Python's integers hold these binomials exactly, however many generations there are.
    shares = {(c, n): math.comb(c, k) / math.comb(n, k) if n >= k else math.nan for c, n in set(pairs)}
    return torch.tensor([shares[pair] for pair in pairs], dtype=torch.float64)[:, None]


def estimates(
    rewards: torch.Tensor, names: Sequence[str], weights: torch.Tensor, pass_at_k: Sequence[int], threshold: float
) -> Iterator[tuple[str, Estimate]]:
    """
    Each mean reward and each pass rate, under the key that it is logged by.

    `rewards` is (prompts, generations, functions), with NaN for no score. pass@k and pass^k are the share of a
    prompt's subsets of `k` scored completions in which any, or all, reach `threshold`, which is unbiased.
    """
    yield "reward", Estimate(total_rewards(rewards.flatten(0, 1), weights).view(rewards.shape[:2]))
    for name, scores in zip(names, rewards.unbind(2), strict=True):
        yield f"rewards/{name}/mean", Estimate(scores)
        scored, passed = (~scores.isnan()).sum(1), (scores >= threshold).sum(1)
        for k in pass_at_k:
            yield f"rewards/{name}/pass@{k}", Estimate(1 - _share_of_subsets(scored - passed, scored, k))
            yield f"rewards/{name}/pass^{k}", Estimate(_share_of_subsets(passed, scored, k))
