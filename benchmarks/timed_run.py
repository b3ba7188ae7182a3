"""One side of a comparison: trains with whichever `trl` is on the path, and times each step.

The first line of input describes the run. Each further line asks for a step, which is answered by a line of JSON.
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

import torch
from datasets import Dataset
from transformers import TrainerCallback

import trl
import trl.trainer.utils


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_memory() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class StepRecorder(TrainerCallback):
    def __init__(self, answers: TextIO) -> None:
        self.answers = answers
        self.step: dict[str, float] = defaultdict(float)

    def answer(self, **fields: Any) -> None:
        print(json.dumps(fields), file=self.answers, flush=True)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.answer(package=trl.__file__)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        if not sys.stdin.readline():
            sys.exit()
        self.step.clear()
        self.started = clock()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.step["step"] = clock() - self.started
        self.step["training"] = self.step["step"] - self.step["rollout"]
        self.step["update"] = self.step["training"] - self.step["scoring"]

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:  # type: ignore[override]
        if "grad_norm" in logs:
            self.answer(**self.step, grad_norm=logs["grad_norm"], peak_memory=peak_memory())

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = clock()
        yield
        self.step[name] += clock() - started

    def reward(self, completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
        """A hash of the tokens, so that rewards vary within every group."""
        self.step["tokens"] += sum(map(len, completion_ids))
        return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]


def give_upstream_the_forks_head() -> None:
    """Score completion tokens only, as upstream does on a GPU, and in the fork's CPU tiles."""
    vars(trl.trainer.utils).update(_use_triton=lambda device: True, _CHUNKED_LOGPROB_CHUNK_SIZE=2048)


def run(
    recorder: StepRecorder, trainer: str, model: str, prompts: list[Any], config: dict[str, Any], forks_head: bool
) -> None:
    trainer_class, config_class = {
        "grpo": (trl.GRPOTrainer, trl.GRPOConfig),
        "rloo": (trl.RLOOTrainer, trl.RLOOConfig),
    }[trainer]
    if forks_head and not torch.cuda.is_available():
        give_upstream_the_forks_head()

    class TimedTrainer(trainer_class):  # type: ignore[valid-type, misc]
        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            with recorder.phase("rollout"):
                return super()._generate(*args, **kwargs)

        def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
            with recorder.phase("scoring"):
                return super()._get_per_token_logps_and_entropies(*args, **kwargs)

    with tempfile.TemporaryDirectory() as output_dir:
        args = config_class(
            output_dir=output_dir,
            use_cpu=not torch.cuda.is_available(),
            # The optimizer does all its work but the weights stay put, so both sides sample the same tokens.
            learning_rate=0.0,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            **config,
        )
        TimedTrainer(
            model=model,
            args=args,
            reward_funcs=recorder.reward,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            callbacks=[recorder],
        ).train()


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the trainer's own output goes to the log
    run(StepRecorder(answers), **json.loads(sys.stdin.readline()))
