"""Skipping rows without an advantage changes no gradient, optimizer state or metric."""

import logging

import pytest
import torch
from peft import LoraConfig

from .processes import run_elsewhere
from .scripted_training import Record, make_trainer
from .tiny_models import relative_error, save_tiny_model


both_trainers = pytest.mark.parametrize("kind", ["grpo", "rloo"])
LOSS_TYPES = ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


def run(kind, model, signal, lora=False, **config):
    """`signal` has a list for each generation batch, of whether each group's rewards differ."""
    batches = iter(signal)

    def reward(completion_ids, **kwargs):
        first, differ = trainer.accelerator.process_index * len(completion_ids), next(batches)
        return [0.3 + (row % 4) ** 2 * differ[row // 4] for row in range(first, first + len(completion_ids))]

    extras = {"reward_funcs": reward, "peft_config": LoraConfig(init_lora_weights=False) if lora else None}
    # Momentum and decay tell a zero gradient from none.
    config = {"optim": "adamw_torch", "adam_epsilon": 1e-2, "weight_decay": 0.1, "learning_rate": 1e-3} | config
    config = {"beta": 0.0, "gradient_accumulation_steps": 2, "max_steps": len(signal)} | config
    trainer, record, passes = make_trainer(kind, model, trainer_kwargs=extras, **config), Record(), []
    trainer.add_callback(record)
    score = trainer._get_per_token_logps_and_entropies

    def counting(model, input_ids, *args, **kwargs):
        if torch.is_grad_enabled():
            passes.append(len(input_ids) if input_ids.size(1) > 2 else "one token")
        return score(model, input_ids, *args, **kwargs)

    trainer._get_per_token_logps_and_entropies = counting
    trainer.train()
    return {
        "gradients": torch.stack(record.gradients),
        "optimizer": trainer.optimizer.state_dict()["state"],
        "weights": trainer.model.state_dict(),
        "logs": [{k: v for k, v in logs.items() if k != "step_time"} for logs in trainer.state.log_history[:-1]],
        "passes": passes,
    }


def assert_same(skipping, plain):
    assert skipping["passes"] != plain["passes"]
    assert relative_error(skipping["gradients"], plain["gradients"]) < 1e-4
    for key in ("optimizer", "weights"):
        torch.testing.assert_close(skipping[key], plain[key], atol=1e-5, rtol=1e-4)
    for ours, theirs in zip(skipping["logs"], plain["logs"], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)


# A mixed batch and a flat one, a whole step without signal, then a flat batch and a full one.
SIGNAL = [[1, 0, 0, 0], [0, 0, 0, 0], [0, 0, 1, 1]]


@pytest.mark.parametrize(
    ("kind", "config"),
    [("grpo", {"loss_type": loss_type}) for loss_type in LOSS_TYPES]
    + [("grpo", {"importance_sampling_level": "sequence", "loss_type": "grpo", "mask_truncated_completions": True})]
    + [
        (kind, config)
        for kind in ("grpo", "rloo")
        for config in [
            {},
            {"share_prompts": False},
            {"num_iterations": 2, "max_steps": 6},
            {"lora": True, "activation_checkpointing": True},
        ]
    ],
    ids=str,
)
def test_training_is_the_same_as_without_skipping(kind, llama, config):
    assert_same(run(kind, llama, SIGNAL, **config), run(kind, llama, SIGNAL, skip_zero_advantage=False, **config))


@both_trainers
def test_only_rows_with_an_advantage_get_a_graph(kind, llama):
    assert run(kind, llama, SIGNAL)["passes"] == [4, "one token", 8]


def test_rloo_skips_with_a_reference_model_since_its_penalty_is_in_the_reward(llama):
    # Only until the policy has moved are the penalties of a flat group equal.
    assert_same(*(run("rloo", llama, SIGNAL, beta=0.1, skip_zero_advantage=skip) for skip in (True, False)))


@pytest.mark.parametrize(
    ("kind", "model_type", "config", "cause"),
    [
        ("grpo", "llama", {"beta": 0.1}, "the KL term"),
        ("grpo", "llama", {"entropy_coef": 0.1}, "the entropy bonus"),
        ("grpo", "llama", {"top_entropy_quantile": 0.5}, "`top_entropy_quantile`"),
        ("grpo", "mixtral", {}, "the experts' auxiliary loss"),
        ("rloo", "mixtral", {}, "the experts' auxiliary loss"),
    ],
    ids=str,
)
def test_it_turns_itself_off_where_flat_rows_matter(kind, tmp_path, model_type, config, cause, caplog):
    with caplog.at_level(logging.WARNING):
        assert run(kind, save_tiny_model(tmp_path, model_type), SIGNAL, **config)["passes"] == [8] * 6
    assert f"skip_zero_advantage: off, because of {cause}" in caplog.text


def test_a_process_with_nothing_to_learn_keeps_pace_with_the_other(llama, tmp_path):
    # The first process has the first two groups: nothing beside everything, nothing beside nothing, some beside all.
    job = {"model": llama, "signal": [[0, 0, 1, 1], [0, 0, 0, 0], [1, 0, 1, 1]], "per_device_train_batch_size": 4}
    job |= {"use_cpu": True, "ddp_backend": "gloo"}
    jobs = [job | {"kind": kind, "skip_zero_advantage": skip} for kind in ("grpo", "rloo") for skip in (True, False)]
    for results in run_elsewhere(run, jobs, tmp_path, processes=2):
        assert_same(*results[:2])
        assert_same(*results[2:])
