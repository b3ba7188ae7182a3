"""A run that resumes from any checkpoint sees the same prompts, and ends with the same weights, bit for bit."""

import importlib
import logging
import random
import shutil

import numpy as np
import pytest
import torch
from datasets import Dataset
from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file

import trl

from .by_hand import Rollouts, policy_gradient
from .killed_run import At, assert_same_weights, checkpoints_in, contents, crash, trained
from .processes import run_elsewhere
from .resumed_run import assert_resumes_exactly, run
from .reward_training import pair_rows
from .scripted_training import Record, make_trainer, prompts
from .tiny_models import relative_error, tiny_model


pytest_plugins = ["tests.fixtures"]


SMALL_STEPS = {"per_device_train_batch_size": 2, "steps_per_generation": 4}
RUNS = {
    "a generation for each step": {},
    "two iterations": {"num_iterations": 2},
    "four steps a generation": SMALL_STEPS,
    "a short step ends each epoch": SMALL_STEPS | {"gradient_accumulation_steps": 3},
    "LoRA with dropout": {"lora": True, "disable_dropout": False, "num_iterations": 2, "beta": 0.1},
    "a stream that ends and starts again": {"stream": True, "num_iterations": 2},
    "a stream that ends in a short step": SMALL_STEPS | {"stream": True, "gradient_accumulation_steps": 3},
    "a reference that moves": {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2},
    "persistent workers": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    "bf16 weights": {"num_iterations": 3, "bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}},
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_exactly_from_every_step(kind, llama, tmp_path, name):
    assert_resumes_exactly(kind, llama, tmp_path, **RUNS[name])


def test_the_adaptive_entropy_bonus_resumes_exactly(llama, tmp_path):
    config = {"use_adaptive_entropy": True, "entropy_coef_delta": 0.05, "entropy_target": 99.0, "num_iterations": 2}
    assert_resumes_exactly("grpo", llama, tmp_path, steps=[3], **config)


@pytest.mark.parametrize("stream", [False, True], ids=["dataset", "stream"])
def test_reward_training_resumes_exactly_from_every_step(llama, tmp_path, stream):
    assert_resumes_exactly("reward", llama, tmp_path, stream=stream)


def test_two_processes_resume_exactly(llama, tmp_path):
    config = {"model": llama, "steps": [3], "ddp_backend": "gloo", "per_device_train_batch_size": 1}
    config |= {"steps_per_generation": 2, "beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2}
    jobs = [config | {"kind": kind, "folder": tmp_path / kind} for kind in ("grpo", "rloo")]
    assert run_elsewhere(assert_resumes_exactly, jobs, tmp_path, processes=2) == [[None, None]] * 2


@pytest.mark.parametrize("cause", ["it holds none", "`per_device_train_batch_size` was 8 then"])
def test_without_completions_that_fit_a_run_generates_them_again_and_says_so(kind, llama, tmp_path, cause, caplog):
    config = {"num_iterations": 2, "max_steps": 2}
    run(kind, llama, tmp_path, **config)
    if cause == "it holds none":
        shutil.rmtree(tmp_path / "checkpoint-1/trl_state")
    else:
        config["per_device_train_batch_size"] = 4
    with caplog.at_level(logging.WARNING):
        _, seen = run(kind, llama, tmp_path, tmp_path / "checkpoint-1", **config)
    assert list(seen) == [1]
    assert f"generated again: {cause}" in caplog.text


def keeping(extra, seen):
    class Keeping(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            return super()._generate_and_score_completions(inputs) | {"extra": [extra] * len(inputs)}

        def _compute_loss(self, model, inputs):
            seen.append(inputs["extra"][0])
            return super()._compute_loss(model, inputs)

    return Keeping


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "CMYK"])
def test_images_in_a_batch_come_back_unchanged(llama, tmp_path, mode):
    image, seen = Image.frombytes("RGB", (5, 4), random.Random(0).randbytes(60)).convert(mode), []
    config = {"num_iterations": 2, "max_steps": 2}
    run("grpo", llama, tmp_path, trainer_class=keeping([image, None, "cat.png"], []), **config)
    run("grpo", llama, tmp_path, tmp_path / "checkpoint-1", trainer_class=keeping(None, seen), **config)
    ((restored, *others),) = seen
    assert (restored.mode, restored.convert("RGBA").tobytes()) == (mode, image.convert("RGBA").tobytes())
    assert others == [None, "cat.png"]


def test_a_batch_that_cannot_be_saved_costs_no_checkpoint(llama, tmp_path, caplog):
    config = {"num_iterations": 2, "max_steps": 2, "trainer_class": keeping(range(3), [])}
    with caplog.at_level(logging.WARNING):
        run("grpo", llama, tmp_path, **config)
    assert "because a range cannot be saved" in caplog.text
    assert list(run("grpo", llama, tmp_path, tmp_path / "checkpoint-1", **config)[1]) == [1]


FILES_OF_FORK_1 = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
FILES_OF_FORK_1 |= {"tokenizer_config.json", "training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state.pth"}
FILES_OF_FORK_1 |= {"trainer_state.json", "trl_state/rollouts_0.safetensors"}


def write_format_1(checkpoint, version="1"):
    """Spelt out, so that a later release has to go on reading it."""
    structure = """{"dict": {"batches_trained": 1, "layout": {"dict": {"world_size": 1,
        "per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "steps_per_generation": 1,
        "num_iterations": 2, "num_generations": 4, "beta": "0", "use_vllm": false}},
        "batches": [{"dict": {"prompt_ids": {"tensor": "0"},
        "prompt_mask": {"tensor": "1"}, "completion_ids": {"tensor": "2"}, "completion_mask": {"tensor": "3"},
        "advantages": {"tensor": "4"}, "num_items_in_batch": {"tensor": "5"}, "extra": ["from format 1"]}}]}}"""
    tensors = [torch.full((8, 2), fill) for fill in (5, 1, 6, 1)] + [torch.arange(8.0), torch.tensor(16)]
    file = checkpoint / "trl_state/rollouts_0.safetensors"
    save_file({str(i): t for i, t in enumerate(tensors)}, file, {"format_version": version, "structure": structure})


def test_format_1_opens_and_a_later_one_is_refused(llama, tmp_path):
    seen, checkpoint = [], tmp_path / "checkpoint-1"
    config = {"num_iterations": 2, "max_steps": 2, "trainer_class": keeping(None, seen)}
    run("grpo", llama, tmp_path, **config)
    with safe_open(checkpoint / "trl_state/rollouts_0.safetensors", "pt") as file:
        assert file.metadata()["format_version"] == "1"
    write_format_1(checkpoint)
    (checkpoint / "trl_state/files.json").unlink()
    assert contents(checkpoint).keys() == FILES_OF_FORK_1
    run("grpo", llama, tmp_path, checkpoint, **config)
    assert seen[-1] == "from format 1"
    write_format_1(checkpoint, version="99")
    with pytest.raises(ValueError, match="format version 99, and this release reads up to 1"):
        run("grpo", llama, tmp_path, checkpoint, **config)


@pytest.mark.parametrize("kind", ["grpo", "rloo", "reward"])
@pytest.mark.parametrize("stream", [False, True], ids=["dataset", "stream"])
def test_resuming_a_finished_run_trains_nothing(kind, llama, tmp_path, stream):
    config = {"max_steps": 3, "save_total_limit": 1, "stream": stream}
    weights, _ = run(kind, llama, tmp_path, **config)
    before = contents(tmp_path)
    again, seen = run(kind, llama, tmp_path, True, **config)
    assert not seen and contents(tmp_path) == before
    torch.testing.assert_close(again, weights, atol=0, rtol=0)


def test_a_finished_run_that_kept_only_its_best_checkpoint_trains_nothing(llama, tmp_path):
    job = {"kind": "grpo", "model": llama, "folder": tmp_path, "max_steps": 2, "save_total_limit": 1}
    job |= {"eval_strategy": "steps", "trainer_kwargs": {"eval_dataset": prompts().take(2)}}
    job |= {"load_best_model_at_end": True, "metric_for_best_model": "num_tokens", "greater_is_better": False}
    first = trained(**job)
    assert checkpoints_in(tmp_path) == [1]
    assert_same_weights(trained("auto", At("on_step_begin", 2, crash), **job).model, first.model)
    assert trained("auto", **job | {"max_steps": 3}).state.global_step == 3


@pytest.mark.parametrize("kind", ["grpo", "rloo", "reward"])
def test_each_start_of_a_script_holds_out_the_same_rows(kind, tmp_path, monkeypatch):
    def stop_at_the_trainer(eval_dataset, **kwargs):
        raise SystemExit(list(eval_dataset["prompt"]))

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(trl, {"reward": "RewardTrainer"}.get(kind, f"{kind.upper()}Trainer"), stop_at_the_trainer)
    Dataset.from_list(pair_rows(40)).to_parquet(tmp_path / "data/train.parquet")
    config = f"{{datasets: [path: {tmp_path / 'data'}], test_split_size: 0.5, eval_strategy: steps, use_cpu: true}}"
    (tmp_path / "run.yaml").write_text(config)
    script, held_out = importlib.import_module(f"trl.scripts.{kind}"), []
    for start in range(2):
        np.random.seed(start)
        with pytest.raises(SystemExit) as stop:
            script.main(*script.make_parser().parse_args_and_config(["--config", str(tmp_path / "run.yaml")]))
        held_out.append(stop.value.code)
    assert len(held_out[0]) == 20 and held_out[0] == held_out[1]


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_training_again_after_a_failure_in_mid_step_starts_from_new_rollouts(kind, llama):
    class FailOnce(Record):
        has_failed = False

        def on_substep_end(self, *args, **kwargs):
            if not self.has_failed:
                self.has_failed = True
                raise MemoryError

    rollouts, record = Rollouts(), FailOnce()
    trainer = make_trainer(
        kind,
        llama,
        trainer_kwargs={"reward_funcs": rollouts, "callbacks": [record]},
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_steps=1,
        max_grad_norm=0,
        beta=0.0,
    )
    with pytest.raises(MemoryError):
        trainer.train()
    rollouts.rows.clear()
    trainer.train()
    assert relative_error(record.gradients[0].cpu(), policy_gradient(kind, tiny_model(), rollouts.rows)) < 1e-4
