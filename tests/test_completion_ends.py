"""A completion ends at a stop string or at the model's context, on every backend."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

import trl
from trl.generation import completion_ends

from .by_hand import Rollouts, policy_gradient
from .scripted_training import make_trainer, prompts, switched_off, train
from .tiny_models import DEVICE, EOS, PAD, as_text, relative_error, save_tiny_model, short_run
from .vllm_stand_in import vllm_stand_in


pytest_plugins = ["tests.fixtures"]
IN_PROCESS = {
    "default": {},
    "plain": switched_off("grouped_generation", "share_prompts"),
    "continuous batching": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"num_blocks": 32, "max_batch_tokens": 256},
    },
}
BACKENDS = [*IN_PROCESS, "colocate", "server"]
STOPS = ["5", "7 1"]  # in any word with a 5, and across two words


@contextmanager
def backend(name, model):
    if name in IN_PROCESS:
        yield IN_PROCESS[name]
    else:
        with vllm_stand_in(model, name) as (_, settings):
            yield settings


def has_stop(ids, stops=STOPS):
    return any(stop in as_text(token if token > 2 else "" for token in ids) for stop in stops)


def one_step(kind, model, rows=None, **settings):
    rollouts = Rollouts()
    extras = {"reward_funcs": rollouts, "train_dataset": rows or prompts()}
    settings |= {"script": None, "max_steps": 1, "beta": 0.0, "max_grad_norm": 0.0, "per_device_train_batch_size": 16}
    trainer, record = train(kind, model, trainer_kwargs=extras, **settings)
    (logs,) = [entry for entry in trainer.state.log_history if "loss" in entry]
    return rollouts.rows, record.gradients[0], logs


def assert_gradient_is_of(rows, gradient, kind, model):
    expected = policy_gradient(kind, AutoModelForCausalLM.from_pretrained(model).to(DEVICE), rows)
    assert relative_error(gradient, expected) < 1e-3


@pytest.mark.parametrize("name", ["stop_strings", "stop"])
@pytest.mark.parametrize("backend_name", BACKENDS)
def test_a_completion_ends_at_its_first_stop_string_and_counts_as_terminated(kind, name, backend_name, tmp_path):
    model = save_tiny_model(tmp_path)
    with backend(backend_name, model) as settings:
        rows, gradient, logs = one_step(
            kind, model, generation_kwargs={name: STOPS}, max_completion_length=5, **settings
        )
    completions = [ids for _, ids, _ in rows]
    assert not any(has_stop(ids[:-1]) for ids in completions)
    unfinished = [ids for ids in completions if not has_stop(ids) and ids[-1] != EOS]
    assert {len(ids) for ids in unfinished} == {5} and len(unfinished) < 13
    assert logs["completions/clipped_ratio"] == sum(ids[-1] != PAD for ids in unfinished) / 16
    assert_gradient_is_of(rows, gradient, kind, model)


def test_generation_stops_early_and_masking_spares_what_stopped(kind, tmp_path):
    settings = {"generation_kwargs": {"stop_strings": " "}, "mask_truncated_completions": True, "beta": 0.0}
    with patch.object(completion_ends, "_ACCELERATOR_TOKENS_BETWEEN_CHECKS", 1):
        _, record = train(kind, save_tiny_model(tmp_path), script=None, max_steps=1, **settings)
    # No prompt's own space counts, so the second token is the last, and only the first is fed back.
    assert record.input_shapes.count((8, 1)) == 1
    assert record.gradients[0].any()


@pytest.mark.parametrize("backend_name", ["default", "server"])
def test_evaluation_follows_trainings_stop_strings_unless_it_has_its_own(kind, backend_name, tmp_path):
    model = save_tiny_model(tmp_path)
    for own, stops in [(None, STOPS), ({"stop_strings": ["3"]}, ["3"])]:
        rollouts = Rollouts()
        with backend(backend_name, model) as settings:
            settings = settings | {"generation_kwargs": {"stop": STOPS}, "generation_kwargs_eval": own}
            trainer = make_trainer(kind, model, script=None, trainer_kwargs={"reward_funcs": rollouts}, **settings)
            logs = trainer.evaluate(prompts())
        completions = [ids for _, ids, _ in rollouts.rows]
        assert not any(has_stop(ids[:-1], stops) for ids in completions)
        assert any(has_stop(ids[:-1]) for ids in completions) == (own is not None)
        clipped = [not has_stop(ids, stops) and ids[-1] not in (EOS, PAD) for ids in completions]
        assert logs["eval_completions/clipped_ratio"] == sum(clipped) / 32


@pytest.mark.parametrize("config_class", [trl.GRPOConfig, trl.RLOOConfig])
@pytest.mark.parametrize("given", ["", ["a", ""], [13], 13])
def test_a_stop_string_that_is_empty_or_no_text_is_refused(config_class, given):
    with pytest.raises(ValueError, match="`generation_kwargs` has `stop_strings` .* not empty"):
        short_run(config_class, generation_kwargs={"stop_strings": given})


BOUND_BY_WIDTH = ["gpt_neo", "mpt", "bart"]
UNEVEN = Dataset.from_dict({"prompt": [as_text(range(3, 3 + length)) for length in (24, 31, 20, 4)]})


@pytest.mark.parametrize(
    ("model_type", "backend_name"),
    [
        ("gpt2", "default"),
        ("gpt2", "plain"),
        *((name, "default") for name in BOUND_BY_WIDTH),
        *(("llama", name) for name in BACKENDS),
    ],
)
def test_each_completion_ends_at_the_context_and_counts_as_clipped(kind, model_type, backend_name, tmp_path):
    model = save_tiny_model(tmp_path, model_type, max_position_embeddings=32, max_seq_len=32)
    with backend(backend_name, model) as settings:
        rows, gradient, logs = one_step(kind, model, UNEVEN, max_completion_length=16, **settings)
    unfinished = [(len(prompt), len(ids)) for prompt, ids, _ in rows if ids[-1] != EOS]
    assert set(unfinished) == {(24, 8), (31, 1), (20, 12), (4, 16)}
    assert logs["completions/clipped_ratio"] == sum(ids[-1] not in (EOS, PAD) for _, ids, _ in rows) / 16
    assert_gradient_is_of(rows, gradient, kind, model)


@pytest.mark.parametrize("model_type", ["bart", "rwkv"])
def test_a_model_that_would_count_padding_completes_each_prompt_as_it_does_alone(kind, model_type, tmp_path):
    folder = save_tiny_model(tmp_path, model_type)
    rows, _, _ = one_step(kind, folder, UNEVEN, max_completion_length=6, top_k=1)
    model = AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
    for prompt, completion, _ in rows:
        logits = model(torch.tensor([prompt + completion], device=DEVICE), use_cache=False).logits
        assert logits[0, len(prompt) - 1 : -1].argmax(1).tolist() == completion
