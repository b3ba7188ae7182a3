"""One side of a comparison: runs whichever `trl` is on the path, and times each step.

The first line of input describes the run. Each further line asks for a step, which is answered by a line of JSON.
It holds the completions of the side that went first in that step, which this one is made to repeat.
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
from contextlib import contextmanager, nullcontext
from importlib.resources import files
from typing import Any, TextIO
from unittest.mock import patch

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoProcessor, AutoTokenizer, CompileConfig, TrainerCallback

import trl
import trl.trainer.utils


TRAINERS: dict[str, tuple[Any, Any]] = {
    "grpo": (trl.GRPOTrainer, trl.GRPOConfig),
    "rloo": (trl.RLOOTrainer, trl.RLOOConfig),
    "reward": (trl.RewardTrainer, trl.RewardConfig),
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
}
TOOL_CALLS = 2
Completions = list[list[int]]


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
        self.to_repeat: list[Completions] = []  # by turn
        self.completions: list[Completions] = []

    def answer(self, **fields: Any) -> None:
        print(json.dumps(fields), file=self.answers, flush=True)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.answer()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        if not (line := sys.stdin.readline()):
            sys.exit()
        self.to_repeat, self.completions = json.loads(line), []
        self.step.clear()
        self.started = clock()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.step["step"] = clock() - self.started

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:  # type: ignore[override]
        if "grad_norm" in logs:
            self.report(logs)

    def report(self, logs: dict[str, float]) -> None:
        logs = {key.removeprefix("eval_"): value for key, value in logs.items()}
        figures = {key: logs[key] for key in ("grad_norm", "sharing/computed_fraction") if key in logs}
        self.answer(**self.step, **figures, completions=self.completions, peak_memory=peak_memory())

    @contextmanager
    def rollout(self) -> Iterator[None]:
        started = clock()
        yield
        self.step["rollout"] += clock() - started


def hash_reward(completion_ids: Completions, **kwargs: Any) -> list[float]:
    """So that rewards vary within a group."""
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]


def read_page(number: int) -> str:
    """
    Reads a page of the book.

    Args:
        number: The page's number.
    """
    return f"Page {number}: " + "the farmer carried three green apples to the old market near the river. " * 3


def agents_turn(tokenizer: Any, turn: int, rows: int) -> Completions:
    """A small model calls no tool by itself."""
    calls = (json.dumps({"name": "read_page", "arguments": {"number": 10 * turn + row}}) for row in range(rows))
    replies = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
    if turn == TOOL_CALLS:
        replies = [f"The answer is {row}." for row in range(rows)]
    return tokenizer([reply + tokenizer.eos_token for reply in replies], add_special_tokens=False)["input_ids"]


def give_upstream_the_forks_head() -> None:
    """Score completion tokens only, as upstream does on a GPU, and in the fork's CPU tiles."""
    vars(trl.trainer.utils).update(_use_triton=lambda device: True, _CHUNKED_LOGPROB_CHUNK_SIZE=2048)


@contextmanager
def repeating(completions: Completions, device: torch.device) -> Iterator[None]:
    """The two loops draw other samples from a seed. Let each draw, then give it these tokens instead."""
    columns = iter(pad_sequence(list(map(torch.tensor, completions))).to(device))
    multinomial = torch.multinomial
    if "grouped_generation" not in trl.GRPOConfig.__dataclass_fields__:  # upstream
        with patch("torch.multinomial", lambda *args, **kw: multinomial(*args, **kw).copy_(next(columns)[:, None])):
            yield
        return

    from trl.generation import loop

    next_scores, draw = loop.next_scores, loop.draw
    wanted: list[torch.Tensor] = []

    def noting_the_rows(processors: Any, sequences: Any, rows: torch.Tensor, logits: Any) -> torch.Tensor:
        if (column := next(columns, None)) is not None:  # on a GPU, the loop notices the end a few tokens late
            wanted.append(column[rows])
        return next_scores(processors, sequences, rows, logits)

    def replaced(scores: torch.Tensor) -> torch.Tensor:
        tokens = draw(scores)
        return wanted.pop() if wanted else tokens

    with patch.multiple(loop, next_scores=noting_the_rows, draw=replaced):
        yield


