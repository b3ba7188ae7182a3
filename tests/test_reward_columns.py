"""A reward function that needs a missing column is refused before anything is generated."""

from functools import partial, wraps

import pytest

import trl

from .scripted_training import make_trainer, prompts
from .tiny_models import EOS, save_tiny_model


pytest_plugins = ["tests.fixtures"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=1)


def graded(completions, solution, **kwargs):
    return [float(each) for each in solution]


def with_column(name):
    return prompts().add_column(name, [3] * len(prompts()))


def no_generation(rng):
    raise AssertionError("generated")


@pytest.mark.parametrize("lacking", ["train", "eval", "stream"])
def test_the_function_its_column_and_those_that_exist_are_named(kind, llama, lacking):
    data = {"train_dataset": with_column("solution"), "eval_dataset": with_column("solution")}
    name, dataset = "eval" if lacking == "eval" else "train", with_column("answer")
    data[f"{name}_dataset"] = dataset.to_iterable_dataset() if lacking == "stream" else dataset
    extras = data | {"reward_funcs": graded}
    with pytest.raises(ValueError, match=rf"'graded' needs a column 'solution'.* {name} .*\['prompt', 'answer'\]"):
        make_trainer(kind, llama, script=no_generation, trainer_kwargs=extras, eval_strategy="steps").train()


def test_an_argument_in_the_singular_is_told_its_name(llama):
    extras = {"reward_funcs": lambda prompt, **kwargs: []}
    with pytest.raises(ValueError, match="needs 'prompt', but it is given a whole batch, as 'prompts'"):
        make_trainer("grpo", llama, script=no_generation, trainer_kwargs=extras).train()


@wraps(graded)
def decorated(**kwargs):
    return graded(solution=[3] * 8, **kwargs)


class AddsTheColumn(trl.GRPOTrainer):
    def _calculate_rewards(self, inputs, *args):
        return super()._calculate_rewards([row | {"solution": 3} for row in inputs], *args)


def rollout(prompts, trainer):
    return {"prompt_ids": [[5]] * 8, "completion_ids": [[6, EOS]] * 8, "logprobs": None, "solution": [3] * 8}


@pytest.mark.parametrize(
    ("extras", "trainer_class"),
    [
        ({"reward_funcs": partial(graded, solution=[3] * 8)}, None),
        ({"reward_funcs": decorated}, None),
        ({"reward_funcs": graded, "rollout_func": rollout}, None),
        ({"reward_funcs": graded}, AddsTheColumn),
    ],
    ids=["partial", "decorator", "rollout_func", "subclass"],
)
def test_an_argument_that_comes_from_elsewhere_is_not_missed(llama, extras, trainer_class):
    trainer = make_trainer("grpo", llama, trainer_class=trainer_class, trainer_kwargs=extras, max_steps=1)
    trainer.train()
    assert trainer.state.log_history[0]["reward"] == 3
