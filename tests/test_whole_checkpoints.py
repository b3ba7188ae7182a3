"""A run always has a good checkpoint, and resumes from the last one."""

import logging
import os
import shutil
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from transformers import Trainer

from .killed_run import (
    At,
    Crash,
    assert_same_weights,
    checkpoints_in,
    contents,
    crash,
    kill_during_save,
    saving_trainer,
    trained,
)
from .reward_training import pair_rows
from .scripted_training import prompts


pytest_plugins = ["tests.fixtures"]
every_trainer = pytest.mark.parametrize("kind", ["grpo", "rloo", "reward"])


def final_weights(resume=None, **job):
    return trained(resume, **job).model.state_dict()


@every_trainer
@pytest.mark.parametrize("point", ["after the weights", "within the state"])
def test_a_killed_run_resumes_from_the_checkpoint_before_and_says_so(kind, llama, tmp_path, point, caplog):
    job = {"kind": kind, "model": llama, "folder": tmp_path / "killed", "save_total_limit": 1}
    kill_during_save(point, 3, **job)
    assert (tmp_path / "killed/checkpoint-3/model.safetensors").is_file()
    with caplog.at_level(logging.WARNING):
        resumed = final_weights(True, **job)
    assert "checkpoint-2, because the save of checkpoint-3 did not finish" in caplog.text
    torch.testing.assert_close(resumed, final_weights(**job | {"folder": tmp_path / "whole"}), atol=0, rtol=0)


def test_a_checkpoint_that_was_being_overwritten_is_not_taken_for_whole(llama, tmp_path, caplog):
    job = {"kind": "grpo", "model": llama, "folder": tmp_path, "max_steps": 2}
    final_weights(**job, seed=1)
    kill_during_save("after the weights", 2, **job)
    with caplog.at_level(logging.WARNING):
        resumed = final_weights(True, **job)
    assert "the save of checkpoint-2 did not finish" in caplog.text
    torch.testing.assert_close(resumed, final_weights(**job), atol=0, rtol=0)


@every_trainer
def test_an_unfinished_checkpoint_is_never_loaded(kind, llama, tmp_path):
    job = {"kind": kind, "model": llama, "folder": tmp_path, "max_steps": 2}
    expected = final_weights(**job)
    (tmp_path / "checkpoint-2/trainer_state.json").unlink()
    with pytest.raises(ValueError, match="Cannot resume from .*checkpoint-2, .* beside it is .*checkpoint-1"):
        final_weights(str(tmp_path / "checkpoint-2"), **job)
    torch.testing.assert_close(final_weights("true", **job), expected, atol=0, rtol=0)  # as the command line has it

    for state in tmp_path.glob("*/trainer_state.json"):
        state.unlink()
    with pytest.raises(ValueError, match="The save of checkpoint-2, checkpoint-1 did not finish. To start afresh"):
        final_weights(True, **job)


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


def fill_with_zeros(file):
    file.write_bytes(bytes(file.stat().st_size))


@every_trainer
@pytest.mark.parametrize("has_list", [True, False], ids=["ours", "of an earlier release"])
def test_a_damaged_checkpoint_is_passed_over_and_its_file_named(kind, llama, tmp_path, has_list, caplog, subtests):
    job = {"kind": kind, "model": llama, "max_steps": 2}
    whole = trained(**job, folder=tmp_path / "whole")
    if not has_list:
        (tmp_path / "whole/checkpoint-2/trl_state/files.json").unlink()
    names = ["model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"]
    cases = [(harm, name) for harm in (truncate, os.remove) for name in names] + [(fill_with_zeros, "optimizer.pt")]
    cases += [(truncate, str(file.relative_to(file.parents[1]))) for file in tmp_path.glob("whole/*-2/trl_state/*")]
    cases += [(truncate, "trainer_state.json")]
    for number, (harm, name) in enumerate(cases if kind == "grpo" else cases[::4]):
        with subtests.test(f"{harm.__name__} {name}"):
            folder = shutil.copytree(tmp_path / "whole", tmp_path / str(number))
            harm(folder / "checkpoint-2" / name)
            caplog.clear()
            assert_same_weights(trained(True, **job, folder=folder).model, whole.model)
            assert f"Resuming from {folder / 'checkpoint-1'}, because" in caplog.text and name in caplog.text


def test_a_damaged_checkpoint_is_refused_if_it_is_named_or_the_only_one(llama, tmp_path):
    job = {"kind": "reward", "model": llama, "folder": tmp_path, "max_steps": 1}
    trained(**job)
    truncate(tmp_path / "checkpoint-1/optimizer.pt")
    for resume in (tmp_path / "checkpoint-1", True, "auto"):
        with pytest.raises(ValueError, match="checkpoint-1/optimizer.pt is incomplete"):
            trained(resume, **job)


