"""What the benchmark runs: the workloads, and who is compared on each."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch


Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Workload:
    file: str
    typical_words: int
    rows_per_step: int  # completions, or pairs
    config: dict[str, Any]
    rewrite: Callable[[Rows], Rows] = list

    def rows(self, data: Path | None, longer: int = 1) -> Rows:
        rows = self._read(data)
        return self.rewrite(_joined(rows, longer) if longer > 1 else rows)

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


def _joined(rows: Rows, count: int) -> Rows:
    """Each row's prompt after those of the `count - 1` rows before it."""
    joined = []
    for last in range(0, len(rows), count):
        text = "\n\n".join(_text(rows[index]) for index in range(last - count + 1, last + 1))
        joined.append(rows[last] | {"prompt": [{"role": "user", "content": text}]})
    return joined


def _after_examples(rows: Rows) -> Rows:
    """About 500 tokens of worked questions, the same before each."""
    examples: list[str] = []
    words = 0
    while words < 360:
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


# TRL's default step is one group of 8.
LONG = Workload("xquad_en.jsonl", 190, 8, _groups(8, 64))
SHORT = Workload("gsm8k.jsonl", 55, 8, _groups(8, 128))
PAIRS = Workload("preferences.jsonl", 110, 8, {"max_length": None})
FEW_SHOT = Workload("gsm8k.jsonl", 55, 8, _groups(4, 64), _after_examples)
PICTURES = Workload("gsm8k.jsonl", 55, 4, _groups(4, 32), _with_pictures)
AGENT = Workload("gsm8k.jsonl", 55, 4, _groups(4, 1024))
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
# An x86 CPU without instructions for bf16 is many times slower in it.
HAS_BF16 = torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported()
FASTEST: dict[str, Any] = {"bf16": HAS_BF16, "model_init_kwargs": {"dtype": "bfloat16" if HAS_BF16 else "float32"}}
FASTEST["activation_checkpointing"] = False
STATIC = {"cache_implementation": "static"}
VLLM = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 1024, "vllm_gpu_memory_utilization": 0.2}

MAIN_CASES = {
    "long": Case(LONG),
    "short": Case(SHORT),
    "batch-1": Case(LONG, batch=1),
    "lora": Case(LONG, lora=CLI_LORA),
    "few-shot": Case(FEW_SHOT),
    "hybrid": Case(LONG, model="hybrid"),
    "images": Case(PICTURES, batch=4, model="images"),
    "tools": Case(AGENT, batch=4, has_tools=True),
    "rloo": Case(LONG, trainer="rloo"),
    "evaluation": Case(LONG, task="evaluate"),
    "reward": Case(PAIRS, trainer="reward"),
    "dpo": Case(replace(PAIRS, rows_per_step=2), batch=2, trainer="dpo"),
    "fastest": Case(LONG, baseline=Side("upstream", FASTEST | {"batch": 1}), against=Side("fork", FASTEST)),
    "noise": Case(LONG, task="evaluate", against=Side("upstream")),
}
CASES = MAIN_CASES | {
    "batch-1-lora": Case(LONG, batch=1, lora=CLI_LORA),
    "compiled-peer": Case(
        LONG, task="roll out", baseline=Side("upstream", FASTEST | STATIC), against=Side("fork", FASTEST)
    ),
    # vLLM cannot be given the other side's tokens, so both generate the most.
    "vllm-peer": Case(
        LONG,
        task="roll out",
        baseline=Side("upstream", FASTEST | VLLM | {"generation_kwargs": {"min_tokens": 64}}),
        against=Side("fork", FASTEST | {"generation_kwargs": {"min_new_tokens": 64}}),
    ),
    "compiled": Case(LONG, task="roll out", against=Side("fork", STATIC)),
    "tiny-endless": Case(ENDLESS, 16, task="roll out", model="tiny"),
    "tiny-steps": Case(TINY, batch=4, model="tiny", steps=1000),
}
