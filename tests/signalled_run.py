"""A reward for `trl` commands that holds the second step until a signal has come. It needs no timing."""

import os
import signal
import time
from pathlib import Path


def reward(completion_ids, trainer_state, **kwargs):
    if trainer_state.global_step == 1 and (folder := os.environ.get("ARRIVALS")):
        handler, deadline = signal.getsignal(signal.SIGTERM), time.monotonic() + 120  # in case the test has died
        Path(folder, f"arrived-{os.getpid()}").touch()
        while signal.getsignal(signal.SIGTERM) is handler and time.monotonic() < deadline:
            time.sleep(0.01)
        Path(folder, f"signalled-{os.getpid()}").touch()
        while os.environ.get("HANG") and time.monotonic() < deadline:
            time.sleep(0.01)
    return [float(sum(ids) % 11) for ids in completion_ids]
