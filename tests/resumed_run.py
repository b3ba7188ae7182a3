"""A short run that draws random numbers, and the same run resumed from its checkpoints."""

import random

import torch
from datasets import Dataset
from peft import LoraConfig

from .reward_training import pair_rows, reward_trainer
from .scripted_training import make_trainer, prompts


STEPS = 7


def run(kind, model, folder, resume=None, stream=False, lora=False, trainer_class=None, dataset=None, **config):
    """The final weights, and the prompts that were completed at each step."""
    seen = {}

    def reward(prompts, completion_ids, trainer_state, **kwargs):
        seen.setdefault(trainer_state.global_step, []).extend(prompts)
        return [sum(ids) % 11 + random.random() for ids in completion_ids]

    defaults = {"output_dir": str(folder), "save_strategy": "steps", "save_steps": 1, "max_steps": STEPS}
    config = defaults | {"optim": "adamw_torch", "learning_rate": 1e-3, "use_cpu": True} | config
    dataset = dataset or (Dataset.from_list(pair_rows()) if kind == "reward" else prompts().take(4))
    dataset = dataset.to_iterable_dataset() if stream else dataset
    if kind == "reward":
        trainer = reward_trainer(model, dataset, **config)
    else:
        extras = {"reward_funcs": reward, "train_dataset": dataset}
        extras["peft_config"] = LoraConfig(lora_dropout=0.1) if lora else None
        config = {"script": None, "max_completion_length": 4, "trainer_class": trainer_class} | config
        trainer = make_trainer(kind, model, trainer_kwargs=extras, **config)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer.model.state_dict(), seen


def assert_resumes_exactly(kind, model, folder, steps=range(1, STEPS), **config):
    weights, seen = run(kind, model, folder / "whole", **config)
    for step in steps:
        checkpoint = folder / f"whole/checkpoint-{step}"
        resumed, seen_again = run(kind, model, folder / "resumed", checkpoint, save_strategy="no", **config)
        assert seen_again == {at: batch for at, batch in seen.items() if at >= step}, step
        torch.testing.assert_close(resumed, weights, atol=0, rtol=0, msg=f"other weights from step {step}")
