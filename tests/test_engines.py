"""Two processes under DDP, ZeRO-2, ZeRO-3 and FSDP2 train and log as one process does, with the speed-ups on."""

import os
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM

from . import engine_scenarios as scenarios
from .agent import save_agent
from .engine_mishaps import run_with_mishaps
from .processes import run_elsewhere
from .reward_training import tiny_reward_model
from .tiny_models import relative_error, save_tiny_model, tiny_model


IS_COMPLETE = bool(os.environ.get("ALL_ENGINES"))  # as in `make test-engines`
ENGINES = ["ddp", "zero2", "zero3", "fsdp2"] if IS_COMPLETE else ["ddp", "zero3"]
KINDS = ["grpo", "rloo"] if IS_COMPLETE else ["grpo"]
ONLY_IF_COMPLETE = {"server", "pairs", "a reward model", "flat batches are skipped without sharing"}
EVALUATING = {"eval_strategy": "steps", "pass_at_k": [2]}
UNSHARED = {"flat": (11, 12, 14, 15, 17), "share_prompts": False}
LIKE_ONE_PROCESS = {
    "a group spans the processes, and evaluation is uneven": (scenarios.scripted_training, {"beta": 0.1} | EVALUATING),
    # By step: the first process has only flat groups, then the second, then both.
    "a process has only flat groups": (scenarios.scripted_training, {"flat": (10, 11, 14, 15, 16, 17, 18)}),
    "dynamic sampling": (scenarios.scripted_training, {"flat": (10, 11, 14, 19), "dynamic_sampling": True}),
    "prefixes are carried": (scenarios.training_in_passes, {"beta": 0.1}),
    "prefixes are carried past flat groups": (scenarios.training_in_passes, {"flat": (11, 12, 14, 15, 17)}),
    "flat batches are skipped without sharing": (scenarios.training_in_passes, UNSHARED),
    "rollouts end at different times": (scenarios.greedy_training, {}),
}


def jobs_for(model, reward_model, folder):
    jobs = {("reward", "pairs"): {"function": scenarios.reward_training, "model": reward_model}}
    for kind, start in {"reward": reward_model, "dpo": model}.items():
        jobs[kind, "prefixes are carried"] = {"function": scenarios.training_in_passes, "kind": kind, "model": start}
    for kind in KINDS:
        job = {"kind": kind, "model": model}
        jobs |= {(kind, name): job | {"function": f} | config for name, (f, config) in LIKE_ONE_PROCESS.items()}
        jobs[kind, "LoRA"] = job | {"function": scenarios.scripted_training, "lora": True, "flat": (10, 11)}
        jobs[kind, "a reward model"] = job | {"function": scenarios.scripted_training, "judge": reward_model}
        jobs[kind, "resume"] = job | {"function": scenarios.resumed_training, "folder": folder / kind}
        jobs |= {
            (kind, mode): job | {"function": scenarios.vllm_training, "mode": mode} for mode in ("server", "colocate")
        }
    jobs["grpo", "tools"] = {"function": scenarios.tools_on_one_process, "model": save_agent(folder / "agent")}
    hybrid = {"kind": "grpo", "model": save_tiny_model(folder / "hybrid", "qwen3_5_text")}
    jobs["hybrid", "prefixes are carried"] = hybrid | {"function": scenarios.training_in_passes}
    jobs["hybrid", "rollouts end at different times"] = hybrid | {"function": scenarios.greedy_training}
    for kind in [*KINDS, "reward"] if IS_COMPLETE else KINDS:
        job = {"kind": kind, "model": reward_model if kind == "reward" else model, "folder": folder / kind / "bad"}
        jobs[kind, "mishaps"] = job | {"function": run_with_mishaps}
    return {key: job for key, job in jobs.items() if IS_COMPLETE or key[1] not in ONLY_IF_COMPLETE}


def flat(weights):
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


