"""A reward that would corrupt the run stops it, and equal rewards teach nothing."""

import math
from decimal import Decimal

import numpy as np
import pytest
import torch

from .scripted_training import make_trainer, prompts, train, varied_reward


pytest_plugins = ["tests.fixtures"]


def returning(value, is_async=False):
    def grader(**kwargs):
        return value

    async def async_grader(**kwargs):
        return value

    return async_grader if is_async else grader


def with_fifth(value):
    return [1.0, 0.0, 2.0, 0.0, 1.0, value, 0.0, 3.0]


SAMPLE = rf"sample 5 of the batch \(prompt '{prompts()[1]['prompt']}', completion '"


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (with_fifth(-math.inf), f"returned -inf for {SAMPLE}"),
        (with_fifth(math.inf), f"returned inf for {SAMPLE}"),
        (with_fifth(-3e38), f"returned -3e\\+38 for {SAMPLE}"),
        (with_fifth("1.0"), f"returned '1.0' for {SAMPLE}"),
        (with_fifth([1.0]), rf"returned \[1.0\] for {SAMPLE}"),
        (0.5, "returned 0.5 for a batch of 8 completions"),
        (torch.tensor(0.5), r"returned tensor\(0.5000\) for a batch of 8"),
        (None, "returned None for a batch of 8"),
        ("10101010", "returned '10101010' for a batch of 8"),
        (dict(enumerate(with_fifth(1.0))), "returned {0: 1.0"),
        ([1.0] * 7, "returned 7 rewards, but 8 were expected"),
    ],
    ids=lambda value: repr(value)[-24:],
)
def test_a_bad_reward_stops_the_run_before_any_weight_changes(kind, llama, returned, message, is_async):
    extras = {"reward_funcs": [varied_reward, returning(returned, is_async)]}
    trainer = make_trainer(kind, llama, trainer_kwargs=extras, shuffle_dataset=False)
    before = {name: weight.clone() for name, weight in trainer.model.state_dict().items()}
    with pytest.raises((TypeError, ValueError), match=f"grader'`? {message}"):
        trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), before, atol=0, rtol=0)


def logged(kind, model, reward_funcs, **config):
    trainer, record = train(
        kind, model, trainer_kwargs={"reward_funcs": reward_funcs}, max_steps=1, beta=0.0, **config
    )
    return list(trainer._logs["advantages"]), trainer.state.log_history[0], record.gradients[0]


@pytest.mark.parametrize(
    "returned",
    [
        np.array([1, 0, 0, 1, 1, 1, 0, 1]),
        torch.tensor([1, 0, 0, 1, 1, 1, 0, 1]),
        (True, np.False_, Decimal(0), 1, np.float32(1), torch.tensor(1.0), 0.0, torch.tensor([1.0])),
    ],
    ids=["array", "tensor", "other numbers"],
)
def test_numbers_of_any_type_are_rewards(kind, llama, returned):
    assert logged(kind, llama, returning(returned))[1]["reward"] == 5 / 8


@pytest.mark.parametrize("missing", [None, math.nan])
def test_none_and_nan_leave_a_completion_out(kind, llama, missing):
    advantages, logs, _ = logged(kind, llama, returning(with_fifth(missing)))
    assert (logs["reward"], advantages[5]) == (1, 0)
    assert advantages[7] > 0


SETTINGS = [
    ("grpo", {}),
    ("grpo", {"scale_rewards": "batch"}),
    ("grpo", {"multi_objective_aggregation": "normalize_then_sum"}),
    ("rloo", {}),
    ("rloo", {"normalize_advantages": True}),
]
SEVEN = {"num_generations": 7, "per_device_train_batch_size": 14}


@pytest.mark.parametrize(("kind", "config"), SETTINGS, ids=str)
@pytest.mark.parametrize("reward", [0.1, 0.7, 1234.567])
def test_a_group_of_equal_rewards_has_exactly_no_advantage(kind, llama, config, reward):
    varied = [0.3, 0.9, 0.11, 0.0, 0.57, 1.3, 0.2]
    advantages, _, _ = logged(kind, llama, returning([reward] * 7 + varied), **SEVEN, **config)
    assert advantages[:7] == [0] * 7
    assert all(advantages[7:])

    _, logs, gradient = logged(kind, llama, returning([reward] * 13 + [None]), **SEVEN, **config)
    assert not gradient.any()
    assert logs["frac_reward_zero_std"] == 1
