"""Passes a signal on to the training processes, and waits for them however long they need.

Left to themselves, `subprocess.run` abandons its child, `accelerate launch` kills it after 5 seconds, and torchrun
after 30. None of them handles signals off the main thread, so the launcher runs on another.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import wraps
from typing import Any, NoReturn

import psutil

from ..extras.closed_pipes import discard_output_to_closed_pipes


_STOPS = (signal.SIGTERM, signal.SIGINT)
# torchrun's workers have sessions of their own, so these too reach them only if they are passed on.
_OTHERS = [number for number in signal.Signals if number.name in ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")]
# A wrapper such as `timeout` passes on a signal that its whole process group has just had.
_ECHO_SECONDS = 0.1
_POLL_SECONDS = 0.05


def supervised(launch: Callable[..., int]) -> Callable[..., int]:
    """Decorates a function that starts the training processes as its children, and returns when they have ended."""

    @wraps(launch)
    def launch_and_watch(*args: Any, **kwargs: Any) -> int:
        if threading.current_thread() is not threading.main_thread():
            return launch(*args, **kwargs)
        outcome: Future[int] = Future()
        received: list[tuple[int, float]] = []

        def run() -> None:
            try:
                outcome.set_result(launch(*args, **kwargs))
            except BaseException as error:
                outcome.set_exception(error)

        def note(number: int, frame: Any) -> None:
            received.append((number, time.monotonic()))

        logging.getLogger("torch.distributed.elastic.multiprocessing.api").addFilter(_is_not_about_its_thread)
        bystanders = set(psutil.Process().children(recursive=True))
        others = [number for number in _OTHERS if signal.getsignal(number) == signal.SIG_DFL]  # not under `nohup`
        previous = {number: signal.signal(number, note) for number in (*_STOPS, *others)}
        launcher = threading.Thread(target=run, daemon=True)
        try:
            launcher.start()
            while launcher.is_alive() and not received:
                launcher.join(_POLL_SECONDS)
            if received:
                _stop(launcher, received, bystanders)
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        return outcome.result()

    return launch_and_watch


def _is_not_about_its_thread(record: logging.LogRecord) -> bool:
    return "running on a child thread" not in record.getMessage()


def _stop(launcher: threading.Thread, received: list[tuple[int, float]], bystanders: set[psutil.Process]) -> NoReturn:
    def children(recursive: bool) -> set[psutil.Process]:
        return set(psutil.Process().children(recursive)) - bystanders

    def has_second_signal() -> bool:
        return any(other in _STOPS and when > first + _ECHO_SECONDS for other, when in received)

    number, first = received[0]
    trainers = children(recursive=False)
    _send(number, trainers)  # and not to their own children, which they need for the step
    descendants = children(recursive=True)
    while launcher.is_alive() and any(map(_is_running, trainers)) and not has_second_signal():
        discard_output_to_closed_pipes()
        launcher.join(_POLL_SECONDS)
    if not has_second_signal():
        launcher.join(1)  # it may be copying their last lines
    for process in descendants | children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
    os._exit(128 + number)  # before the launcher restarts them


def _send(number: int, processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error, ValueError):  # Windows cannot send SIGINT, and its console already has
            process.send_signal(number)


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
