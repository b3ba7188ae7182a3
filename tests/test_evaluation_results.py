"""What evaluation reports, how `Trainer` acts on it, and which settings are refused."""

import re
import statistics
from itertools import combinations
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, EarlyStoppingCallback, TrainerCallback
from transformers.integrations import MLflowCallback

import trl

from .processes import run_elsewhere
from .scripted_training import make_trainer, varied_reward
from .tiny_models import EOS


pytest_plugins = ["tests.fixtures"]
both_configs = pytest.mark.parametrize("config_class", [trl.GRPOConfig, trl.RLOOConfig])

# A row for each prompt, a score for each of its completions.
SCORES = [
    [0.7, 0.0, 0.69, 0.0],
    [1.0, 1.0, 0.7, 2.0],
    [0.0, 0.0, 0.0, 0.0],
    [1.0, None, 0.0, 1.0],
    [None, None, None, None],
    [0.0, 1.0, 1.0, 0.0],
    [0.0, 0.0, 0.0, 0.9],
]


def scripted_evaluation(kind, model, table=SCORES, stream=False, extras=None, **config):
    """The `i`-th completion of each prompt is the token `10 + i`, and scores what the table says."""

    class Trainer({"grpo": trl.GRPOTrainer, "rloo": trl.RLOOTrainer}[kind]):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            first = self.accelerator.process_index * len(prompt_ids)
            completions = [[10 + (first + row) % 4, EOS] for row in range(len(prompt_ids))]
            return (completions, None, None) if kind == "grpo" else completions

    def listed(completion_ids, scores, **kwargs):
        return [row[ids[0] - 10] for ids, row in zip(completion_ids, scores, strict=True)]

    dataset = Dataset.from_dict({"prompt": [str(20 + index) for index in range(len(table))], "scores": table})
    extras = {"reward_funcs": listed, "eval_dataset": dataset.to_iterable_dataset() if stream else dataset} | (
        extras or {}
    )
    return make_trainer(kind, model, trainer_class=Trainer, script=None, trainer_kwargs=extras, **config).evaluate()


def by_counting_subsets(decide, k):
    groups = [[score >= 0.7 for score in row if score is not None] for row in SCORES]
    return statistics.mean(statistics.mean(map(decide, combinations(g, k))) for g in groups if len(g) >= k)


PASS_SETTINGS = {"pass_at_k": [1, 2, 4], "pass_threshold": 0.7, "reward_weights": [0.5]}
EXPECTED_PASS_RATES = {
    f"eval_rewards/listed/pass{sign}{k}": by_counting_subsets(decide, k)
    for sign, decide in {"@": any, "^": all}.items()
    for k in (1, 2, 4)
}


def pass_rates(metrics):
    return {key: value for key, value in metrics.items() if "/pass" in key and not key.endswith("_stderr")}


@pytest.mark.parametrize(("batch", "stream"), [(4, False), (12, False), (12, True)])
def test_pass_rates_are_the_share_of_subsets_in_which_any_or_all_pass(kind, llama, batch, stream):
    metrics = scripted_evaluation(kind, llama, stream=stream, per_device_eval_batch_size=batch, **PASS_SETTINGS)
    assert pass_rates(metrics) == pytest.approx(EXPECTED_PASS_RATES)


def test_the_standard_error_is_over_prompts_and_of_the_weighted_reward(kind, llama):
    table = [row for row in SCORES if None not in row]
    means = [0.5 * statistics.mean(row) for row in table]
    metrics = scripted_evaluation(kind, llama, [*table, [None] * 4], reward_weights=[0.5])
    assert metrics["eval_reward"] == pytest.approx(statistics.mean(means))
    assert metrics["eval_reward_stderr"] == pytest.approx(statistics.stdev(means) / len(means) ** 0.5)
    assert not pass_rates(metrics)


