"""What GRPO and RLOO carry from one step to the next: the completions in use, and a reference model that moves."""

from pathlib import Path
from typing import Any

import torch
from accelerate.logging import get_logger
from accelerate.utils import gather_object
from torch import nn

from ..models.resharding import own_pieces
from .tensor_files import load_nested, save_nested


logger = get_logger(__name__)

# A folder of its own, because vLLM takes every safetensors file beside a model for weights.
FOLDER = "trl_state"
_LAYOUT = (
    "world_size",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "steps_per_generation",
    "num_iterations",
    "num_generations",
    "beta",
    "use_vllm",
)

Batches = list[dict[str, Any]]


def _layout(args: Any) -> dict[str, Any]:
    """The settings that decide what the batches hold, and when each is used."""
    return {name: getattr(args, name) for name in _LAYOUT} | {"beta": "0" if args.beta == 0 else "not 0"}


def _rollouts_file(checkpoint: str, process: int) -> Path:
    return Path(checkpoint, FOLDER, f"rollouts_{process}.safetensors")


def _save_rollouts(checkpoint: str, args: Any, batches_trained: int, batches: Batches | None) -> None:
    is_used_up = batches_trained % (args.steps_per_generation * args.num_iterations) == 0
    state = {"layout": _layout(args), "batches_trained": batches_trained, "batches": [] if is_used_up else batches}
    file = _rollouts_file(checkpoint, args.process_index)
    try:
        save_nested(state, file)
    except TypeError as error:  # a subclass may keep anything in a batch
        logger.warning(f"A run that resumes from {checkpoint} will generate its completions again, because {error}.")
        save_nested(state | {"batches": None}, file)


def _load_rollouts(checkpoint: str | None, args: Any) -> tuple[int, Batches | None]:
    """The count of batches trained, and those in use. With `None` for them, the trainer works its place out itself."""
    if checkpoint is None or args.ignore_data_skip:
        return 0, None
    # Every process must decide alike, or some would wait for others to generate.
    file = _rollouts_file(checkpoint, args.process_index)
    state = load_nested(file, args.device) if file.is_file() else None
    fault: str | None
    if state is None:
        fault = "it holds none for this process"
    elif changed := [name for name, value in _layout(args).items() if state["layout"][name] != value]:
        fault = f"`{changed[0]}` was {state['layout'][changed[0]]} then"
    else:
        fault = None if state["batches"] is not None else "they could not be saved"
    if fault := next(filter(None, gather_object([fault])), None):
        logger.warning(
            f"If {checkpoint} was in the middle of a generation batch, its completions are generated again: {fault}."
        )
        return 0, None
    assert state is not None
    return state["batches_trained"], state["batches"]


def _reference_file(checkpoint: str, args: Any, is_sharded: bool) -> Path:
    part = f"_{args.process_index}_of_{args.world_size}" if is_sharded else ""
    return Path(checkpoint, FOLDER, f"reference{part}.safetensors")


def _save_reference(checkpoint: str, args: Any, model: nn.Module | None, is_sharded: bool) -> None:
    if args.sync_ref_model and model is not None and (is_sharded or args.should_save):
        save_nested(own_pieces(model), _reference_file(checkpoint, args, is_sharded))


@torch.no_grad()
def _load_reference(checkpoint: str | None, args: Any, model: nn.Module | None, is_sharded: bool) -> None:
    if checkpoint is None or not args.sync_ref_model or model is None:
        return
    file = _reference_file(checkpoint, args, is_sharded)
    if not file.is_file():
        logger.warning(f"The reference model starts again from the initial weights, because {file} is missing.")
        return
    for piece, saved in zip(own_pieces(model), load_nested(file, "cpu"), strict=True):
        piece.copy_(saved)


def save_rollout_state(
    checkpoint: str, args: Any, reference: nn.Module | None, backend: Any, trained: int, batches: Batches | None
) -> None:
    _save_rollouts(checkpoint, args, trained, batches)
    _save_reference(checkpoint, args, reference, backend.is_zero3 or backend.is_fsdp)


def load_rollout_state(
    checkpoint: str | None, args: Any, reference: nn.Module | None, backend: Any
) -> tuple[int, Batches | None]:
    """Puts the weights into `reference`, and returns the count of batches trained and those in use."""
    rollouts = _load_rollouts(checkpoint, args)
    _load_reference(checkpoint, args, reference, backend.is_zero3 or backend.is_fsdp)
    return rollouts
