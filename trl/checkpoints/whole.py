"""Tells a whole checkpoint from one whose save was cut short.

`Trainer` writes its state last, and only then deletes older checkpoints. So a checkpoint is whole if that file is,
provided that no earlier copy of it lies there, and that every process has written its own files first.
"""

import json
import re
from pathlib import Path
from typing import Any

from accelerate.logging import get_logger
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR


logger = get_logger(__name__)


def start_checkpoint(run_folder: str, step: int, args: Any) -> None:
    """Call on every process before anything is written."""
    folder = Path(run_folder) / f"{PREFIX_CHECKPOINT_DIR}-{step}"
    if args.should_save:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
    args.distributed_state.wait_for_everyone()


def _is_whole(folder: Path) -> bool:
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True


def _newest_first(run_folder: Path) -> list[Path]:
    folders = [path for path in run_folder.glob("*/") if re.fullmatch(rf"{PREFIX_CHECKPOINT_DIR}-\d+", path.name)]
    return sorted(folders, key=lambda folder: int(folder.name.rpartition("-")[2]), reverse=True)


def checkpoint_to_resume(requested: str | Path | bool | None, output_dir: str) -> str | None:
    """Turn `resume_from_checkpoint` into the path of a whole checkpoint, or `None` for a fresh run."""
    # The command line has only text for this option.
    requested = {"true": True, "false": False}.get(str(requested).lower(), requested)
    if requested is None or requested is False:
        return None
    if requested is not True and _is_whole(Path(requested)):
        return str(requested)

    folders = _newest_first(Path(output_dir) if requested is True else Path(requested).parent)
    whole = next(filter(_is_whole, folders), None)
    if requested is not True:
        remedy = f"The last whole checkpoint beside it is {whole}." if whole else "Pass a `checkpoint-<step>` folder."
        raise ValueError(f"Cannot resume from {requested}, which has no whole {TRAINER_STATE_NAME}. {remedy}")
    if whole is None:
        cause = f"The save of {', '.join(folder.name for folder in folders)} did not finish. " if folders else ""
        raise ValueError(
            f"No valid checkpoint found in output directory ({output_dir}). {cause}To start afresh, leave out "
            "`resume_from_checkpoint`."
        )
    if skipped := [folder.name for folder in folders[: folders.index(whole)]]:
        logger.warning(f"Resuming from {whole}, because the save of {', '.join(skipped)} did not finish.")
    return str(whole)
