"""Rows with images, against each run alone through the model."""

from functools import partial

import pytest
import torch
from accelerate import Accelerator

from trl import GRPOConfig
from trl.prefix.images import SHARED_IMAGES
from trl.scoring.tokens import TokenScorer
from trl.trainer.utils import add_fused_lm_head

from .image_families import logits_alone, process, rows_with_images, vision_model
from .tiny_models import DEVICE, PAD, flat_gradient, relative_error, short_run


@pytest.mark.parametrize("family", [*sorted(SHARED_IMAGES), "gemma4, both ways"])
def test_scores_and_gradients_are_those_of_each_row_alone(family):
    model = vision_model(family)
    rows = rows_with_images(model)
    expected = torch.cat(
        [
            logits_alone(model, prompt + ending, images)[len(prompt) - 1 : -1].log_softmax(1)[
                range(len(ending)), ending
            ]
            for prompt, images, ending in rows
        ]
    )
    weights = torch.randn(len(expected), device=DEVICE)
    (weights @ expected).backward()
    expected_gradient = flat_gradient(model)
    model.zero_grad()

    add_fused_lm_head(model)
    scorer = TokenScorer(short_run(GRPOConfig), Accelerator(cpu=DEVICE == "cpu"), lambda *sample: None, model)
    scorer.share_policy(None, aux_loss=False)
    left, right = (max(len(row[part]) for row in rows) for part in (0, 2))
    ids = torch.tensor([[PAD] * (left - len(p)) + p + c + [PAD] * (right - len(c)) for p, _, c in rows], device=DEVICE)
    labels = ids.masked_fill((ids == PAD) | (torch.arange(left + right, device=DEVICE) < left), -100)
    processed = []

    def counting(images, ids):
        processed.extend(images)
        return process(model, images, ids)

    inputs = scorer.images(model, counting, [images for _, images, _ in rows], ids)
    score = partial(scorer, model, labels, input_ids=ids, attention_mask=(ids != PAD).long(), **inputs)
    actual = score().log_probs[labels[:, 1:] != -100]
    assert len(processed) == 4  # of 7 rows with images
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    (weights @ actual).backward()
    assert relative_error(flat_gradient(model), expected_gradient) < 1e-4

    scorer.args.token_budget = 30  # several passes, which carry images
    with torch.no_grad():
        torch.testing.assert_close(score().log_probs[labels[:, 1:] != -100], expected, atol=1e-4, rtol=0)
