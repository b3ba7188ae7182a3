"""One pass over an evaluation set, from its first random number to its last metric."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from transformers import set_seed
from transformers.trainer_utils import denumpify_detensorize

from ..metrics.records import total_rewards
from ..metrics.repeats import processes_per_batch
from ..metrics.window import MetricWindow
from .estimates import estimates
from .randomness import derive_seed, restored_randomness
from .settings import check_compute_metrics, check_whole_groups


_OWN_ARGUMENTS = {"prompts", "completions", "rewards", "rewards_per_func", "trainer_state"}


@dataclass
class _Batch:
    """One process's rows, without the loader's repeats."""

    rewards_per_func: torch.Tensor
    rows: list[dict[str, Any]]  # kept only for `compute_metrics`


def _with_none(rewards: torch.Tensor) -> list[float | None]:
    return [None if math.isnan(reward) else reward for reward in rewards.tolist()]


class Evaluation:
    """
    What a trainer keeps while it evaluates.

    Args:
        args ([`GRPOConfig`] or [`RLOOConfig`]):
            Configuration of the run.
        accelerator ([`~accelerate.Accelerator`]):
            Accelerator of the run.
        window (`MetricWindow`):
            Window of the evaluation's metrics.
        compute_metrics (`Callable`, *optional*):
            User's function of all the completions.
    """

    def __init__(
        self, args: Any, accelerator: Accelerator, window: MetricWindow, compute_metrics: Callable[..., Any] | None
    ) -> None:
        if compute_metrics is not None:
            check_compute_metrics(compute_metrics)
        self.args, self.accelerator, self.window, self.compute_metrics = args, accelerator, window, compute_metrics
        self.batch_seed = args.seed  # the same on every process
        self.computes_loss = True  # which takes a second pass over every completion
        self._batches: list[_Batch] | None = None  # `None` between evaluations
        self.rewards = torch.empty(0, 0, 0)  # of the last evaluation: (prompts, generations, functions)

    @contextmanager
    def running(self, generations: int) -> Iterator[None]:
        check_whole_groups(self.args, generations)
        self.window.clear()  # of an evaluation that was interrupted
        self._generations, self._batches, self.batch_seed = generations, [], self.args.seed
        try:
            with restored_randomness(self.accelerator.device):
                self.seed_next_batch()  # the loader draws too, before the first batch
                yield
        finally:
            self._batches = None

    def seed_next_batch(self) -> None:
        """Each batch starts afresh, so that two checkpoints get the same draws however long earlier ones ran."""
        if self._batches is not None:
            self.batch_seed = derive_seed(self.batch_seed)
            replica = self.accelerator.process_index // processes_per_batch(self.accelerator)
            set_seed(derive_seed(self.batch_seed, replica))

    def add(
        self,
        examples: list[dict[str, Any]],
        prompts: list[Any],
        completions: list[Any],
        completion_ids: list[list[int]],
        rewards_per_func: torch.Tensor,
    ) -> None:
        """Keep this process's batch, if an evaluation is running."""
        if self._batches is None:
            return
        rows = []
        if self.compute_metrics is not None:
            if taken := examples[0].keys() & _OWN_ARGUMENTS:
                raise ValueError(
                    f"The dataset's column {taken.pop()!r} has the name of an argument that `compute_metrics` already "
                    "gets. Rename the column."
                )
            rows = [
                {name: value for name, value in example.items() if name != "prompt"}
                | {"prompts": prompt, "completions": completion, "completion_ids": list(ids)}
                for example, prompt, completion, ids in zip(
                    examples, prompts, completions, completion_ids, strict=True
                )
            ]
        self._batches.append(_Batch(self.window.real(rewards_per_func).cpu(), self.window.real(rows)))

    def finish(self, names: list[str], weights: torch.Tensor, trainer_state: Any, prefix: str) -> dict[str, Any]:
        """Add the estimates over prompts to the window, and return the metrics of `compute_metrics`."""
        by_process = gather_object([self._batches])[:: processes_per_batch(self.accelerator)]
        batches = [batch for step in zip(*by_process, strict=True) for batch in step]  # in the dataset's order
        if not batches:
            return {}
        rewards_per_func = torch.cat([batch.rewards_per_func for batch in batches])
        self.rewards = rewards_per_func.view(-1, self._generations, len(names))
        pass_at_k, threshold = self.args.pass_at_k or [], self.args.pass_threshold
        for key, estimate in estimates(self.rewards, names, weights, pass_at_k, threshold):
            if key != "reward" and not key.endswith("/mean"):  # the window has the means already
                self.window.add(key, "last", estimate.mean)
            self.window.add(f"{key}_stderr", "last", estimate.stderr)
        if self.compute_metrics is None:
            return {}

        rows = [row for batch in batches for row in batch.rows]
        columns = dict.fromkeys(name for row in rows for name in row)
        by_name = dict(zip(names, rewards_per_func.unbind(1), strict=True))
        metrics = self.compute_metrics(
            **{name: [row.get(name) for row in rows] for name in columns},
            rewards=_with_none(total_rewards(rewards_per_func, weights)),
            rewards_per_func={name: _with_none(scores) for name, scores in by_name.items()},
            trainer_state=trainer_state,
        )
        if not isinstance(metrics, dict):
            raise TypeError(f"`compute_metrics` must return a dict of metrics, but it returned {metrics!r}.")
        metrics = {key.removeprefix(f"{prefix}_"): value for key, value in denumpify_detensorize(metrics).items()}
        for key in metrics:
            self.window.declare(key, "last", "compute_metrics")
        return {f"{prefix}_{key}": value for key, value in metrics.items()}