def test_each_rewards_mean_and_each_pass_rate_has_a_standard_error_over_prompts(kind, llama):
    def of_the_mean(values):
        return statistics.stdev(values) / len(values) ** 0.5

    table = [row for row in SCORES if None not in row]
    metrics = scripted_evaluation(kind, llama, table, **PASS_SETTINGS)
    assert metrics["eval_rewards/listed/mean_stderr"] == pytest.approx(of_the_mean(list(map(statistics.mean, table))))

    metrics = scripted_evaluation(kind, llama, **PASS_SETTINGS)
    groups = [[score >= 0.7 for score in row if score is not None] for row in SCORES]
    for sign, decide in {"@": any, "^": all}.items():
        for k in (1, 2, 4):
            rates = [statistics.mean(map(decide, combinations(group, k))) for group in groups if len(group) >= k]
            assert metrics[f"eval_rewards/listed/pass{sign}{k}_stderr"] == pytest.approx(of_the_mean(rates))


def test_the_standard_error_weights_a_prompt_as_the_mean_does(llama):
    # The mean is 1, the prompts' sums are 3 above and below their share of it, and 4 completions have a score.
    metrics = scripted_evaluation("grpo", llama, [[4.0, None, None, None], [0.0, 0.0, 0.0, None]])
    assert metrics["eval_reward_stderr"] == pytest.approx((2 * (3**2 + 3**2)) ** 0.5 / 4)


def test_estimates_without_enough_samples_are_absent(llama):
    metrics = scripted_evaluation("grpo", llama, [[1.0, 0.0, None, None]], pass_at_k=[2, 4])
    assert pass_rates(metrics) == {"eval_rewards/listed/pass@2": 1, "eval_rewards/listed/pass^2": 0}
    assert not [key for key in metrics if key.endswith("_stderr")]


def evaluate_with_compute_metrics(kind, model, **config):
    calls = []

    def compute_metrics(trainer_state, **kwargs):
        calls.append(kwargs)
        return {"rows": np.int64(len(kwargs["prompts"])), "eval_step": torch.tensor(trainer_state.global_step)}

    metrics = scripted_evaluation(kind, model, extras={"compute_metrics": compute_metrics}, **PASS_SETTINGS, **config)
    return metrics, calls


def assert_called_once_with_every_row(metrics, calls):
    (call,) = calls
    scores = [score for row in SCORES for score in row]
    assert call == {
        "prompts": [str(20 + index) for index in range(7) for _ in range(4)],
        "completions": ["10", "11", "12", "13"] * 7,
        "completion_ids": [[token, EOS] for token in range(10, 14)] * 7,
        "scores": [row for row in SCORES for _ in range(4)],
        "rewards": pytest.approx([score and 0.5 * score for score in scores]),
        "rewards_per_func": {"listed": pytest.approx(scores)},
    }
    assert (metrics["eval_rows"], metrics["eval_step"], type(metrics["eval_rows"])) == (28, 0, int)


def test_compute_metrics_gets_every_completion_in_the_datasets_order(kind, llama):
    assert_called_once_with_every_row(*evaluate_with_compute_metrics(kind, llama, per_device_eval_batch_size=12))


def test_two_processes_report_what_one_does(llama, tmp_path):
    # Groups span the processes, and the last batch is filled up with repeats.
    jobs = [
        {"kind": kind, "model": llama, "use_cpu": True, "ddp_backend": "gloo", "per_device_eval_batch_size": batch}
        | {"stream": stream}
        for kind in ("grpo", "rloo")
        for batch, stream in [(6, False), (10, True)]
    ]
    alone = scripted_evaluation("grpo", llama, **PASS_SETTINGS)
    for process in run_elsewhere(evaluate_with_compute_metrics, jobs, tmp_path, processes=2):
        for metrics, calls in process:
            assert_called_once_with_every_row(metrics, calls)
            assert pass_rates(metrics) == pytest.approx(EXPECTED_PASS_RATES)
            assert metrics["eval_reward_stderr"] == pytest.approx(alone["eval_reward_stderr"])


