"""Puts a resumed loader where the stopped one was, in the cases that `Trainer` gets wrong."""

import math
from typing import Any

from accelerate.logging import get_logger
from datasets import IterableDataset
from transformers import TrainerCallback, TrainerState


logger = get_logger(__name__)


def resumed_position(
    position: tuple[int, int], state: TrainerState, args: Any, dataset: Any, finished_at: int
) -> tuple[int, int]:
    """Corrects `Trainer`'s own `position`: the epoch, and the batches read in it."""
    # `Trainer` looks whether it is done only after a step.
    if max(state.global_step, finished_at) >= state.max_steps > 0:
        logger.warning(f"The run has done its {state.max_steps} steps, so nothing is trained.")
        return state.num_train_epochs, 0
    if isinstance(dataset, IterableDataset) and not args.ignore_data_skip:
        return _position_in_stream(state, args.gradient_accumulation_steps)
    return position


def _position_in_stream(state: TrainerState, accumulation_steps: int) -> tuple[int, int]:
    """`Trainer` takes a stream for one epoch, however often it has ended."""
    # For a stream, `state.epoch` is the epoch plus its batches so far over the batches of the whole run.
    progress = state.epoch or 0
    epoch = max(math.ceil(progress) - 1, 0)
    return epoch, round((progress - epoch) * state.max_steps * accumulation_steps)


class StartPersistentWorkers(TrainerCallback):
    """Starting them draws a random number, which the stopped run had drawn before its generators were saved."""

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        loader = kwargs["train_dataloader"]
        if state.global_step > 0 and args.dataloader_persistent_workers:
            iter(getattr(loader, "base_dataloader", loader))  # accelerate's wrapper would wait for the first batch
