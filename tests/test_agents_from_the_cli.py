"""`trl grpo` takes tools, environments and a chat template."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import trl

from . import agent
from .commands import run_script


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return agent.save_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture
def train(model, tmp_path, monkeypatch):
    monkeypatch.setattr(trl.GRPOTrainer, "_generate_single_turn", agent.calls_the_tool_it_is_shown)
    data = tmp_path / "prompts.jsonl"
    data.write_text(json.dumps({"prompt": agent.PROMPT, "environment": "counting"}))
    options = {"model_name_or_path": model, "dataset_name": str(data), "output_dir": str(tmp_path / "out")}
    options |= {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 400}

    def train(*flags, **settings):
        agent.RESULTS.clear()
        run_script("grpo", *flags, **options | {"chat_template_path": agent.TEMPLATE} | settings)
        return agent.RESULTS

    return train


def test_a_tool_is_shown_and_called_and_the_template_is_saved_with_the_model(train, tmp_path):
    assert train("--tools", "tests.agent.double", "--reward_funcs", "tests.agent.tool_result") == [42, 42]
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == Path(agent.TEMPLATE).read_text()


@pytest.mark.parametrize(
    "settings",
    [
        {"environment_factory": "tests.agent.Counter", "dataset_name": None},
        {"environment_factory": "tests.agent.ENVIRONMENTS"},
        {"environment_factory": {"counting": "tests.agent.Counter"}},
    ],
    ids=["without a dataset", "a dict by path", "a dict of paths"],
)
def test_each_rollout_gets_an_environment_of_its_own(train, settings):
    assert train(**settings) == [121, 121]


def test_a_tokenizer_lends_its_template_unless_that_needs_new_special_tokens(train, model, tmp_path):
    lender = AutoTokenizer.from_pretrained(model)
    lender.chat_template = Path(agent.TEMPLATE).read_text()
    lender.save_pretrained(tmp_path / "lender")
    settings = {"environment_factory": "tests.agent.Counter", "chat_template_path": str(tmp_path / "lender")}
    assert train(**settings) == [121, 121]

    lender.add_tokens(["<|im_start|>", "<unused>"], special_tokens=True)
    lender.save_pretrained(tmp_path / "lender")
    with pytest.raises(ValueError, match=r"special tokens \['<\|im_start\|>'\], which the model lacks"):
        train(**settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": "double"}, "`tools` has 'double'. Use an import path"),
        ({"tools": ["tests/agent.py"]}, "Use an import path"),
        ({"tools": ["tests.agnet.double"]}, "there is no module 'tests.agnet'"),
        ({"tools": ["tests.agent.duble"]}, "tests.agent has no 'duble'. It has .*'double'"),
        ({"environment_factory": "tests.agent.TEMPLATE"}, "`environment_factory` has .* which is a str"),
        ({"chat_template_path": "absent.jinja"}, "absent.jinja, but there is no such file"),
    ],
)
def test_a_wrong_path_is_named(train, settings, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        train(**settings)
