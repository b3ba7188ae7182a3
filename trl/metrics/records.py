"""The keys that the trainers share, each with its kind and its samples. Tensors hold one process's batch."""

import torch

from .statistics import Kind
from .window import MetricWindow


_MEAN_AND_RANGE: tuple[Kind, ...] = ("mean", "min", "max")


def add_completions(window: MetricWindow, lengths: torch.Tensor, is_truncated: torch.Tensor) -> None:
    lengths, is_truncated = window.real(lengths), window.real(is_truncated)
    for kind in _MEAN_AND_RANGE:
        window.add(f"completions/{kind}_length", kind, lengths)
    window.add("completions/clipped_ratio", "mean", is_truncated)
    for kind in _MEAN_AND_RANGE:
        window.add(f"completions/{kind}_terminated_length", kind, lengths, ~is_truncated)


def add_tool_calls(window: MetricWindow, calls: int, failures: int, rows: int) -> None:
    completions = window.count_real(rows)
    window.add("tools/call_frequency", "mean", calls / max(completions, 1), completions)
    window.add("tools/failure_frequency", "mean", failures / max(calls, 1), calls)


def total_rewards(rewards_per_func: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """(rows, functions) -> (rows,), with NaN where no function gave a score."""
    totals = (rewards_per_func * weights.to(rewards_per_func.device)).nansum(1)
    return totals.masked_fill(rewards_per_func.isnan().all(1), torch.nan)


def add_rewards(
    window: MetricWindow,
    names: list[str],
    rewards_per_func: torch.Tensor,
    weights: torch.Tensor,
    in_flat_group: torch.Tensor,
) -> None:
    """`rewards_per_func` is (rows, functions), with NaN where a function gave no score."""
    rewards_per_func = window.real(rewards_per_func)
    for name, rewards in zip(names, rewards_per_func.unbind(1), strict=True):
        window.add(f"rewards/{name}/mean", "mean", rewards)
        window.add(f"rewards/{name}/std", "std", rewards)
    totals = total_rewards(rewards_per_func, weights)
    window.add("reward", "mean", totals)
    window.add("reward_std", "std", totals)
    window.add("frac_reward_zero_std", "mean", window.real(in_flat_group))


def add_per_token(window: MetricWindow, key: str, kind: Kind, values: torch.Tensor, mask: torch.Tensor) -> None:
    """Count each token in `mask` or, if `values` is (rows, 1), each sequence that has such a token."""
    window.add(key, kind, values, mask if values.size(1) > 1 else mask.any(1, keepdim=True))


def add_clipping(window: MetricWindow, is_low: torch.Tensor, is_high: torch.Tensor, mask: torch.Tensor) -> None:
    for side, is_clipped in {"low": is_low, "high": is_high, "region": is_low | is_high}.items():
        add_per_token(window, f"clip_ratio/{side}_mean", "mean", is_clipped, mask)
    # Over each sequence's share of clipped tokens, which is NaN for one without tokens.
    window.add("clip_ratio/low_min", "min", (is_low * mask).sum(1) / mask.sum(1))
    window.add("clip_ratio/high_max", "max", (is_high * mask).sum(1) / mask.sum(1))


def add_sampling(
    window: MetricWindow,
    logp_difference: torch.Tensor,
    ratio: torch.Tensor,
    raw_ratio: torch.Tensor,
    is_modified: torch.Tensor,
    mask: torch.Tensor,
) -> None:
    """How far vLLM's log-probabilities are from the model's, and the ratios that correct for it."""
    window.add("sampling/sampling_logp_difference/mean", "mean", logp_difference.abs(), mask)
    window.add("sampling/sampling_logp_difference/max", "max", logp_difference.abs(), mask)
    for kind in _MEAN_AND_RANGE:
        add_per_token(window, f"sampling/importance_sampling_ratio/{kind}", kind, ratio, mask)
        add_per_token(window, f"sampling/raw_importance_sampling_ratio/{kind}", kind, raw_ratio, mask)
    add_per_token(window, "sampling/frac_modified_importance_sampling_ratio", "mean", is_modified, mask)


def add_loss_per_row(window: MetricWindow, key: str, loss: torch.Tensor, rows: int) -> None:
    """`loss` is a mean over `rows` rows, to which the repeats contributed 0."""
    real_rows = window.count_real(rows)
    window.add(key, "mean", loss * (rows / max(real_rows, 1)), real_rows)


def add_pairs(window: MetricWindow, chosen: torch.Tensor, rejected: torch.Tensor) -> None:
    chosen, rejected = window.real(chosen).float(), window.real(rejected).float()
    for kind in _MEAN_AND_RANGE:
        window.add(f"{kind}_reward", kind, torch.cat([chosen, rejected]))
    window.add("accuracy", "mean", chosen > rejected)
    window.add("margin", "mean", chosen - rejected)
