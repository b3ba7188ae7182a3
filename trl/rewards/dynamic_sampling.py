"""DAPO's dynamic sampling (https://huggingface.co/papers/2503.14476): replaces groups whose rewards are all equal.

It stands between the rewards and everything after them, so no log-probability is computed for a group that is dropped,
and advantages are normalized over the batch that is trained on.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from accelerate.logging import get_logger
from accelerate.utils import gather_object

from ..data.prompt_checks import PromptChecks
from ..data.prompt_loader import data_seed
from ..data.refills import Refills
from ..metrics import MetricWindow, records, user_metrics
from .checks import in_group_of_equals


logger = get_logger(__name__)

_MEMORY = 0.8  # the weight that earlier rounds keep, with each new one, in the share of groups that survive


class Rollout(NamedTuple):
    """Each part has an item for each row, or is `None`."""

    prompts: Any
    prompt_ids: Any
    completion_ids: Any
    completions: Any
    images: Any
    tool_masks: Any = None
    sampling_log_probs: Any = None
    sampling_masks: Any = None


@dataclass
class Source:
    """A trainer's way from a dataset's rows to their completions, and from those to every process's rewards."""

    roll_out: Callable[[list[dict[str, Any]]], Rollout]
    calculate_rewards: Callable[..., torch.Tensor]
    reward_names: list[str]
    reward_weights: torch.Tensor


@dataclass
class RewardLogs:
    window: MetricWindow
    metrics: dict[str, list[Any]]  # that `log_metric` has been given
    columns: dict[str, list[Any]]  # that `log_extra` has been given


@dataclass
class _Row:
    rollout: tuple[Any, ...]
    logged: dict[str, Any]  # by `log_extra`
    rewards: list[float]


def check_dynamic_sampling(args: Any) -> None:
    if not args.dynamic_sampling:
        return
    if not isinstance(args.dynamic_sampling_max_rounds, int) or args.dynamic_sampling_max_rounds < 2:
        raise ValueError(
            f"`dynamic_sampling_max_rounds` is {args.dynamic_sampling_max_rounds!r}. The first round is the batch "
            "itself, so use a whole number from 2 up, or turn `dynamic_sampling` off."
        )
    if args.parallelism_config is not None and args.parallelism_config.tp_enabled:
        raise ValueError("`dynamic_sampling` does not support tensor parallelism. Turn one of them off.")


def add_rollout_fields(examples: list[dict[str, Any]], fields: dict[str, Any]) -> None:
    """Hand what else a `rollout_func` returned to the reward functions: a list row by row, anything else to all."""
    for name, values in fields.items():
        values = values if isinstance(values, list) else [values] * len(examples)
        for example, value in zip(examples, values, strict=False):
            example[name] = value


