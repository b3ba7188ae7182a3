"""Skipping rows without an advantage changes no gradient, optimizer state or metric."""

import logging

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig

from .processes import run_elsewhere
from .scripted_training import Record, make_trainer, prompts
from .tiny_models import EOS, as_text, relative_error, save_tiny_model


pytest_plugins = ["tests.fixtures"]
LOSS_TYPES = ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]


def run(kind, model, signal, lora=False, dataset=None, **config):
    """`signal` has a list for each generation batch, of whether each group's rewards differ."""
    batches = iter(signal)

    def reward(completion_ids, **kwargs):
        first, differ = trainer.accelerator.process_index * len(completion_ids), next(batches)
        return [0.3 + (row % 4) ** 2 * differ[row // 4] for row in range(first, first + len(completion_ids))]

    extras = {"reward_funcs": reward, "peft_config": LoraConfig(init_lora_weights=False) if lora else None}
    extras["train_dataset"] = dataset or prompts()
    # Momentum and decay tell a zero gradient from none.
    config = {"optim": "adamw_torch", "adam_epsilon": 1e-2, "weight_decay": 0.1, "learning_rate": 1e-3} | config
    config = {"beta": 0.0, "gradient_accumulation_steps": 2, "max_steps": len(signal)} | config
    trainer, record, passes = make_trainer(kind, model, trainer_kwargs=extras, **config), Record(), []
    trainer.add_callback(record)

    def count(module, inputs):
        passes.append((torch.is_grad_enabled(), *inputs[0].shape))

    trainer.model.get_input_embeddings().register_forward_pre_hook(count)
    trainer.train()
    return {
        "gradients": torch.stack(record.gradients),
        "optimizer": trainer.optimizer.state_dict()["state"],
        "weights": trainer.model.state_dict(),
        "logs": [
            {k: v for k, v in logs.items() if k not in ("step_time", "sharing/computed_fraction")}
            for logs in trainer.state.log_history[:-1]
        ],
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


@pytest.mark.parametrize("share_prompts", [True, False])
def test_only_rows_with_an_advantage_get_a_graph(kind, llama, share_prompts):
    firsts = iter(range(3, 64))
    dataset = Dataset.from_dict({"prompt": [as_text([first] * 10) for first in range(3, 15)]})
    settings = {"script": lambda rng: [next(firsts), 5, EOS], "dataset": dataset, "share_prompts": share_prompts}
    passes = run(kind, llama, SIGNAL, **settings)["passes"]
    group = 10 + 4 * 2 if share_prompts else 4 * 13
    # A step without any signal still needs a backward pass, for which a token or two do.
    assert [rows * length for has_graph, rows, length in passes if has_graph] == [
        group,
        1 if share_prompts else 2,
        2 * group,
    ]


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
        model = save_tiny_model(tmp_path, model_type)
        passes = run(kind, model, SIGNAL, **config)["passes"]
    assert passes == run(kind, model, SIGNAL, skip_zero_advantage=False, **config)["passes"]
    assert f"skip_zero_advantage: off, because of {cause}" in caplog.text


def test_processes_skip_together_and_make_no_more_passes_for_it(llama, tmp_path):
    # The first process has the first two groups: nothing beside everything, nothing beside nothing, some beside some.
    job = {"model": llama, "signal": [[0, 0, 1, 1], [0, 0, 0, 0], [1, 0, 0, 1]], "per_device_train_batch_size": 2}
    job |= {"gradient_accumulation_steps": 4, "use_cpu": True, "ddp_backend": "gloo", "token_budget": 30}
    setups = [{"kind": "grpo"}, {"kind": "rloo"}, {"kind": "grpo", "share_prompts": False}]
    jobs = [job | setup | {"skip_zero_advantage": skip} for setup in setups for skip in (True, False)]
    for results in run_elsewhere(run, jobs, tmp_path, processes=2):
        for skipping, plain in zip(results[::2], results[1::2], strict=True):
            assert_same(skipping, plain)
            assert len(skipping["passes"]) <= len(plain["passes"])
            assert not all(has_graph for has_graph, _, _ in skipping["passes"])
