"""One learning curve, with whichever `trl` is on the path. The last line of output is the result, as JSON."""

import json
import random
import re
import sys
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback

import trl


ANIMALS = "mole bear fox otter goat crow owl swan hare frog".split()
THINGS = "bell cup rope drum key coin map lamp".split()
PLACES = "meadow tower cellar kitchen forest garden attic".split()
HELD_OUT, EVALUATE_EVERY, NEW_TOKENS = 96, 4, 6


def questions(count: int) -> Dataset:
    """Distinct two-line stories, each with a question that one of its words answers."""
    rng = random.Random(0)
    rows: dict[str, str] = {}
    while len(rows) < count:
        facts = list(zip(*(rng.sample(words, 2) for words in (ANIMALS, THINGS, PLACES)), strict=True))
        animal, thing, place = rng.choice(facts)
        question, answer = rng.choice([(f"Who left the {thing}?", animal), (f"Where is the {thing}?", place)])
        story = " ".join("The {} left the {} in the {}.".format(*fact) for fact in facts)
        rows[f"{story} {question}"] = answer
    return Dataset.from_list(
        [{"prompt": [{"role": "user", "content": text}], "solution": answer} for text, answer in rows.items()]
    )


def is_right(reply: str, answer: str) -> float:
    """The first animal or place that the reply names is the answer."""
    return float(next((w for w in re.findall(r"\w+", reply.lower()) if w in ANIMALS + PLACES), None) == answer)


def reward(completions: list[Any], solution: list[str], **kwargs: Any) -> list[float | None]:
    return [is_right(turns[0]["content"], answer) for turns, answer in zip(completions, solution, strict=True)]


class Curve(TrainerCallback):
    """Scores greedy answers with `model.generate`, alike for every side, and keeps that off the clock."""

    def __init__(self, held_out: Dataset) -> None:
        self.held_out = held_out
        self.points: list[dict[str, float]] = []
        self.seconds = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.evaluate(0, kwargs["model"], kwargs["processing_class"])

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % EVALUATE_EVERY == 0:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.seconds += time.perf_counter() - self.resumed
            self.evaluate(state.global_step, kwargs["model"], kwargs["processing_class"])

    def evaluate(self, step: int, model: Any, tokenizer: Any) -> None:
        rewards: list[float] = []
        for batch in self.held_out.iter(32):
            inputs = tokenizer.apply_chat_template(
                batch["prompt"], add_generation_prompt=True, padding=True, return_tensors="pt"
            ).to(model.device)
            output = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
            rewards += map(is_right, tokenizer.batch_decode(output[:, inputs.input_ids.size(1) :]), batch["solution"])
        self.points.append({"step": step, "seconds": self.seconds, "reward": sum(rewards) / len(rewards)})
        self.resumed = time.perf_counter()


if __name__ == "__main__":
    dataset = questions(HELD_OUT + 512)
    curve = Curve(dataset.take(HELD_OUT))
    with tempfile.TemporaryDirectory() as output_dir:
        args = trl.GRPOConfig(
            output_dir=output_dir,
            use_cpu=not torch.cuda.is_available(),
            num_generations=8,
            per_device_train_batch_size=32,
            max_completion_length=NEW_TOKENS,
            learning_rate=2e-5,
            lr_scheduler_type="constant",
            activation_checkpointing=False,
            save_strategy="no",
            report_to="none",
            **json.loads(sys.argv[1]),
        )
        model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        trl.GRPOTrainer(model, reward, args, dataset.skip(HELD_OUT), callbacks=[curve]).train()
    print("\n" + json.dumps({"package": trl.__file__, "curve": curve.points}))
