"""Training with `share_prompts`, against the same run without it."""

import random
from functools import partial

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PromptTuningConfig
from PIL import Image
from transformers import (
    AutoModelForCausalLM,
    CLIPImageProcessor,
    CLIPVisionConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)

from trl import GRPOTrainer, RLOOTrainer

from . import scripted_training
from .processes import run_elsewhere
from .scripted_training import (
    MAX_COMPLETION_LENGTH,
    make_trainer,
    prompts,
    scripted_completion,
    summary_of_training,
    switched_off,
)
from .tiny_models import (
    DEVICE,
    EOS,
    IMAGE,
    random_words,
    relative_error,
    save_tiny_model,
    tiny_config,
    tiny_tokenizer,
)


pytest_plugins = ["tests.fixtures"]


# These tests count forward passes, and skipping splits one in two.
WHOLE_BATCHES = switched_off("skip_zero_advantage")
train = partial(scripted_training.train, **WHOLE_BATCHES)

ACCUMULATED = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
WINDOW = {"sliding_window": 6, "use_sliding_window": True, "max_window_layers": 1}


def assert_same_training(kind, model, *, packed=True, tolerance=1e-4, **settings):
    """Sharing is left at its default in one run, so this also tests that it is on."""
    plain, expected = train(kind, model, share_prompts=False, **settings)
    shared, actual = train(kind, model, **settings)
    assert not expected.packed and actual.packed == packed
    assert len(expected.gradients) == plain.args.max_steps
    for gradient, expected_gradient in zip(actual.gradients, expected.gradients, strict=True):
        assert relative_error(gradient, expected_gradient) < tolerance
    losses = [[entry["loss"] for entry in t.state.log_history if "loss" in entry] for t in (shared, plain)]
    assert losses[0] == pytest.approx(losses[1], abs=tolerance, rel=tolerance)
    return shared, plain


def lora(**settings):
    config = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    return {"peft_config": config}


