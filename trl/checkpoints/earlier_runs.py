"""Clears a used folder for a run, without losing anything that is in it."""

import logging
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME

from .run_folder import RunFolder, step_of


logger = logging.getLogger(__name__)


class EarlierRuns:
    """
    Works on the disk, so use it only on the processes that save.

    Args:
        folder (`RunFolder`):
            The run's output folder.
        sources (`set[Path]`):
            Resolved paths that the run loads from, which stay where they are.
    """

    def __init__(self, folder: RunFolder, sources: set[Path]) -> None:
        self.folder, self.sources = folder, sources
        self._passed_over: list[Path] = []

    def is_source(self, path: Path) -> bool:
        return any(source.is_relative_to(path.resolve()) for source in self.sources)

    def start_afresh(self, own_files: set[Path]) -> None:
        logged = [file for file in self.folder.completion_files() if file not in own_files]
        self._set_aside(self.folder.all_checkpoints(), logged, "an earlier run")
        for checkpoint in self.folder.checkpoints_of_others():
            logger.warning(f"{checkpoint} stays in place, because this run loads from it.")

    def go_on_from(self, checkpoint: Path) -> None:
        """Newer checkpoints stay until the run saves one of its own, so that a user can try each in turn."""
        own = self.folder.own_checkpoints()
        self._passed_over = own[: own.index(checkpoint)]
        logged = [file for file in self.folder.completion_files() if step_of(file) > step_of(checkpoint)]
        self._set_aside([], logged, f"the steps after {checkpoint.name}")

    def make_way_for(self, checkpoint: Path) -> None:
        """Call before each save."""
        finished = [folder for folder in self._passed_over if (folder / TRAINER_STATE_NAME).exists()]
        in_the_way = [folder for folder in self._passed_over if folder in finished or folder == checkpoint]
        self._passed_over = [folder for folder in self._passed_over if folder not in in_the_way]
        self._set_aside([folder for folder in in_the_way if folder.exists()], [], "the steps that are trained again")

    def _set_aside(self, checkpoints: list[Path], logged: list[Path], owner: str) -> None:
        # First, so that a kill in the middle of the move leaves nothing of theirs to resume from.
        self.folder.remember(sorted({*self.folder.checkpoints_of_others(), *checkpoints}))
        if moving := [path for path in [*checkpoints, *logged] if not self.is_source(path)]:
            aside = self.folder.set_aside(moving)
            logger.warning(f"Moved the checkpoints and logged completions of {owner} to {aside}.")
            self.folder.remember(self.folder.checkpoints_of_others())
