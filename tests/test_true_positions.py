"""A row is scored at the positions at which it was sampled, whatever else is in its batch."""

from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from .by_hand import Rollouts, log_probabilities, policy_gradient
from .scripted_training import make_trainer, switched_off, train
from .tiny_models import DEVICE, IMAGE, PAD, relative_error, save_tiny_model, tiny_tokenizer
from .tiny_vision import tiny_qwen_vl


pytest_plugins = ["tests.fixtures"]
PATHS = {"default": {}, "plain": switched_off("share_prompts", "grouped_generation", "skip_zero_advantage")}
POSITIONS = {
    "learned": "gpt2",
    "offset": "opt",
    "rotary": "llama",
    "ALiBi": "bloom",
    "by column": "bart",
    "none": "rwkv",
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("model_type", POSITIONS.values(), ids=POSITIONS)
def test_the_update_is_that_of_each_sequence_run_alone(kind, path, model_type, tmp_path):
    sizes = {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0} if model_type == "opt" else {}
    folder, rollouts = save_tiny_model(tmp_path, model_type, **sizes), Rollouts()
    settings = {"max_steps": 1, "beta": 0.0, "max_grad_norm": 0.0, "gradient_accumulation_steps": 2, "script": None}
    _, record = train(kind, folder, trainer_kwargs={"reward_funcs": rollouts}, **settings, **PATHS[path])
    assert len({len(prompt) for prompt, _, _ in rollouts.rows}) == 4
    expected = policy_gradient(kind, AutoModelForCausalLM.from_pretrained(folder).to(DEVICE), rollouts.rows)
    assert relative_error(record.gradients[0], expected) < 1e-4


def test_a_model_that_lays_images_out_on_a_grid_keeps_its_own_positions(kind):
    model = tiny_qwen_vl()
    trainer = make_trainer(kind, model, beta=0.0, trainer_kwargs={"processing_class": tiny_tokenizer()})
    prompts, completion = [[5, *[IMAGE] * 4, 6], [7, 8, 9, 10, *[IMAGE] * 4, 11]], [12, 13, 14]
    images = [[pixels] for pixels in torch.randn(2, 16, 24, device=DEVICE)]

    def image_inputs(images, ids):
        grids = torch.tensor([[1, 4, 4]] * len(images), device=DEVICE)
        return {
            "pixel_values": torch.cat(sum(images, [])),
            "image_grid_thw": grids,
            "mm_token_type_ids": (ids == IMAGE).long(),
        }

    ids = torch.tensor([[PAD] * (9 - len(prompt)) + prompt + completion for prompt in prompts], device=DEVICE)
    with patch.object(trainer, "_get_image_inputs", image_inputs):
        scores, _, _ = trainer._get_per_token_logps_and_entropies(model, ids, (ids != PAD).long(), 3, images=images)
    for row, prompt in enumerate(prompts):
        own = image_inputs([images[row]], torch.tensor([prompt + completion], device=DEVICE))
        torch.testing.assert_close(scores[row], log_probabilities(model, prompt, completion, **own), atol=1e-4, rtol=0)
