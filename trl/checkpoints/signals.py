"""Holds back the first SIGTERM or SIGINT, so that a process can choose when to stop."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import cache, partial
from multiprocessing.sharedctypes import RawValue
from typing import Any

from ..extras.closed_pipes import discard_output_to_closed_pipes


_DEFAULTS: dict[signal.Signals, Any] = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}
# One Ctrl-C or one cancelled job reaches a process directly, and again through its launcher.
_ECHO_SECONDS = 0.5


@cache
def _is_holding() -> Any:
    """A flag that a loader's workers can read too."""
    return RawValue("b", False)


class HeldSignals:
    def __init__(self) -> None:
        self.received = 0
        self._process = os.getpid()
        self._previous: dict[signal.Signals, Any] = {}

    def hold(self, replace_sigterm_handler: bool) -> None:
        """A program that handles a signal itself keeps it."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number, default in _DEFAULTS.items():
            is_replaced = number == signal.SIGTERM and replace_sigterm_handler
            if is_replaced or signal.getsignal(number) in (default, signal.SIG_DFL, signal.SIG_IGN):
                self._previous[number] = signal.signal(number, self)
        _is_holding().value = True

    def release(self) -> None:
        _is_holding().value = False
        for number, previous in self._previous.items():
            if signal.getsignal(number) is self:
                signal.signal(number, previous)

    def __call__(self, number: int, frame: Any) -> None:
        if self.received or os.getpid() != self._process:  # a fork, such as a reward function's pool, works on
            return
        self.received = number
        time.sleep(_ECHO_SECONDS)
        # The system's own handling ends even a process that is stuck in a collective, where Python's would not run.
        for held in self._previous:
            signal.signal(held, _DEFAULTS[held])
        discard_output_to_closed_pipes()
        with suppress(OSError):  # `print` and `logging` may be what the signal has interrupted
            os.write(2, b"\nFinishing the step and saving a checkpoint. A second signal stops at once.\n")


def _let_forks_be_terminated() -> None:
    if isinstance(signal.getsignal(signal.SIGTERM), HeldSignals):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_let_forks_be_terminated)


def outlasting_signals(loader: Any) -> Any:
    """A signal to a whole job reaches the loader's workers too, and the step fails if one of them dies."""
    base = vars(loader).get("base_dataloader", loader)
    if base.num_workers > 0:
        base.worker_init_fn = start = _StartWorker(base.worker_init_fn or _do_nothing)
        start.is_holding = _is_holding()
    return loader


def _do_nothing(worker: int) -> None:
    pass


class _StartWorker(partial):
    is_holding: Any

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        for number in _DEFAULTS:
            signal.signal(number, self._end_unless_held)
        super().__call__(*args, **kwargs)

    def _end_unless_held(self, number: int, frame: Any) -> None:
        if not self.is_holding.value:
            os._exit(0)  # SIGTERM is also how a process that exits gets rid of its workers