def timed_rollouts(recorder: StepRecorder, trainer_class: Any, has_tools: bool, generates: bool) -> Any:
    is_grpo = trainer_class is trl.GRPOTrainer

    class TimedTrainer(trainer_class):
        def _generate_single_turn(self, prompt_ids: Completions, *args: Any, **kwargs: Any) -> Any:
            turn = len(recorder.completions)
            given = recorder.to_repeat[turn] if recorder.to_repeat and not self.use_vllm else None
            if has_tools:
                given = agents_turn(self.processing_class, turn, len(prompt_ids))
            output: Any = (given, None, None) if is_grpo else given
            if generates:
                with repeating(given, self.args.device) if given else nullcontext(), recorder.rollout():
                    output = super()._generate_single_turn(prompt_ids, *args, **kwargs)
            recorder.completions.append(output[0] if is_grpo else output)
            if given and recorder.completions[-1] != given:
                raise RuntimeError("The sides' completions differ, so their times cannot be compared.")
            return output

    return TimedTrainer


def time_batches(recorder: StepRecorder, trainer: Any, task: str) -> None:
    prompts = trainer.args.per_device_eval_batch_size // trainer.num_generations
    if trainer.args.cache_implementation == "static":  # TRL never compiles, and transformers only on accelerators
        trainer.generation_config.disable_compile = False
        trainer.generation_config.compile_config = CompileConfig()
        trainer.generation_config.compile_config._compile_all_devices = True
    recorder.on_train_begin()
    for turn in range(trainer.args.max_steps):
        start = turn * prompts if task == "evaluate" else 0  # other lengths would be compiled anew
        batch, logs = trainer.train_dataset.select(range(start, start + prompts)), {}
        trainer.state.global_step = turn  # so that vLLM is sent the weights each time, as in training
        recorder.on_step_begin()
        if task == "evaluate":
            logs = trainer.evaluate(batch)
        else:
            trainer._generate([prompt for prompt in batch["prompt"] for _ in range(trainer.num_generations)])
        recorder.on_step_end()
        if (
            trainer.args.cache_implementation == "static"
            and not torch._dynamo.utils.counters["stats"]["unique_graphs"]
        ):
            raise RuntimeError("Nothing was compiled, so this is not the compiled step's time.")
        recorder.report(logs)


def picture(seed: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8)).resize((512, 512))


def run(
    recorder: StepRecorder,
    trainer: str,
    task: str,
    model: str,
    rows: list[dict[str, Any]],
    config: dict[str, Any],
    lora: dict[str, Any] | None,
    has_tools: bool,
    forks_head: bool,
) -> None:
    trainer_class, config_class = TRAINERS[trainer]
    extras: dict[str, Any] = {"peft_config": LoraConfig(**lora) if lora else None, "callbacks": [recorder]}
    if trainer in ("reward", "dpo"):
        config["train_sampling_strategy"] = "sequential"
    else:
        config["shuffle_dataset"], extras["reward_funcs"] = False, hash_reward
        trainer_class = timed_rollouts(recorder, trainer_class, has_tools, generates=not forks_head)
    if has_tools:
        template = files("trl").joinpath("chat_templates/qwen3.jinja").read_text()
        tokenizer = AutoTokenizer.from_pretrained(model, chat_template=template, padding_side="left")
        extras |= {"tools": [read_page], "processing_class": tokenizer}
    if "image" in rows[0]:
        rows = [row | {"image": picture(row["image"])} for row in rows]
        extras["processing_class"] = AutoProcessor.from_pretrained(
            model, do_image_splitting=False, padding_side="left"
        )
    if forks_head:
        give_upstream_the_forks_head()
    if "activation_checkpointing" in config.keys() - config_class.__dataclass_fields__:  # an older transformers
        config["gradient_checkpointing"] = config.pop("activation_checkpointing")

    torch.manual_seed(0)  # for new heads and adapters
    with tempfile.TemporaryDirectory() as output_dir:
        args = config_class(
            output_dir=output_dir,
            use_cpu=not torch.cuda.is_available(),
            # The optimizer does all its work but the weights stay put, so every side has the same model throughout.
            learning_rate=0.0,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            **config,
        )
        timed = trainer_class(model=model, args=args, train_dataset=Dataset.from_list(rows), **extras)
        if task == "train":
            timed.train()
        else:
            time_batches(recorder, timed, task)


if __name__ == "__main__":
    steps = StepRecorder(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)  # the trainer's own output goes to the log
    steps.answer(package=trl.__file__)
    run(steps, **json.loads(sys.stdin.readline()))
