"""After SIGTERM or Ctrl-C, a run finishes its step, saves a checkpoint that resumes exactly, and exits."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
from datasets import Dataset

from .killed_run import At, assert_same_weights, checkpoints_in, crash, saving_trainer, trained
from .reward_training import pair_rows
from .scripted_training import prompts


pytest_plugins = ["tests.fixtures"]
every_trainer = pytest.mark.parametrize("kind", ["grpo", "rloo", "reward"])
terminate = partial(signal.raise_signal, signal.SIGTERM)


def send(number=signal.SIGTERM):
    """To this process and its children, as a scheduler does. Unhandled, it would end the tests."""
    assert signal.getsignal(number) not in (signal.SIG_DFL, signal.default_int_handler)
    for worker in multiprocessing.active_children():
        os.kill(worker.pid, number)
    signal.raise_signal(number)


def job_for(kind, llama, stream=False, **config):
    """An epoch is two steps."""
    rows = Dataset.from_list(pair_rows()) if kind == "reward" else prompts().take(4)
    datasets = {"train_dataset": rows.to_iterable_dataset() if stream else rows, "eval_dataset": rows}
    return {"kind": kind, "model": llama, "save_strategy": "no", "trainer_kwargs": datasets} | config


def assert_stops_and_resumes(job, folder, event, step, saved_step):
    with pytest.raises(SystemExit) as stop:
        trained("auto", At(event, step, send), folder=folder / "run", **job)
    assert stop.value.code == 143 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    resumed = trained("auto", At("on_step_begin", saved_step, crash), folder=folder / "run", **job)
    whole = trained(folder=folder / "whole", **job)
    assert_same_weights(resumed.model, whole.model)
    evaluations = [[log.get("eval_loss") for log in run.state.log_history[:-1]] for run in (resumed, whole)]
    assert list(filter(None, evaluations[0])) == list(filter(None, evaluations[1]))


@every_trainer
def test_a_run_stops_after_its_step_and_ends_as_if_it_had_not(kind, llama, tmp_path):
    job = job_for(kind, llama, gradient_accumulation_steps=2, **{} if kind == "reward" else {"num_iterations": 2})
    assert_stops_and_resumes(job, tmp_path, "on_step_begin", 1, saved_step=1)
    assert checkpoints_in(tmp_path / "run") == [1, 4]
    trained("auto", At("on_step_begin", 4, crash), folder=tmp_path / "run", **job)


MOMENTS = {
    "an epoch's last step": ("on_pre_optimizer_step", 2, 2, {"eval_strategy": "epoch"}),
    "an epoch's start": ("on_epoch_begin", 2, 3, {}),
    "a stream's last step": ("on_step_begin", 2, 2, {"stream": True}),
    "an evaluation": ("on_evaluate", 1, 1, {"eval_strategy": "steps"}),
    "a save": ("on_save", 1, 1, {"save_strategy": "steps"}),
    "a save of the model alone": ("on_save", 1, 1, {"save_strategy": "steps", "save_only_model": True}),
    "the last step": ("on_step_begin", 4, 4, {}),
    "with transformers' own handler": ("on_step_begin", 1, 1, {"enable_jit_checkpoint": True}),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_signal_at_any_moment_costs_nothing(llama, tmp_path, moment):
    event, step, saved_step, config = MOMENTS[moment]
    assert_stops_and_resumes(job_for("grpo", llama, **config), tmp_path, event, step, saved_step)


@every_trainer
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_the_loaders_workers_outlast_a_signal_to_all(kind, llama, tmp_path, number):
    job = job_for(kind, llama, dataloader_num_workers=1, dataloader_persistent_workers=True, eval_strategy="steps")
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
        trained(callback=At("on_step_begin", 2, partial(send, number)), folder=tmp_path, **job)
    assert checkpoints_in(tmp_path) == [2]
    for worker in multiprocessing.active_children():  # as Python does at its exit
        worker.terminate()
        worker.join(60)
        assert worker.exitcode is not None


def test_a_second_ctrl_c_stops_at_once(llama, tmp_path):
    def press_twice():
        send(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        trained(callback=At("on_step_begin", 1, press_twice), folder=tmp_path, **job_for("reward", llama))
    assert checkpoints_in(tmp_path) == []


def test_a_reward_function_can_still_terminate_its_helpers(llama, tmp_path):
    def time_out():
        started = (context := multiprocessing.get_context("fork")).Event()
        helper = context.Process(target=lambda: (started.set(), time.sleep(60)))
        helper.start()
        started.wait()
        helper.terminate()
        helper.join()
        codes.append(helper.exitcode)

    codes = []
    trained(callback=At("on_step_begin", 1, time_out), folder=tmp_path, **job_for("reward", llama, max_steps=1))
    assert codes == [-signal.SIGTERM]


def test_a_program_keeps_a_handler_of_its_own(llama, tmp_path):
    calls = []
    previous = signal.signal(signal.SIGTERM, lambda *_: calls.append(True))
    try:
        trainer = saving_trainer(folder=tmp_path, **job_for("reward", llama))
        trainer.add_callback(At("on_step_begin", 1, terminate))
        assert trainer.train().global_step == 4 and calls == [True]
    finally:
        signal.signal(signal.SIGTERM, previous)


def wait_for(folder, pattern, count, command):
    while len(list(folder.glob(pattern))) < count:
        assert command.poll() is None, "the command has ended"
        time.sleep(0.02)


@contextmanager
def command_in_its_second_step(name, model, folder, options="", processes=1, **environment):
    """`trl` in a process group of its own, and all the processes under it."""
    prompts().to_parquet(folder / "data/train.parquet")
    options += " --use_cpu --bf16 false --max_steps 4 --num_generations 4 --max_completion_length 4 --report_to none"
    options += " --save_strategy no --reward_funcs tests.signalled_run.reward --resume_from_checkpoint auto"
    paths = ["--model_name_or_path", model, "--dataset_name", folder / "data", "--output_dir", folder / "run"]
    environment |= {"ARRIVALS": str(folder), "HF_DATASETS_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    program = [sys.executable, "-c", "import sys, trl.cli; sys.exit(trl.cli.main())"]
    with subprocess.Popen(
        [*program, name, *options.split(), *paths, "--logging_steps", "1"],
        cwd=Path(__file__).parents[1],
        env=os.environ | environment | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as command:
        tree = [psutil.Process(command.pid)]
        try:
            wait_for(folder, "arrived-*", processes, command)
            tree += tree[0].children(recursive=True)
            yield command, tree
            _, alive = psutil.wait_procs(tree[1:], timeout=1)
            assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
        finally:
            for process in tree:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def test_ctrl_c_reaches_the_command_its_child_and_the_reader_of_its_output(llama, tmp_path):
    with command_in_its_second_step("grpo", llama, tmp_path) as (command, _):
        command.stdout.close()
        os.killpg(command.pid, signal.SIGINT)
        assert command.wait(100) == 130
    assert checkpoints_in(tmp_path / "run") == [2]


def test_under_torchrun_all_save_however_long_it_takes_and_none_is_restarted(llama, tmp_path):
    options = "--nproc_per_node 2 --standalone --local_addr 127.0.0.1 --max_restarts 3"
    no_patience = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0"}
    with command_in_its_second_step("rloo", llama, tmp_path, options, 2, **no_patience) as (command, tree):
        for process in tree:
            process.terminate()
        assert command.wait(100) == 143
    assert checkpoints_in(tmp_path / "run") == [2] and (tmp_path / "run/checkpoint-2/rng_state_1.pth").exists()


def test_under_accelerate_a_second_signal_stops_at_once(llama, tmp_path):
    with command_in_its_second_step("grpo", llama, tmp_path, "--num_processes 1", HANG="1") as (command, _):
        command.terminate()
        wait_for(tmp_path, "signalled-*", 1, command)
        command.terminate()
        assert command.wait(100) == 143
    assert checkpoints_in(tmp_path / "run") == []
