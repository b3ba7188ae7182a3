"""What the trainers log, against NumPy over the raw samples."""

import json

import pytest
import torch
from datasets import Dataset
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trl import GRPOTrainer, RLOOTrainer
from trl.experimental.gmpo import GMPOTrainer

from . import metric_scenarios as scenarios
from .processes import run_elsewhere
from .scripted_training import make_trainer, train
from .tiny_models import EOS


pytest_plugins = ["tests.fixtures"]
TRAINERS = {"grpo": GRPOTrainer, "rloo": RLOOTrainer}
NOT_OVER_SAMPLES = {"loss", "grad_norm", "learning_rate", "epoch", "step", "step_time", "num_tokens"}
NOT_OVER_SAMPLES |= {"runtime", "samples_per_second", "steps_per_second", "model_preparation_time", "pairs"}
NOT_OVER_SAMPLES |= {"sharing/computed_fraction"}


def assert_logged(logged, expected, every_key=True):
    assert {key: logged.get(key) for key in expected} == pytest.approx(expected, rel=1e-5, abs=1e-5)
    if every_key:
        assert {key for key in logged if not key.endswith("_stderr")} - NOT_OVER_SAMPLES <= expected.keys()


def expected_in_training(kind, **settings):
    return {
        key: value for key, value in scenarios.expected_policy_metrics(kind, 8, **settings).items() if key != "loss"
    }


@pytest.mark.parametrize(("batch", "accumulation"), [(32, 1), (4, 1), (2, 4), (1, 16)])
def test_training_logs_each_statistic_over_its_whole_window(kind, llama, batch, accumulation):
    steps = 2 * 32 // (batch * accumulation)
    logged = scenarios.run_policy_training(
        kind, llama, steps, per_device_train_batch_size=batch, gradient_accumulation_steps=accumulation
    )
    assert_logged(logged, expected_in_training(kind))


@pytest.mark.parametrize("stream", [False, True], ids=["dataset", "stream"])
@pytest.mark.parametrize("batch", [4, 8, 12, 64])
def test_evaluation_does_not_depend_on_the_batch_size(kind, llama, batch, stream):
    logged = scenarios.run_policy_evaluation(kind, llama, 5, stream=stream, per_device_eval_batch_size=batch)
    assert_logged(logged, scenarios.expected_policy_metrics(kind, 5))


