"""A reward model that serves as a reward function reads a group's prompt once, and gives the same rewards."""

import logging
import random

import pytest
import torch

from .reward_training import tiny_reward_model
from .scripted_training import Record, make_trainer
from .tiny_models import as_text, random_words, tiny_tokenizer


pytest_plugins = ["tests.fixtures"]
RNG = random.Random(0)
PROMPTS = [prompt for prompt in (random_words(RNG, 20), random_words(RNG, 3)) for _ in range(4)]
COMPLETIONS = [random_words(RNG, length) for length in (5, 0, 9, 2, 1, 7, 7, 3)]
ROWS = [prompt + completion for prompt, completion in zip(PROMPTS, COMPLETIONS, strict=True)]


def rewards_and_input_shapes(kind, llama, judge, **config):
    extras = {"reward_funcs": judge, "reward_processing_classes": tiny_tokenizer()}
    trainer, record = make_trainer(kind, llama, trainer_kwargs=extras, **config), Record()
    with judge.get_input_embeddings().register_forward_pre_hook(record.on_forward):
        prompts, completions = [f"{as_text(ids)} " for ids in PROMPTS], list(map(as_text, COMPLETIONS))
        rewards = trainer._calculate_rewards([{"prompt": p} for p in prompts], prompts, completions, COMPLETIONS)
    return rewards[:, 0], record.input_shapes


def one_by_one(judge):
    return torch.stack([judge(torch.tensor([ids], device=judge.device)).logits[0, 0] for ids in ROWS])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_labels": 3},
        {"model_type": "gpt2", "resid_pdrop": 0.5},
        {"model_type": "mistral", "sliding_window": 4},
    ],
    ids=["llama", "several labels", "dropout that is off", "sliding window"],
)
def test_each_prefix_is_read_once_for_the_rewards_of_rows_scored_alone(kind, llama, settings):
    judge = tiny_reward_model(**settings).eval()
    rewards, shapes = rewards_and_input_shapes(kind, llama, judge)
    assert shapes == [(1, len({tuple(ids[: end + 1]) for ids in ROWS for end in range(len(ids))}))]
    torch.testing.assert_close(rewards, one_by_one(judge), atol=1e-4, rtol=0)


def test_an_encoder_reads_whole_rows_and_the_log_says_why(kind, llama, caplog):
    judge = tiny_reward_model("bert").eval()
    with caplog.at_level(logging.WARNING):
        rewards, shapes = rewards_and_input_shapes(kind, llama, judge)
    assert shapes == [(8, 29)] and "off for the reward model" in caplog.text and "`bert`" in caplog.text
    torch.testing.assert_close(rewards, one_by_one(judge), atol=1e-4, rtol=0)


def test_the_switch_turns_it_off(kind, llama):
    judge = tiny_reward_model()
    rewards_and_input_shapes(kind, llama, judge)  # another trainer shares with the same model
    assert rewards_and_input_shapes(kind, llama, judge, share_prompts=False)[1] == [(8, 29)]
