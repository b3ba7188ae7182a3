"""A run in a used folder neither deletes another run's checkpoints and completions nor resumes from them."""

from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest
from datasets import Dataset
from huggingface_hub.utils import filter_repo_objects
from peft import AutoPeftModelForCausalLM, LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from .killed_run import At, Crash, assert_same_weights, checkpoints_in, contents, crash, saving_trainer, trained
from .scripted_training import prompts
from .tiny_models import tiny_tokenizer


pytest_plugins = ["tests.fixtures"]
every_trainer = pytest.mark.parametrize("kind", ["grpo", "rloo", "reward"])


def log_completions(folder, *steps):
    names = ("completions/completions", "_eval_completions/eval")
    for file in (folder / f"{name}_{step:05d}.parquet" for name in names for step in steps):
        file.parent.mkdir(exist_ok=True)
        prompts().to_parquet(file)


@every_trainer
def test_a_new_run_moves_the_earlier_one_aside_and_resumes_as_itself(kind, llama, tmp_path, caplog):
    folder = tmp_path / "run"
    trained(kind=kind, model=llama, folder=folder, max_steps=3)
    log_completions(folder, 0, 3)
    earlier = {name: content for name, content in contents(folder).items() if name != "README.md"}
    (folder / "notes.txt").write_text("mine")

    job = {"kind": kind, "model": llama, "seed": 1, "max_steps": 2, "save_total_limit": 1}
    with pytest.raises(Crash):
        trained(callback=At("on_step_begin", 2, crash), folder=folder, **job)
    assert_same_weights(trained(True, folder=folder, **job).model, trained(folder=tmp_path / "whole", **job).model)
    assert contents(folder / "_earlier_runs/1") == earlier and str(folder / "_earlier_runs/1") in caplog.text
    assert checkpoints_in(folder) == [2] and (folder / "notes.txt").exists()


def test_the_earlier_run_is_not_pushed(llama, tmp_path):
    job = {"kind": "reward", "model": llama, "folder": tmp_path, "max_steps": 1}
    trained(**job)
    log_completions(tmp_path, 1)
    hub = MagicMock()
    with patch("transformers.trainer.hf_api", lambda: hub):
        trained(**job, push_to_hub=True, hub_strategy="end").push_to_hub()
    upload = hub.upload_folder.call_args.kwargs
    files = contents(Path(upload["folder_path"]))
    pushed = list(filter_repo_objects(files, ignore_patterns=upload["ignore_patterns"]))
    assert "_earlier_runs/1/checkpoint-1/model.safetensors" in files
    assert "model.safetensors" in pushed and not any("/" in name for name in pushed)


@every_trainer
def test_the_checkpoint_that_a_run_starts_from_stays_and_is_not_taken_for_its_own(kind, llama, tmp_path):
    folder = tmp_path / "run"
    trained(kind=kind, model=llama, folder=folder, max_steps=2)
    source = contents(folder / "checkpoint-2")
    job = {"kind": kind, "model": str(folder / "checkpoint-2"), "max_steps": 3, "save_total_limit": 1}
    for resume, step in ((None, 2), ("auto", 3)):  # the second leaves a checkpoint of the source's step
        with pytest.raises(Crash):
            trained(resume, At("on_step_begin", step, crash), folder=folder, **job)
    resumed = trained("auto", At("on_step_begin", 2, crash), folder=folder, **job)
    assert_same_weights(resumed.model, trained(folder=tmp_path / "whole", **job).model)
    assert contents(folder / "checkpoint-2") == source
    assert checkpoints_in(folder) == [2, 3] and checkpoints_in(folder / "_earlier_runs/1") == [1]


def test_the_source_is_neither_taken_for_the_best_nor_deleted_for_it(llama, tmp_path):
    trained(kind="grpo", model=llama, folder=tmp_path, max_steps=1)
    source = contents(tmp_path / "checkpoint-1")
    job = {"eval_strategy": "steps", "trainer_kwargs": {"eval_dataset": prompts().take(2)}, "save_total_limit": 1}
    job |= {"load_best_model_at_end": True, "metric_for_best_model": "num_tokens", "greater_is_better": False}
    trainer = trained(kind="grpo", model=str(tmp_path / "checkpoint-1"), folder=tmp_path, max_steps=3, **job)
    assert contents(tmp_path / "checkpoint-1") == source
    best = load_file(tmp_path / "_same_step_1/checkpoint-1/model.safetensors")
    assert trainer.model.lm_head.weight.equal(best["lm_head.weight"])


