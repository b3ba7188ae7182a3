"""Finds the prompts that `trl eval` runs on, and tells them from others."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

from transformers import set_seed

from ..data.loading import file_format, load_as_written
from ..data.named_dataset import load_named_dataset
from ..scripts.utils import get_dataset


logger = logging.getLogger(__name__)

_SHOWN_TO_THE_MODEL = ("prompt", "image", "images", "environment")


def load_prompts(script_args: Any, dataset_args: Any, seed: int) -> Any:
    """A single file, or else the test split."""
    name, split = script_args.dataset_name, script_args.dataset_test_split
    if dataset_args.datasets:
        if name:
            logger.warning(f"The configuration lists `datasets`, so {name} is not used, just as in training.")
        set_seed(seed)  # `test_split_size` then holds out the rows that it held out from training
        name, splits = "The mixture", get_dataset(dataset_args)
    elif not name:
        raise ValueError("There are no prompts to evaluate on. Name a dataset, a folder or a file in `dataset_name`.")
    elif file_format(name) and not Path(name).is_dir() or Path(name).is_file():
        return load_named_dataset(script_args, needs_test_split=False)[script_args.dataset_train_split]
    else:
        splits = load_as_written(name, script_args.dataset_config, streaming=script_args.dataset_streaming)
    if split not in splits:
        raise ValueError(f"{name} has no {split!r} split. Set `dataset_test_split` to one of {list(splits)}.")
    return splits[split]


def fingerprints(dataset: Any) -> tuple[list[str], list[str]]:
    """Of each row's prompt, and of each whole row."""
    prompts, rows = [], []
    for row in dataset:
        rows.append(_fingerprint(row))
        # Without a prompt, an environment makes one from the other columns.
        shown = {name: row[name] for name in _SHOWN_TO_THE_MODEL if name in row} if "prompt" in row else row
        prompts.append(_fingerprint(shown))
    if not rows:
        raise ValueError("The dataset has no rows to evaluate on. Name another in `dataset_name`.")
    return prompts, rows


def _fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(_comparable(value), sort_keys=True).encode()).hexdigest()[:16]


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):  # Parquet fills in the keys that a message lacks
        return {str(key): _comparable(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    if value is None or isinstance(value, str | int | float):
        return value
    if type(value).__module__.startswith("PIL."):  # an image's text has its address in memory
        return hashlib.sha256(value.tobytes()).hexdigest()
    return str(value)
