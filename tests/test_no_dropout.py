"""By default, sampling, the old policy and the loss all see one network."""

import json

import pytest
import torch
from peft import LoraConfig

from trl.trainer.utils import disable_dropout_in_model

from .reward_training import reward_trainer, tiny_reward_model
from .scripted_training import make_trainer, prompts, train
from .tiny_models import save_tiny_model, tiny_model, tiny_tokenizer


pytest_plugins = ["tests.fixtures"]
NOISE = {
    "modules": ("gpt2", {"resid_pdrop": 0.3, "attn_pdrop": 0.3}),
    "attention": ("llama", {"attention_dropout": 0.3}),
    "layers": ("opt", {"layerdrop": 0.9, "dropout": 0.3, "ffn_dim": 48, "word_embed_proj_dim": 32}),
    "jitter": ("mixtral", {"router_jitter_noise": 0.3}),
    "sampled experts": ("phimoe", {"router_jitter_noise": 0.3, "input_jitter_noise": 0.3}),
    "read from the config": ("persimmon", {"attention_dropout": 0.3}),
}


@pytest.mark.parametrize("source", NOISE)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_mode_computes_what_evaluation_mode_did(source, checkpointing):
    model_type, settings = NOISE[source]
    model, ids = tiny_model(model_type, **settings), torch.arange(3, 60)[None]

    def logits_and_gradient():
        logits = model(ids, use_cache=False).logits
        model.zero_grad()
        logits.square().mean().backward()
        return logits, model.get_input_embeddings().weight.grad

    model.eval()
    expected = logits_and_gradient()
    assert not torch.allclose(model.train()(ids).logits, expected[0], atol=1e-3)
    disable_dropout_in_model(model)
    if checkpointing:
        model.gradient_checkpointing_enable()
    torch.testing.assert_close(logits_and_gradient(), expected, atol=1e-5, rtol=0)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("source", ["modules", "attention", "read from the config"])
def test_a_model_has_no_kl_to_itself_clips_nothing_and_saves_its_config_unchanged(kind, source, tmp_path):
    model_type, settings = NOISE[source]
    trainer, _ = train(kind, save_tiny_model(tmp_path / "model", model_type, **settings), beta=0.1, max_steps=1)
    (logs,) = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert logs["kl"] == pytest.approx(0, abs=1e-6) and logs["clip_ratio/region_mean"] == 0
    trainer.save_model(tmp_path / "saved")
    assert settings.items() <= json.loads((tmp_path / "saved/config.json").read_text()).items()


def test_an_adapters_dropout_is_off_unless_asked_for_and_is_saved(kind, tmp_path):
    def trained(dropout, **settings):
        adapter = LoraConfig(lora_dropout=dropout, init_lora_weights=False)
        return train(kind, model, max_steps=1, trainer_kwargs={"peft_config": adapter}, **settings)

    model = save_tiny_model(tmp_path / "model")
    (trainer, record), expected = trained(0.5), trained(0.0)[1].gradients[0]
    torch.testing.assert_close(record.gradients[0], expected)
    assert not torch.allclose(trained(0.5, disable_dropout=False)[1].gradients[0], expected, atol=1e-3)
    trainer.save_model(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/adapter_config.json").read_text())["lora_dropout"] == 0.5


def test_reward_training_has_no_attention_dropout():
    losses = [reward_trainer(tiny_reward_model(attention_dropout=rate)).train().training_loss for rate in (0.0, 0.5)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)


def test_a_reward_model_in_training_mode_scores_without_noise(kind, tmp_path):
    judge = tiny_reward_model("gpt2", resid_pdrop=0.5).train()
    extras = {"reward_funcs": judge, "reward_processing_classes": tiny_tokenizer()}
    trainer = make_trainer(kind, save_tiny_model(tmp_path), trainer_kwargs=extras)
    rows = [prompts()[0]] * 2
    scores = trainer._calculate_rewards(rows, [row["prompt"] for row in rows], [" 7", " 7"], [[7], [7]])
    assert scores[0] == pytest.approx(scores[1], abs=1e-6)
