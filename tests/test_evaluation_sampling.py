"""How many completions evaluation draws, how it draws them, and that training never notices, on every backend."""

import random
import threading
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from datasets import Dataset, DatasetDict
from transformers import AutoModelForCausalLM

from .processes import run_elsewhere
from .scripted_training import MAX_COMPLETION_LENGTH, make_trainer, prompts
from .tiny_models import DEVICE, EOS, tiny_tokenizer
from .vllm_stand_in import vllm_stand_in


pytest_plugins = ["tests.fixtures"]
vllm_modes = pytest.mark.parametrize("backend", ["server", "colocate"])
every_backend = pytest.mark.parametrize("backend", ["transformers", "continuous batching", "server", "colocate"])
EVAL_PROMPTS = prompts().select(range(5))
EVAL_PROMPT_IDS = tiny_tokenizer()(list(EVAL_PROMPTS["prompt"]))["input_ids"]
TOLERANCE = 0 if DEVICE == "cpu" else 1e-5  # GPU kernels do not sum in a fixed order


class Witness:
    """A reward function that keeps what it saw. It draws from every generator, as users' functions may."""

    __name__ = "witness"

    def __init__(self):
        self.rows = []

    def __call__(self, prompts, completion_ids, **kwargs):
        self.rows += zip(prompts, map(tuple, completion_ids), strict=True)
        return [sum(ids) % 11 + random.random() + np.random.rand() + torch.rand(()).item() for ids in completion_ids]

    def take(self):
        rows, self.rows = self.rows, []
        return rows


@contextmanager
def running_on(backend, kind, model, eval_dataset=EVAL_PROMPTS, returns_candidates=False, **config):
    """Yields the trainer, its reward function and the vLLM engine, if any."""
    witness = Witness()
    config |= {"script": None, "trainer_kwargs": {"reward_funcs": witness, "eval_dataset": eval_dataset}}
    if backend == "continuous batching":
        cache = {"num_blocks": 32, "max_batch_tokens": 256}
        config |= {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": cache}
    if backend in ("server", "colocate"):
        with vllm_stand_in(model, backend, returns_candidates) as (engine, settings):
            yield make_trainer(kind, model, **config | settings), witness, engine
    else:
        yield make_trainer(kind, model, **config), witness, None


def results(metrics):
    return {key: value for key, value in metrics.items() if not key.endswith(("time", "per_second"))}


@torch.no_grad()
def greedy_completion(model, ids, length=MAX_COMPLETION_LENGTH):
    completion = []
    while len(completion) < length and EOS not in completion:
        completion.append(int(model(torch.tensor([ids + completion], device=model.device)).logits[0, -1].argmax()))
    return tuple(completion)


@pytest.mark.parametrize("backend", ["transformers", "server", "colocate"])
@pytest.mark.parametrize(("setting", "generations"), [(None, 4), (1, 1), (2, 2), (8, 8)])
def test_each_prompt_gets_its_number_of_completions_and_training_keeps_its_own(
    kind, llama, backend, setting, generations
):
    # With a batch of 8, the last one is uneven for 1, 2 and 4 generations.
    config = {"num_generations_eval": setting, "max_steps": 1, "max_completion_length": 3}
    with running_on(backend, kind, llama, **config) as (trainer, witness, engine):
        trainer.evaluate()
        assert [prompt for prompt, _ in witness.take()] == np.repeat(EVAL_PROMPTS["prompt"], generations).tolist()
        if engine:
            # A server is asked for `n` of each prompt, and a colocated engine for one of each copy.
            n, copies = (generations, 1) if backend == "server" else (1, generations)
            assert {params["n"] for _, params in engine.requests} == {n}
            assert sorted(prompt for prompt, _ in engine.requests) == sorted(EVAL_PROMPT_IDS * copies)
            engine.requests.clear()

        trainer.train()
        assert list(Counter(prompt for prompt, _ in witness.take()).values()) == [4, 4]
        if engine:
            assert [params["n"] for _, params in engine.requests] == ([4] * 2 if backend == "server" else [1] * 8)


@pytest.mark.parametrize("passed_to", ["constructor", "evaluate"])
def test_each_dataset_of_a_dict_gives_the_results_that_it_gives_alone(kind, llama, passed_to):
    sets = DatasetDict(first=prompts().select(range(3)), second=prompts().select(range(3, 8)))
    config = {"eval_dataset": sets if passed_to == "constructor" else None, "num_generations_eval": 2}
    with running_on("transformers", kind, llama, **config) as (trainer, witness, _):
        together = trainer.evaluate(sets if passed_to == "evaluate" else None)
        assert Counter(prompt for prompt, _ in witness.take()) == dict.fromkeys(prompts()["prompt"], 2)
        for name, dataset in sets.items():
            alone = results(trainer.evaluate(dataset, metric_key_prefix=f"eval_{name}"))
            assert f"eval_{name}_reward" in alone
            assert alone.items() <= together.items()


@every_backend
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature_eval": 0},
        {"top_k_eval": 1},
        {"generation_kwargs_eval": {"temperature": 0}, "temperature_eval": 2},
    ],
    ids=["temperature", "top_k", "kwargs win"],
)
def test_greedy_evaluation_takes_the_likeliest_tokens_up_to_its_own_length(kind, llama, backend, settings):
    model = AutoModelForCausalLM.from_pretrained(llama)
    expected = [greedy_completion(model, ids, 5) for ids in EVAL_PROMPT_IDS for _ in range(2)]
    config = {"num_generations_eval": 2, "max_completion_length_eval": 5, "generation_kwargs": {"temperature": 0.9}}
    with running_on(backend, kind, llama, max_steps=1, **config, **settings) as (trainer, witness, _):
        trainer.evaluate()
        assert [ids for _, ids in witness.take()] == expected
        trainer.train()
        completions = [ids for _, ids in witness.take()]
        assert len(set(completions)) > 4
        assert max(map(len, completions)) == MAX_COMPLETION_LENGTH


