"""A step's rows run in passes that carry their prefixes, at any batch size, with the plain path's results."""

import random
from functools import partial
from itertools import count
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

import trl

from . import scripted_training
from .by_hand import Rollouts, policy_gradient
from .scripted_training import Record, make_trainer, switched_off
from .tiny_models import DEVICE, EOS, as_text, random_words, relative_error, save_tiny_model, short_run


pytest_plugins = ["tests.fixtures"]
train = partial(scripted_training.train, **switched_off("skip_zero_advantage"))
FRACTION = "sharing/computed_fraction"


def few_shot(shared, *lengths):
    """Prompts that start with the same `shared` tokens, and part at once after them."""
    rng = random.Random(1)
    start = random_words(rng, shared)
    rows = [start + [3 + index] + random_words(rng, length - 1) for index, length in enumerate(lengths)]
    return Dataset.from_dict({"prompt": list(map(as_text, rows))})


def five_tokens():
    """Completions that part at their first token."""
    firsts = count()
    return lambda rng: [3 + next(firsts) % 61, *random_words(rng, 3), EOS]


def step_of(rows, batch, **settings):
    steps = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": rows // batch}
    return steps | {"max_steps": 1, "beta": 0.0, "max_grad_norm": 0.0} | settings


def logs_of(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mistral"])
@pytest.mark.parametrize("checkpointing", [None, False, True], ids=["whole", "checkpointed", "reentrant"])
def test_carried_prefixes_give_the_update_of_each_sequence_run_alone(kind, model_type, checkpointing, tmp_path):
    model, rollouts = save_tiny_model(tmp_path, model_type, sliding_window=20), Rollouts()
    settings = step_of(24, 1, num_generations=8, activation_checkpointing=checkpointing is not None)
    settings["activation_checkpointing_kwargs"] = {"use_reentrant": checkpointing}
    extras = {"reward_funcs": rollouts, "train_dataset": few_shot(30, 12, 3, 20)}
    trainer, record = train(kind, model, trainer_kwargs=extras, **settings)
    if "old_logps" not in trainer._buffered_inputs[0]:  # without `on-policy-ratio`, RLOO scores the old policy too
        assert 3 < len(record.input_shapes) < 24 and sum(length >= 30 for _, length in record.input_shapes) < 8
    expected = policy_gradient(kind, AutoModelForCausalLM.from_pretrained(model).to(DEVICE), rollouts.rows, 8)
    assert relative_error(record.gradients[0], expected) < 1e-4


LOSS_TYPES = ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]
SETUPS = {name: {"loss_type": name} for name in LOSS_TYPES} | {
    "entropy quantile": {"top_entropy_quantile": 0.4},
    "adaptive entropy": {"use_adaptive_entropy": True, "entropy_coef_delta": 0.05, "entropy_target": 99.0},
    "experts": {"model_type": "mixtral", "router_aux_loss_coef": 0.5, "activation_checkpointing": True},
    "experts and masks": {"model_type": "qwen3_moe", "router_aux_loss_coef": 0.5, "mask_truncated_completions": True},
    "LoRA": {"lora": ["q_proj", "o_proj"], "activation_checkpointing": True},
    "groups over several steps": {"steps_per_generation": 24, "num_iterations": 1},
    "a batch twice in a step": {"steps_per_generation": 4, "num_iterations": 3},
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("setup", SETUPS)
def test_gradients_and_logged_numbers_are_the_plain_paths(setup, batch, tmp_path):
    settings = step_of(16, batch, num_generations=4, beta=0.1, num_iterations=2, max_steps=3) | SETUPS[setup]
    model, targets = save_tiny_model(tmp_path, settings.pop("model_type", "llama")), settings.pop("lora", None)

    def run(**switch):
        adapter = targets and LoraConfig(target_modules=targets, init_lora_weights=False)
        extras = {"train_dataset": few_shot(30, *range(2, 14)), "peft_config": adapter}
        return train("grpo", model, trainer_kwargs=extras, **settings, **switch)

    (shared, actual), (plain, expected) = run(), run(share_prompts=False)
    for gradient, expected_gradient in zip(actual.gradients, expected.gradients, strict=True):
        assert relative_error(gradient, expected_gradient) < 1e-4
    for ours, theirs in zip(logs_of(shared), logs_of(plain), strict=True):
        assert ours.pop(FRACTION) < 0.6
        assert ours | {"step_time": 0} == pytest.approx(theirs | {"step_time": 0}, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_in_bf16_carrying_is_as_close_to_fp32_as_the_plain_path(llama, dtype):
    settings = step_of(32, 1, num_generations=8, trainer_kwargs={"train_dataset": few_shot(40, 3, 4, 5, 6)})
    exact = train("grpo", llama, share_prompts=False, **settings)[1].gradients[0]
    settings |= {"bf16": True, "model_init_kwargs": {"dtype": dtype}, "activation_checkpointing": True}
    plain, shared = (train("grpo", llama, share_prompts=on, **settings)[1].gradients[0] for on in (False, True))
    assert relative_error(shared, exact) < 1.5 * relative_error(plain, exact)


def test_a_loss_scaler_scales_a_carried_gradient_once(llama):
    def gradient(scale):
        extras = {"train_dataset": few_shot(40, 3, 4), "callbacks": [record := Record()]}
        trainer = make_trainer("grpo", llama, trainer_kwargs=extras, **step_of(16, 1, num_generations=8))
        trainer.accelerator.scaler = torch.amp.GradScaler(DEVICE, init_scale=scale)
        trainer.model.forward = torch.autocast(DEVICE, torch.float16)(trainer.model.forward)
        trainer.train()
        return record.gradients[0] / scale

    extras = {"train_dataset": few_shot(40, 3, 4)}
    plain = train("grpo", llama, trainer_kwargs=extras, share_prompts=False, **step_of(16, 1, num_generations=8))[1]
    assert relative_error(gradient(1024.0), plain.gradients[0]) < 0.01


def tokens_by_pass(kind, model, dataset, batch, **settings):
    settings = step_of(8 * len(dataset), batch, num_generations=8, max_completion_length=5) | settings
    trainer, record = train(kind, model, script=five_tokens(), trainer_kwargs={"train_dataset": dataset}, **settings)
    return [rows * length for rows, length in record.input_shapes], logs_of(trainer)[0]


def test_a_prompt_costs_two_runs_at_batch_1_and_one_where_its_group_fits(llama):
    dataset = few_shot(0, 100, 100)
    tokens, logs = tokens_by_pass("grpo", llama, dataset, 1)
    # A completion has 4 slots. The prompt's last token is in each pass, because it has outputs.
    assert tokens == [100 + 4, 1 + 6 * 4, 100 + 4] * 2
    assert logs[FRACTION] == pytest.approx(sum(tokens) / (16 * 105))
    assert tokens_by_pass("grpo", llama, dataset, 2)[0] == [100 + 8 * 4] * 2
    assert tokens_by_pass("grpo", llama, dataset, 4)[0] == [2 * (100 + 8 * 4)]


def test_token_budget_raises_and_lowers_the_limit(llama):
    dataset = few_shot(0, 100, 100)
    assert tokens_by_pass("grpo", llama, dataset, 1, token_budget=264)[0] == [264]
    assert tokens_by_pass("grpo", llama, dataset, 4, token_budget=263)[0] == [132, 132]
    assert tokens_by_pass("grpo", llama, dataset, 4, token_budget=1)[0] == [116] * 4  # a batch is never cut


def test_a_few_shot_prefix_is_shared_between_prompts_of_different_lengths(llama):
    tokens, _ = tokens_by_pass("grpo", llama, few_shot(200, 3, 7, 12, 20), 1)
    assert sum(size > 200 for size in tokens) == 2 and max(tokens) <= 220 + 5


def test_the_old_policy_and_the_reference_run_a_prompt_once_at_batch_1(llama):
    tokens, _ = tokens_by_pass("grpo", llama, few_shot(0, 100), 1, beta=0.1, num_iterations=2)
    assert tokens == [100 + 4, 1 + 7 * 4] * 2 + [100 + 4, 1 + 6 * 4, 100 + 4]


@pytest.mark.parametrize("batch", [1, 2, 4, 8, 16])
def test_scoring_and_update_take_at_most_35_percent_of_the_multiplications(kind, llama, batch):
    def multiplications(**switch):
        with FlopCounterMode(display=False) as counter:
            tokens_by_pass(kind, llama, few_shot(0, 200, 180), batch, activation_checkpointing=True, **switch)
        return counter.get_total_flops()

    with patch.object(torch.nn.functional, "scaled_dot_product_attention", attention_in_products):
        assert multiplications() < 0.35 * multiplications(share_prompts=False)


def attention_in_products(*args, attend=torch.nn.functional.scaled_dot_product_attention, **kwargs):
    """The counter does not see into a fused kernel on a CPU."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return attend(*args, **kwargs)


@pytest.mark.parametrize("method", ["compute_loss", "training_step", "_prepare_inputs"])
def test_a_subclass_that_sees_single_batches_still_gets_them_and_is_told(llama, method, caplog):
    def own(self, *args, **kwargs):
        return vars(trl.GRPOTrainer)[method](self, *args, **kwargs)

    subclass = type("Own", (trl.GRPOTrainer,), {method: own})
    assert len(tokens_by_pass("grpo", llama, few_shot(0, 100), 2, trainer_class=subclass)[0]) == 4
    assert f"only within a batch, because of this subclass's own `{method}`" in caplog.text


@pytest.mark.parametrize("config_class", [trl.GRPOConfig, trl.RLOOConfig])
@pytest.mark.parametrize("budget", [0, -5, 2.5, "4k"])
def test_a_budget_that_is_no_count_of_tokens_is_refused(config_class, budget):
    with pytest.raises(ValueError, match="`token_budget` is .* whole number"):
        short_run(config_class, token_budget=budget)
