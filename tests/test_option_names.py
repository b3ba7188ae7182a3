"""A misspelt option is refused in a line that offers the real one, before anything is loaded."""

import runpy
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

import trl
from trl.cli import main as trl_command


NAMES = ["grpo", "rloo", "reward"]
NO_DATASET = "Either `datasets` or `dataset_name` must be provided"  # the first thing that a script finds wrong


def through_the_command(name, *args):
    trl_command([name, *args])


def through_the_script(name, *args):
    script = str(Path(trl.__file__).parent / f"scripts/{name}.py")
    with patch.object(sys, "argv", [script, *args]):
        runpy.run_path(script, run_name="__main__")


both_ways = pytest.mark.parametrize("start", [through_the_command, through_the_script])


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "run.yaml").write_text(f"output_dir: {tmp_path}\nuse_cpu: true\n{text}")
        return "--config", str(tmp_path / "run.yaml")

    return write


@pytest.fixture
def refusal(capsys):
    @contextmanager
    def expect(*endings):
        with pytest.raises(SystemExit) as stop:
            yield
        assert stop.value.code == 2
        assert [line.partition(": error: ")[2] for line in capsys.readouterr().err.splitlines()] == list(endings)

    return expect


@both_ways
@pytest.mark.parametrize("name", NAMES)
def test_a_misspelt_key_is_refused(start, name, config, refusal):
    with refusal("`learning_rat` in the config file is not an option. Did you mean `learning_rate`?"):
        start(name, *config("learning_rat: 0.5"))


@both_ways
def test_every_slip_is_named_at_once(start, config, refusal):
    keys = "sede: 1\nMax-Steps: 3\nnproc_per_noed: 2\ndatasets: [{path: a, spilt: test}]"
    with refusal(
        "`spilt` under `datasets` is not an option. Did you mean `split`?",
        "`--lerning_rate=1` is not an option. Did you mean `--learning_rate`?",
        "`--xyzzy` is not an option. Remove it, or see `--help`.",
        "`sede` in the config file is not an option. Did you mean `seed`?",
        "`Max-Steps` in the config file is not an option. Did you mean `max_steps`?",
        "`nproc_per_noed` in the config file is not an option. Did you mean `nproc_per_node`?",
    ):
        start("grpo", "--lerning_rate=1", "--xyzzy", "-1", *config(keys))


def test_a_script_names_the_keys_that_it_does_not_use_and_goes_on(config, caplog):
    with pytest.raises(ValueError, match=NO_DATASET):
        through_the_script("grpo", *config("team: rl\nmax_prompt_length: 9\nnum_processes: 2\nenv: {}"))
    assert "does not use these keys of the config file: team, max_prompt_length, num_processes." in caplog.text


def test_the_command_still_refuses_a_key_that_nothing_takes(config, refusal):
    with refusal("`team` in the config file is not an option. Remove it, or see `--help`."):
        through_the_command("grpo", *config("team: rl"))


@pytest.mark.parametrize(
    ("launcher", "keys", "flags"),
    [
        ("torch.distributed.run.main", "nnodes: 1", ["--nproc_per_node", "2", "--stand"]),
        ("trl.cli.accelerate_launcher.launch_training_script", "num_processes: 2", ["--accelerate_config", "zero2"]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*launched with `accelerate launch`")
def test_the_launchers_options_reach_them(config, launcher, keys, flags):
    with patch(launcher) as launch:
        through_the_command("grpo", *config(keys), *flags, "--max-steps", "3", "--no_shuffle_dataset")
    launch.assert_called_once()
