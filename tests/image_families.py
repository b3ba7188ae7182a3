"""Shrunk vision-language models, each with a stand-in for its processor. An image is (seed, height, width)."""

import torch
from transformers import AutoConfig

from .shrunk_models import IMAGE, build, shrunk_config
from .tiny_models import DEVICE


_PATCHES = {"patch_size": 2, "image_size": 8}
_QWEN = {"patch_size": 2, "deepstack_visual_indexes": [0, 1], "window_size": 8, "fullatt_block_indexes": [1]}


def vision_model(family):
    model_type = family.removesuffix(", both ways")
    extra = {"vision_config": AutoConfig.for_model("gemma4_vision")} if model_type == "gemma4" else {}
    config = shrunk_config(model_type, defaults=extra)
    vision = {"gemma4": {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 16}}
    config.vision_config.update(_QWEN if model_type.startswith("qwen") else vision.get(model_type, _PATCHES))
    config.update({"mm_tokens_per_image": 4, "scale_factor": 2, "image_seq_length": 16})
    if family != model_type:
        config.text_config.use_bidirectional_attention = "vision"
    return build(config).to(DEVICE).train()


def placeholders(model, image):
    _, height, width = image
    kind = model.config.model_type
    count = height * width // 4 if kind.startswith("qwen") else {"llava": 16}.get(kind, 4)
    return [60, *[IMAGE] * count, 61]


def process(model, images, ids):
    kind, images = model.config.model_type, [image for own in images if own for image in own]
    if not images:
        return {}

    def pixels(shape):
        return [torch.randn(shape(*size), generator=torch.Generator().manual_seed(seed)) for seed, *size in images]

    is_image = (ids == IMAGE).long()
    if kind.startswith("qwen"):
        inputs = {"pixel_values": torch.cat(pixels(lambda height, width: (height * width, 24)))}
        inputs |= {"image_grid_thw": torch.tensor([[1, *size] for _, *size in images]), "mm_token_type_ids": is_image}
    elif kind == "gemma4":
        grid = torch.cartesian_prod(torch.arange(4), torch.arange(4)).flip(1).expand(len(images), -1, -1)
        inputs = {"pixel_values": torch.stack(pixels(lambda *_: (16, 12))), "image_position_ids": grid}
        inputs["mm_token_type_ids"] = is_image
    else:
        shape = (1, 3, 8, 8) if kind in ("idefics3", "smolvlm") else (3, 8, 8)
        inputs = {"pixel_values": torch.stack(pixels(lambda *_: shape))}
        inputs |= {"token_type_ids": is_image} if kind == "gemma3" else {}
    return {name: tensor.to(DEVICE) for name, tensor in inputs.items()}


def logits_alone(model, tokens, images):
    ids = torch.tensor([tokens], device=DEVICE)
    return model(input_ids=ids, use_cache=False, **process(model, [images], ids)).logits[0]


def rows_with_images(model):
    """(prompt, images, completion): equal tokens with other images, two images, none, and one from a tool."""
    wide, other, tall = (0, 4, 8), (1, 4, 8), (2, 6, 4)
    one = [5, 6, *placeholders(model, wide), 7, 8, 9]
    two = [5, 6, *placeholders(model, wide), 10, *placeholders(model, tall), 11]
    return [
        (one, [wide], [20, 21, 22, 23]),
        (one, [wide], [20, 24]),
        (one, [other], [20, 21, 22]),
        (two, [wide, tall], [25, 26, 27]),
        ([5, 6, 7], [], [28, 29]),
        (one, [wide], [30]),
        ([*one[:-1], 12, 13], [wide], [31, 32]),
        (one, [wide, tall], [33, *placeholders(model, tall), 34]),
    ]
