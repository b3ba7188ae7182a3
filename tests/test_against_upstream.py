"""Seeded runs of the fork, beside the same runs of the pinned wheel."""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file

import trl
from scripts.series.checkout import Checkout
from trl.cli import main as trl_command

from .processes import run_elsewhere
from .resumed_run import run
from .reward_training import pair_rows, tiny_reward_model
from .scripted_training import summary_of_training, switched_off, train
from .tiny_models import DEVICE, relative_error, save_tiny_model, tiny_model, tiny_tokenizer


ROOT = Path(__file__).parents[1]
SWITCHES = ["share_prompts", "grouped_generation", "skip_zero_advantage"]
# Upstream counts positions from a row's padding, so only prompts of one length can round alike.
UNPADDED = [row | {"prompt": f"5 {index + 3} 7 {index + 20} "} for index, row in enumerate(pair_rows(8))]


def test_sampled_runs_match_upstream_bit_for_bit_with_the_switches_off_and_closely_with_them_on(tmp_path):
    settings = {"model": save_tiny_model(tmp_path / "model"), "script": None, "beta": 0.1, "num_iterations": 2}
    settings |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "max_steps": 3}
    settings["trainer_kwargs"] = {"train_dataset": Dataset.from_list(UNPADDED)}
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


def weights_after(arguments, output):
    with patch.object(sys, "argv", ["trl", *arguments, "--output_dir", str(output)]):
        trl_command()
    # The command starts a process of its own, so only what that saved tells which package ran.
    return load_file(output / "model.safetensors"), b"share_prompts" in (output / "training_args.bin").read_bytes()


def test_the_commands_end_with_upstreams_weights_with_the_switches_off(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in UNPADDED))
    for part in (tiny_reward_model(), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "judge")
    common = ["--model_name_or_path", save_tiny_model(tmp_path / "model"), "--dataset_name", str(tmp_path / "data")]
    common += "--use_cpu --seed 3 --max_steps 5 --learning_rate 0.01 --per_device_train_batch_size 4".split()
    common += "--gradient_accumulation_steps 2 --report_to none --save_strategy no".split()
    policy = ["--reward_model_name_or_path", str(tmp_path / "judge")]
    policy += "--reward_funcs tests.scripted_training.varied_reward --num_generations 4".split()
    policy += "--max_completion_length 6".split()
    commands = {"grpo": policy, "rloo": policy, "reward": []}
    jobs = [{"arguments": [name, *common, *own], "output": tmp_path / name} for name, own in commands.items()]
    Checkout(ROOT).upstream.extract(tmp_path)
    (results,) = run_elsewhere(weights_after, jobs, tmp_path)

    for name, job, (theirs, theirs_is_fork) in zip(commands, jobs, results, strict=True):
        off = [f"--{switch}=false" for switch in (SWITCHES[:1] if name == "reward" else SWITCHES)]
        ours, ours_is_fork = weights_after([*job["arguments"], *off], tmp_path / f"our {name}")
        assert ours_is_fork and not theirs_is_fork
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
        assert not torch.equal(ours["model.norm.weight"], tiny_model().model.norm.weight)


def plain_run(**job):
    return run(**job, **switched_off(*SWITCHES))[0], trl.__file__


def test_upstream_opens_our_checkpoints_and_we_open_its(tmp_path):
    llama = save_tiny_model(tmp_path / "model")
    settings = [{"kind": kind, "model": llama, "num_iterations": 2, "max_steps": 4} for kind in ("grpo", "rloo")]
    settings = [each | {"dataset": Dataset.from_list(UNPADDED)} for each in settings]
    ours = [plain_run(**each, folder=tmp_path / f"our {each['kind']}")[0] for each in settings]
    jobs = [each | {"folder": tmp_path / f"their {each['kind']}"} for each in settings]
    jobs += [each | {"folder": tmp_path, "resume": tmp_path / f"our {each['kind']}/checkpoint-2"} for each in settings]
    Checkout(ROOT).upstream.extract(tmp_path)
    (theirs,) = run_elsewhere(plain_run, jobs, tmp_path)
    for each, weights, (resumed_by_them, package) in zip(settings, ours, theirs[2:], strict=True):
        assert Path(package).is_relative_to(tmp_path)
        torch.testing.assert_close(resumed_by_them, weights, atol=0, rtol=0)
        resumed_by_us, _ = plain_run(**each, folder=tmp_path, resume=tmp_path / f"their {each['kind']}/checkpoint-2")
        torch.testing.assert_close(resumed_by_us, weights, atol=0, rtol=0)
