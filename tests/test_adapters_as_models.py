"""An adapter's folder is taken wherever a model's is, and training goes on from it."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from .reward_training import reward_trainer
from .scripted_training import make_trainer
from .tiny_models import tiny_tokenizer


pytest_plugins = ["tests.fixtures"]
TOKENS = torch.tensor([[5, 9, 33, 12, 7]])
TEMPLATE = "{{ messages[0].content }} 7"


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    config = LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    get_peft_model(AutoModelForCausalLM.from_pretrained(llama), config).save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template, tokenizer.padding_side = TEMPLATE, "right"
    tokenizer.save_pretrained(folder)
    return str(folder)


def weights_in(folder):
    return load_file(f"{folder}/adapter_model.safetensors")


def logits(model):
    return model.eval()(input_ids=TOKENS.to(model.device)).logits.detach().cpu()


@pytest.mark.parametrize("peft_config", [None, LoraConfig(r=16)], ids=["alone", "with the options of a new one"])
def test_training_continues_the_adapter_with_its_start_as_the_reference(kind, peft_config, llama, adapter, tmp_path):
    trainer = make_trainer(kind, adapter, beta=0.1, learning_rate=0.5, trainer_kwargs={"peft_config": peft_config})
    by_hand = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), adapter)
    torch.testing.assert_close(logits(trainer.model), logits(by_hand))
    assert (trainer.processing_class.chat_template, trainer.processing_class.padding_side) == (TEMPLATE, "left")

    trainer.train()
    first, second = (abs(entry["kl"]) for entry in trainer.state.log_history if "kl" in entry)
    assert first < 1e-5 < second
    trainer.save_model(tmp_path)
    before, after = weights_in(adapter), weights_in(tmp_path)
    assert {key: each.shape for key, each in after.items()} == {key: each.shape for key, each in before.items()}
    assert not any(torch.equal(after[key], before[key]) for key in before)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["base_model_name_or_path"] == llama
    torch.testing.assert_close(logits(make_trainer(kind, str(tmp_path)).model), logits(trainer.model))


@pytest.mark.parametrize("adds_tokens", [False, True])
def test_a_reward_models_adapter_comes_back_with_its_head_and_trains_on(llama, tmp_path, adds_tokens):
    settings = {}
    if adds_tokens:
        tokenizer = tiny_tokenizer()
        tokenizer.add_tokens(["<turn>"])
        tokenizer.chat_template = TEMPLATE
        tokenizer.save_pretrained(tmp_path / "chat")
        settings = {"chat_template_path": str(tmp_path / "chat")}
    first = reward_trainer(llama, trainer_kwargs={"peft_config": LoraConfig(task_type="SEQ_CLS")}, **settings)
    first.train()
    first.save_model(tmp_path / "first")
    second = reward_trainer(str(tmp_path / "first"), seed=1, trainer_kwargs={"processing_class": None}, **settings)
    torch.testing.assert_close(logits(second.model), logits(first.model))
    second.train()
    second.save_model(tmp_path / "second")
    before, after = weights_in(tmp_path / "first"), weights_in(tmp_path / "second")
    assert before.keys() == after.keys()
    assert not any(torch.equal(after[key], before[key]) for key in before if "lora_B" in key or "score" in key)


def test_a_language_models_adapter_gets_a_head_for_reward_training(adapter, tmp_path):
    trainer = reward_trainer(adapter)
    trainer.save_model(tmp_path)
    given, saved = weights_in(adapter), weights_in(tmp_path)
    assert saved.keys() - given.keys() == {"base_model.model.score.weight"}
    assert all(torch.equal(saved[key], given[key]) for key in given)
    trainer.train()
    trainer.save_model(tmp_path / "trained")
    assert not any(torch.equal(each, saved[key]) for key, each in weights_in(tmp_path / "trained").items())


def test_an_adapter_without_a_tokenizer_uses_that_of_its_base(adapter, tmp_path):
    shutil.copytree(adapter, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*", "chat_template*"))
    assert make_trainer("grpo", str(tmp_path / "bare")).processing_class("17")["input_ids"] == [17]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task_type": "SEQ_CLS"}, "adapter of a reward model.*reward_model_name_or_path"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "./moved/away/base"}, "adapter for './moved/away/base'.*adapter_config.json"),
        (None, "lacks the adapter's weights"),
    ],
)
def test_an_adapter_that_cannot_serve_is_refused_with_the_reason(adapter, tmp_path, settings, message):
    folder = shutil.copytree(adapter, tmp_path / "copy")
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | (settings or {})))
    if settings is None:
        (folder / "adapter_model.safetensors").unlink()
    with pytest.raises((ValueError, OSError), match=message):
        make_trainer("grpo", str(folder))


def test_a_folder_with_both_a_model_and_an_adapter_is_pointed_out(llama, adapter, tmp_path, caplog):
    for folder in (llama, adapter):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    make_trainer("grpo", str(tmp_path))
    assert "both a whole model and an adapter" in caplog.text
