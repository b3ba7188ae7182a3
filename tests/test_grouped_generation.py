"""The grouped loop samples what `model.generate` would, with less work, and leaves the model alone."""

import logging
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import TopPLogitsWarper

from trl import GRPOTrainer
from trl.generation import grouped_cache, linears, loop
from trl.generation.sampler import draw, without_full_sorts

from .metric_scenarios import lookup, tool_tokenizer
from .processes import run_elsewhere
from .rollout_checks import (
    DISTINCT,
    ENDS,
    GROUPED,
    OWN_CACHE,
    PROMPTS,
    assert_same_probabilities,
    completions,
    generate,
)
from .scripted_training import make_trainer, prompts, summary_of_training
from .tiny_models import DEVICE, save_tiny_model, tiny_model


pytest_plugins = ["tests.fixtures"]
both_caches = pytest.mark.parametrize("way", [GROUPED, OWN_CACHE], ids=["grouped", "own"])


@both_caches
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3_moe"])
def test_greedy_tokens_and_probabilities_are_generates(model_type, way):
    model = tiny_model(model_type).eval()
    assert completions(generate(model, kwargs=way)) == completions(generate(model))
    assert_same_probabilities(model, way=way)


@pytest.mark.parametrize("attention", ["eager", None])
@pytest.mark.parametrize("kind", ["window", "soft-capping", "latent", "hybrid"])
def test_only_plain_attention_takes_the_grouped_cache(kind, attention):
    """Kernels differ in whether they apply a soft cap, so the one that scores must decide."""
    model_type = {"window": "mistral", "soft-capping": "gemma2", "latent": "deepseek_v3", "hybrid": "lfm2"}[kind]
    settings = {"window": {"sliding_window": 6}, "soft-capping": {"layer_types": ["full_attention"] * 2}}
    model = tiny_model(model_type, attention, **settings.get(kind, {})).eval()
    assert loop.takes_grouped_cache(tiny_model()) and not loop.takes_grouped_cache(model)
    assert_same_probabilities(model, way=OWN_CACHE)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.6},
        {"top_k": 9},
        {"top_p": 0.8},
        {"min_p": 0.1},
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 1, "bad_words_ids": [[5]]},
        {"min_new_tokens": 4, "suppress_tokens": [11, 12]},
        {"temperature": 1.4, "top_k": 30, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.2},
    ],
    ids=str,
)
def test_sampling_settings_give_generates_probabilities(settings):
    assert_same_probabilities(tiny_model().eval(), **settings)


def test_settings_of_the_models_own_generation_config_hold():
    model = tiny_model().eval()
    model.generation_config.repetition_penalty = 3.0
    assert (
        completions(generate(model, kwargs=GROUPED))
        == completions(generate(model))
        != completions(generate(tiny_model()))
    )


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("dora", [False, True], ids=["LoRA", "DoRA"])
def test_an_adapter_is_followed(attention, dora):
    adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False, use_dora=dora, task_type="CAUSAL_LM")
    assert_same_probabilities(get_peft_model(tiny_model(attn_implementation=attention), adapter).eval())


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16 weights", "autocast"])
def test_bf16_gives_generates_probabilities_up_to_rounding(autocast):
    model = tiny_model(attention_bias=True).eval().to(torch.float32 if autocast else torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        assert_same_probabilities(model, tolerance=0.2)  # 5% of a log-probability, where the weights are large


@pytest.mark.parametrize("rows", [PROMPTS, [DISTINCT[0]] * 12 + DISTINCT[1:], [DISTINCT[0]] * 8], ids=len)
@pytest.mark.parametrize("steps_between_checks", [1, 5])
@both_caches
def test_the_cache_grows_and_shrinks_and_rows_may_be_dropped_late(rows, steps_between_checks, way):
    checks = dict.fromkeys(loop.STEPS_BETWEEN_CHECKS, steps_between_checks)
    with patch.object(grouped_cache, "_CAPACITY_STEP", 3), patch.dict(loop.STEPS_BETWEEN_CHECKS, checks):
        assert_same_probabilities(tiny_model().eval(), rows, way=way, max_new_tokens=41)


def shapes_of_forward_passes(model, **settings):
    inputs, logits = [], []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: inputs.append(tuple(args[0].shape)))
    model.lm_head.register_forward_hook(lambda *hook: logits.append(tuple(hook[2].shape[:2])))
    with patch.dict(loop.STEPS_BETWEEN_CHECKS, accelerator=1):
        return inputs, logits, completions(generate(model, kwargs=GROUPED, **settings))


