"""Keeps the completions of training and of evaluation apart, and each evaluation's complete."""

import copy
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerState

from ..checkpoints.run_folder import EVALUATION_COMPLETIONS, TRAINING_COMPLETIONS, RunFolder
from ..metrics.repeats import processes_per_batch
from ..metrics.window import MetricWindow
from ..trainer.utils import redact_secrets, strip_images_from_messages
from .parquet_file import ParquetFile, Rows, plain


_ROWS_IN_MEMORY = 256
_NOT_LOGGED = ("prompt", "image", "images")  # of the dataset's columns


class CompletionLog(TrainerCallback):
    """
    Writes the files of `log_completions`.

    Args:
        args ([`GRPOConfig`] or [`RLOOConfig`]):
            Configuration of the run.
        accelerator ([`~accelerate.Accelerator`]):
            Accelerator of the run.
        window (`MetricWindow`):
            Window of the evaluation's metrics, which knows the loader's repeats.
        shown (`dict`):
            The buffers of recent rows that the console and the trackers get. Evaluation gets empty ones to fill.
    """

    def __init__(self, args: Any, accelerator: Accelerator, window: MetricWindow, shown: dict[str, Any]) -> None:
        self.args, self.accelerator, self.window, self.shown = args, accelerator, window, shown
        self._shown_in_training: dict[str, Any] | None = None
        self._written_step: int | None = None
        self._batches: list[Rows] | None = None  # `None` unless an evaluation is being logged

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._written_step = None

    def write_training(self, table: dict[str, Any], step: int) -> None:
        """Call on the main process, with the columns that are shown."""
        if self._shown_in_training is not None or step == self._written_step:
            return
        self._written_step, folder = step, RunFolder(self.args.output_dir)
        with closing(ParquetFile(folder.path)) as file:
            file.add(_loggable([dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]))
            file.write(folder.new_completion_file(TRAINING_COMPLETIONS, "completions", step))

    @contextmanager
    def evaluating(self, name: str, state: TrainerState, reward_names: list[str]) -> Iterator[None]:
        self._show_training()
        self._shown_in_training = dict(self.shown)
        for key, rows in self._shown_in_training.items():
            self.shown[key] = copy.copy(rows)
            self.shown[key].clear()
        self._step, self._reward_names, folder = state.global_step, reward_names, RunFolder(self.args.output_dir)
        self._batches = [] if self.args.log_completions else None
        is_writer = self.args.log_completions and self.accelerator.is_main_process
        self._file = ParquetFile(folder.path) if is_writer else None
        try:
            yield
            if self._batches:
                self._hand_over()
            if self._file is not None:
                self._file.write(folder.new_completion_file(EVALUATION_COMPLETIONS, name, self._step))
        except BaseException:
            self._show_training()
            raise
        finally:
            self._batches = None
            if self._file is not None:
                self._file.close()

    def _show_training(self, *args: Any, **kwargs: Any) -> None:
        self.shown.update(self._shown_in_training or {})
        self._shown_in_training = None

    on_evaluate = on_predict = _show_training  # by then the evaluation's own rows have been shown

    def add(
        self,
        examples: Rows,
        prompts: list[Any],
        completions: list[Any],
        rewards_per_func: torch.Tensor,
        advantages: torch.Tensor,
        extras: dict[str, list[Any]],
    ) -> None:
        """Keep this process's batch, if an evaluation is being logged."""
        if self._batches is None:
            return
        columns = {
            "step": [self._step] * len(prompts),
            "prompt": list(map(strip_images_from_messages, prompts)),
            "completion": list(map(strip_images_from_messages, completions)),
            **dict(zip(self._reward_names, rewards_per_func.T.tolist(), strict=True)),
            **extras,
            "advantage": advantages.tolist(),
        }
        rows = []
        for place, example in enumerate(self.window.real(examples)):
            row = {name: values[place] if place < len(values) else None for name, values in columns.items()}
            own = {name: value for name, value in example.items() if name not in _NOT_LOGGED}
            rows.append(row | {f"dataset/{name}" if name in row else name: own[name] for name in own})
        self._batches.append(_loggable(rows))
        if len(self._batches) * self.args.eval_batch_size * self.args.world_size >= _ROWS_IN_MEMORY:
            self._hand_over()

    def _hand_over(self) -> None:
        by_process = gather_object([self._batches])[:: processes_per_batch(self.accelerator)]
        self._batches = []
        if self._file is not None:  # in the dataset's order
            self._file.add([row for batches in zip(*by_process, strict=True) for batch in batches for row in batch])


def _loggable(rows: Rows) -> Rows:
    return redact_secrets(plain(rows))
