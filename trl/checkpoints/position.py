"""Puts a resumed loader where the stopped one was, in the cases that `Trainer` gets wrong."""

import math
from typing import Any

from transformers import TrainerCallback, TrainerState


def position_in_stream(state: TrainerState, accumulation_steps: int) -> tuple[int, int]:
    """The epoch and the batches read in it. `Trainer` takes a stream for one epoch, however often it has ended."""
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