@pytest.mark.parametrize("loss_type", ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"])
def test_every_loss_type_has_the_same_gradients(llama, loss_type):
    assert_same_training("grpo", llama, loss_type=loss_type, beta=0.1, num_iterations=2, max_steps=3, **ACCUMULATED)


@pytest.mark.parametrize(
    "settings",
    [
        {"entropy_coef": 0.5},
        {"importance_sampling_level": "sequence", "loss_type": "grpo", "num_iterations": 2},
        {"cast_lm_head_to_fp32": True},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_other_terms_of_the_grpo_loss_have_the_same_gradients(llama, settings):
    assert_same_training("grpo", llama, **settings, **ACCUMULATED)


SETUPS = {
    "no reference": {"beta": 0.0},
    "reference": {"beta": 0.2},
    "temperature": {"temperature": 0.6},
    "iterations": {"num_iterations": 3, "max_steps": 4},
    "accumulation": ACCUMULATED,
    "group larger than a batch": {"num_generations": 8, **ACCUMULATED, "gradient_accumulation_steps": 4},
    "groups across batches": {"num_generations": 3, **ACCUMULATED},
    "two steps a generation": {**ACCUMULATED, "steps_per_generation": 6, "max_steps": 3},
    "steps across generations": {**ACCUMULATED, "steps_per_generation": 2, "num_iterations": 2, "max_steps": 4},
    "checkpointing": {"activation_checkpointing": True},
    "reentrant checkpointing": {
        "activation_checkpointing": True,
        "activation_checkpointing_kwargs": {"use_reentrant": True},
    },
    "empty completions": {"mask_truncated_completions": True, **ACCUMULATED},
    "padding to a multiple": {"pad_to_multiple_of": 16},
}


@pytest.mark.parametrize("setup", SETUPS)
def test_training_has_the_same_gradients(kind, llama, setup):
    assert_same_training(kind, llama, **SETUPS[setup])


@pytest.mark.parametrize("use_dora", [False, True], ids=["LoRA", "DoRA"])
def test_adapters_have_the_same_gradients(kind, llama, use_dora):
    assert_same_training(kind, llama, beta=0.2, activation_checkpointing=True, trainer_kwargs=lora(use_dora=use_dora))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bf16_is_as_close_to_fp32_as_without_sharing(kind, llama, dtype):
    settings = {"max_steps": 1, "activation_checkpointing": True, "beta": 0.0, **ACCUMULATED}
    exact = train(kind, llama, share_prompts=False, **settings)[1].gradients[0]
    settings |= {"bf16": True, "model_init_kwargs": {"dtype": dtype}}
    plain, shared = (train(kind, llama, share_prompts=share, **settings)[1] for share in (False, True))
    assert shared.packed
    assert relative_error(shared.gradients[0], plain.gradients[0]) < 0.05
    assert relative_error(shared.gradients[0], exact) < 1.5 * relative_error(plain.gradients[0], exact)


def test_one_token_completions_have_the_same_gradients(kind, llama):
    assert_same_training(kind, llama, script=lambda rng: random_words(rng, 1))


def test_a_step_of_empty_completions_changes_no_weight(kind, llama):
    _, record = train(kind, llama, script=lambda rng: random_words(rng, 3), mask_truncated_completions=True)
    assert record.packed and [gradient.any() for gradient in record.gradients] == [False, False]


def test_tool_output_is_read_but_not_trained_on(llama):
    def rollout(texts, trainer):
        rng = random.Random(trainer.state.global_step)
        completions = [scripted_completion(rng) for _ in texts]
        return {
            "prompt_ids": trainer.processing_class(texts)["input_ids"],
            "completion_ids": completions,
            "logprobs": None,
            "env_mask": [[int(not 2 <= index < 5) for index in range(len(ids))] for ids in completions],
        }

    assert_same_training("grpo", llama, beta=0.1, trainer_kwargs={"rollout_func": rollout}, **ACCUMULATED)


def test_a_subclass_with_its_own_loss_keeps_its_batches(kind, llama):
    class LossOfTheWholeBatch({"grpo": GRPOTrainer, "rloo": RLOOTrainer}[kind]):
        def _compute_loss(self, model, inputs):
            return super()._compute_loss(model, inputs) / inputs["completion_mask"].sum()

    assert_same_training(kind, llama, trainer_class=LossOfTheWholeBatch, **ACCUMULATED)


def test_evaluation_gives_the_same_numbers(kind, llama):
    settings = {"beta": 0.2, "per_device_eval_batch_size": 12, "trainer_kwargs": {"eval_dataset": prompts()}}
    shared, plain = (trainer.evaluate() for trainer in assert_same_training(kind, llama, **settings))
    for key in ("eval_loss", "eval_entropy", "eval_kl"):
        assert shared[key] == pytest.approx(plain[key], abs=1e-4)


def test_policy_old_policy_and_reference_each_read_a_prompt_once(kind, llama):
    dataset = Dataset.from_dict({"prompt": [" ".join([word] * 20) for word in ("7", "8", "9")]})
    firsts = iter(range(3, 64))
    _, record = train(
        kind,
        llama,
        script=lambda rng: [next(firsts), *random_words(rng, 3), EOS],
        trainer_kwargs={"train_dataset": dataset},
        beta=0.1,
        num_iterations=2,
        max_steps=1,
        **ACCUMULATED,
    )
    # Three groups, three times. A prompt's last token is in each pass that has one of its completions.
    assert 0 <= sum(length for _, length in record.input_shapes) - 3 * 3 * (20 + 4 * 4) < len(record.input_shapes)


@pytest.mark.parametrize(
    "model_type", ["llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "gemma2", "gemma3_text", "phi3", "gpt2"]
)
def test_common_architectures_take_the_fast_path(kind, model_type, tmp_path, caplog):
    model = save_tiny_model(tmp_path, model_type, **WINDOW)
    assert_same_training(kind, model, beta=0.1, activation_checkpointing=True)
    assert ["share_prompts: on" in line for line in caplog.messages if "share_prompts" in line] == [True, True]


def test_router_logits_that_no_loss_uses_do_not_get_in_the_way(tmp_path):
    model = save_tiny_model(tmp_path, "qwen3_moe", output_router_logits=True)
    assert_same_training("grpo", model, router_aux_loss_coef=0.0)


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
PROMPT_TUNING = {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)}
NOISY = {"disable_dropout": False}
# reason in the log: (model, run)
FALLBACKS = {
    "`qwen2_moe`": ({"model_type": "qwen2_moe", **WINDOW}, {}),  # its window never reaches the attention function
    "mlp` draws noise": ({"model_type": "mixtral", "router_jitter_noise": 0.1}, NOISY | {"router_aux_loss_coef": 0.0}),
    "`dynamic` RoPE": ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}}, {}),
    "`longrope` RoPE": (
        {"model_type": "phi3", "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 16},
        {},
    ),
    "bidirectional": ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, {}),
    "disable_dropout=True": ({"model_type": "gpt2", "resid_pdrop": 0.1}, NOISY),
    "self_attn` draws noise": ({"attention_dropout": 0.1}, NOISY),
    "lora_dropout": ({}, NOISY | {"trainer_kwargs": lora(lora_dropout=0.05)}),
    "PromptTuningConfig": ({}, {"trainer_kwargs": PROMPT_TUNING, "beta": 0.0}),
    "LoraConfig": ({}, {"trainer_kwargs": lora(alora_invocation_tokens=[5]), "beta": 0.0}),
    "NEFTune": ({}, {"neftune_noise_alpha": 5.0}),
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_what_cannot_be_exact_falls_back_and_says_why(kind, reason, tmp_path, caplog):
    model_settings, settings = FALLBACKS[reason]
    assert_same_training(kind, save_tiny_model(tmp_path, **model_settings), packed=False, **settings, **ACCUMULATED)
    (line,) = [line for line in caplog.messages if "share_prompts" in line]
    assert "share_prompts: off" in line and reason in line


def test_an_entropy_quantile_keeps_the_same_tokens(llama):
    assert_same_training("grpo", llama, top_entropy_quantile=0.4, **ACCUMULATED)


def test_an_adapters_default_dropout_does_not_get_in_the_way(llama):
    assert_same_training("grpo", llama, trainer_kwargs=lora(lora_dropout=0.05))


def test_images_train_as_in_a_padded_batch(kind, tmp_path):
    vision = CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    torch.manual_seed(0)
    config = LlavaConfig(vision_config=vision, text_config=tiny_config(), image_token_id=IMAGE)
    LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    processor = LlavaProcessor(
        CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8),
        tokenizer,
        patch_size=4,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
        chat_template="{% for m in messages %}{% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}",
    )
    # The same words with different images, which must not be taken for one prompt.
    rows = [
        {"prompt": [{"role": "user", "content": "7 8 9"}], "image": Image.new("RGB", (8, 8), colour)}
        for colour in ("red", "blue")
    ]
    data = {"train_dataset": Dataset.from_list(rows), "processing_class": processor}
    trainer, _ = assert_same_training(kind, str(tmp_path), trainer_kwargs=data)
    before = LlavaForConditionalGeneration.from_pretrained(tmp_path).model.multi_modal_projector.linear_1.weight
    assert not torch.equal(trainer.model.model.multi_modal_projector.linear_1.weight.cpu(), before)


