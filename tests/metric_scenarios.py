"""Runs in which every sample is a fixed function of its prompt and its place in the group, whatever the batching.

Each `run_*` returns what a trainer logged. Each `expected_*` works the same keys out with NumPy from the raw samples.
"""

import json
import random
from importlib.resources import files
from types import SimpleNamespace

import numpy as np
import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerFast

import trl

from .scripted_training import MAX_COMPLETION_LENGTH, make_trainer, scripted_completion
from .tiny_models import DEVICE, EOS, FIRST_WORD, as_text, random_words, tiny_config, tiny_model, tiny_tokenizer


GENERATIONS, BETA, EPSILON, WEIGHTS = 4, 0.1, 0.2, [1.0, 0.5]
FLAT_PROMPT = FIRST_WORD + 2


def completion_for(prompt, place):
    return scripted_completion(random.Random(prompt * 100 + (0 if prompt == FLAT_PROMPT else place)))


def shifts(tokens):
    """Log-probability minus the old policy's, the reference's and vLLM's, for a tensor or an array of tokens."""
    return (tokens % 7 - 3) / 9, (tokens % 5 - 2) / 8, (tokens % 3 - 1) / 2


def always(completion_ids, log_metric, **kwargs):
    lengths = [len(ids) for ids in completion_ids]
    log_metric("word_count", lengths)
    return [float(sum(ids) % 11) for ids in completion_ids]


def sometimes(completion_ids, **kwargs):
    return [100.0 + len(ids) if sum(ids) % 3 else None for ids in completion_ids]


def prompt_dataset(count, stream=False):
    dataset = Dataset.from_dict({"prompt": [str(FIRST_WORD + index) for index in range(count)]})
    return dataset.to_iterable_dataset() if stream else dataset


def first_place(trainer, rows):
    return trainer.accelerator.process_index * rows


class ScriptedScores:
    """Replaces generation and the model's scores. Evaluation gets an old policy too, to have clipping to log."""

    is_old_policy = False

    def _generate_and_score_completions(self, inputs):
        self.is_old_policy = True
        batch = super()._generate_and_score_completions(inputs)
        self.is_old_policy = False
        batch.pop("policy_scores", None)
        if isinstance(self, trl.GRPOTrainer) and not self.model.training:
            batch["old_per_token_logps"] = -3 - shifts(batch["completion_ids"])[0]
        return batch

    def _generate_single_turn(self, prompt_ids, *args, **kwargs):
        start = first_place(self, len(prompt_ids))
        completions = [completion_for(ids[0], (start + row) % GENERATIONS) for row, ids in enumerate(prompt_ids)]
        if isinstance(self, trl.RLOOTrainer):
            return completions
        sampled = [(-3 - shifts(np.array(ids))[0] - shifts(np.array(ids))[2]).tolist() for ids in completions]
        return completions, sampled, None

    def _get_per_token_logps_and_entropies(self, model, input_ids, mask, length, *args, **kwargs):
        log_probs, _, _ = super()._get_per_token_logps_and_entropies(model, input_ids, mask, length, *args, **kwargs)
        tokens = input_ids[:, -length:]
        old, reference, _ = shifts(tokens)
        shift = reference if model is self.ref_model else old if self.is_old_policy else 0
        return 0 * log_probs - 3 - shift, tokens / 10, None


def policy_trainer(kind, model, prompts, stream=False, vllm_mode=None, base=None, **config):
    base = base or {"grpo": trl.GRPOTrainer, "rloo": trl.RLOOTrainer}[kind]
    data = {"train_dataset": prompt_dataset(8), "eval_dataset": prompt_dataset(prompts, stream)}
    config = {"num_iterations": 2, "beta": BETA, "epsilon": EPSILON, "reward_weights": WEIGHTS} | config
    if kind == "grpo":
        config |= {"use_bias_correction_kl": False, "scale_rewards": "none"}
    trainer = make_trainer(
        kind,
        model,
        trainer_class=type("Scripted", (ScriptedScores, base), {}),
        script=None,
        trainer_kwargs=data | {"reward_funcs": [always, sometimes]},
        **config,
    )
    if vllm_mode:
        trainer.use_vllm, trainer.vllm_generation = True, SimpleNamespace(sleep=lambda: None)
        trainer.vllm_importance_sampling_mode = vllm_mode
        trainer.vllm_importance_sampling_clip_min, trainer.vllm_importance_sampling_clip_max = 0.3, 1.5
    return trainer


def run_policy_training(kind, model, steps, **config):
    """One window, which covers the 8 prompts."""
    trainer = policy_trainer(kind, model, 1, max_steps=steps, logging_steps=steps, **config)
    trainer.train()
    return trainer.state.log_history[0]


def without_prefix(metrics):
    return {key.removeprefix("eval_"): value for key, value in metrics.items()}


def run_policy_evaluation(kind, model, prompts, **config):
    return without_prefix(policy_trainer(kind, model, prompts, **config).evaluate())


