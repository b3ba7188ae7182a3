"""Where a run's checkpoints and logged completions lie in `output_dir`, and which of them are its own.

`Trainer` pushes no name that starts with an underscore to the Hub.
"""

import json
import re
import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR


TRAINING_COMPLETIONS = "completions"
EVALUATION_COMPLETIONS = "_eval_completions"
_EARLIER_RUNS = "_earlier_runs"
_SAME_STEP = "_same_step_"
_RECORD = "_trl_run.json"

_CHECKPOINT = re.compile(rf"{PREFIX_CHECKPOINT_DIR}-(\d+)")
_COMPLETIONS = re.compile(r".*_(\d{5,})(?:-\d+)?\.parquet")


def step_of(path: Path) -> int:
    found = _CHECKPOINT.fullmatch(path.name) or _COMPLETIONS.fullmatch(path.name)
    assert found is not None
    return int(found[1])


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def checkpoint(self, step: int, namesakes: int = 0) -> Path:
        """`Trainer` names a checkpoint for its step alone, so one whose name is taken goes in a subfolder."""
        parent = self.path / f"{_SAME_STEP}{namesakes}" if namesakes else self.path
        return parent / f"{PREFIX_CHECKPOINT_DIR}-{step}"

    def all_checkpoints(self) -> list[Path]:
        """The newest first."""
        folders = [*self.path.glob("*/"), *sorted(self.path.glob(f"{_SAME_STEP}*/*/"))]
        return sorted((folder for folder in folders if _CHECKPOINT.fullmatch(folder.name)), key=step_of)[::-1]

    def own_checkpoints(self) -> list[Path]:
        of_others = self.checkpoints_of_others()
        return [folder for folder in self.all_checkpoints() if folder not in of_others]

    def checkpoints_of_others(self) -> list[Path]:
        return [folder for name in self._record()["of_other_runs"] if (folder := self.path / name).is_dir()]

    def finished_at(self) -> int:
        """The last step of a run that ended on its best weights, of which step it may have no checkpoint; else 0."""
        return self._record()["finished_at"]

    def remember(self, of_others: Iterable[Path], finished_at: int = 0) -> None:
        names = [folder.relative_to(self.path).as_posix() for folder in of_others]
        record = {"format_version": 1, "of_other_runs": names, "finished_at": finished_at}
        if record != self._record():
            (draft := self.path / f"{_RECORD}.draft").write_text(json.dumps(record))
            draft.replace(self.path / _RECORD)

    def _record(self) -> dict[str, Any]:
        try:
            return json.loads((self.path / _RECORD).read_bytes())
        except FileNotFoundError:
            return {"format_version": 1, "of_other_runs": [], "finished_at": 0}

    def completion_files(self) -> list[Path]:
        files = [*self.path.glob(f"{TRAINING_COMPLETIONS}/*"), *self.path.glob(f"{EVALUATION_COMPLETIONS}/*")]
        return [file for file in files if _COMPLETIONS.fullmatch(file.name)]

    def new_completion_file(self, subfolder: str, name: str, step: int) -> Path:
        stem = "{}_{:05d}".format(re.sub(r"[^\w.-]", "_", name), step)
        files = (self.path / subfolder / f"{stem}{f'-{number}' if number > 1 else ''}.parquet" for number in count(1))
        return next(file for file in files if not file.exists())

    def set_aside(self, paths: list[Path]) -> Path:
        """Move them to a new subfolder, and return that."""
        folders = (self.path / _EARLIER_RUNS / str(number) for number in count(1))
        aside = next(folder for folder in folders if not folder.exists())
        for path in paths:
            target = aside / path.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)
        return aside
