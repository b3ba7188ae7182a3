"""What can befall a run on two processes, each time on the second process alone."""

import os
import signal

import pytest
import torch

from .engine_scenarios import PROCESSES, engine_settings, observe, policy_trainer
from .killed_run import At
from .reward_training import pair_rows, reward_trainer


def run_with_mishaps(kind, model, engine, folder):
    """A whole run, and one that is stopped, meets a NaN, and has its last checkpoint damaged."""
    config = {"max_steps": 2, "optim": "adamw_torch", "learning_rate": 1e-3, "save_strategy": "no"}

    def new_trainer(name="run"):
        settings = config | {"output_dir": str(folder / name)}
        if kind != "reward":
            return policy_trainer(kind, model, engine, num_iterations=2, **settings)
        settings |= {"per_device_train_batch_size": 4 // PROCESSES} | engine_settings(engine)
        return reward_trainer(model, pair_rows(8), **settings)

    def weights_after(trainer):
        trainer.train(resume_from_checkpoint="auto")
        return observe(trainer)["weights"]

    whole = weights_after(trainer := new_trainer("whole"))
    is_second = trainer.args.process_index == 1

    trainer = new_trainer()
    trainer.add_callback(At("on_step_begin", 1, lambda: is_second and signal.raise_signal(signal.SIGTERM)))
    with pytest.raises(SystemExit, match="143"):
        weights_after(trainer)
    after_one_step = observe(trainer)["weights"]

    def spoil_gradient(module, inputs, output):
        if is_second and output.requires_grad:
            output.register_hook(lambda gradient: gradient * torch.nan)

    trainer = new_trainer()
    trainer.model.get_input_embeddings().register_forward_hook(spoil_gradient)
    with pytest.raises(FloatingPointError, match="gradient of step 2 .*checkpoint-1"):
        weights_after(trainer)
    torch.testing.assert_close(observe(trainer)["weights"], after_one_step, atol=0, rtol=0)
    torch.testing.assert_close(weights_after(trainer := new_trainer()), whole, atol=0, rtol=0)

    pattern = {"ddp": "rng_state_1.pth", "fsdp2": "optimizer_0/__1_*"}.get(engine, "*/*rank_1_*optim_states.pt")
    (file,) = folder.glob(f"run/checkpoint-2/{pattern}")
    trainer.accelerator.wait_for_everyone()
    if is_second:
        os.truncate(file, file.stat().st_size - 100)
    trainer.accelerator.wait_for_everyone()
    with pytest.raises(ValueError, match=f"{file.name} is incomplete"):
        new_trainer().train(resume_from_checkpoint=str(folder / "run/checkpoint-2"))
    if is_second:
        (folder / "run/checkpoint-1/trl_state/files.json").unlink()  # as earlier releases save it
    trainer.accelerator.wait_for_everyone()
    resumed = weights_after(trainer := new_trainer())
    return {"engine": observe(trainer)["engine"], "whole": whole, "resumed": resumed}
