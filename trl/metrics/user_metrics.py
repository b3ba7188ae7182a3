"""Metrics that users' reward functions and rollouts report."""

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from .statistics import Kind, check_kind, result, summarize
from .window import MetricWindow


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value


def _as_list(values: Any) -> list[Any]:
    values = _plain(values)
    return list(values) if isinstance(values, Sequence) and not isinstance(values, str | bytes) else [values]


def _as_floats(values: list[Any]) -> list[float] | None:
    """`values` with NaN for `None`, or `None` if one of them is not a number."""
    numbers = [math.nan if value is None else _plain(value) for value in values]
    return [float(number) for number in numbers] if all(isinstance(number, Real) for number in numbers) else None


def _kind_by_name(key: str) -> Kind:
    first_part, last_part = key.split("/")[0].split("_"), key.split("/")[-1].split("_")
    leading_words = [part[0] for part in (last_part, first_part) if len(part) > 1]
    # A suffix is the outermost statistic: `total_turns_max` is a maximum of totals.
    for word in (last_part[-1], *leading_words):
        if word in ("min", "max"):
            return "min" if word == "min" else "max"
    return "sum" if "total" in leading_words else "mean"


def _columns(
    per_group: Mapping[str, Any], kinds: Mapping[str, Kind] | None, weights: Mapping[str, Any] | None
) -> Iterator[tuple[str, Kind, list[Any], torch.Tensor]]:
    """Each key with its kind, its values and their weights."""
    kinds, weights = kinds or {}, weights or {}
    if unknown := (kinds.keys() | weights.keys()) - per_group.keys():
        raise ValueError(f"Kinds or weights are given for {sorted(unknown)}, but the metrics are {list(per_group)}.")
    for key, values in per_group.items():
        values, kind = _as_list(values), kinds[key] if key in kinds else _kind_by_name(key)
        check_kind(key, kind)
        counts = _as_floats(_as_list(weights[key])) if key in weights else [1.0] * len(values)
        if counts is None or len(counts) != len(values) or not all(0 <= count < math.inf for count in counts):
            raise ValueError(
                f"The metric {key!r} has {len(values)} values, so it needs {len(values)} finite weights of 0 or more, "
                f"but got {weights[key]!r}."
            )
        yield key, kind, values, torch.tensor(counts, dtype=torch.float64)


def aggregate_rollout_metrics(
    per_group: Mapping[str, Any],
    kinds: Mapping[str, Kind] | None = None,
    weights: Mapping[str, Sequence[float]] | None = None,
) -> dict[str, Any]:
    """
    Reduce the metrics of several groups of rollouts to one value for each key, by what the key means.

    Args:
        per_group (`dict[str, list]`):
            Values of each key, one per group. `None` and NaN stand for a group without a value.
        kinds (`dict[str, str]`, *optional*):
            Statistic to take for some of the keys: `"min"`, `"max"`, `"sum"`, `"last"`, `"mean"` or `"std"`. The
            others go by whole words of their name: `min_*`, `*_min` and `*/min` take the minimum, likewise `max`,
            `total_*` takes the sum, and the rest take the mean.
        weights (`dict[str, list[float]]`, *optional*):
            For some of the keys, the number of samples behind each value. They weight a mean or a standard deviation,
            and a value with a weight of 0 is left out of any statistic.

    Returns:
        `dict[str, Any]`: A float for each key, `None` if it has no samples, or the list of its values if they are not
        all numbers.

    Example:
    ```python
    >>> aggregate_rollout_metrics({"max_turns": [2, 5], "total_turns": [3, 8], "timing/generate": [1.0, 2.0]})
    {'max_turns': 5.0, 'total_turns': 11.0, 'timing/generate': 1.5}
    ```
    """
    aggregated: dict[str, Any] = {}
    for key, kind, values, counts in _columns(per_group, kinds, weights):
        numbers = _as_floats(values)
        aggregated[key] = values if numbers is None else result(kind, summarize(kind, numbers, counts))
    return aggregated


def add_rollout_metrics(window: MetricWindow, output: Mapping[str, Any], rows: int) -> None:
    """Record the numbers under `"metrics"` in what a `rollout_func` returned for `rows` rows."""
    if not isinstance(output.get("metrics"), Mapping):
        return
    real_rows = window.count_real(rows)
    for key, kind, values, counts in _columns(
        output["metrics"], output.get("metric_kinds"), output.get("metric_weights")
    ):
        if (numbers := _as_floats(values)) is not None:
            counts[math.ceil(len(values) * real_rows / rows) :] = 0  # the groups of repeated rows
            window.add(key, kind, numbers, counts, source="rollout_func")


def add_reward_function_metrics(window: MetricWindow, logged: Mapping[str, list[Any]], rows: int) -> None:
    """Record what reward functions passed to `log_metric` for a batch of `rows` rows."""
    real_rows = window.count_real(rows)
    for key, calls in logged.items():
        kind: Kind = window.declarations[key][0] if key in window.declarations else "mean"
        for value in calls:
            numbers = _as_floats(_as_list(value))
            if numbers is None or len(numbers) not in (1, rows):
                raise ValueError(
                    f"`log_metric({key!r}, ...)` takes a number, or a list with a number or `None` for each of the "
                    f"{rows} completions, but got {value!r}."
                )
            # One number stands for the whole batch, so in a mean it counts once for each row.
            weight = real_rows if len(numbers) == 1 and kind == "mean" else 1
            window.add(key, kind, window.real(numbers), weight, source="log_metric")
