"""Estimates over prompts. `rewards` is (prompts, generations), with NaN for a completion without a score."""

import math
from collections import Counter

import torch


def pass_rates(rewards: torch.Tensor, threshold: float, k: int) -> tuple[float, float]:
    """
    Unbiased estimates of pass@k and pass^k.

    They are the share of a prompt's subsets of `k` scored completions in which any, or all, reach `threshold`,
    averaged over the prompts that have such a subset. Without any, both are NaN.
    """
    scored, passed = (~rewards.isnan()).sum(1), (rewards >= threshold).sum(1)
    outcomes = Counter(zip(scored[scored >= k].tolist(), passed[scored >= k].tolist(), strict=True))
    if not outcomes:
        return math.nan, math.nan
    # Python's integers hold these binomials exactly, however many generations there are.
    none_pass = sum(math.comb(n - c, k) / math.comb(n, k) * prompts for (n, c), prompts in outcomes.items())
    all_pass = sum(math.comb(c, k) / math.comb(n, k) * prompts for (n, c), prompts in outcomes.items())
    return 1 - none_pass / outcomes.total(), all_pass / outcomes.total()


def standard_error(rewards: torch.Tensor) -> float:
    """Of the mean reward. A prompt's completions are not independent, so each prompt is one sample."""
    scored = (~rewards.isnan()).sum(1)
    prompts = int((scored > 0).sum())
    if prompts < 2:
        return math.nan
    rewards = rewards.double()
    residuals = (rewards - rewards.nanmean()).nansum(1)
    return math.sqrt(prompts / (prompts - 1)) * float(residuals.norm() / scored.sum())
