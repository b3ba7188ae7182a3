"""Continuous batching leaves the model that is being trained as it found it."""

import pytest
import torch
from peft import LoraConfig

from .scripted_training import make_trainer, prompts
from .tiny_models import save_tiny_model


SETTINGS = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"num_blocks": 32, "max_batch_tokens": 256},
    "max_completion_length": 4,
    "script": None,
}


def snapshot(model):
    tensors = {name: tensor.clone() for name, tensor in [*model.named_parameters(), *model.named_buffers()]}
    return tensors, (model.config.to_dict(), model.config._attn_implementation, model.training, model.forward)


@pytest.mark.parametrize(
    ("kind", "config", "lora", "tied"),
    [
        ("grpo", {"bf16": True}, False, False),
        ("rloo", {"bf16": True}, False, True),
        ("rloo", {"bf16": False}, False, False),
        ("grpo", {"bf16": True}, True, False),
        ("grpo", {"bf16": True, "cast_lm_head_to_fp32": True}, False, False),
        ("grpo", {"bf16": True, "cast_lm_head_to_fp32": True}, False, True),
    ],
    ids=str,
)
def test_it_trains_and_a_rollout_changes_nothing(tmp_path, kind, config, lora, tied):
    model = save_tiny_model(tmp_path, tie_word_embeddings=tied)
    trainer = make_trainer(
        kind, model, trainer_kwargs={"peft_config": LoraConfig() if lora else None}, **SETTINGS, **config
    )
    trainer.train()
    assert trainer.state.log_history[1]["grad_norm"] > 0
    assert {parameter.dtype for parameter in trainer.model.parameters()} == {torch.float32}

    tensors, settings = snapshot(trainer.model)
    assert len(trainer._generate(list(prompts()["prompt"]))[1]) == 8
    tensors_after, settings_after = snapshot(trainer.model)
    torch.testing.assert_close(tensors_after, tensors, atol=0, rtol=0)
    assert settings_after == settings