@pytest.mark.parametrize("engine", ENGINES)
def test_two_processes(engine, tmp_path, subtests):
    model = save_tiny_model(tmp_path / "model")
    tiny_reward_model().save_pretrained(tmp_path / "reward")
    initial = {
        "reward": tiny_reward_model(),
        "hybrid": tiny_model("qwen3_5_text"),
        **dict.fromkeys([*KINDS, "dpo"], AutoModelForCausalLM.from_pretrained(model)),
    }
    jobs = jobs_for(model, str(tmp_path / "reward"), tmp_path)
    results = run_elsewhere(scenarios.call, [job | {"engine": engine} for job in jobs.values()], tmp_path, processes=2)

    for ((kind, name), job), first, second in zip(jobs.items(), *results, strict=True):
        with subtests.test(f"{kind}: {name}"):
            assert first["engine"] == second["engine"] == engine
            if name == "tools":
                assert (first["results"], second["results"]) == ([42] * 4, [])
                continue
            if name in ("resume", "mishaps"):
                torch.testing.assert_close(first["resumed"], first["whole"], atol=0, rtol=0)
                continue
            torch.testing.assert_close(first["weights"], second["weights"], atol=0, rtol=0)
            if (kind, engine) == ("hybrid", "zero3"):
                assert set(first["computed_fractions"]) == {1}
            elif job.get("share_prompts", True):
                assert max(first["computed_fractions"]) < (0.5 if "carried" in name else 1)
            assert first.get("loops", {None}) == {None}  # no reason to fall back
            if name in ("server", "colocate"):
                assert_vllm_served(kind, first)
            elif name == "LoRA":  # ZeRO-3 draws other initial adapters
                assert all(weight.any() for key, weight in first["weights"].items() if "lora_B" in key)
            else:
                plain = {"share_prompts": False} if "carried" in name else {}
                alone = scenarios.call(**job, **plain, engine=None)
                assert_like_one_process(first, alone, initial[kind].state_dict(), same_logs=kind != "dpo")
            if "flat" in job and "skip_zero_advantage" in first:
                assert first["skip_zero_advantage"]


def assert_like_one_process(run, alone, initial, same_logs):
    # The optimizer is plain SGD, so the change in the weights is the sum of the gradients.
    assert relative_error(flat(run["weights"]) - flat(initial), flat(alone["weights"]) - flat(initial)) < 1e-3
    for ours, theirs in zip(run["logs"], alone["logs"], strict=True) if same_logs else []:  # DPO logs means of batches
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)


def assert_vllm_served(kind, run):
    # The last thing that vLLM did was to evaluate, after the last step.
    torch.testing.assert_close(run["synced"], run["weights"], atol=0, rtol=0)
    training = [logs for logs in run["logs"] if "loss" in logs]
    assert all(logs["dynamic_sampling/rounds"] > 1 and logs["dynamic_sampling/filled_share"] == 1 for logs in training)
    if kind == "grpo":
        assert all(logs["sampling/sampling_logp_difference/max"] < 1e-3 for logs in training)


@pytest.mark.skipif("zero2" not in ENGINES, reason="in `make test-engines`")
def test_generation_with_sharded_weights_keeps_in_step(tmp_path):
    # Only in evaluation: with this DeepSpeed, the backward pass after such a rollout fails in plain TRL too.
    job = {"kind": "grpo", "model": save_tiny_model(tmp_path / "model"), "only_evaluate": True}
    sharded = job | {"engine": "zero3", "ds3_gather_for_generation": False}
    for (run,) in run_elsewhere(scenarios.greedy_training, [sharded], tmp_path, processes=2):
        assert run["engine"] == "zero3" and run["loops"] == {None}
        assert run["length"] == pytest.approx(scenarios.greedy_training(**job, engine=None)["length"])


@pytest.mark.skipif("zero2" not in ENGINES, reason="in `make test-engines`")
def test_sharded_processes_with_other_numbers_of_prompt_lengths_keep_in_step(tmp_path):
    job = {"model": save_tiny_model(tmp_path / "model", "bart"), "engine": "zero3"}
    model = tiny_model("bart").eval()
    for ((prompts, completions),) in run_elsewhere(scenarios.generation_by_length, [job], tmp_path, processes=2):
        for prompt, completion in zip(prompts, completions, strict=True):
            logits = model(torch.tensor([prompt + completion])).logits
            assert logits[0, len(prompt) - 1 : -1].argmax(1).tolist() == completion


@pytest.mark.parametrize("engine", ENGINES)
def test_an_error_on_one_process_ends_the_run_with_its_message(engine, tmp_path, capfd):
    job = {"model": save_tiny_model(tmp_path / "model"), "engine": engine}
    with pytest.raises(subprocess.CalledProcessError):  # and not a time-out
        run_elsewhere(scenarios.training_with_a_bad_reward_on_one_process, [job], tmp_path, processes=2)
    assert "returned inf for sample 0" in capfd.readouterr().err
