"""Says so when the rewards give a run no gradient, and why.

The gradient's norm cannot tell: a KL term, an entropy bonus or the experts' loss keeps it above 0 without any reward.
"""

import logging
import math
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerState


logger = logging.getLogger(__name__)

_PATIENCE = 10  # steps
_RECORD = "NoGradient"


class NoGradientWarning(TrainerCallback):
    """
    Watches a run until its first gradient, and costs nothing from then on.

    Args:
        names (`list[str]`):
            Names of the reward functions.
        weights (`torch.Tensor`):
            Their weights.
        generations (`int`):
            Size of a group.
    """

    def __init__(self, names: list[str], weights: torch.Tensor, generations: int) -> None:
        self.names, self.weights, self.generations = names, weights, generations
        self._saved: dict[str, Any] = {}  # `Trainer` keeps this dict in every checkpoint
        self._has_warned = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._saved, self._has_warned = state.stateful_callbacks, False
        if state.global_step == 0:  # a checkpoint without the record is of a run that has had a gradient
            self._saved[_RECORD] = {"has_tokens": False, "varied": [], "ranges": {}}

    def add(self, mode: str, rewards: torch.Tensor, advantages: torch.Tensor, mask: torch.Tensor) -> None:
        """Call on every process, with the `rewards` of all, (rows, functions), and this one's other tensors."""
        if mode != "train" or (seen := self._saved.get(_RECORD)) is None:
            return
        groups = rewards.cpu().view(-1, self.generations, rewards.size(1))
        lowest, highest = groups.nan_to_num(math.inf).amin(1), groups.nan_to_num(-math.inf).amax(1)
        varied = ((highest > lowest).any(0) & (self.weights.cpu() != 0)).tolist()
        # A function that scores only some of a group's completions makes their totals differ too.
        is_patchy = groups.isnan().any(1) & (highest * self.weights.cpu()).nan_to_num(0, 0, 0).bool()
        may_differ = any(varied) or (len(self.names) > 1 and bool(is_patchy.any()))
        has_tokens = mask.any(1)
        by_process = gather_object([(bool(has_tokens.any()), bool((advantages[has_tokens] != 0).any()))])
        if may_differ and any(has_advantage for _, has_advantage in by_process):
            del self._saved[_RECORD]
            return
        seen["has_tokens"] |= any(found for found, _ in by_process)
        seen["varied"] = [name for name, now in zip(self.names, varied, strict=True) if now or name in seen["varied"]]
        for name, low, high in zip(self.names, lowest.amin(0).tolist(), highest.amax(0).tolist(), strict=True):
            if low <= high:
                known = seen["ranges"].get(name, [low, high])
                seen["ranges"][name] = [min(low, known[0]), max(high, known[1])]

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if _RECORD in self._saved and state.global_step == _PATIENCE and state.is_world_process_zero:
            logger.warning(f"The first {_PATIENCE} steps had no gradient from the rewards. {self._explain(args)}")
            self._has_warned = True

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if _RECORD in self._saved and state.global_step > 0 and state.is_world_process_zero:
            cause = f"The warning after step {_PATIENCE} says why." if self._has_warned else self._explain(args)
            logger.warning(f"This run learned nothing: no step had a gradient from the rewards. {cause}")

    def _explain(self, args: Any) -> str:
        seen, causes = self._saved[_RECORD], []
        if not seen["has_tokens"]:
            causes.append(
                f"Every completion was cut off, at `max_completion_length={args.max_completion_length}` or at the "
                "model's context, and masked. Raise that length, or set `mask_truncated_completions=False`."
            )
        if not seen["ranges"]:
            causes.append(
                f"Every reward was `None`, from {', '.join(self.names)}. Return a number for each completion that a "
                "function applies to, and check that it can read the dataset's columns."
            )
        elif not seen["varied"]:
            findings = "; ".join(map(self._finding, self.names, self.weights.tolist()))
            causes.append(
                f"The reward was constant within every group, and only differences teach: {findings}. Read the "
                "completions with `log_completions=True`. Then correct the reward, give partial credit, or use "
                "prompts that the model solves only some of the time."
            )
        return " ".join(causes) or (
            f"The rewards of {', '.join(seen['varied'])} differed, but they cancelled out, were clipped, or belonged "
            "to masked completions. Check `reward_weights` and `mask_truncated_completions`."
        )

    def _finding(self, name: str, weight: float) -> str:
        if weight == 0:
            return f"{name} has a weight of 0"
        if name not in (ranges := self._saved[_RECORD]["ranges"]):
            return f"{name} always gave `None`"
        low, high = ranges[name]
        return f"{name} always gave {low:g}" if low == high else f"{name} varied only between prompts"
