"""Over seeded draws of the settings, a run with the speed-ups ends with the weights of a run without them."""

import os
import random
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig

from .scripted_training import make_trainer
from .tiny_models import as_text, random_words, save_tiny_model


CASES = int(os.environ.get("AGREEMENT_CASES", 60))
LOSS_TYPES = ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [save_tiny_model(tmp_path_factory.mktemp(name), name) for name in ("llama", "gpt2", "qwen3_moe", "lfm2")]


def draw(rng):
    kind, batch, steps_per_generation = rng.choice(["grpo", "grpo", "rloo"]), rng.randint(1, 6), rng.randint(1, 4)
    batch += batch * steps_per_generation == 1
    rows = batch * steps_per_generation
    generations = rng.choice([count for count in range(2, rows + 1) if rows % count == 0])
    settings = {
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": rng.randint(1, 5),
        "steps_per_generation": steps_per_generation,
        "num_generations": generations,
        "num_iterations": rng.choice([1, 1, 2, 3]),
        "mask_truncated_completions": rng.random() < 0.3,
        "beta": rng.choice([0.0, 0.0, 0.1]),
        "activation_checkpointing": rng.random() < 0.3,
        "max_steps": 4,
        "token_budget": rng.choice([None, None, 25, 60, 10_000]),
    }
    if kind == "grpo":
        settings["loss_type"] = rng.choice(LOSS_TYPES)
        settings |= rng.choice([{}, {}, {}, {"entropy_coef": 0.1}])
    prompts_per_batch, system = rows // generations, random_words(rng, rng.choice([0, 6]))
    count = prompts_per_batch * rng.randint(1, 3) + rng.randrange(prompts_per_batch)
    prompts = [as_text(system + random_words(rng, rng.randint(1, 20))) for _ in range(count)]
    return kind, settings, prompts, rng.random() < 0.3


def often_flat_reward(completion_ids, **kwargs):
    return [float(sum(ids) % 3 == 0) for ids in completion_ids]


def flat_weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters() if parameter.requires_grad])


@pytest.mark.parametrize("seed", range(CASES))
def test_the_speed_ups_change_no_weight(seed, models):
    rng = random.Random(seed)
    (kind, settings, prompts, lora), model = draw(rng), rng.choice(models)

    def update(**switches):
        dropout = 0.0 if "moe" in Path(model).name else 0.05  # peft refuses it on experts
        adapter = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_dropout=dropout)
        extras = {"train_dataset": Dataset.from_dict({"prompt": prompts}), "reward_funcs": often_flat_reward}
        extras["peft_config"] = adapter if lora else None
        trainer = make_trainer(kind, model, trainer_kwargs=extras, **settings, **switches)
        before = flat_weights(trainer.model)
        trainer.train()
        return flat_weights(trainer.model) - before

    actual, expected = update(), update(share_prompts=False, skip_zero_advantage=False)
    assert (actual - expected).norm() <= 1e-3 * expected.norm() + 1e-6, (kind, settings)