@pytest.mark.parametrize("backend", ["transformers", "continuous batching"])
@pytest.mark.parametrize("settings", [{"top_p_eval": 1e-6}, {"temperature_eval": 1e-5}, {"top_k": 1}], ids=str)
def test_a_narrow_distribution_in_evaluation_or_inherited_from_training_is_followed(kind, llama, backend, settings):
    model = AutoModelForCausalLM.from_pretrained(llama)
    with running_on(backend, kind, llama, num_generations_eval=1, **settings) as (trainer, witness, _):
        trainer.evaluate()
        assert [ids for _, ids in witness.take()] == [greedy_completion(model, ids) for ids in EVAL_PROMPT_IDS]


@vllm_modes
def test_vllm_gets_evaluations_settings_on_top_of_trainings(kind, llama, backend):
    training = {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "max_tokens": 3, "presence_penalty": 0.5, "min_p": 0.0}
    config = {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "max_completion_length": 3, "max_steps": 1}
    config |= {"generation_kwargs": {"presence_penalty": 0.5}}
    config |= {"top_p_eval": 0.7, "max_completion_length_eval": 2, "generation_kwargs_eval": {"min_p": 0.1}}
    with running_on(backend, kind, llama, **config) as (trainer, _, engine):
        for run, expected in [
            (trainer.evaluate, training | {"top_p": 0.7, "max_tokens": 2, "min_p": 0.1}),
            (trainer.train, training | {"seed": None}),
        ]:
            engine.requests.clear()
            run()
            assert engine.requests
            assert all({key: params.get(key) for key in expected} == expected for _, params in engine.requests)


def test_greedy_evaluation_works_on_an_engine_that_returns_candidate_sets(llama):
    model = AutoModelForCausalLM.from_pretrained(llama)
    config = {"top_k": 20, "temperature_eval": 0, "num_generations_eval": 1, "returns_candidates": True}
    with running_on("colocate", "grpo", llama, **config) as (trainer, witness, _):
        assert trainer.vllm_generation.return_sampling_mask
        trainer.evaluate()
        assert [ids for _, ids in witness.take()] == [greedy_completion(model, ids) for ids in EVAL_PROMPT_IDS]


@vllm_modes
def test_evaluations_own_temperature_is_not_taken_for_a_mismatch_with_vllm(llama, backend):
    with running_on(backend, "grpo", llama, temperature_eval=0.3) as (trainer, _, _):
        metrics = trainer.evaluate()
    assert metrics["eval_sampling/importance_sampling_ratio/min"] == 1
    assert "eval_sampling/sampling_logp_difference/max" not in metrics


def test_a_rollout_func_reads_evaluations_settings_from_the_trainer(llama):
    seen = []

    def rollout_func(prompts, trainer):
        seen.append((trainer.temperature, trainer.max_completion_length, trainer.generation_config.max_new_tokens))
        return {"prompt_ids": [[5]] * len(prompts), "completion_ids": [[6, EOS]] * len(prompts), "logprobs": None}

    extras = {"rollout_func": rollout_func, "eval_dataset": EVAL_PROMPTS.select([0])}
    config = {"temperature_eval": 0.5, "max_completion_length_eval": 3, "eval_strategy": "steps"}
    make_trainer("grpo", llama, trainer_kwargs=extras, **config).train()
    assert seen == [(1.0, MAX_COMPLETION_LENGTH, MAX_COMPLETION_LENGTH), (0.5, 3, 3)] * 2


