"""Ctrl-C also ends a `tee` that reads a run's output, and the next line would then end the run before it saves."""

import os
import select
import sys


def discard_output_to_closed_pipes() -> None:
    if sys.platform == "win32":
        return
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, 0)
    for descriptor, events in outputs.poll(0):
        if events & (select.POLLERR | select.POLLHUP):
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)