def expected_policy_metrics(kind, prompts, loss_type="dapo", vllm_mode=None):
    """Has `loss`, which is that of evaluation."""
    samples = [completion_for(FIRST_WORD + index, place) for index in range(prompts) for place in range(GENERATIONS)]
    tokens = np.concatenate(samples)
    lengths = np.array([len(ids) for ids in samples])
    ended = np.array([ids[-1] == EOS for ids in samples])
    scores = np.array([always(samples, lambda *args: None), sometimes(samples)], dtype=float)
    rewards = np.nansum(scores.T * WEIGHTS, axis=1)
    old, reference, sampler = shifts(tokens)

    def by_row(values):
        return np.array([part.sum() for part in np.split(values, lengths.cumsum()[:-1])])

    expected = {
        "completions/clipped_ratio": 1 - ended.mean(),
        "reward": rewards.mean(),
        "reward_std": rewards.std(ddof=1),
        "entropy": (tokens / 10).mean(),
        "word_count": lengths.mean(),
    }
    for name, statistic in {"mean": np.mean, "min": np.min, "max": np.max}.items():
        expected[f"completions/{name}_length"] = statistic(lengths)
        expected[f"completions/{name}_terminated_length"] = statistic(lengths[ended])
    for name, values in zip(("always", "sometimes"), scores, strict=True):
        expected |= {f"rewards/{name}/mean": np.nanmean(values), f"rewards/{name}/std": np.nanstd(values, ddof=1)}

    kl = np.exp(-reference) + reference - 1 if kind == "grpo" else reference - old
    groups = (rewards if kind == "grpo" else rewards - BETA * by_row(kl)).reshape(prompts, GENERATIONS)
    advantages = (groups - groups.mean(1, keepdims=True)).flatten()
    if kind == "grpo":
        advantages, ratio = advantages.repeat(lengths), np.exp(old)
    else:
        advantages, ratio = advantages * GENERATIONS / (GENERATIONS - 1), np.exp(by_row(old))
    low, high = (ratio < 1 - EPSILON) & (advantages < -1e-9), (ratio > 1 + EPSILON) & (advantages > 1e-9)
    surrogate = -np.minimum(ratio * advantages, ratio.clip(1 - EPSILON, 1 + EPSILON) * advantages)
    expected |= {
        "kl": kl.mean(),
        "frac_reward_zero_std": (np.ptp(groups, axis=1) == 0).mean(),
        "clip_ratio/low_mean": low.mean(),
        "clip_ratio/high_mean": high.mean(),
        "clip_ratio/region_mean": (low | high).mean(),
    }
    if kind == "rloo":
        return expected | {
            "clip_ratio/low_min": float(low.min()),
            "clip_ratio/high_max": float(high.max()),
            "loss": surrogate.mean(),
        }

    expected["clip_ratio/low_min"] = (by_row(low) / lengths).min()
    expected["clip_ratio/high_max"] = (by_row(high) / lengths).max()
    losses = surrogate + BETA * kl
    expected["loss"] = {
        "dapo": losses.mean(),
        "bnpo": losses.mean(),
        "grpo": (by_row(losses) / lengths).mean(),
        "dr_grpo": by_row(losses).mean() / MAX_COMPLETION_LENGTH,
    }[loss_type]
    if vllm_mode:
        del expected["loss"]
        raw = np.exp(sampler if vllm_mode == "token_truncate" else by_row(sampler))
        outside = (raw < 0.3) | (raw > 1.5)
        corrected = raw.clip(0.3, 1.5) if vllm_mode == "token_truncate" else np.where(outside, 0, raw)
        expected["sampling/sampling_logp_difference/mean"] = abs(sampler).mean()
        expected["sampling/sampling_logp_difference/max"] = abs(sampler).max()
        expected["sampling/frac_modified_importance_sampling_ratio"] = outside.mean()
        for name, statistic in {"mean": np.mean, "min": np.min, "max": np.max}.items():
            expected[f"sampling/importance_sampling_ratio/{name}"] = statistic(corrected)
            expected[f"sampling/raw_importance_sampling_ratio/{name}"] = statistic(raw)
    return expected


def lookup(key: int) -> int:
    """
    Fails for odd keys.

    Args:
        key: What to look up.
    """
    return [key][key % 2]


TOOL_KEYS = [[0, 1, 3], [], [2], [], [5]]  # the calls in each of a prompt's completions


def tool_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="<|im_end|>", padding_side="left")
    tokenizer.chat_template = files("trl").joinpath("chat_templates/qwen3.jinja").read_text()
    return tokenizer


