"""Makes the work that some processes do on the disk known to all, and lasting."""

import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from accelerate.utils import gather_object


Result = TypeVar("Result")

# Some file systems, such as mounted buckets, have nothing to flush, and say so.
_CANNOT_FLUSH = {errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP}


def on_saving_processes(args: Any, work: Callable[[], Result]) -> Result | None:
    """Call on every process. Each waits for the work, and gets its first result that is not empty."""
    return next(filter(None, gather_object([work() if args.should_save else None])), None)


def flush(paths: list[Path]) -> None:
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in _CANNOT_FLUSH:
                raise


def flush_checkpoint(checkpoint: str | Path, args: Any) -> None:
    """Call on every process. Returns once all that any has written is on the disk."""
    folder = Path(checkpoint)
    args.distributed_state.wait_for_everyone()
    if args.local_process_index == 0 and folder.is_dir():
        flush([*folder.rglob("*"), folder, folder.parent])
    args.distributed_state.wait_for_everyone()