def test_each_prefix_is_prefilled_once_and_a_row_is_decoded_only_until_it_ends():
    inputs, logits, rows = shapes_of_forward_passes(tiny_model().eval(), do_sample=True)
    prefixes = {tuple(ids[: end + 1]) for ids in DISTINCT for end in range(len(ids))}
    assert (inputs[0], logits[0]) == ((1, len(prefixes)), (1, len(DISTINCT)))
    assert inputs[1:] == [(sum(len(ids) > step for ids in rows), 1) for step in range(1, max(map(len, rows)))]


def test_greedy_decodes_a_prompt_once():
    inputs, _, _ = shapes_of_forward_passes(tiny_model().eval(), min_new_tokens=2)
    assert inputs[1] == (len(DISTINCT), 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_free_memory_changes_no_logit(dtype):
    def logits_with(free_memory):
        model, logits = tiny_model(hidden_size=512, intermediate_size=1024).eval(), []
        model.lm_head.register_forward_hook(lambda *hook: logits.append(hook[2].flatten()))
        with patch.object(linears, "_free_memory", lambda device: free_memory):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.bfloat16):
                generate(model, kwargs=GROUPED, do_sample=True, max_new_tokens=30)
        return torch.cat(logits)

    assert torch.equal(logits_with(0), logits_with(2**40))


def assert_counts_fit(counts, probabilities):
    expected = probabilities * counts.sum()
    assert not counts[expected == 0].any()
    cells = expected > 5
    chi_square, freedom = ((counts - expected)[cells] ** 2 / expected[cells]).sum(), int(cells.sum())
    assert freedom > 20
    assert abs(chi_square - freedom) < 5 * (2 * freedom) ** 0.5


def test_a_draw_follows_the_softmax_across_blocks_of_the_vocabulary():
    torch.manual_seed(0)
    scores = torch.randn(300) * 1.5
    scores[100:260] = scores[::7] = -torch.inf
    assert_counts_fit(draw(scores.expand(50_000, -1)).bincount(minlength=300), scores.softmax(0))


@pytest.mark.parametrize("top_p", [0.1, 0.9, 0.999])
def test_top_p_keeps_the_fewest_likeliest_tokens_and_sorts_only_a_row_that_needs_it(top_p):
    torch.manual_seed(0)
    scores = torch.randn(4, 20_000) * torch.tensor([[8.0], [6.0], [3.0], [0.1]])
    with patch("torch.sort", wraps=torch.sort) as sort:
        kept = without_full_sorts([TopPLogitsWarper(top_p)])(None, scores)
    for own, row in zip(kept, scores, strict=True):
        probabilities, order = row.double().softmax(0).sort(descending=True)
        count, needed = int(own.isfinite().sum()), int((probabilities.cumsum(0) < top_p).sum()) + 1
        assert abs(count - needed) <= needed // 500  # float32 sums decide the last of thousands
        assert torch.equal(own[order[:count]], row[order[:count]])
    assert sum(len(call.args[0]) for call in sort.call_args_list) == {0.1: 0, 0.9: 1, 0.999: 2}[top_p]


def test_the_rows_of_a_group_are_independent_draws():
    model = tiny_model().eval()
    torch.manual_seed(0)
    first = generate(model, [DISTINCT[1]] * 20_000, GROUPED, do_sample=True, top_k=0, max_new_tokens=1)[:, -1].cpu()
    with torch.no_grad():
        alone = model(torch.tensor([DISTINCT[1]], device=DEVICE)).logits[0, -1].softmax(0).cpu()
    assert_counts_fit((first[::2] * 64 + first[1::2]).bincount(minlength=64**2), alone.outer(alone).flatten())


def test_a_seed_gives_the_same_run_twice_and_other_samples_than_upstreams(kind, llama):
    def weights(**config):
        return summary_of_training(kind=kind, model=llama, script=None, **config)["weights"]["lm_head.weight"]

    torch.testing.assert_close(weights(), weights(), atol=0 if DEVICE == "cpu" else 1e-5, rtol=0)
    assert not torch.allclose(weights(), weights(grouped_generation=False))


def greedy_rollouts(trainer):
    trainer.generation_config.do_sample = False
    return trainer._generate(list(prompts()["prompt"]))[1]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "LoRA"])
def test_rollouts_use_the_current_weights(kind, llama, lora, caplog):
    extras = {"peft_config": LoraConfig(target_modules="all-linear") if lora else None}
    trainer = make_trainer(
        kind, llama, script=None, trainer_kwargs=extras, learning_rate=2.0, activation_checkpointing=True
    )
    with caplog.at_level(logging.WARNING):
        before = greedy_rollouts(trainer)
    assert "grouped_generation: on" in caplog.text
    trainer.generation_config.do_sample = True
    trainer.train()
    after = greedy_rollouts(trainer)
    trainer._grouped_generation.is_wanted = False
    assert before != after == greedy_rollouts(trainer)


