"""Stops a run whose numbers are no longer finite, before they replace anything good."""

import math
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import gather_object
from torch import nn
from transformers import TrainerState

from ..models.resharding import own_pieces


def _stop(finding: str, last_good: Path | None) -> FloatingPointError:
    checkpoint = f"The last good checkpoint is {last_good}." if last_good else "The run has no checkpoint yet."
    return FloatingPointError(
        f"{finding}. {checkpoint} Likely causes are too high a `learning_rate`, extreme rewards or margins, and "
        "float16 weights."
    )


@torch.no_grad()
def check_weights(model: nn.Module, state: TrainerState, last_good: Path | None) -> None:
    """Call on every process."""
    pieces = own_pieces(model)
    trained = [piece for piece, whole in zip(pieces, model.parameters(), strict=True) if whole.requires_grad]
    extremes = [torch.stack(piece.aminmax()) for piece in trained if piece.numel()]  # NaNs reach both
    if not all(gather_object([all(pair.isfinite().all() for pair in extremes)])):
        raise _stop(f"After step {state.global_step} the weights are not finite, so they are not saved", last_good)


def finite_norm(norm: Any, accelerator: Accelerator, state: TrainerState, checkpoints: Any) -> Any:
    """Call on every process before the optimizer's step, with the norm of the whole gradient."""
    is_deepspeed = accelerator.distributed_type == DistributedType.DEEPSPEED
    if accelerator.scaler is not None or (is_deepspeed and accelerator.mixed_precision == "fp16"):
        return norm  # a loss scaler overflows on purpose, and skips those steps
    # DeepSpeed has stepped within the backward pass. It skips such a gradient, and may then report an older norm.
    if (is_deepspeed and accelerator.optimizer_step_was_skipped) or (norm is not None and not math.isfinite(norm)):
        finding = f"The gradient of step {state.global_step + 1} is not finite, so training stops"
        raise _stop(finding, checkpoints.last_good)
    return norm
