"""The sampling settings that a model was published with do not reach its rollouts."""

import json

import pytest
from transformers import GenerationConfig

from .by_hand import Rollouts
from .scripted_training import switched_off, train
from .tiny_models import EOS, save_tiny_model
from .vllm_stand_in import vllm_stand_in


pytest_plugins = ["tests.fixtures"]
PUBLISHED = {"min_p": 0.9, "no_repeat_ngram_size": 1, "suppress_tokens": [*range(3, 40)], "num_beams": 2}


def published(folder, **settings):
    model = save_tiny_model(folder)
    GenerationConfig(**{"do_sample": True, "eos_token_id": EOS} | settings).save_pretrained(model)
    return model


def rollouts_of(kind, model, **settings):
    rollouts = Rollouts()
    trainer, _ = train(kind, model, script=None, max_steps=1, trainer_kwargs={"reward_funcs": rollouts}, **settings)
    return trainer, [completion for _, completion, _ in rollouts.rows]


@pytest.mark.parametrize("loop", [{}, switched_off("grouped_generation")], ids=["default", "plain"])
def test_they_change_no_sample_are_named_and_are_saved_again(kind, loop, tmp_path, caplog):
    _, expected = rollouts_of(kind, published(tmp_path / "plain"), **loop)
    assert "generation config" not in caplog.text
    trainer, actual = rollouts_of(kind, published(tmp_path / "advised", **PUBLISHED, temperature=1.0), **loop)
    assert actual == expected

    (line,) = [line for line in caplog.messages if "generation config" in line]
    assert all(f"{name}=" in line for name in PUBLISHED) and "temperature=" not in line
    trainer.save_model(tmp_path / "saved")
    assert PUBLISHED.items() <= json.loads((tmp_path / "saved/generation_config.json").read_text()).items()


def test_the_runs_own_settings_and_the_models_end_tokens_hold(kind, tmp_path):
    ends = [*range(50, 64)]
    model = published(tmp_path, eos_token_id=ends, suppress_tokens=[*range(40, 50)])
    _, completions = rollouts_of(kind, model, generation_kwargs={"suppress_tokens": [*range(40)]})
    assert {token // 10 for ids in completions for token in ids[:-1]} == {4}
    assert all(ids[-1] in ends for ids in completions)


def test_a_vllm_server_is_left_no_penalty_to_fill_in(kind, tmp_path):
    model = published(tmp_path, presence_penalty=1.5)
    with vllm_stand_in(model, "server") as (engine, settings):
        rollouts_of(kind, model, generation_kwargs={"frequency_penalty": 0.25}, **settings)
    assert {(sent["presence_penalty"], sent["frequency_penalty"]) for _, sent in engine.requests} == {(0, 0.25)}
