"""Whatever a completion contains, the console and the logged table show it as text."""

import random

import pyarrow.parquet as pq
import pytest
from datasets import Dataset

from trl.trainer.utils import print_prompt_completions_sample

from .scripted_training import make_trainer, varied_reward
from .tiny_models import save_tiny_model


MARKUP = "[/bold] [link=x]a[/link] :smile: <b>b</b> =1+1"
ESCAPES = "\x1b[2J\x1b]0;title\x9b31m"


@pytest.fixture(autouse=True)
def wide_console(monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")


@pytest.mark.parametrize("as_chat", [False, True], ids=["text", "chat"])
def test_markup_is_shown_and_escape_sequences_do_nothing(capsys, as_chat):
    text = MARKUP + ESCAPES
    entry = [{"role": "assistant", "content": text}] if as_chat else text
    print_prompt_completions_sample([entry], [entry], {"[/a]": [1.0]}, [0.0], 1, extra={"[red]b": [text]})
    shown = capsys.readouterr().out
    assert shown.count(MARKUP + "␛[2J␛]0;title�31m") == 3
    assert "[/a]" in shown and "[red]b" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize(
    ("arguments", "shown"), [('{"a": 1', 'f({"a": 1)'), ("[1]", "f([1])"), ('{"a": 1}', "f(a=1)")]
)
def test_a_tool_call_is_shown_whatever_its_arguments(capsys, arguments, shown):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    print_prompt_completions_sample(["p"], [[call]], {}, None, 1)
    assert shown in capsys.readouterr().out


def test_choosing_what_to_print_leaves_the_global_generator_alone():
    before = random.getstate()
    print_prompt_completions_sample(["a", "b", "c"], ["d", "e", "f"], {}, None, 1, num_samples=1)
    assert random.getstate() == before


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_a_run_logs_such_text_unchanged(kind, tmp_path, capsys):
    def reward(completion_ids, log_extra, **kwargs):
        log_extra("[/note]", [MARKUP + ESCAPES] * len(completion_ids))
        return varied_reward(completion_ids)

    extras = {"reward_funcs": reward, "train_dataset": Dataset.from_dict({"prompt": [MARKUP + ESCAPES] * 2})}
    config = {"log_completions": True, "max_steps": 1, "output_dir": str(tmp_path)}
    make_trainer(kind, save_tiny_model(tmp_path / "model"), trainer_kwargs=extras, **config).train()
    shown = capsys.readouterr().out
    assert MARKUP in shown and "\x1b" not in shown
    if kind == "grpo":  # without other changes, RLOO writes no file
        table = pq.read_table(tmp_path / "completions/completions_00001.parquet").to_pydict()
        assert table["prompt"] == table["[/note]"] == [MARKUP + ESCAPES] * 8
