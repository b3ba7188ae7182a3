"""DAPO's dynamic sampling (https://huggingface.co/papers/2503.14476): replaces groups whose rewards are all equal.

It stands between the rewards and everything after them, so no log-probability is computed for a group that is dropped,
and advantages are normalized over the batch that is trained on.
"""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.logging import get_logger
from accelerate.utils import gather_object

from ..data.prompt_loader import data_seed
from ..data.refills import Refills
from ..metrics import record_reward_function_metrics, record_rewards
from ..metrics.records import total_rewards
from .checks import in_group_of_equals


logger = get_logger(__name__)

# Each part has an item for each row, or is `None`. The first four: prompts, prompt IDs, completion IDs, completions.
Rollout = tuple[Any, ...]

_MEMORY = 0.8  # the weight that earlier rounds keep, with each new one, in the share of groups that survive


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

    def __init__(self) -> None:
        self._refills: Refills | None = None
        self._train_dataset = None  # which may be swapped between runs

    def fill(self, trainer: Any, examples: list[dict[str, Any]]) -> tuple[Rollout, torch.Tensor]:
        """This process's rows of a full batch, and the rewards of every process's, (rows, functions)."""
        args, rows_here, columns = trainer.args, len(examples), list(examples[0])
        needed = rows_here * args.world_size // trainer.num_generations
        # `Trainer` saves this dict in every checkpoint.
        memory = trainer.state.stateful_callbacks.setdefault("DynamicSampling", {"drawn": 0, "kept": 0, "of": 0})
        with_signal: list[list[_Row]] = []
        without: list[list[_Row]] = []
        for rounds in range(1, args.dynamic_sampling_max_rounds + 1):
            if rounds > 1:
                examples = self._refill(trainer, memory, needed - len(with_signal), needed, columns)
            groups, has_signal = _run_round(trainer, examples)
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

        window, generated = trainer._metric_windows["train"], len(with_signal) + len(without)
        kept = min(len(with_signal), needed)
        window.add("dynamic_sampling/rounds", "mean", rounds)
        window.add("dynamic_sampling/kept_share", "mean", kept / generated, generated)
        window.add("dynamic_sampling/filled_share", "mean", kept / needed)

        rows = [row for group in (with_signal + without)[:needed] for row in group]
        own = rows[args.process_index * rows_here :][:rows_here]
        for column in {column for row in rows for column in row.logged}:
            trainer._pending_extra_logs[column] = [row.logged.get(column) for row in own]
        parts = zip(*(row.rollout for row in own), strict=True)
        rollout = tuple(list(part) if any(item is not None for item in part) else None for part in parts)
        return rollout, torch.tensor([row.rewards for row in rows], device=trainer.accelerator.device)

    def _refill(
        self, trainer: Any, memory: dict[str, Any], missing: int, most: int, columns: list[str]
    ) -> list[dict[str, Any]]:
        """This process's rows of enough prompts to bring `missing` groups, but no more than a batch's memory holds."""
        args, generations = trainer.args, trainer.num_generations
        if self._refills is None or self._train_dataset is not trainer.train_dataset:
            self._train_dataset = trainer.train_dataset
            dataset = trainer._prompt_checks.checked(trainer.train_dataset, "train")
            self._refills = Refills(dataset, data_seed(args))
        wanted = missing * memory["of"] / memory["kept"] if memory["kept"] else most
        step = args.world_size // math.gcd(args.world_size, generations)  # so that processes get equal rows
        prompts = self._refills.take(memory["drawn"], math.ceil(min(wanted, most) / step) * step)
        memory["drawn"] += len(prompts)
        rows = [{name: prompt.get(name) for name in columns} for prompt in prompts for _ in range(generations)]
        rows_here = len(rows) // args.world_size
        return [copy.deepcopy(row) for row in rows[args.process_index * rows_here :][:rows_here]]


def _run_round(trainer: Any, examples: list[dict[str, Any]]) -> tuple[list[list[_Row]], list[bool]]:
    """Generate, reward and log. Every process gets all the groups, since any may have to train on one."""
    rollout = trainer._roll_out(examples)
    prompts, _, completion_ids, completions = rollout[:4]
    rewards_per_func = trainer._calculate_rewards(examples, prompts, completions, completion_ids)
    generations = trainer.num_generations
    are_equal, has_signal = _judge(rewards_per_func, trainer.reward_weights, generations, vars(trainer.args))

    window, first = trainer._metric_windows["train"], trainer.args.process_index * len(examples)
    here = slice(first, first + len(examples))
    record_rewards(window, trainer.reward_func_names, rewards_per_func[here], trainer.reward_weights, are_equal[here])
    record_reward_function_metrics(window, trainer._pending_metrics, len(examples))
    trainer._pending_metrics.clear()

    logged = trainer._pending_extra_logs
    rows = gather_object(
        [
            _Row(
                tuple(None if part is None else part[row] for part in rollout),
                {column: values[row] for column, values in logged.items()},
                rewards,
            )
            for row, rewards in enumerate(rewards_per_func[here].tolist())
        ]
    )
    logged.clear()
    return [rows[start : start + generations] for start in range(0, len(rows), generations)], has_signal.tolist()


def _judge(
    rewards_per_func: torch.Tensor, weights: torch.Tensor, generations: int, settings: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row, whether its group's rewards are equal. For each group, whether two of them differ."""
    weighted = rewards_per_func * weights.to(rewards_per_func.device)
    totals = total_rewards(rewards_per_func, weights)
    if settings.get("reward_clip_range"):
        totals = totals.clamp(*settings["reward_clip_range"])
    compared = weighted if settings.get("multi_objective_aggregation") == "normalize_then_sum" else totals[:, None]
    groups = compared.view(-1, generations, compared.size(1))
    differ = (groups.nan_to_num(-math.inf).amax(1) > groups.nan_to_num(math.inf).amin(1)).any(1)
    return in_group_of_equals(totals, generations) & ~differ.repeat_interleave(generations), differ
