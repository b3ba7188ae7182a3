"""One side of a comparison: runs whichever `trl` is on the path, and times each step.

The first line of input describes the run. Each further line asks for a step, which is answered by a line of JSON.
It holds the baseline's completions of that step, which the fork is made to repeat.
"""

import json
import os
import resource
import sys
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO
from unittest.mock import patch

import pyarrow.compute as pc
import torch
from datasets import Dataset
from peft import LoraConfig
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, TrainerCallback

import trl
import trl.trainer.utils


PREPARED_PAIRS = 50_000


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_memory() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class StepRecorder:
    def __init__(self, answers: TextIO) -> None:
        self.answers = answers
        self.rows_with_signal = sys.maxsize
        self.tokens_read = 0  # of the pairs that were fetched for the next step
        self.step: dict[str, float] = defaultdict(float)
        self.to_repeat: dict[str, list[list[int]]] = {}  # by prompt
        self.completions: dict[str, list[list[int]]] = defaultdict(list)

    def answer(self, **fields: Any) -> None:
        print(json.dumps(fields), file=self.answers, flush=True)

    def ready(self) -> None:
        self.answer(package=trl.__file__)

    def begin(self) -> None:
        if not (line := sys.stdin.readline()):
            sys.exit()
        self.to_repeat = json.loads(line)
        self.completions.clear()
        self.step.clear()
        self.step["tokens"] = self.tokens_read
        self.started = clock()

    def end(self) -> None:
        self.step["step"] = clock() - self.started
        self.step["training"] = self.step["step"] - self.step.get("rollout", 0)

    def report(self, **fields: Any) -> None:
        self.answer(**self.step, **fields, completions=self.completions, peak_memory=peak_memory())

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = clock()
        yield
        self.step[name] += clock() - started

    def reward(self, completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
        """A hash of the tokens, so that rewards vary within a group."""
        hashes = [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]
        return [reward if row < self.rows_with_signal else 0.0 for row, reward in enumerate(hashes)]


class TrainingSteps(TrainerCallback):
    def __init__(self, recorder: StepRecorder) -> None:
        self.recorder = recorder

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.recorder.ready()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.recorder.begin()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.recorder.end()

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:  # type: ignore[override]
        if "grad_norm" in logs:
            self.recorder.report(grad_norm=logs["grad_norm"], computed=logs.get("sharing/computed_fraction", 1.0))


def give_upstream_the_forks_head() -> None:
    """Score completion tokens only, as upstream does on a GPU, and in the fork's CPU tiles."""
    vars(trl.trainer.utils).update(_use_triton=lambda device: True, _CHUNKED_LOGPROB_CHUNK_SIZE=2048)


@contextmanager
def repeating(recorder: StepRecorder, prompts: list[Any]) -> Iterator[None]:
    """The fork's loop draws other samples from a seed. Let it draw, then give it the baseline's tokens instead."""
    try:
        from trl.generation import loop
    except ImportError:  # upstream
        yield
        return
    next_scores, draw = loop.next_scores, loop.draw
    wanted: list[torch.Tensor] = []
    if recorder.to_repeat:
        completions = [torch.tensor(recorder.to_repeat[str(prompt)].pop(0)) for prompt in prompts]
        columns = iter(pad_sequence(completions).to("cuda" if torch.cuda.is_available() else "cpu"))

    def noting_the_rows(processors: Any, sequences: Any, rows: torch.Tensor, logits: Any) -> torch.Tensor:
        if recorder.to_repeat and (column := next(columns, None)) is not None:
            wanted.append(column[rows])
        return next_scores(processors, sequences, rows, logits)

    def replaced(scores: torch.Tensor) -> torch.Tensor:
        tokens = draw(scores)
        return wanted.pop() if wanted else tokens

    with patch.multiple(loop, next_scores=noting_the_rows, draw=replaced):
        yield


def timed_trainer_class(recorder: StepRecorder, trainer_class: Any) -> Any:
    class TimedPolicyTrainer(trainer_class):
        def _generate(self, prompts: list[Any]) -> Any:
            with repeating(recorder, prompts), recorder.phase("rollout"):
                output = super()._generate(prompts)
            for prompt, ids in zip(prompts, output[1], strict=True):
                recorder.completions[str(prompt)].append(ids)
                recorder.step["tokens"] += len(ids)
            return output

    class TimedPairTrainer(trainer_class):
        def get_batch_samples(self, *args: Any) -> Any:
            samples = super().get_batch_samples(*args)
            recorder.tokens_read = sum(int(batch["attention_mask"].sum()) for batch in samples[0])
            return samples

    return TimedPairTrainer if trainer_class in (trl.RewardTrainer, trl.DPOTrainer) else TimedPolicyTrainer


def sorted_by_length(trainer: Any) -> Dataset:
    """The pairs of the timed steps in order of length, which is the best that length grouping can do."""
    args, pairs = trainer.args, trainer.train_dataset
    step = args.per_device_train_batch_size * args.gradient_accumulation_steps
    lengths = [max(len(pair["chosen_ids"]), len(pair["rejected_ids"])) for pair in pairs]
    return pairs.select([*range(step), *sorted(range(step, step * args.max_steps), key=lengths.__getitem__)])


def time_batches(recorder: StepRecorder, trainer: Any, task: str, prompts: int) -> None:
    recorder.ready()
    for turn in range(trainer.args.max_steps):
        batch = trainer.train_dataset.select(range(turn * prompts, (turn + 1) * prompts if turn else 1))
        recorder.begin()
        if task == "evaluate":
            trainer.evaluate(batch)
        else:
            trainer._generate([prompt for prompt in batch["prompt"] for _ in range(trainer.num_generations)])
        recorder.end()
        recorder.report()


def time_preparation(recorder: StepRecorder, trainer: Any, rows: list[dict[str, Any]]) -> None:
    recorder.ready()
    for count in (len(rows), PREPARED_PAIRS):
        pairs = Dataset.from_list([rows[index % len(rows)] for index in range(count)])
        recorder.begin()
        pairs = trainer._prepare_dataset(pairs, trainer.processing_class, trainer.args, "train")
        recorder.end()
        tables = pairs.with_format("arrow").iter(1000)
        tokens = sum(len(pc.list_flatten(table[side])) for table in tables for side in ("chosen_ids", "rejected_ids"))
        recorder.report(tokens=tokens)


def time_saving(recorder: StepRecorder, trainer: Any) -> None:
    """In the middle of a generation batch, where the fork also saves the completions."""
    turns, trainer.args.max_steps = trainer.args.max_steps, 1
    trainer.remove_callback(TrainingSteps)
    trainer.train()
    recorder.ready()
    for _ in range(turns):
        recorder.begin()
        trainer._save_checkpoint(trainer.model, None)
        recorder.end()
        recorder.report()


def run(
    recorder: StepRecorder,
    trainer: str,
    task: str,
    model: str,
    rows: list[dict[str, Any]],
    config: dict[str, Any],
    forks_head: bool,
    prompts: int,
    groups_with_signal: int | None,
    lora: dict[str, Any] | None,
    has_reward_model: bool,
) -> None:
    trainer_class, config_class = {
        "grpo": (trl.GRPOTrainer, trl.GRPOConfig),
        "rloo": (trl.RLOOTrainer, trl.RLOOConfig),
        "reward": (trl.RewardTrainer, trl.RewardConfig),
        "dpo": (trl.DPOTrainer, trl.DPOConfig),
    }[trainer]
    has_pairs = trainer in ("reward", "dpo")
    in_order: Any = {"train_sampling_strategy": "sequential"} if has_pairs else {"shuffle_dataset": False}
    if groups_with_signal is not None:
        recorder.rows_with_signal = groups_with_signal * config["num_generations"]
    if forks_head and not torch.cuda.is_available():
        give_upstream_the_forks_head()

    extras: dict[str, Any] = {
        "peft_config": LoraConfig(**lora) if lora else None,
        "callbacks": [TrainingSteps(recorder)],
    }
    torch.manual_seed(0)  # for new heads and adapters
    if has_reward_model:
        extras["reward_funcs"] = AutoModelForSequenceClassification.from_pretrained(
            model, num_labels=1, dtype="bfloat16"
        )
    elif not has_pairs:
        extras["reward_funcs"] = recorder.reward

    with tempfile.TemporaryDirectory() as output_dir:
        args = config_class(
            output_dir=output_dir,
            use_cpu=not torch.cuda.is_available(),
            # The optimizer does all its work but the weights stay put, so every side has the same model throughout.
            learning_rate=0.0,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            ddp_backend="gloo" if "RANK" in os.environ and not torch.cuda.is_available() else None,
            **in_order,
            **config,
        )
        timed = timed_trainer_class(recorder, trainer_class)(
            model=model, args=args, train_dataset=Dataset.from_list(rows), **extras
        )
        if task in ("evaluate", "roll out"):
            time_batches(recorder, timed, task, prompts)
        elif task == "prepare":
            time_preparation(recorder, timed, rows)
        elif task == "save":
            time_saving(recorder, timed)
        else:
            if task == "train by length":
                timed.train_dataset = sorted_by_length(timed)
            timed.train()


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the trainer's own output goes to the log
    run(StepRecorder(answers), **json.loads(sys.stdin.readline()))
