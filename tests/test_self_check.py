"""A fast path that is wrong on this machine's kernels falls back by itself, and proving one changes nothing."""

import logging
import os

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from trl.prefix.mixers import attention

from .by_hand import Rollouts, policy_gradient
from .processes import run_elsewhere
from .scripted_training import make_trainer, train
from .shrunk_models import shrunk_model
from .tiny_models import relative_error, tiny_model, tiny_tokenizer


def break_delta_rule(monkeypatch, change):
    kernel = modeling_qwen3_5.torch_chunk_gated_delta_rule

    def broken(*args, initial_state=None, **kwargs):
        return kernel(*args, initial_state=None if initial_state is None else change(initial_state), **kwargs)

    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", broken)


def refuse(state):
    raise NotImplementedError("no initial state")


def slowly_forgetting():
    model = shrunk_model("qwen3_5_text")
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-3)
    return model


@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (torch.zeros_like, "hidden states differ by"),
        (torch.detach, "a prefix's gradients differ by"),
        (refuse, "NotImplementedError: no initial state"),
    ],
    ids=["ignores its state", "gives its state no gradient", "raises"],
)
def test_a_broken_kernel_is_found_and_the_update_is_right(monkeypatch, caplog, change, finding, bf16):
    break_delta_rule(monkeypatch, change)
    rollouts = Rollouts()
    extras = {"reward_funcs": rollouts, "processing_class": tiny_tokenizer()}
    with caplog.at_level(logging.WARNING):
        settings = {"max_steps": 1, "max_grad_norm": 0.0, "learning_rate": 0.0, "bf16": bf16}
        trainer, record = train("grpo", slowly_forgetting(), trainer_kwargs=extras, **settings)
    assert f"share_prompts: off, because its self-check failed here ({finding}" in caplog.text
    assert "share_prompts: on" not in caplog.text
    expected = policy_gradient("grpo", slowly_forgetting().to(trainer.model.device), rollouts.rows)
    assert relative_error(record.gradients[0], expected) < (0.2 if bf16 else 1e-4)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "nemotron_h", "gemma4_text", "gpt_oss"])
def test_rounding_in_bf16_is_not_taken_for_a_fault(family, caplog):
    with caplog.at_level(logging.WARNING):
        extras = {"processing_class": tiny_tokenizer()}
        make_trainer("grpo", shrunk_model(family).bfloat16(), trainer_kwargs=extras, bf16=True)
    assert "share_prompts: on" in caplog.text


def test_it_leaves_no_trace():
    def state(**settings):
        model = tiny_model().train()
        model.model.norm.eval()
        make_trainer("grpo", model, trainer_kwargs={"processing_class": tiny_tokenizer()}, **settings)
        assert all(weight.grad is None for weight in model.parameters())
        hooks = [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()]
        return torch.rand(1).item(), [module.training for module in model.modules()], hooks

    assert state() == state(share_prompts=False)


def shares_with_a_fault_on_the_last_process():
    if os.environ["RANK"] == "1":
        attention._Round._mask = lambda *args: None
    extras = {"processing_class": tiny_tokenizer()}
    _, record = train("grpo", tiny_model(), trainer_kwargs=extras, use_cpu=True, ddp_backend="gloo")
    return record.packed


def test_all_processes_fall_back_if_one_must(tmp_path):
    assert run_elsewhere(shares_with_a_fault_on_the_last_process, [{}], tmp_path, processes=2) == [[False], [False]]
