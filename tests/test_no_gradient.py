"""A run to which the rewards give no gradient says why, and one that learns says nothing."""

import pytest
from transformers import TrainerCallback

from .scripted_training import make_trainer, prompts, varied_reward
from .tiny_models import EOS, save_tiny_model


pytest_plugins = ["tests.fixtures"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=1)


@pytest.fixture
def warnings_of(llama, tmp_path, caplog):
    def said():
        return [record.message for record in caplog.records if record.name == "trl.rewards.no_gradient"]

    def train(kind, rewards, steps, resume=None, ends=True, **config):
        """Each warning, under the last step that had begun by then."""
        caplog.clear()
        by_step = {}

        class Listener(TrainerCallback):
            def on_step_begin(self, args, state, control, **kwargs):
                by_step.update({message: by_step.get(message, state.global_step) for message in said()})

        make_trainer(
            kind,
            llama,
            script=lambda rng: [rng.randrange(3, 60), EOS if ends else 5],
            trainer_kwargs={"reward_funcs": rewards, "callbacks": [Listener()], "eval_dataset": prompts()},
            **{"max_steps": steps, "output_dir": str(tmp_path), "max_completion_length": 2} | config,
        ).train(resume)
        return [(by_step.get(message, "end"), message) for message in said()]

    return train


def constant(completions, **kwargs):
    return [0.5] * len(completions)


def nothing(completions, **kwargs):
    return [None] * len(completions)


def by_prompt(prompts, **kwargs):
    return [float(len(prompt)) for prompt in prompts]


def varied_in_steps(*steps):
    def reward(trainer_state, **kwargs):
        return (varied_reward if trainer_state.global_step + 1 in steps else constant)(**kwargs)

    return reward


def test_ten_steps_bring_one_warning_and_the_run_ends_by_saying_it_learned_nothing(kind, warnings_of):
    (first_step, first), (last_step, last) = warnings_of(kind, constant, steps=12)
    assert (first_step, last_step) == (10, "end")
    assert "constant always gave 0.5" in first and "partial credit" in first
    assert "learned nothing" in last and "learned nothing" not in first and "constant" not in last


@pytest.mark.parametrize(
    ("rewards", "config", "cause"),
    [
        (nothing, {}, "Every reward was `None`, from nothing"),
        (varied_reward, {"mask_truncated_completions": True, "ends": False}, "cut off, at `max_completion_length=2`"),
        ([by_prompt, nothing], {"beta": 0.1}, "by_prompt varied only between prompts; nothing always gave `None`"),
        ([varied_reward, constant], {"reward_weights": [0, 1]}, "varied_reward has a weight of 0"),
        ([varied_reward, varied_reward], {"reward_weights": [1, -1]}, "cancelled out"),
    ],
)
def test_a_short_run_gives_the_one_cause_at_its_end(kind, warnings_of, rewards, config, cause):
    ((step, message),) = warnings_of(kind, rewards, steps=2, **config)
    assert step == "end" and "learned nothing" in message and cause in message
    assert sum(words in message for words in ("Every reward", "cut off", "was constant", "cancelled")) == 1


def test_one_gradient_is_enough_for_silence_and_a_late_one_takes_back_the_verdict(warnings_of):
    assert warnings_of("grpo", varied_in_steps(10), steps=11) == []
    assert [step for step, _ in warnings_of("rloo", varied_in_steps(11), steps=11)] == [10]


def test_a_reward_that_only_some_completions_get_is_a_gradient(warnings_of):
    def bonus(completions, **kwargs):
        return [1.0 if row % 2 else None for row in range(len(completions))]

    assert warnings_of("grpo", [constant, bonus], steps=1) == []


def test_evaluation_counts_for_nothing(warnings_of):
    ((_, message),) = warnings_of("grpo", varied_in_steps(2), steps=1, eval_strategy="steps", eval_steps=1)
    assert "learned nothing" in message


@pytest.mark.parametrize(("reward", "count"), [(varied_in_steps(1), 0), (constant, 1)])
def test_a_resumed_run_remembers_whether_it_had_a_gradient(warnings_of, reward, count):
    warnings_of("grpo", reward, steps=1, save_strategy="steps", save_steps=1)
    assert len(warnings_of("grpo", reward, steps=2, resume=True)) == count
