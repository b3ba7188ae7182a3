"""Seeded runs of the fork, beside the same runs of the pinned wheel."""

from pathlib import Path

import pytest
import torch

from scripts.series.checkout import Checkout

from .processes import run_elsewhere
from .scripted_training import summary_of_training, train
from .tiny_models import DEVICE, relative_error, save_tiny_model


ROOT = Path(__file__).parents[1]


def test_sampled_runs_match_upstream_bit_for_bit_with_the_switches_off_and_closely_with_them_on(tmp_path):
    settings = {"model": save_tiny_model(tmp_path / "model"), "script": None, "beta": 0.1, "num_iterations": 2}
    settings |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "max_steps": 3}
    jobs = [settings | {"kind": kind} for kind in ("grpo", "rloo")]
    Checkout(ROOT).upstream.extract(tmp_path)
    (results,) = run_elsewhere(summary_of_training, jobs, tmp_path)
    for job, upstream in zip(jobs, results, strict=True):
        assert Path(upstream["package"]).is_relative_to(tmp_path)

        trainer, _ = train(**job, share_prompts=False, grouped_generation=False, skip_zero_advantage=False)
        tolerance = 0 if DEVICE == "cpu" else 1e-5  # GPU kernels do not sum in a fixed order
        torch.testing.assert_close(trainer.model.state_dict(), upstream["weights"], atol=tolerance, rtol=0)

        trainer, record = train(**job, grouped_generation=False)
        assert record.input_shapes != upstream["input_shapes"]
        assert relative_error(torch.stack(record.gradients), torch.stack(upstream["gradients"])) < 1e-4
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        assert losses == pytest.approx(upstream["losses"], abs=1e-4)
