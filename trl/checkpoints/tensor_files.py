"""Nested lists and dicts of tensors, images and plain values, in a file that loads without running code."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers.utils import is_vision_available


if is_vision_available():
    from PIL import Image

FORMAT_VERSION = 1


def save_nested(value: Any, file: Path) -> None:
    """Raises `TypeError`, and writes nothing, for a value of another kind."""
    tensors: dict[str, torch.Tensor] = {}
    storages: set[int] = set()

    def stored(tensor: torch.Tensor) -> str:
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[str(len(tensors))] = tensor.clone() if storage in storages else tensor  # safetensors refuses views
        storages.add(storage)
        return str(len(tensors) - 1)

    def encode(item: Any) -> Any:
        if item is None or isinstance(item, str | int | float):
            return item
        if isinstance(item, torch.Tensor):
            return {"tensor": stored(item)}
        if isinstance(item, list):
            return [encode(each) for each in item]
        if isinstance(item, dict) and all(isinstance(key, str) for key in item):
            return {"dict": {key: encode(each) for key, each in item.items()}}
        if is_vision_available() and isinstance(item, Image.Image):
            item.save(tiff := io.BytesIO(), "TIFF", compression="tiff_adobe_deflate")  # lossless in every mode
            return {"image": stored(torch.from_numpy(np.frombuffer(tiff.getbuffer(), np.uint8)))}
        raise TypeError(f"a {type(item).__name__} cannot be saved")

    structure = json.dumps(encode(value))
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, file, metadata={"format_version": str(FORMAT_VERSION), "structure": structure})


def load_nested(file: Path, device: torch.device | str) -> Any:
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
        if int(metadata["format_version"]) > FORMAT_VERSION:
            raise ValueError(
                f"{file} has format version {metadata['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade, or move {file.parent} away to resume as plain TRL would."
            )

        def decode(item: Any) -> Any:
            match item:
                case {"tensor": name}:
                    return opened.get_tensor(name).to(device, copy=True)  # the file may be rotated away
                case {"image": name}:
                    return Image.open(io.BytesIO(opened.get_tensor(name).numpy().tobytes())).copy()
                case {"dict": items}:
                    return {key: decode(each) for key, each in items.items()}
                case list():
                    return [decode(each) for each in item]
            return item

        return decode(json.loads(metadata["structure"]))