@pytest.mark.parametrize("loss_type", ["dapo", "bnpo", "grpo", "dr_grpo"])
def test_losses_are_weighted_by_what_they_are_a_mean_of(llama, loss_type):
    expected = scenarios.expected_policy_metrics("grpo", 8, loss_type)["loss"]
    logged = scenarios.run_policy_evaluation("grpo", llama, 8, loss_type=loss_type, per_device_eval_batch_size=12)
    assert logged["loss"] == pytest.approx(expected, rel=1e-5)
    settings = {"loss_type": loss_type, "entropy_coef": 0.1, "per_device_train_batch_size": 2}
    logged = scenarios.run_policy_training("grpo", llama, 8, gradient_accumulation_steps=4, **settings)
    assert logged["policy_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("vllm_mode", ["token_truncate", "sequence_mask"])
def test_vllms_importance_ratios_cover_the_whole_window(llama, vllm_mode):
    logged = scenarios.run_policy_training("grpo", llama, 16, per_device_train_batch_size=4, vllm_mode=vllm_mode)
    assert_logged(logged, expected_in_training("grpo", vllm_mode=vllm_mode))


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ({"loss_type": "cispo", "epsilon_high": 1.1}, ["cispo_clip_ratio"]),
        ({"loss_type": "vespo"}, ["vespo/phi_seq_mean"]),
        ({"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.02}, ["clip_ratio/region_mean"]),
        ({"base": GMPOTrainer}, ["entropy", "kl", "clip_ratio/low_mean", "clip_ratio/high_max", "loss"]),
    ],
    ids=["cispo", "vespo", "sequence level", "GMPO"],
)
def test_the_keys_of_other_losses_equal_those_of_one_large_batch(llama, settings, keys):
    whole, split = (
        scenarios.run_policy_evaluation("grpo", llama, 5, per_device_eval_batch_size=batch, **settings)
        for batch in (20, 8)
    )
    assert all(whole[key] for key in keys)
    assert_logged(split, {key: whole[key] for key in keys}, every_key=False)


def test_the_entropy_coefficient_is_the_last_of_its_window(llama):
    settings = {"use_adaptive_entropy": True, "entropy_coef": 0.0, "entropy_coef_delta": 0.01, "entropy_target": 99.0}
    assert scenarios.run_policy_training("grpo", llama, 4, **settings)["entropy_coef"] == pytest.approx(0.04)


@pytest.mark.parametrize("batch", [2, 8])
def test_tool_failures_are_counted_over_calls(batch):
    logged = scenarios.run_tool_evaluation(per_device_eval_batch_size=batch)
    assert_logged(logged, scenarios.EXPECTED_TOOL_METRICS, every_key=False)


@pytest.mark.parametrize("batch", [2, 8])
def test_rollouts_and_reward_functions_choose_their_statistics(llama, batch):
    logged = scenarios.run_rollout_evaluation(llama, per_device_eval_batch_size=batch)
    assert_logged(logged, scenarios.EXPECTED_ROLLOUT_METRICS, every_key=False)
    assert "outcome" not in logged


@pytest.mark.parametrize(("batch", "accumulation"), [(1, 1), (4, 1), (2, 4), (16, 1)])
def test_reward_training_logs_each_statistic_over_its_whole_window(tmp_path, batch, accumulation):
    logged = scenarios.run_reward_training(
        tmp_path, per_device_train_batch_size=batch, gradient_accumulation_steps=accumulation
    )
    assert_logged(logged, scenarios.expected_reward_metrics(training=True))


@pytest.mark.parametrize("stream", [False, True], ids=["dataset", "stream"])
@pytest.mark.parametrize("batch", [1, 4, 16])
def test_reward_evaluation_does_not_depend_on_the_batch_size(tmp_path, batch, stream):
    logged = scenarios.run_reward_evaluation(tmp_path, stream=stream, per_device_eval_batch_size=batch)
    assert_logged(logged, scenarios.expected_reward_metrics(training=False))


def test_two_processes_log_what_one_does(llama, tmp_path, subtests):
    cases = []

    def case(scenario, expected, **job):
        cases.append(({"scenario": scenario, "use_cpu": True, "ddp_backend": "gloo"} | job, expected))

    for kind in ("grpo", "rloo"):
        policy = {"kind": kind, "model": llama}
        case(
            scenarios.run_policy_training,
            expected_in_training(kind),
            steps=16,
            per_device_train_batch_size=2,
            **policy,
        )
        # Of the last batch, the second process gets: only repeats, part of a real group, and no repeats.
        for batch, stream in [(4, False), (6, False), (10, False), (6, True), (8, True)]:
            expected = scenarios.expected_policy_metrics(kind, 5)
            case(
                scenarios.run_policy_evaluation,
                expected,
                prompts=5,
                stream=stream,
                per_device_eval_batch_size=batch,
                **policy,
            )
    for loss_type in ("bnpo", "grpo"):
        job = {"kind": "grpo", "model": llama, "prompts": 5, "loss_type": loss_type, "per_device_eval_batch_size": 6}
        case(scenarios.run_policy_evaluation, scenarios.expected_policy_metrics("grpo", 5, loss_type), **job)
    case(scenarios.run_tool_evaluation, scenarios.EXPECTED_TOOL_METRICS, per_device_eval_batch_size=8)
    case(
        scenarios.run_rollout_evaluation, scenarios.EXPECTED_ROLLOUT_METRICS, model=llama, per_device_eval_batch_size=4
    )
    case(scenarios.run_log_from_one_process, expected_in_training("grpo"), model=llama, per_device_train_batch_size=4)
    for batch in (2, 4):
        job = {"folder": tmp_path, "per_device_train_batch_size": batch, "gradient_accumulation_steps": 3}
        case(scenarios.run_reward_training, scenarios.expected_reward_metrics(training=True), **job)
        for stream in (False, True):
            job = {"folder": tmp_path, "per_device_eval_batch_size": batch, "stream": stream}
            case(scenarios.run_reward_evaluation, scenarios.expected_reward_metrics(training=False), **job)

    for results in run_elsewhere(scenarios.run_scenario, [job for job, _ in cases], tmp_path, processes=2):
        for (job, expected), logged in zip(cases, results, strict=True):
            with subtests.test(str(job)):
                assert_logged(logged, expected, every_key=False)


def numbered_prompts(*numbers):
    return Dataset.from_dict({"prompt": ["5"] * len(numbers), "number": numbers})


def number(number, **kwargs):
    return number


def test_a_reward_is_averaged_over_the_samples_that_it_scored(kind, llama):
    extras = {"reward_funcs": [number, scenarios.always], "eval_dataset": numbered_prompts(0, 0, 9, None)}
    assert make_trainer(kind, llama, trainer_kwargs=extras).evaluate()["eval_rewards/number/mean"] == 3


def test_a_number_for_a_whole_batch_counts_once_for_each_row(kind, llama):
    def reward(number, log_metric, **kwargs):
        log_metric("batch_mean", sum(number) / len(number))
        log_metric("highest", torch.tensor(number).max(), reduce="max")
        log_metric("batches", 1, reduce="sum")
        return number

    extras = {"reward_funcs": reward, "eval_dataset": numbered_prompts(0, 0, 0, 0, 100)}
    logged = make_trainer(kind, llama, trainer_kwargs=extras).evaluate()
    assert [logged[f"eval_{key}"] for key in ("reward", "batch_mean", "highest", "batches")] == [20, 20, 100, 3]


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ([("x", 1, "median")], "'x' cannot be reduced by 'median'. Use one of: min, max"),
        ([("x", 1, "max"), ("x", 1)], "'x' is logged both by"),
        ([("entropy", 1)], "'entropy' is logged both by log_metric .* and by the trainer"),
        ([("x", "high")], "takes a number.*'high'"),
        ([("x", [1, 2])], "each of the 8 completions"),
    ],
)
def test_a_wrong_call_to_log_metric_names_the_cause(kind, llama, calls, message):
    def reward(prompts, log_metric, **kwargs):
        for call in calls:
            log_metric(*call)
        return [0.0] * len(prompts)

    with pytest.raises(ValueError, match=message):
        train(kind, llama, trainer_kwargs={"reward_funcs": reward})


