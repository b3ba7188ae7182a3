"""Weighs every pair of an optimizer step alike, however the step is cut into batches and spread over processes."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object, send_to_device
from transformers import TrainerCallback

from ..metrics import count_real_rows


class StepWeights(TrainerCallback):
    """`Trainer` averages the batches' mean losses, so a pair in a short batch would count for more than the others."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self._weights: list[tuple[int, float]] = []
        self._trained = 0

    def fetch(self, loader: Iterator[Any], count: int) -> Iterator[Any]:
        """The batches of the next optimizer step. Call on every process."""
        batches, pairs = [], []
        for batch in islice(loader, count):
            batches.append(batch)
            # At once, because only now does the loader tell whether this was its last batch.
            rows = len(batch.get("attention_mask", ())) if isinstance(batch, Mapping) else 0
            pairs.append(count_real_rows(self.accelerator, rows // 2) if rows else 0)
        by_process = gather_object([pairs])
        most, total = max(map(len, by_process)), sum(map(sum, by_process))
        if min(map(len, by_process)) < most:
            # Processes with their own shards of a stream run out at different times, but must make the same passes.
            spare = gather_object([send_to_device(batch, "cpu") for batch in batches[:1]])[0]
            pairs += [0] * (most - len(batches))
            batches += [spare] * (most - len(batches))
        self._trained = 0
        self._weights = [(own, own * most * len(by_process) / total) for own in pairs] if total else []
        return iter(batches)

    def of(self, batch: int | None = None) -> tuple[int | None, float]:
        """A batch's count of pairs that are no repeats, and the factor for their loss. By default, the latest's."""
        batch = self._trained if batch is None else batch
        return self._weights[batch] if batch < len(self._weights) else (None, 1.0)

    def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
        self._trained += 1

    on_step_end = on_substep_end