@every_backend
def test_two_evaluations_give_the_same_numbers_from_independent_draws(kind, llama, backend):
    twice_the_same_prompt = EVAL_PROMPTS.select([0, 0, 0, 0])
    with running_on(backend, kind, llama, twice_the_same_prompt, temperature=5.0) as (trainer, witness, _):
        first, completions = trainer.evaluate(), [ids for _, ids in witness.take() if len(ids) > 3]
        assert results(trainer.evaluate()) == results(first)
        assert len(set(completions)) == len(completions) > 12


@pytest.mark.parametrize("stream", [False, True], ids=["persistent workers", "stream"])
def test_evaluation_repeats_with_any_loader_and_changes_with_the_seed(kind, llama, stream):
    config = {"eval_dataset": EVAL_PROMPTS.to_iterable_dataset()}
    if not stream:
        config = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    rewards = []
    for seed in (1, 2):
        with running_on("transformers", kind, llama, seed=seed, **config) as (trainer, _, _):
            rewards.append(trainer.evaluate()["eval_reward"])
            assert trainer.evaluate()["eval_reward"] == rewards[-1]
    assert rewards[0] != rewards[1]


def weights_after_training(backend, kind, model, **config):
    config |= {"max_steps": 3, "max_completion_length": 6, "num_generations_eval": 2, "temperature_eval": 0.7}
    with running_on(backend, kind, model, **config) as (trainer, _, _):
        trainer.train()
    evaluations = [entry for entry in trainer.state.log_history if "eval_reward" in entry]
    assert len(evaluations) == (4 if "eval_strategy" in config else 0)
    return trainer.model.state_dict()


EVALUATING = {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True}


@every_backend
@pytest.mark.parametrize("num_iterations", [1, 2])
def test_training_gives_the_same_weights_with_evaluation_on_or_off(kind, llama, backend, num_iterations):
    on, off = (
        weights_after_training(backend, kind, llama, num_iterations=num_iterations, **c) for c in (EVALUATING, {})
    )
    torch.testing.assert_close(on, off, atol=TOLERANCE, rtol=0)


def on_this_process(kind, model):
    config = {"use_cpu": True, "ddp_backend": "gloo", "per_device_eval_batch_size": 3}
    weights = [weights_after_training("transformers", kind, model, **config, **c) for c in (EVALUATING, {})]
    config |= {"num_generations_eval": 2, "temperature": 5.0}
    with running_on("transformers", kind, model, EVAL_PROMPTS.select([0, 0, 0]), **config) as (trainer, witness, _):
        evaluations = [results(trainer.evaluate()), results(trainer.evaluate())]
    return weights, evaluations, witness.take()


def test_on_two_processes_evaluation_is_repeatable_and_harmless_and_each_draws_its_own(llama, tmp_path):
    jobs = [{"kind": kind, "model": llama} for kind in ("grpo", "rloo")]
    for first, second in zip(*run_elsewhere(on_this_process, jobs, tmp_path, processes=2), strict=True):
        torch.testing.assert_close(*first[0], atol=0, rtol=0)
        assert first[1][0] == first[1][1] == second[1][0]
        assert not set(first[2]) & set(second[2])


@vllm_modes
def test_vllm_evaluates_the_best_checkpoint_once_it_is_loaded(kind, llama, backend, tmp_path):
    config = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "output_dir": str(tmp_path)}
    # The first checkpoint has seen the fewest tokens.
    config |= {"load_best_model_at_end": True, "metric_for_best_model": "num_tokens", "greater_is_better": False}
    with running_on(backend, kind, llama, max_completion_length=4, **config) as (trainer, _, engine):
        trainer.train()
        trainer.evaluate()
    best = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-1")
    torch.testing.assert_close(engine.model.state_dict(), best.state_dict(), atol=0, rtol=0)


def test_evaluation_scores_a_batch_once_with_the_policy_and_once_with_the_reference(kind, llama):
    extras = {"eval_dataset": EVAL_PROMPTS.select([0, 1])}
    trainer = make_trainer(kind, llama, trainer_kwargs=extras, num_iterations=2, beta=0.1)
    passes = Counter()
    for name, model in {"policy": trainer.model, "reference": trainer.ref_model}.items():
        model.get_input_embeddings().register_forward_pre_hook(lambda *_, name=name: passes.update([name]))
    assert {"eval_loss", "eval_entropy", "eval_kl"} <= trainer.evaluate().keys()
    assert passes == {"policy": 1, "reference": 1}


def test_a_server_gets_all_prompts_of_a_batch_at_once(llama):
    count = 100
    dataset, all_there = Dataset.from_dict({"prompt": ["5 6"] * count}), threading.Barrier(count, timeout=30)
    config = {"num_generations_eval": 1, "per_device_eval_batch_size": count, "max_completion_length": 1}
    with running_on("server", "grpo", llama, dataset, **config) as (trainer, witness, engine):
        complete = engine.complete
        engine.complete = lambda *request: (all_there.wait(), complete(*request))[1]
        trainer.evaluate()
    assert len(witness.take()) == count
