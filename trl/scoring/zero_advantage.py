"""Runs no backward pass, and keeps no activations, for rows whose gradient is exactly zero.

Such rows still get a forward pass, without a graph, because the logged entropy covers them. The loss then sees the
whole batch, so its denominator and its metrics stay as they are.
"""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.logging import get_logger
from transformers import TrainingArguments

from .exactness import is_compiled


logger = get_logger(__name__)

Scores = tuple[torch.Tensor, Any, Any]  # log-probabilities, entropies, auxiliary loss


def enable_skipping(args: TrainingArguments, obstacles: dict[str, bool]) -> bool:
    """Log whether rows will be skipped. `obstacles` has the trainer's own reasons against it, and which hold."""
    obstacles = obstacles | {"a model that is compiled for each batch size": is_compiled(args)}
    if obstacle := next((reason for reason, holds in obstacles.items() if holds), None):
        logger.warning(f"skip_zero_advantage: off, because of {obstacle}.")
        return False
    logger.warning("skip_zero_advantage: on, so a completion without an advantage gets no backward pass.")
    return True


def skipping_zero_advantage(
    score: Callable[..., Scores], accelerator: Accelerator, advantages: torch.Tensor, mask: torch.Tensor
) -> Callable[..., Scores]:
    """
    Wrap a trainer's `_get_per_token_logps_and_entropies` for one batch.

    Args:
        score (`Callable`):
            The method to wrap.
        accelerator ([`~accelerate.Accelerator`]):
            Accelerator of the run.
        advantages (`torch.Tensor`):
            Of shape `(batch,)` or `(batch, completion length)`.
        mask (`torch.Tensor`):
            Tokens that the loss covers, of shape `(batch, completion length)`.
    """
    if not torch.is_grad_enabled():
        return score
    has_signal = (advantages.reshape(len(mask), -1) * mask != 0).any(1)
    # The processes exchange weights or gradients in every pass, so all of them split their batch or none does.
    all_have_signal = has_signal.all().int()[None]
    if (all_have_signal if accelerator.num_processes == 1 else accelerator.gather(all_have_signal)).all():
        return score
    with_signal, without = has_signal.nonzero()[:, 0], (~has_signal).nonzero()[:, 0]

    def score_apart(model: Any, ids: torch.Tensor, attention_mask: torch.Tensor, length: int, **kwargs: Any) -> Scores:
        def score_rows(rows: torch.Tensor) -> Scores:
            own = {key: value[rows] if isinstance(value, torch.Tensor) else value for key, value in kwargs.items()}
            return score(model, ids[rows], attention_mask[rows], length, **own)

        def score_one_token() -> torch.Tensor:
            pair = ids[:1, -length - 1 :][:, :2]
            return score(model, pair, torch.ones_like(pair), 1)[0]

        parts = []
        with torch.no_grad():  # first, because DDP prepares the backward pass of the latest forward pass
            if len(without):
                parts.append(score_rows(without))
            else:
                score_one_token()
        if len(with_signal):
            parts.append(score_rows(with_signal))
        order = torch.cat([without, with_signal]).argsort()
        log_probs, entropies = (torch.cat([part[index] for part in parts])[order] for index in (0, 1))
        if not len(with_signal):
            needs_backward = _needs_backward_pass(model, accelerator)
            log_probs = log_probs + 0 * score_one_token() if needs_backward else log_probs.requires_grad_()
        return log_probs, entropies, None

    return score_apart


def _needs_backward_pass(model: Any, accelerator: Accelerator) -> bool:
    if accelerator.distributed_type != DistributedType.NO:
        return True
    # An optimizer passes over a parameter without a gradient, but applies momentum and decay to one whose is zero.
    return accelerator.sync_gradients and all(parameter.grad is None for parameter in model.parameters())
