"""A gradient that is not finite never reaches the weights."""

import pytest
import torch
from safetensors.torch import load_file

from .killed_run import checkpoints_in, saving_trainer
from .tiny_models import save_tiny_model


every_trainer = pytest.mark.parametrize("kind", ["grpo", "rloo", "reward"])


def trainer_with_a_bad_second_step(kind, folder, factor, **config):
    trainer = saving_trainer(kind, save_tiny_model(folder / "model"), folder, save_total_limit=1, **config)
    weight = trainer.model.model.norm.weight
    weight.register_hook(lambda gradient: gradient * factor if trainer.state.global_step == 1 else gradient)
    return trainer


@every_trainer
@pytest.mark.parametrize(("factor", "max_grad_norm"), [(torch.nan, 1.0), (torch.inf, 0.0)])
def test_the_run_stops_with_the_step_and_the_last_good_checkpoint(kind, tmp_path, factor, max_grad_norm):
    trainer = trainer_with_a_bad_second_step(kind, tmp_path, factor, max_grad_norm=max_grad_norm)
    with pytest.raises(FloatingPointError, match="gradient of step 2 is not finite.*checkpoint is .*checkpoint-1"):
        trainer.train()
    assert checkpoints_in(tmp_path) == [1]
    saved = load_file(tmp_path / "checkpoint-1/model.safetensors")
    torch.testing.assert_close(trainer.model.state_dict(), saved, atol=0, rtol=0)


@every_trainer
def test_a_loss_scaler_skips_the_step_and_the_run_goes_on(kind, tmp_path):
    trainer = trainer_with_a_bad_second_step(kind, tmp_path, torch.inf, max_steps=3, max_grad_norm=0.0)
    scaler = trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0)  # fp16 gets none on a CPU
    assert trainer.train().global_step == 3
    assert scaler.get_scale() == 2.0
