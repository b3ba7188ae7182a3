"""Turns `resume_from_checkpoint` into the path of a whole checkpoint."""

from pathlib import Path
from typing import Any

from accelerate.logging import get_logger

from .damage import UNFINISHED, find_damage
from .disk import on_saving_processes
from .run_folder import RunFolder


logger = get_logger(__name__)


def damage_of(checkpoint: Path, args: Any) -> str | None:
    """Call on every process."""
    return on_saving_processes(args, lambda: find_damage(checkpoint, not args.save_on_each_node))


def named_checkpoint(checkpoint: Path, args: Any) -> Path:
    if damage := damage_of(checkpoint, args):
        whole, _ = _newest_whole(checkpoint.parent, args)
        remedy = f"The last whole checkpoint beside it is {whole}." if whole else "Pass a `checkpoint-<step>` folder."
        raise ValueError(f"Cannot resume from {checkpoint}, because {damage}. {remedy}")
    return checkpoint


def newest_checkpoint(args: Any, may_start: bool) -> Path | None:
    whole, passed_over = _newest_whole(Path(args.output_dir), args)
    unfinished = ", ".join(folder.name for folder, damage in passed_over.items() if damage == UNFINISHED)
    damaged = [damage for damage in passed_over.values() if damage != UNFINISHED]
    if whole is None and (damaged or not may_start):
        causes = [*damaged, f"The save of {unfinished} did not finish"] if unfinished else damaged
        raise ValueError(
            f"No valid checkpoint found in output directory ({args.output_dir}). "
            f"{''.join(f'{cause}. ' for cause in causes)}To start afresh, leave out `resume_from_checkpoint`."
        )
    if causes := [*damaged, f"the save of {unfinished} did not finish: {UNFINISHED}"] if unfinished else damaged:
        logger.warning(f"{f'Resuming from {whole}' if whole else 'Starting afresh'}, because {'; '.join(causes)}.")
    return whole


def _newest_whole(run_folder: Path, args: Any) -> tuple[Path | None, dict[Path, str]]:
    """And what is wrong with each newer one."""
    passed_over: dict[Path, str] = {}
    for checkpoint in on_saving_processes(args, RunFolder(run_folder).own_checkpoints) or []:
        if (damage := damage_of(checkpoint, args)) is None:
            return checkpoint, passed_over
        passed_over[checkpoint] = damage
    return None, passed_over
