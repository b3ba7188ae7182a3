"""Dynamic sampling trains on groups whose rewards differ, and logs all that it generated."""

import logging
import statistics

import pytest
import torch
from datasets import Dataset

import trl

from .processes import run_elsewhere
from .scripted_training import Record, make_trainer
from .tiny_models import EOS, relative_error
from .vllm_stand_in import vllm_stand_in


pytest_plugins = ["tests.fixtures"]
streams = pytest.mark.parametrize("stream", [False, True], ids=["dataset", "stream"])
FIRST = 10


def has_signal(prompt):
    return prompt % 3 == 0


def completion(prompt, place):
    return [prompt + 1] * (1 + (prompt + place) % 5) + [50 + place, EOS]


def score(prompt, place):
    return float(prompt % 4 + place**2 * has_signal(prompt))


def run(kind, model, prompts=range(FIRST, FIRST + 24), stream=False, scripted=True, resume=None, **config):
    """Completions and rewards depend only on the prompt and the row's place in its group."""
    rounds, trained = [], []

    def places(rows):
        return [(trainer.accelerator.process_index * rows + row) % 4 for row in range(rows)]

    class Trainer({"grpo": trl.GRPOTrainer, "rloo": trl.RLOOTrainer}[kind]):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            if not scripted:
                return super()._generate_single_turn(prompt_ids, *args, **kwargs)
            rows = [completion(ids[0], place) for ids, place in zip(prompt_ids, places(len(prompt_ids)), strict=True)]
            return (rows, None, None) if kind == "grpo" else rows

        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            trained.append(batch["prompt_ids"][:, -1].tolist())
            return batch

    def reward(number, log_extra, log_metric, **kwargs):
        rounds.append(number)
        log_extra("number", number)
        log_metric("rows", len(number), reduce="sum")
        return list(map(score, number, places(len(number))))

    dataset = Dataset.from_dict({"prompt": list(map(str, prompts)), "number": list(prompts)})
    extras = {"reward_funcs": reward, "eval_dataset": dataset.take(4)}
    extras["train_dataset"] = dataset.to_iterable_dataset(2) if stream else dataset
    config = {"dynamic_sampling": True, "per_device_train_batch_size": 16, "shuffle_dataset": False} | config
    trainer, record = (
        make_trainer(kind, model, trainer_class=Trainer, script=None, trainer_kwargs=extras, **config),
        Record(),
    )
    trainer.add_callback(record)
    trainer.train(resume_from_checkpoint=resume)
    return {
        "rounds": rounds,
        "trained": trained,
        "gradients": torch.stack(record.gradients),
        "weights": trainer.model.state_dict(),
        "logs": [{k: v for k, v in logs.items() if k != "step_time"} for logs in trainer.state.log_history[:-1]],
        "table": list(trainer._logs["extra"]["number"]),
    }


