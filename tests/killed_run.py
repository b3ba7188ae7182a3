"""Runs that save checkpoints and are cut short, some in a process of their own that a test kills within a save."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import Trainer, TrainerCallback, TrainerState

from .reward_training import reward_trainer
from .scripted_training import make_trainer


def saving_trainer(kind, model, folder, **config):
    config = {"output_dir": str(folder), "save_strategy": "steps", "save_steps": 1, "max_steps": 4} | config
    config |= {"optim": "adamw_torch", "learning_rate": 1e-3, "use_cpu": True}
    if kind == "reward":
        return reward_trainer(model, **config)
    return make_trainer(kind, model, script=None, max_completion_length=5, **config)


class At(TrainerCallback):
    """Calls `action` once, at an event of the step that is given, counting from 1."""

    def __init__(self, event, step, action):
        done_before = step - 1 if event in ("on_step_begin", "on_pre_optimizer_step") else step
        actions = [action]

        def act(args, state, control, **kwargs):
            if state.global_step == done_before and actions:
                actions.pop()()

        setattr(self, event, act)


class Crash(Exception):
    pass


def crash():
    raise Crash


def trained(resume=None, callback=None, **job):
    trainer = saving_trainer(**job)
    if callback:
        trainer.add_callback(callback)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=0, rtol=0)


def checkpoints_in(folder):
    return sorted(int(each.name.removeprefix("checkpoint-")) for each in folder.glob("checkpoint-*"))


def contents(folder):
    files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    assert files
    return files


def kill_during_save(point, step, **job):
    """Returns once the process, killed at `point` of the save of `step`, is gone."""
    command = [sys.executable, "-m", "tests.killed_run", json.dumps([point, step, job], default=str)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True) as process:
        has_arrived = any(line == "waiting\n" for line in process.stdout)
        process.kill()
    assert has_arrived
    assert process.returncode == -signal.SIGKILL


def _wait_to_be_killed():
    os.write(1, b"\nwaiting\n")
    signal.alarm(120)  # in case the test has died
    signal.pause()


if __name__ == "__main__":
    point, step, job = json.loads(sys.argv[1])
    trainer = saving_trainer(**job)
    owner, name = {
        "after the weights": (Trainer, "_save_optimizer_and_scheduler"),
        "within the state": (TrainerState, "save_to_json"),
    }[point]
    original = getattr(owner, name)

    def interrupted(self, path):
        if trainer.state.global_step != step:
            return original(self, path)
        if point == "within the state":
            original(self, path)
            os.truncate(path, os.path.getsize(path) // 2)
        _wait_to_be_killed()

    with patch.object(owner, name, interrupted):
        trainer.train()
