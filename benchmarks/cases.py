"""What the benchmark runs: the workloads, and who is compared on each."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any


# Upstream's fastest on the CPU in docs/performance.md, with a batch of 1.
FASTEST_SETTINGS = {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}, "activation_checkpointing": False}

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Workload:
    file: str
    typical_words: int
    rows_per_step: int  # completions, or pairs
    config: dict[str, Any]
    rewrite: Callable[[Rows], Rows] = list

    def rows(self, data: Path | None) -> Rows:
        return self.rewrite(self._read(data))

    def _read(self, data: Path | None) -> Rows:
        """The file's rows or, without the data, made-up ones of about their length."""
        if data is not None:
            with (data / self.file).open(encoding="utf-8") as lines:
                rows = [json.loads(line) for line in lines]
            return random.Random(0).sample(rows, len(rows))
        rng = random.Random(0)
        words = "the a farmer river market sold found carried three old green apples stones after near and".split()

        def turn(role: str, opening: str = "") -> list[dict[str, str]]:
            length = round(self.typical_words * rng.uniform(0.6, 1.4))
            return [{"role": role, "content": opening + " ".join(rng.choices(words, k=length))}]

        prompts = [{"prompt": turn("user", "Tell a story with these words: ")} for _ in range(500)]
        if self.file != PAIRS.file:
            return prompts
        return [row | {"chosen": turn("assistant"), "rejected": turn("assistant")} for row in prompts]


def _text(row: dict[str, Any]) -> str:
    return row["prompt"][-1]["content"]


def _as_plain_text(rows: Rows) -> Rows:
    return [{"prompt": f"{_text(row)}\nAnswer:"} for row in rows]


def _five_in_one(rows: Rows) -> Rows:
    texts = ("\n\n".join(map(_text, rows[start : start + 5])) for start in range(0, len(rows), 5))
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


def _after_examples(rows: Rows) -> Rows:
    """About 1,000 tokens of worked questions, the same before each."""
    examples, words = [], 0
    while words < 720:
        examples.append(f"Question: {_text(rows[len(examples)])}\nAnswer: {len(examples) + 3}\n\n")
        words += len(examples[-1].split())
    texts = (f"{''.join(examples)}Question: {_text(row)}" for row in rows[len(examples) :])
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


def _first_words(rows: Rows) -> Rows:
    return [{"prompt": " ".join(_text(row).split()[:6])} for row in rows]


LONG = Workload("xquad_en.jsonl", 190, 16, {"num_generations": 8, "max_completion_length": 64})
SHORT = Workload("gsm8k.jsonl", 55, 16, {"num_generations": 8, "max_completion_length": 128})
PAIRS = Workload("preferences.jsonl", 110, 8, {"max_length": None})
LARGE = replace(LONG, rows_per_step=8, rewrite=_five_in_one)
SMALL = Workload("gsm8k.jsonl", 55, 4, {"num_generations": 2, "max_completion_length": 8}, _first_words)
PLAIN = replace(LONG, rewrite=_as_plain_text)
FEW_SHOT = Workload("gsm8k.jsonl", 55, 16, {"num_generations": 4, "max_completion_length": 64}, _after_examples)
# The least there is to gain: little to share, and no padding.
LONG_COMPLETIONS = Workload(
    "gsm8k.jsonl",
    55,
    2,
    {"num_generations": 2, "max_completion_length": 512, "generation_kwargs": {"min_new_tokens": 512}},
)


@dataclass(frozen=True)
class Side:
    package: str
    batch: int
    forks_head: bool = False
    config: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        name = f"{self.package}{' with our LM head' if self.forks_head else ''}"
        return ", ".join([name, f"batch {self.batch}", *(f"`{key}={value}`" for key, value in self.config.items())])


def upstream(batch: int, forks_head: bool = False, **config: Any) -> Side:
    return Side("upstream", batch, forks_head, config)


def fork(batch: int, **config: Any) -> Side:
    return Side("fork", batch, config=config)


@dataclass(frozen=True)
class Case:
    workload: Workload
    sides: list[Side]  # the first is the baseline
    trainer: str = "grpo"
    settings: dict[str, Any] = field(default_factory=FASTEST_SETTINGS.copy)  # for every side
    task: str = "train"  # or "evaluate", "roll out", "prepare", "save", or "train by length", which sorts the pairs
    prompts: int = 2  # of one evaluation or rollout
    processes: int = 1
    groups_with_signal: int | None = None  # in each step; the others get equal rewards
    lora: dict[str, Any] | None = None
    has_reward_model: bool = False
    model: str | None = None  # in place of the run's


