"""Every fast path beside upstream's in bf16, with the device's own attention kernels. `make test-gpu` runs it."""

import pytest
import torch
from transformers.utils import is_flash_attn_2_available

from .reward_training import pair_rows, reward_trainer, tiny_reward_model
from .rollout_checks import assert_same_probabilities
from .scripted_training import Record, train
from .tiny_models import DEVICE, relative_error, save_tiny_model, tiny_model


needs_flash = pytest.mark.skipif(not is_flash_attn_2_available(), reason="needs a GPU and flash-attn")
pytestmark = pytest.mark.parametrize("attention", ["sdpa", pytest.param("flash_attention_2", marks=needs_flash)])
SIZES = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.05}
ROUNDING = 0.05


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_shared_prompts_and_skipped_rows_give_the_gradient(attention, kind, tmp_path):
    config = {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16", "attn_implementation": attention}, "beta": 0.0}
    config |= {"max_steps": 1, "trainer_kwargs": {"reward_funcs": lambda **_: [1.0] * 4 + [0.0, 1.0, 3.0, 0.5]}}
    model = save_tiny_model(tmp_path, **SIZES)
    _, fast = train(kind, model, **config)
    _, plain = train(kind, model, share_prompts=False, skip_zero_advantage=False, **config)
    assert [rows for rows, _ in fast.input_shapes] == [1, 1]  # the flat group, and the other
    assert relative_error(fast.gradients[0], plain.gradients[0]) < ROUNDING


def test_shared_prefixes_give_the_gradient(attention):
    records = [Record(), Record()]
    for record, share_prompts in zip(records, (True, False), strict=True):
        model = tiny_reward_model(attn_implementation=attention, **SIZES).bfloat16()
        extras = {"callbacks": [record]}
        trainer = reward_trainer(model, pair_rows(), trainer_kwargs=extras, bf16=True, share_prompts=share_prompts)
        model.get_input_embeddings().register_forward_pre_hook(record.on_forward)
        trainer.train()
        assert record.packed == share_prompts
    assert relative_error(records[0].gradients[0], records[1].gradients[0]) < ROUNDING


def test_grouped_generation_gives_the_log_probabilities(attention):
    model = tiny_model(attn_implementation=attention, **SIZES).to(DEVICE, torch.bfloat16).eval()
    assert_same_probabilities(model, tolerance=ROUNDING)