@pytest.mark.parametrize(
    ("compute_metrics", "message"),
    [
        (lambda eval_prediction: {}, r"must accept `\*\*kwargs`"),
        (lambda **kwargs: 0.5, "must return a dict of metrics, but it returned 0.5"),
        (lambda **kwargs: {"reward": 1}, "'reward' is logged both by the trainer .* and by compute_metrics"),
    ],
)
def test_a_compute_metrics_that_cannot_work_is_told_why(kind, llama, compute_metrics, message):
    with pytest.raises((TypeError, ValueError), match=message):
        scripted_evaluation(kind, llama, extras={"compute_metrics": compute_metrics})


def test_a_column_is_not_hidden_by_an_argument_of_compute_metrics(llama):
    extras = {"compute_metrics": lambda **kwargs: {}, "reward_funcs": varied_reward}
    extras["eval_dataset"] = Dataset.from_dict({"prompt": ["5"], "rewards": [1]})
    with pytest.raises(ValueError, match="column 'rewards'.* Rename"):
        scripted_evaluation("grpo", llama, extras=extras)


def test_evaluate_returns_all_that_it_logs(kind, llama):
    logged = {}

    class Listener(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            logged.update(logs)

    extras = {"callbacks": [Listener()], "compute_metrics": lambda **kwargs: {"mine": 1}}
    assert scripted_evaluation(kind, llama, extras=extras, pass_at_k=[1]) == logged
    assert {"eval_loss", "eval_reward_stderr", "eval_rewards/listed/pass@1", "eval_mine"} <= logged.keys()


@pytest.mark.parametrize("metric", ["reward", "eval_rewards/peaking/pass@2", "rewards/peaking/pass^2", "mine"])
def test_training_stops_early_and_ends_with_the_checkpoint_that_scored_highest(kind, llama, tmp_path, metric):
    def peaking(completion_ids, trainer_state, held_out=None, **kwargs):
        if held_out is None:
            return varied_reward(completion_ids)
        passes = {1: 1, 2: 3, 3: 2, 4: 0}.get(trainer_state.global_step, 4)
        return [float(place < passes) for place in range(4)]

    extras = {
        "reward_funcs": peaking,
        "eval_dataset": Dataset.from_dict({"prompt": ["5"], "held_out": [True]}),
        "callbacks": [EarlyStoppingCallback(early_stopping_patience=2)],
        "compute_metrics": lambda rewards, **kwargs: {"mine": sum(rewards)},
    }
    config = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "output_dir": str(tmp_path)}
    config |= {"load_best_model_at_end": True, "metric_for_best_model": metric, "pass_at_k": [2], "max_steps": 8}
    trainer = make_trainer(kind, llama, trainer_kwargs=extras, **config)
    trainer.train()
    assert trainer.state.global_step == 4
    best, last = (AutoModelForCausalLM.from_pretrained(tmp_path / f"checkpoint-{step}") for step in (2, 4))
    torch.testing.assert_close(trainer.model.cpu().state_dict(), best.state_dict(), atol=0, rtol=0)
    assert not torch.equal(best.lm_head.weight, last.lm_head.weight)


