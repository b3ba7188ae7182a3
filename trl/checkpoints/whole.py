"""Sees to it that a run always has a good checkpoint, and that the checkpoints in its folder are its own."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from .damage import FILE_LIST, list_files
from .disk import flush, flush_checkpoint, on_saving_processes
from .earlier_runs import EarlierRuns
from .finite import check_weights
from .resume import named_checkpoint, newest_checkpoint
from .run_folder import EVALUATION_COMPLETIONS, RunFolder
from .sources import paths_of


class Checkpoints(TrainerCallback):
    """
    Stands around `Trainer`'s own saving and resuming. Call its methods on every process.

    Args:
        args ([`~transformers.TrainingArguments`]):
            Configuration of the run.
        *given:
            The models, tokenizers and datasets of the run, or their names, as the user gave them.
    """

    def __init__(self, args: Any, *given: Any) -> None:
        folder = RunFolder(args.output_dir)
        self._sources = set(paths_of([given, vars(args).get("chat_template_path")], folder.all_checkpoints()))
        if subfolder := (args.model_init_kwargs or {}).get("subfolder"):
            self._sources |= {source / subfolder for source in self._sources}
        self._logged_before = set(folder.completion_files())
        self._earlier_runs = EarlierRuns(folder, self._sources)
        self._took_newest = False
        self._saved: tuple[int, bool] | None = None  # the step, and whether only its model was saved
        self.last_good: Path | None = None
        self.finished_at = 0  # the run's last step, if it has ended on the weights of an earlier one

    def to_resume(self, requested: str | Path | bool | None, args: Any) -> str | None:
        """Turn `resume_from_checkpoint` into the path of a whole checkpoint, or `None` for a new run."""
        if requested is None and args.resume_from_checkpoint == "auto":
            requested = "auto"
        word = str(requested or False).lower()  # the command line has only text for this option
        self._took_newest = word in ("true", "auto")
        if self._took_newest:
            self.last_good = newest_checkpoint(args, may_start=word == "auto")
        else:
            self.last_good = None if word == "false" else named_checkpoint(Path(str(requested)), args)
        self.finished_at = 0
        if self._took_newest and self.last_good and args.load_best_model_at_end:
            self.finished_at = on_saving_processes(args, RunFolder(args.output_dir).finished_at) or 0
        return str(self.last_good) if self.last_good else None

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        folder, resumed = RunFolder(args.output_dir), self.last_good
        checkpoints = on_saving_processes(args, folder.own_checkpoints) or []
        own = next((each for each in checkpoints if resumed and each.resolve() == resumed.resolve()), None)
        self._saved = (state.global_step, args.save_only_model) if own else None
        sources = self._sources | set(paths_of(kwargs["model"], []))  # an adapter's base is known only now
        if resumed and not own:
            # A run that was moved has its best checkpoint beside it, and another run's may lie where that was.
            best = RunFolder(resumed.parent).checkpoint(state.best_global_step or 0)
            if state.best_global_step and best.is_dir():
                state.best_model_checkpoint = str(best)
            sources |= set(paths_of([resumed, state.best_model_checkpoint], []))
        self._earlier_runs = earlier_runs = EarlierRuns(folder, sources)

        def clear_folder() -> bool:
            if own is None:
                # A call of `evaluate` before `train` belongs to this run.
                new = set(folder.completion_files()) - self._logged_before
                earlier_runs.start_afresh(new & set(folder.path.glob(f"{EVALUATION_COMPLETIONS}/*_00000*")))
            elif max(state.global_step, self.finished_at) < state.max_steps:
                earlier_runs.go_on_from(own)
            return any(map(earlier_runs.is_source, folder.all_checkpoints()))

        holds_a_source = on_saving_processes(args, clear_folder)
        if holds_a_source and args.save_total_limit == 1 and args.metric_for_best_model is not None:
            args.save_total_limit = 2  # at 1, `Trainer` ends by deleting all but the best, whoever they belong to

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        # Or the same command would take the checkpoint that this run began with for its end, and train again.
        if self._took_newest and self.last_good and args.save_strategy == "no":
            control.should_save |= state.global_step >= state.max_steps

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        check_weights(kwargs["model"], state, self.last_good)
        folder = RunFolder(args.output_dir)
        self._logged_before = set(folder.completion_files())
        ends_on_the_best = args.load_best_model_at_end and state.best_model_checkpoint is not None
        if args.should_save and ends_on_the_best and state.global_step >= state.max_steps:
            folder.remember(folder.checkpoints_of_others(), finished_at=state.global_step)

    def is_saved(self, args: Any, state: TrainerState) -> bool:
        """Whether this step has its checkpoint already. It may have become the best since."""
        if self._saved not in ((state.global_step, False), (state.global_step, args.save_only_model)):
            return False
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(self.last_good)
        return True

    @contextmanager
    def saving(self, run_folder: str, args: Any, state: TrainerState, model: nn.Module) -> Iterator[None]:
        """Let `Trainer` save in here. It deletes nothing, and writes over no checkpoint."""
        check_weights(model, state, self.last_good)
        folder = RunFolder(run_folder)
        room = on_saving_processes(args, lambda: self._make_room(folder, state.global_step))
        assert room is not None
        checkpoint, of_others = room
        if state.best_global_step != state.global_step and folder.checkpoint(state.best_global_step or 0) in of_others:
            state.best_global_step = None  # `Trainer` would look the best one up by it, and find another run's

        output_dir, limit = args.output_dir, args.save_total_limit
        args.save_total_limit = None
        args.output_dir = output_dir if checkpoint.parent == folder.path else str(checkpoint.parent)
        try:
            yield
        finally:
            args.output_dir, args.save_total_limit = output_dir, limit
        if args.should_save and (checkpoint / TRAINING_ARGS_NAME).exists():
            torch.save(args, checkpoint / TRAINING_ARGS_NAME)  # as the user set them
        flush_checkpoint(checkpoint, args)
        on_saving_processes(args, lambda: _seal(checkpoint))
        self.last_good, self._saved = checkpoint, (state.global_step, args.save_only_model)
        if args.should_save and limit is not None and limit > 0:
            self._delete_older(folder, checkpoint, state.best_model_checkpoint, limit)

    def flush(self, checkpoint: str, args: Any) -> None:
        """Call before `Trainer` writes its state, which marks the checkpoint as whole."""
        flush_checkpoint(checkpoint, args)

    def _make_room(self, folder: RunFolder, step: int) -> tuple[Path, list[Path]]:
        """The new checkpoint's folder, and the checkpoints of other runs."""
        self._earlier_runs.make_way_for(folder.checkpoint(step))
        taken = folder.checkpoints_of_others()
        places = (folder.checkpoint(step, namesakes) for namesakes in count())
        checkpoint = next(each for each in places if each not in taken and not (each / TRAINER_STATE_NAME).exists())
        checkpoint.mkdir(parents=True, exist_ok=True)
        return checkpoint, taken

    def _delete_older(self, folder: RunFolder, newest: Path, best: str | None, limit: int) -> None:
        own = folder.own_checkpoints()
        older = [each for each in own[own.index(newest) + 1 :] if not self._earlier_runs.is_source(each)]
        others = [each for each in older if best is None or each.resolve() != Path(best).resolve()]
        spare_places = max(limit - 1 - (len(older) - len(others)), 0)
        kept = [each for each in others if (each / TRAINER_STATE_NAME).exists()][:spare_places]
        for checkpoint in set(others) - set(kept):
            shutil.rmtree(checkpoint, ignore_errors=True)


def _seal(checkpoint: Path) -> None:
    list_files(checkpoint)
    flush([checkpoint / FILE_LIST, (checkpoint / FILE_LIST).parent, checkpoint])