@streams
def test_a_batch_is_the_first_groups_with_signal_and_the_log_covers_them_all(kind, llama, stream):
    result = run(kind, llama, stream=stream, max_steps=1)
    generated = [prompt for rows in result["rounds"] for prompt in rows[::4]]
    with_signal = list(filter(has_signal, generated))
    assert generated[:4] == [10, 11, 12, 13]
    assert result["trained"] == [[prompt for prompt in with_signal[:4] for _ in range(4)]] == [result["table"]]
    assert sum(map(has_signal, generated[: -len(result["rounds"][-1]) // 4])) < 4  # no round too many

    samples = [(prompt, place) for prompt in generated for place in range(4)]
    expected = {
        "reward": statistics.mean(score(*sample) for sample in samples),
        "reward_std": statistics.stdev(score(*sample) for sample in samples),
        "completions/mean_length": statistics.mean(len(completion(*sample)) for sample in samples),
        "frac_reward_zero_std": 1 - len(with_signal) / len(generated),
        "rows": len(samples),
        "dynamic_sampling/rounds": len(result["rounds"]),
        "dynamic_sampling/kept_share": 4 / len(generated),
        "dynamic_sampling/filled_share": 1,
    }
    assert {key: result["logs"][0][key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "config"),
    [("grpo", {}), ("grpo", {"scale_rewards": "batch", "beta": 0.1}), ("rloo", {"normalize_advantages": True})],
    ids=str,
)
def test_the_gradient_is_that_of_a_plain_step_on_the_kept_prompts(kind, llama, config):
    sampled = run(kind, llama, max_steps=1, **config)
    plain = run(kind, llama, sampled["trained"][0][::4], max_steps=1, dynamic_sampling=False, **config)
    assert relative_error(sampled["gradients"], plain["gradients"]) < 1e-5


@pytest.mark.parametrize(
    ("first_batch", "refill"), [([12, 15, 18, 21, 24, 27, 10, 11], 3), ([12, 15, 18, 21, 24, 27, 30, 10], 2)]
)
def test_a_refill_is_the_missing_groups_over_the_share_that_survives(kind, llama, first_batch, refill):
    rounds = run(kind, llama, first_batch, max_steps=1, per_device_train_batch_size=32)["rounds"]
    assert len(rounds[1]) == 4 * refill  # 2 / (6/8) and 1 / (7/8), rounded up


def test_a_full_batch_draws_nothing_more(kind, llama):
    assert len(run(kind, llama, [12, 15, 18, 21], max_steps=1)["rounds"]) == 1


def test_after_the_last_round_it_goes_on_with_what_there_is_and_says_so(kind, llama, caplog):
    with caplog.at_level(logging.WARNING):
        result = run(kind, llama, [10, 11, 13, 12], max_steps=1, dynamic_sampling_max_rounds=3)
    assert [len(rows) for rows in result["rounds"]] == [16] * 3
    assert result["trained"][0][::4] == [12, 12, 12, 10]
    assert result["logs"][0]["dynamic_sampling/filled_share"] == 3 / 4
    assert "after 3 rounds, only 3 of the batch's 4 groups" in caplog.text


def test_evaluation_keeps_every_group(kind, llama):
    result = run(kind, llama, max_steps=1, eval_strategy="steps", per_device_eval_batch_size=16)
    assert result["trained"][-1] == result["rounds"][-1] and sorted(result["trained"][-1][::4]) == [10, 11, 12, 13]
    assert not any("dynamic" in key for key in result["logs"][-1])


@streams
def test_a_run_resumes_exactly(kind, llama, tmp_path, stream):
    config = {"stream": stream, "scripted": False, "max_steps": 6, "num_iterations": 2, "max_completion_length": 4}
    config |= {"output_dir": str(tmp_path), "use_cpu": True}
    whole = run(kind, llama, save_strategy="steps", save_steps=1, **config)
    for step in (2, 3):
        resumed = run(kind, llama, resume=str(tmp_path / f"checkpoint-{step}"), **config)
        assert resumed["rounds"] == whole["rounds"][-len(resumed["rounds"]) :]
        torch.testing.assert_close(resumed["weights"], whole["weights"], atol=0, rtol=0)


@pytest.mark.parametrize("mode", ["server", "colocate"])
def test_vllm_generates_the_refills_and_its_log_probabilities_follow_their_rows(kind, llama, mode):
    with vllm_stand_in(llama, mode) as (engine, settings):
        result = run(kind, llama, scripted=False, max_completion_length=4, **settings)
    asked = [prompt[0] for prompt, params in engine.requests for _ in range(params["n"])]
    assert asked == sum(result["rounds"], [])
    assert all(map(has_signal, sum(result["trained"], [])))
    if kind == "grpo":
        assert max(logs["sampling/sampling_logp_difference/max"] for logs in result["logs"]) < 1e-3


def test_a_rollout_funcs_fields_reach_the_reward_in_every_round(llama):
    def rollout_func(prompts, trainer):
        ids = [[int(prompt)] for prompt in prompts]
        rows = [completion(each[0], row % 4) for row, each in enumerate(ids)]
        scores = [score(each[0], row % 4) for row, each in enumerate(ids)]
        return {"prompt_ids": ids, "completion_ids": rows, "logprobs": None, "scores": scores, "scale": 2}

    extras = {"rollout_func": rollout_func, "reward_funcs": lambda scores, scale, **_: [s * scale[0] for s in scores]}
    extras["train_dataset"] = Dataset.from_dict({"prompt": ["10", "11", "12", "15"]})
    trainer = make_trainer(
        "grpo", llama, trainer_kwargs=extras, dynamic_sampling=True, shuffle_dataset=False, max_steps=1
    )
    trainer.train()
    assert set(trainer._logs["prompt"]) <= {"12", "15"}
    assert all(trainer._logs["advantages"])


def test_two_processes_train_and_log_as_one_does(llama, tmp_path):
    # Three prompts of four rows, so that a group spans the processes.
    jobs = [{"kind": kind, "model": llama, "stream": kind == "rloo", "use_cpu": True} for kind in ("grpo", "rloo")]
    two = [job | {"ddp_backend": "gloo", "per_device_train_batch_size": 6} for job in jobs]
    for job, first, second in zip(jobs, *run_elsewhere(run, two, tmp_path, processes=2), strict=True):
        alone = run(**job, per_device_train_batch_size=12)
        assert [a + b for a, b in zip(first["trained"], second["trained"], strict=True)] == alone["trained"]
        assert relative_error(first["gradients"], alone["gradients"]) < 1e-4
        for ours, theirs in zip(first["logs"], alone["logs"], strict=True):
            for log in (ours, theirs):
                log.pop("sharing/computed_fraction", None)  # each process has its own tree
            assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("config_class", [trl.GRPOConfig, trl.RLOOConfig])
def test_too_few_rounds_are_refused(config_class, tmp_path):
    with pytest.raises(ValueError, match="`dynamic_sampling_max_rounds` is 1.* from 2 up"):
        config_class(tmp_path, use_cpu=True, dynamic_sampling=True, dynamic_sampling_max_rounds=1)
