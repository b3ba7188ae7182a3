"""What GRPO and RLOO add to the scoring of tokens: batches that come from a rollout, and rows without an advantage."""

from collections.abc import Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.logging import get_logger
from torch import nn

from ..prefix.images import fingerprint
from ..prefix.support import is_compiled
from .step import Batch
from .tokens import TokenScorer, read_rows


logger = get_logger(__name__)

Rollout = dict[str, Any]


def _has_signal(rollout: Rollout) -> torch.Tensor:
    """(rows,). Advantages are (rows,) or, from a subclass, (rows, completion length)."""
    mask = rollout["completion_mask"] * rollout.get("tool_mask", 1)
    advantages = rollout["advantages"].reshape(len(mask), -1)[:, : mask.size(1)]
    return (advantages * mask != 0).any(1)


def _padded_tokens(rollouts: list[Rollout], lengths: list[int], multiple: int) -> Iterator[int]:
    """Of the batches that upstream would make of these rows, which it sorts by the length of their completions."""
    rows, prompt_width = rollouts[0]["prompt_ids"].shape
    for longest in sorted(lengths)[rows - 1 :: rows]:
        yield rows * (prompt_width + -(-max(longest, 1) // multiple) * multiple)


class CompletionScorer(TokenScorer):
    skips_flat_rows = False

    def read(self, inputs: Any) -> None:
        return None  # the loader has only prompts

    @cached_property
    def _has_entropy_bonus(self) -> bool:
        return bool(vars(self.args).get("entropy_coef") or vars(self.args).get("use_adaptive_entropy"))

    @cached_property
    def _has_entropy_quantile(self) -> bool:
        return vars(self.args).get("top_entropy_quantile", 1.0) < 1.0

    def skip_zero_advantage(self, has_kl_term: bool) -> None:
        """Run no backward pass for rows without an advantage, if they have no gradient, and log whether they do."""
        if not self.args.skip_zero_advantage:
            return
        reasons = {
            "the KL term in the loss (`beta`)": has_kl_term,
            "the entropy bonus": self._has_entropy_bonus,
            "`top_entropy_quantile`": self._has_entropy_quantile,
            "the experts' auxiliary loss": self.aux_loss,
            "a model that is compiled for each batch size": is_compiled(self.args),
        }
        if reason := self.why_batch_by_batch or next(filter(reasons.get, reasons), None):
            logger.warning(f"skip_zero_advantage: off, because of {reason}.")
            return
        logger.warning("skip_zero_advantage: on, so a completion without an advantage gets no backward pass.")
        self.skips_flat_rows = True

    @property
    def is_on_policy(self) -> bool:
        """Whether every loss is worked out on the weights that sampled its rows, and with no noise."""
        args = self.args
        are_aligned = args.gradient_accumulation_steps % (args.steps_per_generation * args.num_iterations) == 0
        return are_aligned and self.model.training and self.model in self._shared and not self.why_batch_by_batch

    def _may_regroup(self) -> bool:
        """Whether the loss of a step is the same whichever of its rows meet in a batch."""
        if self.why_batch_by_batch or (self._has_entropy_quantile and self.accelerator.num_processes > 1):
            return False
        depends_on_batch = self.aux_loss or self._has_entropy_bonus or self._has_entropy_quantile
        depends_on_batch |= vars(self.args).get("loss_type") == "bnpo"
        return self.args.per_device_train_batch_size == 1 or not depends_on_batch

    def order(self, rollout: Rollout, steps: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """
        Keys to sort a generation batch by, in place of `keys`. Rows keep their optimizer step, which `steps` tells.

        In a step, flat groups come first, so that processes can skip them together, and like prompts are neighbours.
        """
        shares = self.model in self._shared
        if not (shares or self.skips_flat_rows) or not self._may_regroup():
            return keys
        ids, mask = torch.stack([rollout["prompt_ids"], rollout["prompt_mask"]]).cpu().numpy()
        images = map(fingerprint, rollout.get("images") or [None] * len(ids))
        prompts = [(own[real != 0].tobytes(), key) for own, real, key in zip(ids, mask, images, strict=True)]
        has_signal = _has_signal(rollout).tolist() if self.skips_flat_rows else [True] * len(prompts)
        if shares:
            with_signal = {prompt for prompt, has in zip(prompts, has_signal, strict=True) if has}
            has_signal = [prompt in with_signal for prompt in prompts]
        ranks = list(zip(steps.tolist(), has_signal, prompts if shares else has_signal, keys.tolist(), strict=True))
        return torch.tensor(sorted(range(len(ranks)), key=ranks.__getitem__)).argsort()

    def expect_rollouts(self, batches: list[Rollout], trained: int) -> None:
        """`batches` are those of a generation, which are used in turn. `trained` counts all uses so far."""
        if self._step is None and (self.model in self._shared or self.skips_flat_rows):
            self.expect_images(batches[0].get("images") is not None)
            before_generating = -trained % (uses := len(batches) * self.args.num_iterations) or uses
            count = min(self._batches_left, before_generating)
            self.expect(self._read_all([batches[(trained + ahead) % len(batches)] for ahead in range(count)]))

    def _read_all(self, rollouts: list[Rollout]) -> Iterator[Batch | None]:
        if not rollouts:
            return
        # Skipped images could leave the vision tower without a gradient, and an optimizer would then pass over it.
        skips = self.skips_flat_rows and all(rollout.get("images") is None for rollout in rollouts)
        lengths = torch.cat([rollout["completion_mask"].sum(1) for rollout in rollouts]).tolist()
        padded = _padded_tokens(rollouts, lengths, self.args.pad_to_multiple_of or 1)
        for rollout, padded_tokens in zip(rollouts, padded, strict=True):
            prompt_mask, completion_mask = rollout["prompt_mask"], rollout["completion_mask"]
            rows = read_rows(
                torch.cat([rollout["prompt_ids"], rollout["completion_ids"]], 1),
                torch.cat([prompt_mask, completion_mask], 1),
                torch.cat([torch.zeros_like(prompt_mask), completion_mask], 1),
                rollout.get("sampling_mask"),
                self.aux_loss,
                *self._with_placeholder(rollout.get("images")),
            )
            for row, has_signal in zip(rows, _has_signal(rollout).tolist(), strict=True):
                row.is_flat = skips and not has_signal
            longest = prompt_mask.size(1) + max(self.args.max_completion_length or 0, completion_mask.size(1))
            yield Batch(rows, padded_tokens, room=len(rows) * longest)

    def score_padded(self, model: nn.Module, labels: torch.Tensor, inputs: dict[str, Any]) -> Any:
        """Flat rows still get a forward pass, without a graph, because the logged entropy covers them."""
        score, rows = super().score_padded, self.expected_rows() or []
        flat, others = ([index for index, row in enumerate(rows) if row.is_flat == wanted] for wanted in (True, False))
        if not flat:
            return score(model, labels, inputs)

        def score_part(part: Any) -> Any:
            return score(model, labels[part], {name: tensor[part] for name, tensor in inputs.items()})

        with torch.no_grad():  # first, because DDP prepares the backward pass of the latest forward pass
            parts = [score_part(flat)]
        parts += [score_part(others)] if others else []
        order = torch.tensor(flat + others).argsort()
        log_probs, entropy = (torch.cat([part[name] for part in parts])[order] for name in ("log_probs", "entropy"))
        if not others and self.needs_backward_pass():
            pair = inputs["input_ids"][:1, -2:]
            log_probs = log_probs + 0 * score(model, pair, {"input_ids": pair}).log_probs.sum()
        return SimpleNamespace(log_probs=log_probs, entropy=entropy)