def test_statistics_without_samples_are_left_out_and_every_consumer_copes(kind, llama, tmp_path):
    def scored_at_step_two(prompts, trainer_state, **kwargs):
        return [-5.0 if trainer_state.global_step == 2 else None] * len(prompts)

    trainer, _ = train(
        kind,
        llama,
        script=lambda rng: [rng.randint(5, 9)] * 3,  # never terminated
        trainer_kwargs={"reward_funcs": [scenarios.always, scored_at_step_two], "eval_dataset": numbered_prompts(1)},
        output_dir=tmp_path,
        report_to="tensorboard",
        max_steps=3,
        eval_strategy="steps",
        save_strategy="steps",
        save_steps=1,
        load_best_model_at_end=True,
        metric_for_best_model="rewards/scored_at_step_two/mean",
    )
    assert (trainer.state.best_global_step, trainer.state.best_metric) == (2, -5)
    text = (tmp_path / "checkpoint-3/trainer_state.json").read_text()
    history = json.loads(text, parse_constant=pytest.fail)["log_history"]
    assert not any("terminated_length" in key or value is None for entry in history for key, value in entry.items())
    events = EventAccumulator(str(next(tmp_path.rglob("events.out.*")))).Reload()
    assert [event.step for event in events.Scalars("eval/rewards/scored_at_step_two/mean")] == [2]
    trainer.log_metrics("eval", trainer.evaluate())


def test_a_misspelt_best_metric_is_still_an_error(kind, llama):
    extras = {"eval_dataset": numbered_prompts(1)}
    with pytest.raises(KeyError, match="eval_rewrad"):
        train(kind, llama, trainer_kwargs=extras, eval_strategy="steps", metric_for_best_model="rewrad")


def test_each_window_holds_only_its_own_samples(kind, llama):
    lengths = iter([2] * 8 + [9] * 8 + [13] * 4 + [3] * 8 + [4] * 8 + [1] * 4 + [12] * 4 + [5] * 4)
    trainer, _ = train(
        kind,
        llama,
        script=lambda rng: [7] * (next(lengths) - 1) + [EOS],
        trainer_kwargs={"eval_dataset": numbered_prompts(1)},
        max_steps=4,
        logging_steps=2,
        eval_strategy="steps",
    )
    trainer.predict(numbered_prompts(1))
    trainer.evaluate()
    history = [scenarios.without_prefix(entry) for entry in trainer.state.log_history]
    assert [entry["completions/max_length"] for entry in history if "loss" in entry] == [9, 13, 4, 1, 5]


def test_floats_that_a_subclass_appends_are_averaged(kind, llama):
    class Appending(TRAINERS[kind]):
        def compute_loss(self, *args, **kwargs):
            self._metrics["train"]["my_max"] += [float(self.state.global_step), float("nan")]
            self._metrics["train"]["entropy"].append(7.0)
            self._metrics["train"]["reward"]  # only read
            return super().compute_loss(*args, **kwargs)

    logged = train(kind, llama, trainer_class=Appending, max_steps=4, logging_steps=4)[0].state.log_history[0]
    assert (logged["my_max"], logged["entropy"]) == (1.5, 7) and "reward" in logged


def test_a_loss_pass_exchanges_nothing_and_keeps_nothing_that_grows(kind, llama):
    exchanges, kept = [], []

    class Watching(TRAINERS[kind]):
        def compute_loss(self, *args, **kwargs):
            with pytest.MonkeyPatch.context() as patch:
                for name in ("gather", "gather_for_metrics", "reduce"):
                    patch.setattr(self.accelerator, name, lambda value, **_: exchanges.append(value) or value)
                loss = super().compute_loss(*args, **kwargs)
            summaries = self._metric_windows["train"].summaries.values()
            assert not any(summary.requires_grad for summary in summaries)
            kept.append(sum(map(len, [*self._metrics["train"].values(), *summaries])))
            return loss

    train(kind, llama, trainer_class=Watching, beta=0.1, max_steps=12, logging_steps=12)
    assert not exchanges and kept[1] == kept[-1]