def test_the_turns_after_tool_calls_are_generates():
    tokenizer = tool_tokenizer()
    calls = [f'<tool_call>\n{{"name": "lookup", "arguments": {{"key": {key}}}}}\n</tool_call>' for key in (0, 0, 123)]
    first_turns = tokenizer([f"{text}<|im_end|>" for text in [*calls, "No call."]])["input_ids"]

    class CallsFirst(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, images, num_generations):
            if num_generations == 1:
                return super()._generate_single_turn(prompt_ids, images, num_generations)
            return list(first_turns), None, None

    def completion_ids(**config):
        seen = []

        def reward(completion_ids, **kwargs):
            seen.extend(completion_ids)
            return [float(row) for row in range(4)]

        dataset = Dataset.from_dict({"prompt": [[{"role": "user", "content": "Look it up."}]]})
        extras = {"tools": [lookup], "processing_class": tokenizer, "train_dataset": dataset, "reward_funcs": reward}
        config |= {"generation_kwargs": {"do_sample": False, "max_new_tokens": 12}, "max_completion_length": 400}
        config |= {"per_device_train_batch_size": 4, "max_steps": 1, "script": None, "trainer_class": CallsFirst}
        model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=2048)
        make_trainer("grpo", model, trainer_kwargs=extras, **config).train()
        return seen

    grouped = completion_ids()
    assert grouped == completion_ids(grouped_generation=False)
    assert [len(ids) > len(first) + 12 for ids, first in zip(grouped, first_turns, strict=True)] == [True] * 3 + [
        False
    ]


@pytest.mark.parametrize("fails", [False, True], ids=["ends", "fails"])
def test_a_rollout_leaves_the_model_as_it_was(fails):
    model = tiny_model().to(DEVICE).train()

    def state():
        modules = [(m.training, "forward" in vars(m), len(m._forward_pre_hooks)) for m in model.modules()]
        return modules, model.config.to_dict(), model.config._attn_implementation, model.generation_config.to_dict()

    def fail_in_a_decoding_step(module, args):
        if fails and args[0].size(1) == 1:
            raise RuntimeError("out of memory")

    model.model.norm.register_forward_pre_hook(fail_in_a_decoding_step)
    before, weights = state(), {name: weight.clone() for name, weight in model.state_dict().items()}
    with torch.autocast(DEVICE, torch.bfloat16), pytest.raises(RuntimeError) if fails else torch.no_grad():
        generate(model, kwargs=GROUPED)
    assert state() == before
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "config", "cause"),
    [
        ("llama", {"generation_kwargs": {"use_cache": False}}, "it does not serve `use_cache=False`"),
        ("llama", {"generation_kwargs": {"num_beams": 2}}, "it does not serve beam sample"),
        ("gemma2", {"cache_implementation": "static"}, "it does not serve a static cache with sliding windows"),
        ("llama", {"neftune_noise_alpha": 5.0}, "NEFTune"),
        ("llama", {"disable_dropout": False}, "`model.layers.0.self_attn` draws noise"),
    ],
    ids=str,
)
def test_what_it_cannot_serve_falls_back_to_upstreams_samples_and_says_why(
    kind, tmp_path, model_type, config, cause, caplog
):
    model = save_tiny_model(tmp_path, model_type, attention_dropout=0.1)
    job = {"kind": kind, "model": model, "script": None, "max_completion_length": 5}
    with caplog.at_level(logging.WARNING):
        weights = summary_of_training(**job, **config)["weights"]
    assert sum(f"grouped_generation: off, because {cause}" in message for message in caplog.messages) == 1
    expected = summary_of_training(**job, **config, grouped_generation=False)["weights"]
    torch.testing.assert_close(weights, expected, atol=0 if DEVICE == "cpu" else 1e-5, rtol=0)


def test_two_processes_whose_rollouts_end_at_different_times_train_together(llama, tmp_path):
    job = {"model": llama, "script": None, "use_cpu": True, "ddp_backend": "gloo", "per_device_train_batch_size": 2}
    job |= {"generation_kwargs": {"eos_token_id": ENDS}, "max_completion_length": 60, "max_steps": 3}
    for first, second in zip(
        *run_elsewhere(summary_of_training, [job | {"kind": k} for k in ("grpo", "rloo")], tmp_path, 2), strict=True
    ):
        assert len(first["input_shapes"]) != len(second["input_shapes"])
        torch.testing.assert_close(first["weights"], second["weights"], atol=0, rtol=0)