@pytest.mark.parametrize("has_list", [True, False], ids=["ours", "of an earlier release"])
@pytest.mark.parametrize("save_only_model", [True, False])
def test_a_resume_needs_no_more_than_it_reads(llama, tmp_path, has_list, save_only_model):
    job = {"kind": "reward", "model": llama, "folder": tmp_path, "save_only_model": save_only_model}
    trained(**job, max_steps=1)
    checkpoint = tmp_path / "checkpoint-1"
    for name in ("tokenizer.json", "training_args.bin", *([] if has_list else ["trl_state/files.json"])):
        (checkpoint / name).unlink()
    with open(checkpoint / "trainer_state.json", "a") as edited:
        edited.write("\n")
    assert trained(checkpoint, **job, max_steps=2).state.global_step == 2


@every_trainer
def test_a_checkpoint_is_on_the_disk_before_an_older_one_goes(kind, llama, tmp_path):
    flushed, unflushed = {}, []
    remove = shutil.rmtree

    def note(descriptor):
        flushed[os.fstat(descriptor).st_ino] = os.fstat(descriptor).st_size

    def look_then_remove(folder, **kwargs):
        new = [tmp_path / "checkpoint-2", *tmp_path.glob("checkpoint-2/**/*")]
        unflushed.append([each for each in new if flushed.get(each.stat().st_ino) != each.stat().st_size])
        remove(folder, **kwargs)

    with patch("os.fsync", note), patch("shutil.rmtree", look_then_remove):
        trained(kind=kind, model=llama, folder=tmp_path, max_steps=2, save_total_limit=1)
    assert unflushed == [[]] and checkpoints_in(tmp_path) == [2]
    assert torch.load(tmp_path / "checkpoint-2/training_args.bin", weights_only=False).save_total_limit == 1


def test_an_unfinished_checkpoint_takes_no_good_ones_place_under_the_limit(llama, tmp_path):
    job = {"kind": "reward", "model": llama, "folder": tmp_path, "save_total_limit": 2, "save_steps": 2}
    trained(**job, max_steps=3)
    (tmp_path / "checkpoint-3/trainer_state.json").unlink()
    trained(True, **job)
    assert checkpoints_in(tmp_path) == [2, 4]


@every_trainer
def test_the_checkpoint_that_a_run_resumed_from_is_not_saved_again(kind, llama, tmp_path):
    def job():
        rows = Dataset.from_list(pair_rows()) if kind == "reward" else prompts().take(4)
        settings = {"save_strategy": "epoch", "save_total_limit": 1}
        stream = {"trainer_kwargs": {"train_dataset": rows.to_iterable_dataset()}}
        return {"kind": kind, "model": llama, "folder": tmp_path} | settings | stream

    with pytest.raises(Crash):
        trained(callback=At("on_step_begin", 3, crash), **job())
    before = contents(tmp_path / "checkpoint-2")
    with patch.object(Trainer, "_save_optimizer_and_scheduler", side_effect=Crash), pytest.raises(Crash):
        trained(True, **job())
    assert contents(tmp_path / "checkpoint-2") == before


@every_trainer
@pytest.mark.parametrize(("strategy", "kept", "last"), [("steps", [1], "checkpoint-1"), ("no", [], "no checkpoint")])
def test_weights_that_are_not_finite_are_not_saved(kind, llama, tmp_path, strategy, kept, last):
    trainer = saving_trainer(kind, llama, tmp_path, max_steps=2, save_total_limit=1, save_strategy=strategy)
    trainer.add_callback(At("on_step_end", 2, lambda: trainer.model.model.norm.weight.data[3].fill_(-torch.inf)))
    with pytest.raises(FloatingPointError, match=f"After step 2 the weights are not finite.*{last}"):
        trainer.train()
    assert checkpoints_in(tmp_path) == kept


@every_trainer
def test_auto_starts_a_run_and_then_resumes_it(kind, llama, tmp_path):
    job = {"kind": kind, "model": llama, "folder": tmp_path / "run", "max_steps": 2}
    with patch.object(Trainer, "_save_optimizer_and_scheduler", side_effect=Crash), pytest.raises(Crash):
        trained("auto", **job)
    with pytest.raises(Crash):
        trained("auto", At("on_step_begin", 2, crash), **job)
    resumed = trained(callback=At("on_step_begin", 1, crash), **job, resume_from_checkpoint="auto")
    assert_same_weights(resumed.model, trained(**job | {"folder": tmp_path / "whole"}).model)
