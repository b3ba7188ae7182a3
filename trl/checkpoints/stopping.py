"""Turns SIGTERM and Ctrl-C into a checkpoint between two steps.

transformers' `enable_jit_checkpoint` saves wherever a timer finds each process, which may be in the middle of a step.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.logging import get_logger
from transformers import TrainerCallback, TrainerControl, TrainerState

from .signals import HeldSignals, outlasting_signals


__all__ = ["outlasting_signals", "stopping_on_signal"]

logger = get_logger(__name__)


class _Interrupted(SystemExit, KeyboardInterrupt):
    """A program can catch it as it does any Ctrl-C. One that does not exits without a traceback."""


class _StopBetweenSteps(TrainerCallback):
    """Looks just before a step begins, when the last one has been logged, evaluated and perhaps saved."""

    def __init__(self, callbacks: Any, save: Callable[[Any, None], None], finish_push: Callable[[], None]) -> None:
        self.callbacks, self.save, self.finish_push = callbacks, save, finish_push
        self.signals = HeldSignals()
        self.run: tuple[Any, TrainerState, TrainerControl] | None = None

    def on_epoch_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self.run is None:  # until now there was nothing to lose
            self.signals.hold(replace_sigterm_handler=vars(args).get("enable_jit_checkpoint", False))
            self.resumable_step = state.global_step
        self.run = args, state, control
        self.epoch_start = state.global_step
        self.stop_if_asked()

    def on_step_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        # Starting an epoch draws random numbers, which a run that resumes there draws again.
        if state.global_step > self.epoch_start:
            self.stop_if_asked()

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if not args.save_only_model:
            self.resumable_step = state.global_step

    def on_train_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            self.resumable_step = state.global_step  # the weights are no longer this step's, and are saved already

    def stop_if_asked(self) -> None:
        if self.run is None:
            return
        args, state, control = self.run
        if not (number := _highest_on_any_process(self.signals.received, args)):
            return
        if state.global_step > self.resumable_step:
            save_only_model, args.save_only_model = args.save_only_model, False
            try:
                self.save(self.callbacks.model, None)
            finally:
                args.save_only_model = save_only_model
            self.callbacks.on_save(args, state, control)
        self.finish_push()
        logger.warning(
            f"Stopped by {signal.Signals(number).name} after step {state.global_step}. To go on, start the run again "
            'with `resume_from_checkpoint="auto"`.'
        )
        args.distributed_state.wait_for_everyone()  # a launcher ends the others as soon as one process has gone
        raise (_Interrupted if number == signal.SIGINT else SystemExit)(128 + number)


def _highest_on_any_process(number: int, args: Any) -> int:
    if args.world_size == 1 or not torch.distributed.is_initialized():
        return number
    highest = torch.tensor(number, device=args.device)
    torch.distributed.all_reduce(highest, torch.distributed.ReduceOp.MAX)
    return int(highest)


@contextmanager
def stopping_on_signal(
    callbacks: Any, save: Callable[[Any, None], None], finish_push: Callable[[], None]
) -> Iterator[None]:
    """
    Train in here. After a signal to any process, all save and raise `SystemExit`.

    Args:
        callbacks (`CallbackHandler`):
            Callbacks of the run.
        save (`Callable`):
            Saves a checkpoint, given the model and no trial.
        finish_push (`Callable`):
            Waits for uploads to the Hub.
    """
    stop = _StopBetweenSteps(callbacks, save, finish_push)
    callbacks.callbacks.insert(0, stop)  # so that no other callback has begun the next step
    try:
        yield
        stop.stop_if_asked()
    finally:
        stop.signals.release()
        callbacks.remove_callback(stop)
