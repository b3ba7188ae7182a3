"""Makes the reward, and not the loss, say which checkpoint is the best.

The loss of GRPO and RLOO hovers around 0 however good the model is, because a group's advantages sum to 0.
"""

import json
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR


_SCHEDULERS_WITH_A_METRIC = ("reduce_lr_on_plateau", "greedy")


def default_to_reward(args: Any) -> None:
    """Call before `TrainingArguments.__post_init__`, which would choose the loss."""
    has_scheduler = args.lr_scheduler_type in _SCHEDULERS_WITH_A_METRIC
    needs_metric = args.load_best_model_at_end or args.save_strategy == "best" or has_scheduler
    if not needs_metric or args.metric_for_best_model is not None or args.greater_is_better is False:
        return
    if has_scheduler:
        # It follows the same metric, and waits for it to fall whatever `greater_is_better` says.
        given = args.lr_scheduler_kwargs or {}
        args.lr_scheduler_kwargs = {"mode": "max"} | (json.loads(given) if isinstance(given, str) else given)
        if args.lr_scheduler_kwargs["mode"] == "min":
            return
    args.metric_for_best_model = "reward"


class RankResumedCheckpoints(TrainerCallback):
    """A resumed run may have chosen its best checkpoint by another metric, whose values mean something else."""

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if state.best_metric is None or args.metric_for_best_model is None:
            return
        key = "eval_" + args.metric_for_best_model.removeprefix("eval_")
        values: dict[Any, float] = {entry["step"]: entry[key] for entry in state.log_history if key in entry}
        if state.best_metric in values.values():
            return
        parent = Path(state.best_model_checkpoint).parent if state.best_model_checkpoint else Path(args.output_dir)
        folders = {step: parent / f"{PREFIX_CHECKPOINT_DIR}-{step}" for step in values}
        kept = [step for step in values if folders[step].is_dir()]
        best = (max if args.greater_is_better else min)(kept, key=values.__getitem__, default=None)
        state.best_global_step, state.best_metric = best, values.get(best)
        state.best_model_checkpoint = None if best is None else str(folders[best])
