"""`trl eval`: what it measures, writes, says and refuses."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from datasets import Dataset
from peft import LoraConfig

import trl

from . import agent
from .commands import SMALL, run_script
from .reward_training import tiny_reward_model
from .scripted_training import make_trainer, varied_reward
from .tiny_models import tiny_tokenizer
from .vllm_stand_in import vllm_stand_in


pytest_plugins = ["tests.fixtures"]
ROWS = [{"prompt": f"{10 + row} {20 + row}", "level": row % 3} for row in range(7)]
SAMPLING = {"num_generations": 4, "max_completion_length": 6, "pass_at_k": [2], "pass_threshold": 5}
REWARDS = ["tests.scripted_training.varied_reward", "tests.test_eval_command.by_level"]


def by_level(level, **kwargs):
    """Never passes at level 0, always at level 1, and does not apply at level 2."""
    bonus = float(os.environ.get("BONUS", 0))
    return [[0.0, 9.0, None][each] for each in level] if not bonus else [bonus + 9 * each for each in level]


def write_rows(file, rows):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def of_rewards(metrics):
    return {key: value for key, value in metrics.items() if "reward" in key and not key.endswith("_solved")}


@pytest.fixture(scope="module")
def options(llama, tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    write_rows(data / "train.jsonl", [{"prompt": "5 6", "level": 0}] * 2)
    write_rows(data / "test.jsonl", ROWS)
    return {"model_name_or_path": llama, "dataset_name": str(data), "reward_funcs": REWARDS} | SAMPLING


@pytest.fixture
def evaluate(options, tmp_path):
    def evaluate(name="out", *flags, **settings):
        run_script("eval", *flags, **options | {"output_dir": str(tmp_path / name)} | settings)
        return json.loads((tmp_path / name / "eval_results.json").read_text())

    return evaluate


@pytest.mark.parametrize("setup", ["checkpoint", "adapter", "reward model in bf16"])
def test_it_gives_the_rewards_that_evaluation_in_training_gave(evaluate, llama, tmp_path, setup):
    extras = {"eval_dataset": Dataset.from_list(ROWS), "reward_funcs": [varied_reward]}
    shared, own = {"temperature_eval": 0.8, "seed": 3, "beta": 0.1}, {"reward_funcs": REWARDS[:1]}
    if setup == "adapter":
        extras["peft_config"], own["use_peft"] = LoraConfig(init_lora_weights=False), True
    if setup == "reward model in bf16":
        for part in (tiny_reward_model(), tiny_tokenizer()):
            part.save_pretrained(tmp_path / "judge")
        extras["reward_funcs"].insert(0, str(tmp_path / "judge"))
        shared |= {"bf16": True, "num_generations_eval": 8, "max_completion_length_eval": 24}
        own["reward_model_name_or_path"] = str(tmp_path / "judge")
    schedule = {"max_steps": 1, "eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "use_cpu": True}
    run = str(tmp_path / "run")
    trainer = make_trainer(
        "grpo", llama, script=None, trainer_kwargs=extras, output_dir=run, **schedule | SAMPLING | shared
    )
    trainer.train()
    (logged,) = (entry for entry in trainer.state.log_history if "eval_reward" in entry)
    assert of_rewards(evaluate(model_name_or_path=f"{run}/checkpoint-1", **shared | own)) == of_rewards(logged)


def test_options_for_training_are_ignored_and_nothing_is_built_or_scored_for_it(evaluate, monkeypatch):
    plain = evaluate("plain")
    for method in ("_get_per_token_logps_and_entropies", "create_optimizer", "init_hf_repo"):
        monkeypatch.setattr(trl.GRPOTrainer, method, None)
    monkeypatch.setattr("trl.trainer.grpo_trainer.create_model_from_path", None)  # of the reference
    training = {"beta": 0.1, "sync_ref_model": True, "generation_batch_size": 7, "deepspeed": "absent.json"}
    training |= {"push_to_hub": True, "report_to": "wandb", "load_best_model_at_end": True, "eval_strategy": "epoch"}
    training |= {"resume_from_checkpoint": "absent", "dataloader_drop_last": True, "use_peft": True, "fsdp": True}
    metrics = evaluate(**training)
    assert of_rewards(metrics) == of_rewards(plain) and "eval_loss" not in metrics


@pytest.mark.parametrize(("generations", "stream"), [(4, False), (1, True), (3, False)])
def test_the_files_and_the_table_agree_with_the_completions(evaluate, tmp_path, capsys, generations, stream):
    flags = ["--num_generations", generations, "--pass_at_k", 1, "--dataset_streaming", stream]
    metrics = evaluate("out", *flags, reward_weights=[1, 2], disable_tqdm=False)
    shown = capsys.readouterr()
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "eval_results.json",
        "_eval_results.parquet",
        "_eval_record.json",
    }
    rows = pd.read_parquet(tmp_path / "out/_eval_results.parquet")
    assert rows[["prompt", "level"]].to_dict("records") == [row for row in ROWS for _ in range(generations)]
    assert rows.prompt_index.tolist() == [row for row in range(7) for _ in range(generations)]
    assert rows.total_reward.tolist() == (rows.varied_reward + 2 * rows.by_level.fillna(0)).tolist()
    assert rows.completion.str.fullmatch(r"(\d+|<image>| )*").all() and rows.completion.nunique() > 1

    means = rows.groupby("prompt_index").varied_reward.mean()
    assert metrics["eval_rewards/varied_reward/mean"] == pytest.approx(means.mean())
    assert metrics["eval_rewards/varied_reward/mean_stderr"] == pytest.approx(means.sem())
    assert f"varied_reward mean {means.mean():.3f} {means.sem():.3f}" in " ".join(shown.out.split())
    assert [metrics[f"eval_rewards/by_level/{word}_solved"] for word in ("never", "always")] == [3, 2]
    passes = (rows.varied_reward >= 5).groupby(rows.prompt_index)
    assert f"{(~passes.any()).sum()} of 7 prompts were never solved and {passes.all().sum()} always" in shown.out
    assert "3 of 5 prompts were never solved and 2 always" in shown.out and "7/7" in shown.err


def test_a_used_folder_keeps_every_file_as_it_was(evaluate, options, tmp_path, capsys):
    out = tmp_path / "out"
    run_script("grpo", **options, output_dir=str(out), max_steps=1, eval_strategy="steps", log_completions=True)
    of_training = files_in(out)
    first = evaluate()
    before = files_in(out)
    assert of_training.items() < before.items()
    assert evaluate(seed=1) == first
    assert before.items() < files_in(out).items() and f"to {out / '_eval_2'}, because" in capsys.readouterr().out
    assert json.loads((out / "_eval_2/eval_results.json").read_text())["eval_reward"] != first["eval_reward"]


def test_comparing_pairs_the_prompts_and_says_what_is_beyond_noise(evaluate, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BONUS", "1")
    evaluate("before")
    monkeypatch.setenv("BONUS", "3")
    shuffled = write_rows(tmp_path / "shuffled.jsonl", ROWS[3:] + ROWS[:3])
    metrics = evaluate("after", "--compare_to", tmp_path / "before", dataset_name=shuffled, temperature_eval=0.9)

    before, after = (pd.read_parquet(tmp_path / name / "_eval_results.parquet") for name in ("before", "after"))
    for key, column in {"reward": "total_reward", "rewards/varied_reward/mean": "varied_reward"}.items():
        differences = after.groupby("prompt")[column].mean() - before.groupby("prompt")[column].mean()
        assert metrics[f"eval_{key}_change"] == pytest.approx(statistics.mean(differences))
        assert metrics[f"eval_{key}_change_stderr"] == pytest.approx(statistics.stdev(differences) / 7**0.5)
    assert "eval_rewards/varied_reward/pass@2_change_stderr" in metrics
    shown = capsys.readouterr().out
    assert "by_level mean rose beyond noise, by 2.000 to 2.000" in shown
    assert "Within noise" in shown and "varied_reward mean" in shown.partition("Within noise")[2]
    assert "may not be the model's: `temperature` was 1.0 and is 0.9." in shown


def test_what_cannot_be_compared_or_evaluated_is_refused_before_generation(evaluate, tmp_path, monkeypatch):
    evaluate("before", reward_funcs=REWARDS[:1])
    monkeypatch.setattr(trl.GRPOTrainer, "_generate_single_turn", None)
    before, other = str(tmp_path / "before"), [{"prompt": "3"}, *ROWS[1:]]
    bare = write_rows(tmp_path / "train-only/train.jsonl", [{"prompt": "3"}])
    for settings, message in [
        ({"compare_to": before, "dataset_name": write_rows(tmp_path / "a.jsonl", other)}, "other prompts.* 6 are in"),
        ({"compare_to": before, "reward_funcs": REWARDS[1:]}, r"has the rewards \['varied_reward'\]"),
        ({"compare_to": str(tmp_path)}, "holds no result of `trl eval`"),
        ({"dataset_name": str(Path(bare).parent)}, r"no 'test' split. Set `dataset_test_split` to one of \['train'\]"),
        ({"dataset_name": None}, "no prompts to evaluate on"),
        ({"model_name_or_path": None}, "Name the model"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            evaluate(**settings)
    assert not list((tmp_path / "out").iterdir())


def test_a_mixture_is_evaluated_on_the_rows_that_training_held_out(evaluate, options, tmp_path):
    mixture = {"dataset_name": None, "datasets": [{"path": options["dataset_name"], "split": "test"}]}
    mixture["test_split_size"] = 0.4
    evaluate(**mixture)
    training = {"output_dir": str(tmp_path / "run"), "max_steps": 1, "eval_strategy": "steps", "log_completions": True}
    run_script("grpo", **options | mixture | training)
    (logged,) = (tmp_path / "run/_eval_completions").iterdir()
    evaluated = pd.read_parquet(tmp_path / "out/_eval_results.parquet").prompt.tolist()
    assert evaluated == pd.read_parquet(logged).prompt.tolist() and len(set(evaluated)) == 3


def test_tools_and_environments_serve_as_in_training(evaluate, tmp_path, monkeypatch):
    monkeypatch.setattr(trl.GRPOTrainer, "_generate_single_turn", agent.calls_the_tool_it_is_shown)
    settings = {"model_name_or_path": agent.save_agent(tmp_path / "agent"), "chat_template_path": agent.TEMPLATE}
    settings |= {"dataset_name": write_rows(tmp_path / "a.jsonl", [{"prompt": agent.PROMPT}])}
    settings |= {"max_completion_length": 400, "reward_funcs": ["tests.agent.tool_result"]}
    assert evaluate("tool", "--tools", "tests.agent.double", **settings)["eval_reward"] == 42
    metrics = evaluate("environment", "--environment_factory", "tests.agent.Counter", **settings)
    assert (metrics["eval_rewards/Counter/mean"], metrics["eval_tools/call_frequency"]) == (121, 1)


def test_vllm_gets_the_weights_and_the_sampling_settings(evaluate, llama):
    greedy = {"temperature_eval": 0, "num_generations": 1, "pass_at_k": [1]}
    expected = evaluate("transformers", **greedy)
    with vllm_stand_in(llama, "colocate") as (engine, settings):
        metrics = evaluate(**greedy, **settings)
    assert of_rewards(metrics) == of_rewards(expected) and len(engine.requests) == 7


def test_names_and_paths_cannot_drive_the_terminal(evaluate, capsys):
    evaluate("a\x1b[2Jb")
    assert "a\N{REPLACEMENT CHARACTER}[2Jb" in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="two processes would need two GPUs")
def test_the_command_on_two_processes_writes_what_one_does(evaluate, options, tmp_path):
    # Groups span the processes, and the last batch is filled up with repeats.
    greedy = {"temperature_eval": 0, "per_device_eval_batch_size": 6}
    expected = evaluate("one", **greedy)
    (config := tmp_path / "run.yaml").write_text(yaml.safe_dump(SMALL | options | greedy))
    command = [sys.executable, "-m", "trl.cli.main", "eval", "--config", config, "--output_dir", tmp_path / "two"]
    launch = ["--nproc_per_node", "2", "--standalone", "--local-addr=127.0.0.1"]
    shown = subprocess.run(
        [*command, "--compare_to", tmp_path / "one", *launch],
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=300,
    ).stdout
    metrics = json.loads((tmp_path / "two/eval_results.json").read_text())
    assert {key: metrics[key] for key in of_rewards(expected)} == pytest.approx(of_rewards(expected))
    assert metrics["eval_reward_change"] == 0 and shown.count("Wrote eval_results.json") == 1
    one, two = (pd.read_parquet(tmp_path / name / "_eval_results.parquet") for name in ("one", "two"))
    pd.testing.assert_frame_equal(one, two)
