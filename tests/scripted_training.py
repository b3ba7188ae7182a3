"""Short GRPO and RLOO runs on scripted completions, which record what the optimizer and the model were given."""

import os
import random
from dataclasses import dataclass, field

import torch
from datasets import Dataset
from transformers import TrainerCallback

import trl

from .tiny_models import EOS, as_text, flat_gradient, random_words, short_run


PROMPT_LENGTHS = [23, 4, 31, 1, 12, 17, 9, 26]
MAX_COMPLETION_LENGTH = 14


def switched_off(*switches):
    """Settings that turn off those of the switches that this `trl` has. A change may be tested without the others."""
    return dict.fromkeys(vars(trl.GRPOConfig).keys() & set(switches), False)


def prompts():
    rng = random.Random(0)
    return Dataset.from_dict({"prompt": [as_text(random_words(rng, length)) for length in PROMPT_LENGTHS]})


def varied_reward(completion_ids, **kwargs):
    return [float(sum(ids) % 11) for ids in completion_ids]


def scripted_completion(rng):
    """From a lone end token up to a truncated completion."""
    length = rng.choice([1, 1, 2, 5, 8, 11, 13, MAX_COMPLETION_LENGTH])
    return random_words(rng, length) if length == MAX_COMPLETION_LENGTH else [*random_words(rng, length - 1), EOS]


@dataclass
class Record(TrainerCallback):
    gradients: list = field(default_factory=list)  # one flat tensor for each optimizer step
    input_shapes: list = field(default_factory=list)  # of each forward pass of the policy or the reference

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.gradients.append(flat_gradient(model))

    def on_forward(self, module, inputs):
        self.input_shapes.append(tuple(inputs[0].shape))

    @property
    def packed(self):
        """Whether every forward pass was a single packed row, or none was."""
        (packed,) = {rows == 1 for rows, _ in self.input_shapes}
        return packed


def make_trainer(kind, model, *, trainer_class=None, script=scripted_completion, trainer_kwargs=None, **config):
    base, config_class = {"grpo": (trl.GRPOTrainer, trl.GRPOConfig), "rloo": (trl.RLOOTrainer, trl.RLOOConfig)}[kind]
    rng = random.Random(int(os.environ.get("RANK", 0)))

    class ScriptedTrainer(trainer_class or base):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            if script is None:
                return super()._generate_single_turn(prompt_ids, *args, **kwargs)
            completions = [script(rng) for _ in prompt_ids]
            return (completions, None, None) if kind == "grpo" else completions

    defaults = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": MAX_COMPLETION_LENGTH}
    torch.manual_seed(0)  # for adapters
    return ScriptedTrainer(
        model=model,
        args=short_run(config_class, **defaults | config),
        **({"reward_funcs": varied_reward, "train_dataset": prompts()} | (trainer_kwargs or {})),
    )


def train(kind, model, **settings):
    trainer = make_trainer(kind, model, **settings)
    record = Record()
    trainer.add_callback(record)
    for scorer in filter(None, [trainer.model, trainer.ref_model]):
        scorer.get_input_embeddings().register_forward_pre_hook(record.on_forward)
    trainer.train()
    return trainer, record


def summary_of_training(**job):
    """What a run in another process sends back."""
    trainer, record = train(**job)
    return {
        "package": trl.__file__,
        "engine": type(trainer.model_wrapped).__name__,
        "weights": trainer.model.state_dict(),
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        **vars(record),
    }