CONTINUOUS = {"use_transformers_continuous_batching": True, "bf16": False}  # upstream fails with `bf16=True`
SKIPPING_OFF_AND_ON = [fork(8, skip_zero_advantage=False), fork(8)]
SIXTEEN = replace(SHORT, config=SHORT.config | {"num_generations": 16})
TWO = replace(SHORT, config=SHORT.config | {"num_generations": 2})
CLI_LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "task_type": "CAUSAL_LM"}  # what `--use_peft` gives
GPT2 = "openai-community/gpt2"

CASES = {
    "long": Case(LONG, [upstream(1), fork(1), fork(8)]),
    "short": Case(SHORT, [upstream(1), fork(1), fork(8)]),
    "long-defaults": Case(LONG, [upstream(8), fork(8)], settings={}),
    "short-defaults": Case(SHORT, [upstream(8), fork(8)], settings={}),
    "long-batch-1": Case(LONG, [upstream(1), fork(1)], settings={}),
    "long-peft": Case(LONG, [upstream(8), fork(8)], settings={}, lora=CLI_LORA),
    "few-shot": Case(FEW_SHOT, [upstream(8), fork(8)], settings={}),
    "dpo": Case(PAIRS, [upstream(8), fork(8)], "dpo", settings={}),
    "long-same-head": Case(LONG, [upstream(8, forks_head=True), fork(8)]),
    "short-same-head": Case(SHORT, [upstream(8, forks_head=True), fork(8)]),
    "long-rloo": Case(LONG, [upstream(1), fork(8)], "rloo"),
    "short-rloo": Case(SHORT, [upstream(1), fork(8)], "rloo"),
    "long-reference": Case(LONG, [upstream(1), fork(8)], settings=FASTEST_SETTINGS | {"beta": 0.04}),
    "long-reward-model": Case(LONG, [upstream(1), fork(8)], has_reward_model=True),
    "long-lora": Case(LONG, [upstream(1), fork(8)], lora=CLI_LORA | {"lora_dropout": 0.0}),
    "long-lora-dropout": Case(LONG, [upstream(1), fork(1)], lora=CLI_LORA),
    "long-gpt2": Case(
        PLAIN, [upstream(1), fork(8)], settings=FASTEST_SETTINGS | {"disable_dropout": True}, model=GPT2
    ),
    "large": Case(LARGE, [upstream(1), fork(8)]),
    "small": Case(SMALL, [upstream(4), fork(4)]),
    "long-two-processes": Case(LONG, [upstream(1), fork(8)], processes=2),
    "rollout-long": Case(LONG, [upstream(16), upstream(16, **CONTINUOUS), fork(16)], task="roll out"),
    "rollout-short": Case(SHORT, [upstream(16), upstream(16, **CONTINUOUS), fork(16)], task="roll out"),
    "rollout-2-generations": Case(TWO, [upstream(16), fork(16)], task="roll out", prompts=8),
    "rollout-16-generations": Case(SIXTEEN, [upstream(16), fork(16)], task="roll out", prompts=1),
    "rollout-512-tokens": Case(LONG_COMPLETIONS, [upstream(2), fork(2)], task="roll out", prompts=1),
    "rollout-20-prompts": Case(LONG, [upstream(16), fork(16)], task="roll out", prompts=20),
    "evaluation-long": Case(LONG, [upstream(16), fork(16)], task="evaluate"),
    "evaluation-short": Case(SHORT, [upstream(16), fork(16)], task="evaluate"),
    "evaluation-16-to-2": Case(
        LONG, [fork(16, num_generations_eval=16), fork(16, num_generations_eval=2)], task="evaluate", prompts=8
    ),
    "flat-long": Case(replace(LONG, rows_per_step=32), SKIPPING_OFF_AND_ON, groups_with_signal=1),
    "flat-short": Case(replace(SHORT, rows_per_step=32), SKIPPING_OFF_AND_ON, groups_with_signal=1),
    "flat-none": Case(LONG, SKIPPING_OFF_AND_ON),
    "pairs": Case(PAIRS, [upstream(1), fork(1), fork(4)], "reward"),
    "pairs-by-length": Case(PAIRS, [upstream(1), upstream(2), fork(4)], "reward", task="train by length"),
    "pairs-defaults": Case(PAIRS, [upstream(8), fork(8)], "reward", settings={}),
    "checkpoint": Case(SMALL, [upstream(4), fork(4)], settings={"num_iterations": 2}, task="save"),
    "pairs-preparation": Case(
        PAIRS, [upstream(8), upstream(8, dataset_num_proc=2), fork(8)], "reward", task="prepare"
    ),
}
