"""What the benchmark runs: the workloads, and who is compared on each."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any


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


def _five_in_one(rows: Rows) -> Rows:
    texts = ("\n\n".join(map(_text, rows[start : start + 5])) for start in range(0, len(rows), 5))
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


def _after_examples(rows: Rows) -> Rows:
    """About 1,000 tokens of worked questions, the same before each."""
    examples: list[str] = []
    words = 0
    while words < 720:
        examples.append(f"Question: {_text(rows[len(examples)])}\nAnswer: {len(examples) + 3}\n\n")
        words += len(examples[-1].split())
    texts = (f"{''.join(examples)}Question: {_text(row)}" for row in rows[len(examples) :])
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


def _first_words(rows: Rows) -> Rows:
    return [{"prompt": " ".join(_text(row).split()[:6])} for row in rows]


def _with_pictures(rows: Rows) -> Rows:
    """The run draws a picture from each seed."""
    question = [{"role": "user", "content": "Describe the picture."}]
    return [{"prompt": question, "image": seed} for seed in range(len(rows[:100]))]


def _groups(size: int, tokens: int) -> dict[str, Any]:
    return {"num_generations": size, "max_completion_length": tokens}


LONG = Workload("xquad_en.jsonl", 190, 16, _groups(8, 64))
SHORT = Workload("gsm8k.jsonl", 55, 16, _groups(8, 128))
PAIRS = Workload("preferences.jsonl", 110, 8, {"max_length": None})
ONE_GROUP = replace(LONG, rows_per_step=8)
FEW_SHOT = Workload("gsm8k.jsonl", 55, 8, _groups(4, 64), _after_examples)
PICTURES = Workload("gsm8k.jsonl", 55, 8, _groups(8, 32), _with_pictures)
AGENT = Workload("gsm8k.jsonl", 55, 8, _groups(8, 1024))
LARGE = Workload("xquad_en.jsonl", 190, 32, _groups(8, 256), _five_in_one)
TINY = Workload("gsm8k.jsonl", 55, 4, _groups(2, 8), _first_words)
ENDLESS = Workload("gsm8k.jsonl", 55, 16, _groups(8, 2000) | {"generation_kwargs": {"min_new_tokens": 2000}})


@dataclass(frozen=True)
class Side:
    package: str
    config: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    workload: Workload
    batch: int = 8
    trainer: str = "grpo"
    task: str = "train"  # or "evaluate", or "roll out"
    model: str = "text"  # or "hybrid", "images" or "tiny"
    lora: dict[str, Any] | None = None
    has_tools: bool = False
    baseline: Side = Side("upstream")
    against: Side = Side("fork")
    steps: int | None = None  # in place of the run's

    @property
    def has_fused_head(self) -> bool:
        return self.trainer != "reward" and self.task != "roll out" and self.model != "tiny"


CLI_LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "task_type": "CAUSAL_LM"}  # what `--use_peft` gives
FASTEST = {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}, "activation_checkpointing": False}
STATIC = {"cache_implementation": "static"}

MAIN_CASES = {
    "long": Case(LONG),
    "short": Case(SHORT),
    "batch-1": Case(LONG, batch=1),
    "lora": Case(LONG, lora=CLI_LORA),
    "few-shot": Case(FEW_SHOT),
    "hybrid": Case(ONE_GROUP, model="hybrid"),
    "images": Case(PICTURES, model="images"),
    "tools": Case(AGENT, has_tools=True),
    "rloo": Case(ONE_GROUP, trainer="rloo"),
    "evaluation": Case(LONG, batch=16, task="evaluate"),
    "reward": Case(PAIRS, trainer="reward"),
    "dpo": Case(replace(PAIRS, rows_per_step=4), batch=4, trainer="dpo"),
    "fastest": Case(ONE_GROUP, baseline=Side("upstream", FASTEST | {"batch": 1}), against=Side("fork", FASTEST)),
    "noise": Case(LONG, batch=16, task="evaluate", against=Side("upstream")),
}
CASES = MAIN_CASES | {
    "large": Case(LARGE),
    "batch-1-lora": Case(LONG, batch=1, lora=CLI_LORA),
    "compiled-peer": Case(
        LONG, 16, task="roll out", baseline=Side("upstream", FASTEST | STATIC), against=Side("fork", FASTEST)
    ),
    "compiled": Case(LONG, 16, task="roll out", against=Side("fork", STATIC)),
    "tiny-endless": Case(ENDLESS, 16, task="roll out", model="tiny"),
    "tiny-steps": Case(TINY, batch=4, model="tiny", steps=1000),
}
