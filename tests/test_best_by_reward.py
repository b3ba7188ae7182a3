"""Unless the user names a metric, the best checkpoint is the one with the highest reward."""

import pytest
import torch
from safetensors.torch import load_file

import trl

from .scripted_training import make_trainer, prompts
from .tiny_models import save_tiny_model, short_run


pytest_plugins = ["tests.fixtures"]
both_configs = pytest.mark.parametrize("config_class", [trl.GRPOConfig, trl.RLOOConfig])
EVERY_STEP = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}


def trainer_whose_best_step_is(best, kind, folder, **settings):
    def reward(completion_ids, trainer_state, **kwargs):
        return [sum(ids) % 11 - (50 if trainer_state.global_step == best else 100) for ids in completion_ids]

    extras = {"reward_funcs": reward, "eval_dataset": prompts().select(range(2))}
    settings = EVERY_STEP | {"output_dir": str(folder / "run"), "max_steps": 4} | settings
    return make_trainer(kind, save_tiny_model(folder / "model"), trainer_kwargs=extras, **settings)


@pytest.mark.parametrize("best", [2, 3])
def test_the_run_keeps_and_ends_with_the_weights_that_earned_most(kind, best, tmp_path):
    trainer = trainer_whose_best_step_is(best, kind, tmp_path, load_best_model_at_end=True, save_total_limit=1)
    trainer.train()
    assert [folder.name for folder in tmp_path.glob("run/checkpoint-*")] == [f"checkpoint-{best}"]
    saved = load_file(tmp_path / f"run/checkpoint-{best}/model.safetensors")
    assert torch.equal(trainer.model.lm_head.weight.cpu(), saved["lm_head.weight"])


@pytest.mark.parametrize("best", [1, 2, 4])
def test_a_run_that_chose_by_the_loss_is_ranked_again_when_it_resumes(kind, best, tmp_path):
    settings = {"load_best_model_at_end": True}
    trainer_whose_best_step_is(best, kind, tmp_path, **settings, metric_for_best_model="loss", max_steps=2).train()
    trainer = trainer_whose_best_step_is(best, kind, tmp_path, **settings)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.state.best_model_checkpoint == str(tmp_path / f"run/checkpoint-{best}")


def test_a_scheduler_that_follows_the_reward_waits_for_it_to_rise(kind, tmp_path):
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "factor": 0.5}}
    trainer = trainer_whose_best_step_is(2, kind, tmp_path, **plateau, save_strategy="no")
    trainer.train()
    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "loss" in entry]
    assert rates == [0.02, 0.02, 0.02, 0.01]


@both_configs
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (None, None)),
        ({"save_strategy": "best"}, ("reward", True)),
        ({"load_best_model_at_end": True, "metric_for_best_model": "loss"}, ("loss", False)),
        ({"load_best_model_at_end": True, "greater_is_better": False}, ("loss", False)),
        ({"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": '{"mode": "min"}'}, ("loss", False)),
    ],
    ids=str,
)
def test_what_the_user_says_holds(config_class, settings, expected):
    args = short_run(config_class, **EVERY_STEP | settings)
    assert (args.metric_for_best_model, args.greater_is_better) == expected
