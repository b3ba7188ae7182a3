"""Tiny vision-language models, whose tokenizer is the other tests'."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from .tiny_models import IMAGE, tiny_config


def tiny_qwen_vl():
    """It lays an image's tokens out on a grid. An image of 4 x 4 patches makes 4 tokens."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = tiny_config().to_dict() | {"rope_parameters": rope, "model_type": "qwen2_vl_text"}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    config = AutoConfig.for_model("qwen2_vl", text_config=text, vision_config=vision, image_token_id=IMAGE)
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config)
