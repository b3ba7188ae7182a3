"""Images in a tree. A row's first placeholder token gives way to a key, which only rows with the same images share.

The key also covers every token up to the last placeholder, so rows never part between or within images.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from datasets.fingerprint import Hasher

from .tree import Layout


# Each puts its images where its placeholders are, in order, and has a parity test.
SHARED_IMAGES = frozenset(
    "gemma3 gemma4 idefics3 llava qwen2_vl qwen2_5_vl qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe smolvlm".split()
)

# Lists of images and the tokens that hold their placeholders -> the model's inputs for them.
Processor = Callable[[list[list[Any]], torch.Tensor], dict[str, Any]]


def fingerprint(images: list[Any] | None) -> str:
    return "".join(map(Hasher.hash, images or ()))


@dataclass(frozen=True)
class RowImages:
    images: list[Any]
    key: int  # negative, unlike any token
    positions: range  # from the first placeholder to the last

    @classmethod
    def find(cls, images: list[Any], tokens: np.ndarray, placeholder: int) -> "RowImages":
        places = np.flatnonzero(tokens == placeholder)
        if not len(places):
            raise ValueError("A row has images, but its tokens have no placeholder for them. Check the chat template.")
        first, after = int(places[0]), int(places[-1]) + 1
        digest = hashlib.sha256(fingerprint(images).encode() + tokens[first:after].tobytes()).digest()
        return cls(images, -1 - (int.from_bytes(digest[:8]) >> 1), range(first, after))


def _grid_positions(backbone: Any, layout: Layout, tokens: torch.Tensor, inputs: dict[str, Any]) -> torch.Tensor:
    """(3, 1, slots), as if each node began at 0. Notes in each node how far its images move the later positions."""
    # With a token at the end, the last node too has a successor whose position tells its length.
    tokens, types = (torch.nn.functional.pad(each, (0, 1)) for each in (tokens, inputs["mm_token_type_ids"]))
    in_one_row = backbone.get_rope_index(tokens, mm_token_type_ids=types, image_grid_thw=inputs["image_grid_thw"])[0]
    sizes = [len(node) for node in layout.computed]
    starts = in_one_row[0, 0].cpu().numpy()[np.cumsum([0, *sizes])]
    for node, advance in zip(layout.computed, np.diff(starts), strict=True):
        node.shift = int(advance) - len(node)
    return in_one_row[..., :-1] - torch.from_numpy(np.repeat(starts[:-1], sizes)).to(in_one_row.device)


def image_inputs(
    model: Any, layout: Layout, images: dict[int, list[Any]], process: Processor, device: torch.device
) -> dict[str, Any]:
    """The model's inputs for a tree whose rows have `images`, by key. Those of carried nodes are left out."""
    tokens = torch.from_numpy(np.where(layout.tokens < 0, model.config.image_token_id, layout.tokens))[None].to(device)
    wanted = [images[key] for key in layout.tokens[layout.tokens < 0].tolist()]
    inputs = process(wanted, tokens) if wanted else {}
    if wanted and "get_rope_index" in dir(type(model.base_model)):
        within = _grid_positions(model.base_model, layout, tokens, inputs)
    else:
        within = torch.from_numpy(np.concatenate([np.arange(len(node)) for node in layout.computed]))[None].to(device)
    starts = [node.start + sum(earlier.shift for earlier in node.path[:-1]) for node in layout.computed]
    starts_by_slot = torch.from_numpy(np.repeat(starts, [len(node) for node in layout.computed])).to(device)
    return inputs | {"input_ids": tokens, "position_ids": within + starts_by_slot}


def slots_seen_ahead(model: Any, layout: Layout) -> Callable[[int | None], np.ndarray | None]:
    """Given a layer's window: for each slot, how many later ones it sees. Gemma's images attend both ways."""
    is_image = (layout.tokens < 0) | (layout.tokens == model.config.image_token_id)
    others = np.append(np.flatnonzero(~is_image), len(is_image))
    slots = np.arange(len(is_image))
    ahead = np.pad(
        (others[np.searchsorted(others, slots)] - slots - 1).clip(0), (0, len(layout.positions) - len(slots))
    )
    in_all_layers = model.config.model_type == "gemma3"
    in_windows = vars(model.config.get_text_config()).get("use_bidirectional_attention") == "vision"
    return lambda window: ahead if ahead.any() and (in_all_layers or (in_windows and window is not None)) else None
