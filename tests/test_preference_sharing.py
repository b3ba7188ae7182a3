"""DPO and KTO with shared prefixes train and log as they do on padded batches."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM

import trl

from .by_hand import gradient_of, log_probabilities
from .processes import run_elsewhere
from .reward_training import pair_rows
from .scripted_training import Record
from .tiny_models import DEVICE, EOS, IMAGE, as_text, relative_error, save_tiny_model, short_run, tiny_tokenizer
from .tiny_vision import tiny_qwen_vl


pytest_plugins = ["tests.fixtures"]
FRACTION = "sharing/computed_fraction"
DPO_LOSSES = (
    "sigmoid hinge ipo exo_pair nca_pair robust bco_pair sppo_hard aot aot_unpaired apo_zero apo_down discopop sft "
    "sigmoid_norm"
).split()
PAIRS = [row | {"prompt": as_text(range(10, 40)) + " " + row["prompt"]} for row in pair_rows(16)]


def run(kind, model, lora=False, **settings):
    trainer_class, config_class = {"dpo": (trl.DPOTrainer, trl.DPOConfig), "kto": (trl.KTOTrainer, trl.KTOConfig)}[
        kind
    ]
    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "eval_strategy": "steps",
    } | settings
    rows = [
        {"prompt": p["prompt"], "completion": p[side], "label": side == "chosen"}
        for p in PAIRS
        for side in ("chosen", "rejected")
    ]
    dataset, record = Dataset.from_list(PAIRS if kind == "dpo" else rows), Record()
    torch.manual_seed(0)
    trainer = trainer_class(
        model,
        args=short_run(config_class, eval_steps=2, **settings),
        train_dataset=dataset,
        eval_dataset=dataset.take(8),
        peft_config=LoraConfig(init_lora_weights=False) if lora else None,
        callbacks=[record],
    )
    trainer.train()
    timings = ("runtime", "second", "flos")
    logs = [{k: v for k, v in entry.items() if not k.endswith(timings)} for entry in trainer.state.log_history[:-1]]
    return torch.stack(record.gradients), logs


def assert_same(shared, plain):
    assert relative_error(shared[0], plain[0]) < 1e-4
    for ours, theirs in zip(shared[1], plain[1], strict=True):
        assert ours.pop(FRACTION if "loss" in ours else f"eval_{FRACTION}") < 0.75
        if ours.get("epoch") == shared[1][0]["epoch"]:  # rewards are 0 but for rounding, so either side may lead
            ours.pop("rewards/accuracies", None), theirs.pop("rewards/accuracies", None)
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("dpo", {"loss_type": name, "label_smoothing": 0.1}) for name in DPO_LOSSES]
    + [("dpo", {"use_weighting": True, "ld_alpha": 0.5}), ("kto", {"loss_type": "apo_zero_unpaired"})]
    + [
        (kind, settings)
        for kind in ("dpo", "kto")
        for settings in [
            {},
            {"precompute_ref_log_probs": True},
            {"lora": True, "activation_checkpointing": True, "token_budget": 40},
            {"token_budget": 10_000},
        ]
    ],
    ids=str,
)
def test_every_loss_has_the_same_gradients_and_logged_numbers(kind, settings, llama):
    assert_same(run(kind, llama, **settings), run(kind, llama, share_prompts=False, **settings))


@pytest.mark.parametrize("kind", ["dpo", "kto"])
def test_a_mixture_of_experts_has_the_same_auxiliary_loss(kind, tmp_path):
    model = save_tiny_model(tmp_path, "mixtral", router_aux_loss_coef=0.5)
    assert_same(run(kind, model), run(kind, model, share_prompts=False))


@pytest.mark.parametrize(("kind", "model_type"), [("dpo", "qwen3_next"), ("kto", "lfm2")])
def test_a_hybrid_shares_and_carries(kind, model_type, tmp_path):
    model, settings = save_tiny_model(tmp_path, model_type), {"activation_checkpointing": True, "token_budget": 140}
    assert_same(run(kind, model, **settings), run(kind, model, share_prompts=False, **settings))


def test_dpos_first_gradient_is_that_of_each_sequence_run_alone(llama):
    model, loss = AutoModelForCausalLM.from_pretrained(llama).to(DEVICE), 0
    for pair in PAIRS:
        prompt, chosen, rejected = ([*map(int, pair[name].split())] for name in ("prompt", "chosen", "rejected"))
        chosen, rejected = (log_probabilities(model, prompt, [*ids, EOS]).sum() for ids in (chosen, rejected))
        loss = loss - 0.1 * 0.5 * (chosen - rejected) / len(PAIRS)  # the sigmoid's slope, while the reference is equal
    gradients, _ = run("dpo", llama, per_device_train_batch_size=1, gradient_accumulation_steps=16, max_grad_norm=0)
    assert relative_error(gradients[0], gradient_of(model, loss)) < 1e-4


def test_the_log_says_once_that_batches_with_images_run_padded(caplog):
    args = short_run(trl.DPOConfig, per_device_train_batch_size=1)
    model, dataset = tiny_qwen_vl(), Dataset.from_list(PAIRS)
    trainer = trl.DPOTrainer(model, tiny_qwen_vl(), args, train_dataset=dataset, processing_class=tiny_tokenizer())
    ids = torch.tensor([[5, *[IMAGE] * 4, 6, 7, last] for last in (8, 9)])
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "completion_mask": (ids > 6).long()}
    batch |= {"pixel_values": torch.randn(32, 24), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
    trainer.data_collator = lambda rows: batch | {"mm_token_type_ids": (ids == IMAGE).long()}
    trainer.train()
    (line,) = [message for message in caplog.messages if "share_prompts: off" in message]
    assert "for some batches" in line and "pixel_values" in line


def test_two_processes_whose_losses_talk_to_each_other_keep_in_step(llama, tmp_path):
    job = {"model": llama, "use_cpu": True, "ddp_backend": "gloo"}
    jobs = [job | {"kind": kind, "share_prompts": share} for kind in ("dpo", "kto") for share in (True, False)]
    for runs in run_elsewhere(run, jobs, tmp_path, processes=2):
        assert_same(*runs[:2])
        assert_same(*runs[2:])