def run_tool_evaluation(**config):
    tokenizer = tool_tokenizer()

    class CallsTools(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            replies = []
            for text in tokenizer.batch_decode(prompt_ids):
                keys = [] if "<tool_response>" in text else TOOL_KEYS[int(text.partition("#row")[2][0])]
                calls = [json.dumps({"name": "lookup", "arguments": {"key": key}}) for key in keys]
                replies.append("\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls) or "Done.")
            return tokenizer([f"{reply}<|im_end|>" for reply in replies])["input_ids"], None, None

    rows = [{"prompt": [{"role": "user", "content": f"#row{row}"}]} for row in range(len(TOOL_KEYS))]
    data = {"train_dataset": Dataset.from_list(rows), "eval_dataset": Dataset.from_list(rows)}
    trainer = make_trainer(
        "grpo",
        tiny_model(vocab_size=len(tokenizer), max_position_embeddings=2048),
        trainer_class=CallsTools,
        script=None,
        trainer_kwargs=data | {"tools": [lookup], "processing_class": tokenizer},
        num_generations=2,
        max_completion_length=1000,
        **config,
    )
    return without_prefix(trainer.evaluate())


EXPECTED_TOOL_METRICS = {"tools/call_frequency": 5 / 5, "tools/failure_frequency": 3 / 5}


def run_rollout_evaluation(model, **config):
    def rollout(prompts, trainer):
        numbers = [int(prompt) for prompt in prompts[::2]]
        return {
            "prompt_ids": [[int(prompt)] for prompt in prompts],
            "completion_ids": [[9, EOS]] * len(prompts),
            "logprobs": None,
            "metrics": dict.fromkeys(["total_turns", "turns_max", "timing/generate", "depth", "speed"], numbers)
            | {"outcome": ["won"] * len(numbers)},
            "metric_kinds": {"depth": "min"},
            "metric_weights": {"speed": numbers},
        }

    def reward(prompts, log_metric, **kwargs):
        numbers = [int(prompt) for prompt in prompts]
        for kind in ("min", "max", "sum", "std"):
            log_metric(f"number/{kind}", numbers, reduce=kind)
        return numbers

    extras = {"rollout_func": rollout, "reward_funcs": reward, "eval_dataset": prompt_dataset(5)}
    return without_prefix(make_trainer("grpo", model, trainer_kwargs=extras, num_generations=2, **config).evaluate())


# The prompts are 3, 4, 5, 6 and 7, with two completions each.
EXPECTED_ROLLOUT_METRICS = {"total_turns": 25, "turns_max": 7, "timing/generate": 5, "depth": 3, "speed": 135 / 25}
EXPECTED_ROLLOUT_METRICS |= {"number/min": 3, "number/max": 7, "number/sum": 50, "number/std": (20 / 9) ** 0.5}


def pairs():
    rng = random.Random(0)
    return [[random_words(rng, rng.randint(1, 9)) for _ in range(2)] for _ in range(11)]


def scorer():
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(tiny_config(num_labels=1))


def reward_trainer(folder, stream=False, **config):
    rows = [
        {"chosen": as_text(chosen), "rejected": as_text(rejected), "margin": row / 10}
        for row, (chosen, rejected) in enumerate(pairs())
    ]
    dataset = Dataset.from_list(rows).to_iterable_dataset() if stream else Dataset.from_list(rows)
    defaults = {"use_cpu": DEVICE == "cpu", "bf16": False, "report_to": "none", "save_strategy": "no"}
    defaults |= {"learning_rate": 0.0, "logging_strategy": "epoch", "num_train_epochs": 1, "disable_tqdm": True}
    args = trl.RewardConfig(output_dir=folder, max_steps=1 if stream else -1, **defaults | config)
    return trl.RewardTrainer(
        scorer(), args=args, train_dataset=dataset, eval_dataset=dataset, processing_class=tiny_tokenizer()
    )


def run_reward_training(folder, **config):
    trainer = reward_trainer(folder, **config)
    trainer.train()
    return trainer.state.log_history[0]


def run_reward_evaluation(folder, **config):
    return without_prefix(reward_trainer(folder, **config).evaluate())


def expected_reward_metrics(training):
    model = scorer().eval()
    scores = np.array([[model(torch.tensor([[*ids, EOS]])).logits.item() for ids in pair] for pair in pairs()])
    margins = scores[:, 0] - scores[:, 1]
    expected = {"min_reward": scores.min(), "mean_reward": scores.mean(), "max_reward": scores.max()}
    expected |= {"accuracy": (margins > 0).mean(), "margin": margins.mean()}
    if training:
        return expected | {"num_tokens": sum(len(ids) + 1 for pair in pairs() for ids in pair)}
    return expected | {"loss": np.log1p(np.exp(np.arange(len(margins)) / 10 - margins)).mean()}


def run_log_from_one_process(model, **config):
    """A reward function logs on the main process alone, in the middle of a window."""
    trainer = policy_trainer("grpo", model, 1, max_steps=8, logging_steps=8, **config)
    first_reward = trainer.reward_funcs[0]

    def logging_reward(**kwargs):
        if trainer.accelerator.is_main_process:
            trainer.log({"note": 1.0})
        return first_reward(**kwargs)

    trainer.reward_funcs[0] = logging_reward
    trainer.train()
    return next(entry for entry in trainer.state.log_history if "loss" in entry)


def run_scenario(scenario, **job):
    return scenario(**job)
