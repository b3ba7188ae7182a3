"""Reward training with shared prefixes gives the scores and gradients of the padded batch."""

import logging

import pytest
import torch
from peft import LoraConfig
from transformers import LlamaForSequenceClassification

from .processes import run_elsewhere
from .reward_training import pair_rows, reward_trainer, tiny_reward_model
from .scripted_training import Record
from .tiny_models import EOS, as_text, flat_gradient, relative_error, tiny_config, tiny_tokenizer


STEM = list(range(10, 34))
PAIRS = [
    ([*STEM, 40, 41, EOS], [*STEM, 42, EOS]),
    ([*STEM[:5], 50, EOS, 51, 52, 53, 54, 55, 56, EOS], [*STEM[:5], 50, EOS, 57, EOS]),  # shares with the first pair
    ([60, 61, EOS], [62, EOS]),  # nothing in common
    ([7, 8, 9], [7, 8]),  # one starts the other
    ([4, 5, EOS], [4, 5, EOS]),
    ([EOS], [3]),
]
ROWS = [{"chosen_ids": c, "rejected_ids": r, "margin": index / 4} for index, (c, r) in enumerate(PAIRS)]


def scores_and_gradient(model, share_prompts, pad_is_eos=False, **settings):
    tokenizer = tiny_tokenizer()
    if pad_is_eos:
        tokenizer.pad_token = tokenizer.eos_token
    extras = {"processing_class": tokenizer} | settings.pop("trainer_kwargs", {})
    trainer = reward_trainer(
        model, ROWS, trainer_kwargs=extras, share_prompts=share_prompts, center_rewards_coefficient=0.1, **settings
    )
    record = Record()
    model.get_input_embeddings().register_forward_pre_hook(record.on_forward)
    batch = trainer._prepare_inputs(trainer.data_collator(ROWS))
    loss, outputs = trainer.compute_loss(trainer.model.train(), batch, return_outputs=True)
    loss.backward()
    return outputs.logits, flat_gradient(model), record.input_shapes


def assert_same_as_padded(make_model, packed=True, **settings):
    scores, gradient, shapes = scores_and_gradient(make_model(), True, **settings)
    padded_scores, padded_gradient, _ = scores_and_gradient(make_model(), False, **settings)
    assert [rows for rows, _ in shapes] == [1 if packed else 2 * len(PAIRS)]
    torch.testing.assert_close(scores, padded_scores, atol=1e-4, rtol=0)
    assert relative_error(gradient, padded_gradient) < 1e-4


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2", "gpt_oss", "deepseek_v3", "qwen3_next"])
def test_each_kind_of_layer_gives_the_padded_batchs_scores_and_gradient(model_type, attention):
    attention = "eager" if model_type in ("gemma2", "gpt_oss") else attention  # they have no SDPA
    assert_same_as_padded(lambda: tiny_reward_model(model_type, attention))


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_the_pad_token_may_be_the_end_token(model_type):
    assert_same_as_padded(lambda: tiny_reward_model(model_type), pad_is_eos=True)


def test_a_sliding_window_reaches_into_the_shared_prefix():
    assert_same_as_padded(lambda: tiny_reward_model("mistral", sliding_window=6))


def test_each_distinct_prefix_is_computed_once_and_padding_never():
    prefixes = {tuple(ids[: end + 1]) for pair in PAIRS for ids in pair for end in range(len(ids))}
    assert scores_and_gradient(tiny_reward_model(), True, pad_to_multiple_of=64)[2] == [(1, len(prefixes))]


class MeanPooled(LlamaForSequenceClassification):
    def forward(self, input_ids, attention_mask, **kwargs):
        output = super().forward(input_ids, attention_mask)
        output.logits = (self.score(self.model(input_ids)[0]) * attention_mask[..., None]).mean(1)
        return output


def mean_pooled():
    torch.manual_seed(0)
    return MeanPooled(tiny_config(num_labels=1))


def test_an_encoder_falls_back_and_says_why(caplog):
    with caplog.at_level(logging.WARNING):
        assert_same_as_padded(lambda: tiny_reward_model("bert"), packed=False)
    assert "share_prompts: off, because the architecture `bert`" in caplog.text


def test_a_custom_head_falls_back(caplog):
    assert {rows for rows, _ in scores_and_gradient(mean_pooled(), True)[2]} == {2 * len(PAIRS)}
    assert "share_prompts: off, because MeanPooled does not score" in caplog.text


def test_a_left_padded_batch_gets_the_scores_of_a_right_padded_one():
    def left_padded(examples):
        sequences = [example[side] for side in ("chosen_ids", "rejected_ids") for example in examples]
        return tiny_tokenizer().pad({"input_ids": sequences}, return_tensors="pt")

    extras = {"data_collator": left_padded}
    scores = scores_and_gradient(tiny_reward_model("gpt2"), True, trainer_kwargs=extras)[0]
    torch.testing.assert_close(scores, scores_and_gradient(tiny_reward_model("gpt2"), False)[0], atol=1e-4, rtol=0)


def test_the_log_says_when_a_collators_own_inputs_keep_a_batch_padded(caplog):
    def with_positions(examples):
        sequences = [example[side] for side in ("chosen_ids", "rejected_ids") for example in examples]
        batch = tiny_tokenizer().pad({"input_ids": sequences}, padding_side="right", return_tensors="pt")
        return {**batch, "position_ids": batch["attention_mask"].cumsum(1)}

    shapes = scores_and_gradient(tiny_reward_model(), True, trainer_kwargs={"data_collator": with_positions})[2]
    assert {rows for rows, _ in shapes} == {2 * len(PAIRS)}
    assert "off for some batches, because this trainer does not share with position_ids" in caplog.text


def training_run(lora=None, **config):
    extras = {"peft_config": lora and LoraConfig(lora_dropout=0.05, init_lora_weights=False, **lora)}
    # A system prompt, to be carried from pass to pass.
    rows = [row | {"prompt": as_text(STEM) + " " + row["prompt"]} for row in pair_rows(13)]
    trainer = reward_trainer(tiny_reward_model(), rows, trainer_kwargs=extras, **config)
    record = Record()
    trainer.add_callback(record)
    trainer.model.get_input_embeddings().register_forward_pre_hook(record.on_forward)
    trainer.train()
    assert not any(module._forward_pre_hooks for module in trainer.model.modules() if "Attention" in str(type(module)))
    metrics = trainer.evaluate(trainer.train_dataset)
    return torch.stack(record.gradients), record.packed, [metrics["eval_loss"], metrics["eval_margin"]]


def assert_same_run(shared, padded):
    assert (shared[1], padded[1]) == (True, False)
    assert relative_error(shared[0], padded[0]) < 1e-4
    assert shared[2] == pytest.approx(padded[2], abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_accumulation_steps": 2},
        {"gradient_accumulation_steps": 4, "token_budget": 10_000},
        {"gradient_accumulation_steps": 5, "token_budget": 30, "activation_checkpointing": True},
        {"activation_checkpointing": True},
        {"lora": {"task_type": "SEQ_CLS"}, "activation_checkpointing": True},
        {"lora": {"target_modules": "all-linear"}},
    ],
    ids=str,
)
def test_training_takes_the_same_steps(settings):
    assert_same_run(training_run(**settings), training_run(share_prompts=False, **settings))


def test_training_on_two_processes_takes_the_same_steps(tmp_path):
    jobs = [{"use_cpu": True, "ddp_backend": "gloo", "share_prompts": share} for share in (True, False)]
    for runs in run_elsewhere(training_run, jobs, tmp_path, processes=2):
        assert_same_run(*runs)
