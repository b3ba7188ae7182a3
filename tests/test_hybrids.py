"""Recurrent layers, shared keys and vision-language checkpoints share prefixes at any batch size."""

import functools
import random

import pytest
from datasets import Dataset
from peft import LoraConfig
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.qwen3_5 import modeling_qwen3_5

from trl.prefix.mixers import recurrent

from .by_hand import Rollouts, policy_gradient
from .scripted_training import Record, make_trainer, switched_off
from .shrunk_models import shrunk_model
from .tiny_models import DEVICE, EOS, as_text, random_words, relative_error, tiny_tokenizer


FAMILIES = ["qwen3_5", "nemotron_h", "lfm2", "gemma4", "qwen3_vl"]


def prompts(*lengths):
    """All start alike. The first two have one more token in common, which is too short to carry."""
    rng = random.Random(1)
    start = random_words(rng, 20)
    rows = [start + [3 + index // 2, 3 + index] + random_words(rng, length) for index, length in enumerate(lengths)]
    return Dataset.from_dict({"prompt": list(map(as_text, rows))})


def one_step(kind, model, dataset, batch=1, lora=False, **settings):
    rollouts, record = Rollouts(), Record()
    extras = {"reward_funcs": rollouts, "train_dataset": dataset, "processing_class": tiny_tokenizer()}
    extras |= {"callbacks": [record], "peft_config": LoraConfig(target_modules="all-linear") if lora else None}
    settings |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 8 * len(dataset) // batch}
    settings |= {"max_steps": 1, "beta": 0.0, "max_grad_norm": 0.0, "num_generations": 8, "learning_rate": 0.0}
    trainer = make_trainer(kind, model, trainer_kwargs=extras, **settings, **switched_off("skip_zero_advantage"))
    return trainer, rollouts, record


@pytest.mark.parametrize(
    ("kind", "family", "settings"),
    [
        *(("grpo", family, {"activation_checkpointing": True}) for family in FAMILIES),
        ("rloo", "qwen3_5_text", {"batch": 2, "lora": True}),
        ("rloo", "nemotron_h", {"batch": 8}),
        (
            "grpo",
            "qwen3_5_text",
            {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
        ),
    ],
    ids=str,
)
def test_the_update_is_that_of_each_sequence_run_alone(kind, family, settings):
    trainer, rollouts, record = one_step(kind, shrunk_model(family), prompts(12, 3, 20), **settings)
    trainer.train()
    assert trainer.state.log_history[0]["sharing/computed_fraction"] < 0.4
    assert relative_error(record.gradients[0], policy_gradient(kind, trainer.model, rollouts.rows, 8)) < 1e-4


@pytest.mark.parametrize("call_cost", [0, 10**6], ids=["every fork", "no fork"])
def test_no_call_takes_the_decoding_kernel_which_has_no_gradient(monkeypatch, call_cost):
    monkeypatch.setattr(recurrent, "_CPU_CALL_COST", call_cost)
    monkeypatch.setattr(recurrent, "_ACCELERATOR_CALL_COST", call_cost)
    for name in ("torch_recurrent_gated_delta_rule", "causal_conv1d_update"):
        monkeypatch.setattr(modeling_qwen3_5, name, None)
    model = shrunk_model("qwen3_5_text")
    trainer, rollouts, record = one_step(
        "grpo", model, prompts(1, 1, 2), script=lambda rng: [rng.randrange(3, 6), EOS]
    )
    trainer.train()
    assert trainer.state.log_history[0]["sharing/computed_fraction"] < 0.4
    assert relative_error(record.gradients[0], policy_gradient("grpo", model, rollouts.rows, 8)) < 1e-4


@functools.cache
def multiplications(family, batch, share_prompts):
    settings = {"share_prompts": share_prompts, "script": lambda rng: [*random_words(rng, 7), EOS]}
    trainer, _, _ = one_step("grpo", shrunk_model(family, "eager").to(DEVICE), prompts(100), batch, **settings)
    with FlopCounterMode(display=False) as counter:
        trainer.train()
    return counter.get_total_flops()


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("family", FAMILIES)
def test_short_completions_of_a_long_prompt_take_a_third_of_the_multiplications(family, batch):
    assert multiplications(family, batch, True) <= 0.35 * multiplications(family, 8, False)


def test_a_step_leaves_no_hook_on_the_model():
    model = shrunk_model("lfm2")
    trainer, _, _ = one_step("grpo", model, prompts(12), activation_checkpointing=True)
    trainer.train()
    layers = list(recurrent.recurrent_layers(model))
    assert len(layers) == 2 and not any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers)