SOURCES = {
    "a model": lambda path: {"model": AutoModelForCausalLM.from_pretrained(path)},
    "a PEFT model": lambda path: {"model": AutoPeftModelForCausalLM.from_pretrained(path, is_trainable=True)},
    "a model with an adapter": lambda path: {"model": AutoModelForCausalLM.from_pretrained(path)},
    "a tokenizer": lambda path: {"trainer_kwargs": {"processing_class": AutoTokenizer.from_pretrained(path)}},
    "a reward model": lambda path: {"trainer_kwargs": {"reward_funcs": path}},
}


@pytest.mark.parametrize("name", SOURCES)
def test_whatever_a_run_loads_from_stays(llama, tmp_path, name):
    adapter = {"peft_config": LoraConfig()} if name in ("a PEFT model", "a model with an adapter") else {}
    kind = "reward" if name == "a reward model" else "grpo"
    trained(kind=kind, model=llama, folder=tmp_path, max_steps=3, trainer_kwargs=adapter)
    job = {"kind": "grpo", "model": llama, "folder": tmp_path} | SOURCES[name](str(tmp_path / "checkpoint-2"))
    with pytest.raises(Crash):
        trained(callback=At("on_step_begin", 1, crash), **job)
    assert checkpoints_in(tmp_path) == [2]


def test_logged_completions_stay_if_they_are_the_dataset(llama, tmp_path):
    log_completions(tmp_path, 1)
    file = tmp_path / "completions/completions_00001.parquet"
    dataset = Dataset.from_parquet(str(file), cache_dir=str(tmp_path / "cache"))
    dataset.info.download_checksums = {str(file): {}}
    trained(kind="grpo", model=llama, folder=tmp_path, max_steps=1, trainer_kwargs={"train_dataset": dataset})
    assert file.exists() and not (tmp_path / "_eval_completions/eval_00001.parquet").exists()


def test_an_evaluation_before_training_belongs_to_the_new_run(llama, tmp_path):
    trainer = saving_trainer("reward", llama, tmp_path, max_steps=1)
    log_completions(tmp_path, 0)
    trainer.train()
    assert [file.name for file in tmp_path.glob("*completions/*")] == ["eval_00000.parquet"]


def test_going_back_to_an_older_checkpoint_moves_the_newer_ones_aside(llama, tmp_path):
    job = {"kind": "reward", "model": llama, "folder": tmp_path}
    trained(**job)
    log_completions(tmp_path, 1, 2)
    newest = contents(tmp_path / "checkpoint-4")
    with pytest.raises(Crash):
        trained(tmp_path / "checkpoint-1", At("on_step_begin", 3, crash), **job)
    assert checkpoints_in(tmp_path) == [1, 2]
    assert [file.name for file in tmp_path.glob("completions/*")] == ["completions_00001.parquet"]
    assert [contents(folder) for folder in tmp_path.glob("_earlier_runs/*/checkpoint-4")] == [newest]


def test_a_run_that_was_moved_aside_resumes_with_its_own_best_checkpoint(llama, tmp_path):
    job = {"kind": "grpo", "model": llama, "folder": tmp_path, "max_steps": 2, "eval_strategy": "steps"}
    job |= {"load_best_model_at_end": True, "metric_for_best_model": "num_tokens", "greater_is_better": False}
    job |= {"trainer_kwargs": {"eval_dataset": prompts().take(2), "processing_class": tiny_tokenizer()}}
    first = trained(**job)
    trained(**job, seed=1)
    again = trained(tmp_path / "_earlier_runs/1/checkpoint-2", **job | {"max_steps": 3})
    assert_same_weights(again.model, first.model)
    assert checkpoints_in(tmp_path / "_earlier_runs/2") == [1, 2]