def test_the_model_saves_reloads_and_generates_as_without_sharing(kind, llama, tmp_path):
    trainers = assert_same_training(kind, llama, activation_checkpointing=True)
    for name, trainer in zip(("shared", "plain"), trainers, strict=True):
        trainer.save_model(tmp_path / name)
    for file in ("config.json", "generation_config.json"):
        assert (tmp_path / "shared" / file).read_text() == (tmp_path / "plain" / file).read_text()

    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "shared").to(DEVICE)
    assert trainers[0].model.config._attn_implementation == reloaded.config._attn_implementation
    batch = tiny_tokenizer()(["5 6 7 8 9", "10 11"], padding=True, return_tensors="pt").to(DEVICE)
    options = {"max_new_tokens": MAX_COMPLETION_LENGTH, "return_dict_in_generate": True, "output_logits": True}
    trained, fresh = (model.eval().generate(**batch, **options).logits for model in (trainers[0].model, reloaded))
    assert torch.equal(torch.stack(trained), torch.stack(fresh))


def test_no_hook_is_left_on_attention(kind, llama):
    extras = {"eval_dataset": prompts()}
    trainer, record = train(kind, llama, beta=0.1, activation_checkpointing=True, trainer_kwargs=extras)
    trainer.evaluate()
    attentions = [layer.self_attn for model in (trainer.model, trainer.ref_model) for layer in model.model.layers]
    assert record.packed and not any(module._forward_pre_hooks or module._forward_hooks for module in attentions)


def test_a_second_trainer_can_reuse_the_model(llama):
    first = make_trainer("grpo", llama)
    _, again = train("grpo", first.model)
    _, expected = train("grpo", llama, share_prompts=False)
    assert again.packed and relative_error(again.gradients[0], expected.gradients[0]) < 1e-4


def test_two_processes_have_the_same_gradients(llama, tmp_path):
    settings = {"model": llama, "use_cpu": True, "ddp_backend": "gloo", "activation_checkpointing": True, "beta": 0.1}
    # A group spans both processes, and truncated completions are empty.
    settings |= {"num_generations": 8, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 6}
    settings |= {"mask_truncated_completions": True} | WHOLE_BATCHES
    jobs = [settings | {"kind": kind, "share_prompts": share} for kind in ("grpo", "rloo") for share in (True, False)]
    for runs in run_elsewhere(summary_of_training, jobs, tmp_path, processes=2):
        for shared, plain in (runs[:2], runs[2:]):
            assert shared["engine"] == "DistributedDataParallel"
            assert {rows for rows, _ in shared["input_shapes"]} == {1}
            assert relative_error(torch.stack(shared["gradients"]), torch.stack(plain["gradients"])) < 1e-4