@both_configs
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"num_generations_eval": 3},
            "one of [1, 2, 4, 8], or `per_device_eval_batch_size` to a multiple of 3, such as 9",
        ),
        ({"eval_strategy": "steps", "per_device_eval_batch_size": 6}, "one of [1, 2, 3, 6]"),
        ({"num_generations_eval": 0}, "`num_generations_eval` is 0. Use a whole number from 1 up"),
        ({"num_generations_eval": -2}, "`num_generations_eval` is -2"),
        ({"num_generations_eval": 2.5}, "`num_generations_eval` is 2.5"),
        ({"temperature_eval": -0.1}, "Use 0 for greedy decoding"),
        ({"temperature_eval": "cold"}, "`temperature_eval` is 'cold'"),
        ({"top_p_eval": 0}, "`top_p_eval` is 0"),
        ({"top_k_eval": -1}, "Use 0 for no limit"),
        ({"max_completion_length_eval": 0}, "`max_completion_length_eval` is 0"),
        ({"generation_kwargs_eval": {"max_tokens": 5}}, "['max_tokens'], which transformers does not know"),
        ({"generation_kwargs_eval": {"num_return_sequences": 2}}, "Use `num_generations_eval`"),
        ({"pass_at_k": [1, 8]}, "Use a k up to 4, or raise `num_generations_eval` to 8"),
        ({"pass_at_k": [4], "num_generations_eval": 2}, "Use a k up to 2"),
        ({"pass_at_k": [0]}, "`pass_at_k` has 0"),
        ({"pass_at_k": "1,4"}, "such as [1, 4]"),
        ({"pass_threshold": float("nan")}, "`pass_threshold` is nan"),
        ({"pass_at_k": [1], "metric_for_best_model": "rewards/f/pass@4"}, "Add 4 to `pass_at_k`"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_work_is_refused_with_values_that_would(config_class, tmp_path, settings, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        config_class(tmp_path, use_cpu=True, num_generations=4, **settings)


def test_no_top_k_is_refused_where_vllm_needs_one(tmp_path):
    with pytest.raises(ValueError, match="top_k_eval=512"):
        trl.GRPOConfig(tmp_path, use_cpu=True, use_vllm=True, top_k=20, top_k_eval=0)


def test_an_unplanned_evaluation_refuses_a_batch_that_splits_groups(kind, llama):
    with pytest.raises(ValueError, match=re.escape("one of [1, 2, 3, 6]")):
        scripted_evaluation(kind, llama, per_device_eval_batch_size=6)


@both_configs
def test_the_options_are_read_from_the_command_line_and_from_yaml(config_class, tmp_path):
    (tmp_path / "run.yaml").write_text("pass_at_k: 2\ntemperature_eval: 0\ngeneration_kwargs_eval:\n  min_p: 0.2\n")
    common = ["--output_dir", str(tmp_path), "--use_cpu"]
    flags = ["--pass_at_k", "1", "2", "--temperature_eval", "0", "--generation_kwargs_eval", '{"min_p": 0.2}']
    for arguments, ks in [(flags, [1, 2]), (["--config", str(tmp_path / "run.yaml")], [2])]:
        (args,) = trl.TrlParser(config_class).parse_args_and_config(common + arguments)
        assert (args.pass_at_k, args.temperature_eval, args.generation_kwargs_eval) == (ks, 0, {"min_p": 0.2})


def test_mlflow_gets_both_pass_rates_and_other_callbacks_get_the_keys_as_they_are(kind, llama):
    class RecordingMLflow(MLflowCallback):
        """transformers' own `on_log`, which replaces the signs that MLflow refuses."""

        def __init__(self):
            self._initialized, self._async_log, self._auto_end_run, self._ml_flow = True, False, False, Mock()

    mlflow = RecordingMLflow()
    trainer = make_trainer(kind, llama, pass_at_k=[2], pass_threshold=5, trainer_kwargs={"callbacks": [mlflow]})
    logs = trainer.evaluate(Dataset.from_dict({"prompt": ["5 6", "7", "8 9"]}))
    sent, key = mlflow._ml_flow.log_metrics.call_args.kwargs["metrics"], "eval_rewards/varied_reward/pass"
    assert sent[f"{key}_at_2"] == logs[f"{key}@2"] > logs[f"{key}^2"] == sent[f"{key}_all_2"]
    in_words = {f"{key}_{word}_2{ending}" for word in ("at", "all") for ending in ("", "_stderr")}
    assert sent.keys() - logs.keys() == in_words and len(sent) == len(logs)
    assert f"{key}@2" in trainer.state.log_history[-1] and mlflow in trainer.callback_handler.callbacks
