"""The samples since the last log, kept as one summary for each key."""

from collections import defaultdict
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from transformers import TrainerCallback

from .repeats import count_real_rows, processes_per_batch
from .statistics import Kind, check_kind, merge, result, summarize


TRAINER = "the trainer"


class MetricWindow:
    """Takes this process's own samples. It neither talks to other processes nor waits for the device."""

    def __init__(self) -> None:
        self.declarations: dict[str, tuple[Kind, str]] = {}  # key: (kind, who logs it)
        self.summaries: dict[str, torch.Tensor] = {}
        # The current batch's rows from here on are repeats that even out the processes. `None` means no repeats.
        self.real_rows: int | None = None

    def declare(self, key: str, kind: Kind, source: str) -> None:
        check_kind(key, kind)
        first_kind, first_source = self.declarations.setdefault(key, (kind, source))
        if (kind, source) != (first_kind, first_source):
            raise ValueError(
                f"The metric {key!r} is logged both by {first_source} ({first_kind}) and by {source} ({kind}), which "
                "would mix two statistics. Give yours another name."
            )

    def add(self, key: str, kind: Kind, values: Any, weights: Any = 1.0, source: str = TRAINER) -> None:
        """Add samples to a key. Those with a weight of 0, and NaNs, are left out."""
        self.declare(key, kind, source)
        summary = summarize(kind, values, weights)
        if key in self.summaries:
            summary = merge(kind, torch.stack([self.summaries[key].to(summary), summary]))
        self.summaries[key] = summary

    def real(self, rows: Any) -> Any:
        """The rows of the current batch, without the repeats."""
        return rows[: self.real_rows]

    def count_real(self, rows: int) -> int:
        return rows if self.real_rows is None else min(rows, self.real_rows)

    def is_real(self, row: int) -> bool:
        return self.real_rows is None or row < self.real_rows

    def zero_repeats(self, rows: torch.Tensor) -> None:
        rows[self.count_real(len(rows)) :] = 0

    def clear(self) -> None:
        self.summaries.clear()
        self.real_rows = None

    def take(self) -> dict[str, tuple[Kind, str, list[float]]]:
        """Empty the window into plain numbers, with one transfer from each device."""
        by_device = defaultdict(list)
        for key, summary in self.summaries.items():
            by_device[summary.device].append(key)
        numbers: dict[str, list[float]] = {}
        for keys in by_device.values():
            numbers.update(zip(keys, torch.stack([self.summaries[key] for key in keys]).tolist(), strict=True))
        taken = {key: (*self.declarations[key], numbers[key]) for key in self.summaries}
        self.clear()
        return taken


class MetricWindows(TrainerCallback):
    """A trainer's two windows, `["train"]` and `["eval"]`. It is a callback to drop samples that no log will take."""

    def __init__(self, accelerator: Accelerator, model: torch.nn.Module) -> None:
        self.accelerator, self.model = accelerator, model
        self.windows = {"train": MetricWindow(), "eval": MetricWindow()}
        self.eval_keys: set[str] = set()  # with or without samples

    def __getitem__(self, mode: str) -> MetricWindow:
        return self.windows[mode]

    @property
    def active(self) -> MetricWindow:
        return self["train" if self.model.training else "eval"]

    def for_eval_batch(self, rows: int, generations: int) -> MetricWindow:
        """The evaluation's window, told how many of this batch's rows are not repeats."""
        self["eval"].real_rows = count_real_rows(self.accelerator, rows, generations)
        return self["eval"]

    def add_mean(self, mode: str, key: str, value: float, weight: float) -> None:
        self[mode].add(key, "mean", value, weight)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self["train"].clear()

    def on_predict(self, *args: Any, **kwargs: Any) -> None:
        self["eval"].clear()

    def flush(self, mode: str, logs: dict[str, float], appended: dict[str, list[float]]) -> dict[str, float]:
        """
        Empty a window into one number for each key that has samples.

        Args:
            mode (`str`):
                `"train"` or `"eval"`.
            logs (`dict[str, float]`):
                What the trainer's `log` was called with.
            appended (`dict[str, list[float]]`):
                Floats that a subclass has appended. Each key gives their mean, in place of the window's own number.
        """
        # Every process makes `Trainer`'s own calls. A user's may come from one alone, and must not block.
        is_trainers_call = "loss" in logs or any(key.endswith("_runtime") for key in logs)
        metrics = self._join_processes(self[mode]) if is_trainers_call or self.accelerator.num_processes == 1 else {}
        for key, floats in appended.items():
            if floats:  # merely reading a key of the trainer's `defaultdict` leaves an empty list
                metrics[key] = result("mean", summarize("mean", [float(value) for value in floats]))
        if mode == "eval":
            self.eval_keys.update(metrics)
        return {key: value for key, value in metrics.items() if value is not None}

    def _join_processes(self, window: MetricWindow) -> dict[str, float | None]:
        pieces = defaultdict(list)
        for taken in gather_object([window.take()])[:: processes_per_batch(self.accelerator)]:
            for key, (kind, source, summary) in taken.items():
                window.declare(key, kind, source)
                pieces[key].append(summary)
        metrics = {}
        for key, summaries in pieces.items():
            kind, _ = window.declarations[key]
            metrics[key] = result(kind, merge(kind, torch.tensor(summaries, dtype=torch.float64)))
        return metrics

    def had_no_samples(self, name: str | None, metrics: dict[str, float]) -> bool:
        """Whether an evaluation's `metrics` lack `name` for want of samples, and not because it is misspelt."""
        prefixes = [key.removesuffix("runtime") for key in metrics if key.endswith("_runtime")]
        missing = {prefix + key for prefix in prefixes for key in self.eval_keys} - metrics.keys()
        return name in missing or f"eval_{name}" in missing