class DynamicSampling:
    """Fills the generation batches of a GRPO or RLOO trainer. What it has to remember is in the trainer's state."""

    def __init__(self, args: Any, prompt_checks: PromptChecks, logs: RewardLogs) -> None:
        self.args, self.prompt_checks, self.logs = args, prompt_checks, logs
        self._refills: Refills | None = None
        self._dataset = None  # which may be swapped between runs

    def fill(
        self, source: Source, examples: list[dict[str, Any]], dataset: Any, state: Any
    ) -> tuple[Rollout, torch.Tensor]:
        """This process's rows of a full batch, and the rewards of every process's, (rows, functions)."""
        args, rows_here, columns = self.args, len(examples), list(examples[0])
        needed = rows_here * args.world_size // args.num_generations
        # `Trainer` saves this dict in every checkpoint.
        memory = state.stateful_callbacks.setdefault("DynamicSampling", {"drawn": 0, "kept": 0, "of": 0})
        with_signal: list[list[_Row]] = []
        without: list[list[_Row]] = []
        for rounds in range(1, args.dynamic_sampling_max_rounds + 1):
            if rounds > 1:
                examples = self._refill(dataset, memory, needed - len(with_signal), needed, columns)
            groups, has_signal = self._run_round(source, examples)
            for group, is_kept in zip(groups, has_signal, strict=True):
                (with_signal if is_kept else without).append(group)
            memory["kept"] = _MEMORY * memory["kept"] + sum(has_signal)
            memory["of"] = _MEMORY * memory["of"] + len(groups)
            if len(with_signal) >= needed:
                break
        else:
            logger.warning(
                f"dynamic_sampling: after {rounds} rounds, only {len(with_signal)} of the batch's {needed} groups "
                "have rewards that differ. It goes on with those, and groups of equal rewards in the other places."
            )

        window, generated = self.logs.window, len(with_signal) + len(without)
        kept = min(len(with_signal), needed)
        window.add("dynamic_sampling/rounds", "mean", rounds)
        window.add("dynamic_sampling/kept_share", "mean", kept / generated, generated)
        window.add("dynamic_sampling/filled_share", "mean", kept / needed)

        rows = [row for group in (with_signal + without)[:needed] for row in group]
        own = rows[args.process_index * rows_here :][:rows_here]
        for column in {column for row in rows for column in row.logged}:
            self.logs.columns[column] = [row.logged.get(column) for row in own]
        parts = zip(*(row.rollout for row in own), strict=True)
        rollout = Rollout(*(list(part) if any(item is not None for item in part) else None for part in parts))
        return rollout, torch.tensor([row.rewards for row in rows], device=args.device)

    def _refill(
        self, dataset: Any, memory: dict[str, Any], missing: int, most: int, columns: list[str]
    ) -> list[dict[str, Any]]:
        """This process's rows of enough prompts to bring `missing` groups, but no more than a batch's memory holds."""
        args, generations = self.args, self.args.num_generations
        if self._refills is None or self._dataset is not dataset:
            self._dataset, self._refills = (
                dataset,
                Refills(self.prompt_checks.checked(dataset, "train"), data_seed(args)),
            )
        wanted = missing * memory["of"] / memory["kept"] if memory["kept"] else most
        step = args.world_size // math.gcd(args.world_size, generations)  # so that processes get equal rows
        prompts = self._refills.take(memory["drawn"], math.ceil(min(wanted, most) / step) * step)
        memory["drawn"] += len(prompts)
        rows = [{name: prompt.get(name) for name in columns} for prompt in prompts for _ in range(generations)]
        rows_here = len(rows) // args.world_size
        return [copy.deepcopy(row) for row in rows[args.process_index * rows_here :][:rows_here]]

    def _run_round(self, source: Source, examples: list[dict[str, Any]]) -> tuple[list[list[_Row]], list[bool]]:
        """Generate, reward and log. Every process gets all the groups, since any may have to train on one."""
        rollout, logs, generations = source.roll_out(examples), self.logs, self.args.num_generations
        rewards = source.calculate_rewards(examples, rollout.prompts, rollout.completions, rollout.completion_ids)
        are_equal, has_signal = _judge(rewards, source.reward_weights, generations, vars(self.args))

        first = self.args.process_index * len(examples)
        here = slice(first, first + len(examples))
        records.add_rewards(logs.window, source.reward_names, rewards[here], source.reward_weights, are_equal[here])
        user_metrics.add_reward_function_metrics(logs.window, logs.metrics, len(examples))
        own = [
            _Row(
                tuple(None if part is None else part[row] for part in rollout),
                {column: values[row] for column, values in logs.columns.items()},
                scores,
            )
            for row, scores in enumerate(rewards[here].tolist())
        ]
        logs.metrics.clear()
        logs.columns.clear()
        rows = gather_object(own)
        return [rows[start : start + generations] for start in range(0, len(rows), generations)], has_signal.tolist()


def _judge(
    rewards_per_func: torch.Tensor, weights: torch.Tensor, generations: int, settings: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row, whether its group's rewards are equal. For each group, whether two of them differ."""
    weighted = rewards_per_func * weights.to(rewards_per_func.device)
    totals = records.total_rewards(rewards_per_func, weights)
    if settings.get("reward_clip_range"):
        totals = totals.clamp(*settings["reward_clip_range"])
    compared = weighted if settings.get("multi_objective_aggregation") == "normalize_then_sum" else totals[:, None]
    groups = compared.view(-1, generations, compared.size(1))
    differ = (groups.nan_to_num(-math.inf).amax(1) > groups.nan_to_num(math.inf).amin(1)).any(1)
    return in_group_of_equals(totals, generations) & ~differ.repeat_interleave(generations), differ
