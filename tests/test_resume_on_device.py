"""A resumed run draws the same completions on the device at hand. The other tests of resuming keep to the CPU."""

import torch

from .resumed_run import run
from .tiny_models import DEVICE


pytest_plugins = ["tests.fixtures"]


def test_a_run_resumes_between_and_within_generation_batches(kind, llama, tmp_path):
    config = {"use_cpu": DEVICE == "cpu", "max_steps": 4, "num_iterations": 2, "max_completion_length": 12}
    config |= {"optim": "sgd", "learning_rate": 0.02}
    weights, seen = run(kind, llama, tmp_path / "whole", **config)
    for step in (1, 2):
        resumed, seen_again = run(kind, llama, tmp_path / str(step), tmp_path / f"whole/checkpoint-{step}", **config)
        assert seen_again == {2: seen[2]}
        torch.testing.assert_close(resumed, weights, atol=1e-5, rtol=0)  # GPU kernels do not sum in a fixed order
