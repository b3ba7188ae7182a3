"""Statistics that can be worked out piece by piece.

A summary is three numbers: the samples' total weight, their statistic so far (the mean, for a standard deviation) and
their sum of squared deviations. One sample is a summary too, so adding a batch, extending a window and joining
processes are all `merge`. Nothing but `result` waits for the device.
"""

import math
from typing import Any, Literal, get_args

import torch


Kind = Literal["min", "max", "sum", "last", "mean", "std"]


def check_kind(key: str, kind: str) -> None:
    if kind not in get_args(Kind):
        raise ValueError(f"The metric {key!r} cannot be reduced by {kind!r}. Use one of: {', '.join(get_args(Kind))}.")


def merge(kind: Kind, summaries: torch.Tensor) -> torch.Tensor:
    """(pieces, 3) -> (3,). Pieces with no weight, or a NaN, are left out."""
    if len(summaries) == 0:
        return summaries.new_zeros(3)
    counts = (summaries[:, 0] > 0) & ~summaries[:, 1].isnan()
    weights, values, spreads = summaries.where(counts[:, None], 0).unbind(1)
    weight, spread = weights.sum(), spreads.sum()
    match kind:
        case "min":
            value = values.where(counts, math.inf).min()
        case "max":
            value = values.where(counts, -math.inf).max()
        case "sum":
            value = values.sum()
        case "last":
            value = values.gather(0, counts.cumsum(0).argmax(0, keepdim=True))[0]
        case "mean" | "std":
            value = (weights * values).sum() / weight
    if kind == "std":
        # Deviations from the mean, not raw squares, which would cancel for large rewards that are close together.
        spread = spread + (weights * (values - value) ** 2).sum()
    return torch.stack([weight, value, spread])


def summarize(kind: Kind, values: Any, weights: Any = 1.0) -> torch.Tensor:
    """The summary of a number, list or tensor of samples. `weights` is a number, or a tensor on their device."""
    values = values.detach() if isinstance(values, torch.Tensor) else torch.tensor(values, dtype=torch.float64)
    values = values.to(torch.float32 if values.is_mps else torch.float64)
    samples = [torch.ones_like(values) * weights, values, torch.zeros_like(values)]
    return merge(kind, torch.stack(samples, dim=-1).reshape(-1, 3))


def result(kind: Kind, summary: torch.Tensor) -> float | None:
    """The statistic, or `None` where it has too few samples. A standard deviation has Bessel's correction."""
    weight, value, spread = summary.tolist()
    if weight <= (1 if kind == "std" else 0):
        return None
    value = math.sqrt(spread / (weight - 1)) if kind == "std" else value
    return None if math.isnan(value) else value
