"""RLOO scores its rows with the old policy only if something needs that."""

import pytest
import torch

from .scripted_training import Record, make_trainer, switched_off
from .tiny_models import relative_error, save_tiny_model


def run(model, **settings):
    settings = {"gradient_accumulation_steps": 2, "max_steps": 1} | switched_off("skip_zero_advantage") | settings
    trainer, has_graph = (
        make_trainer("rloo", model, trainer_kwargs={"callbacks": [record := Record()]}, **settings),
        [],
    )
    embeddings = trainer.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda *_: has_graph.append(torch.is_grad_enabled()))
    trainer.train()
    return all(has_graph), record.gradients[0], trainer.state.log_history[0]


@pytest.mark.parametrize(
    ("settings", "is_dropped"),
    [({"beta": 0.0}, True), ({"beta": 0.1}, False), ({"beta": 0.0, "num_iterations": 2}, False)],
    ids=str,
)
def test_the_pass_runs_only_for_a_kl_penalty_or_for_later_updates(tmp_path, settings, is_dropped):
    model = save_tiny_model(tmp_path)
    was_dropped, gradient, _ = run(model, **settings)
    assert was_dropped == is_dropped
    assert relative_error(gradient, run(model, share_prompts=False, **settings)[1]) < 1e-4


def test_rounding_clips_no_on_policy_sample(tmp_path):
    settings = {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}, "beta": 0.1, "epsilon": 1e-6}
    assert run(save_tiny_model(tmp_path), token_budget=60, **settings)[2]["clip_ratio/region_mean"] == 0
