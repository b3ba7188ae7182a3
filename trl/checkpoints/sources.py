"""Finds the files and folders that a run was loaded from, which must be there again when its command is repeated."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model
from datasets import Dataset, IterableDataset
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME


def paths_of(given: Any, checkpoints: list[Path]) -> Iterator[Path]:
    """`given` holds names, models, tokenizers and datasets. Anything else in it has no path."""
    if isinstance(given, str | os.PathLike):
        yield Path(given).resolve()
    elif isinstance(given, list | tuple):
        for each in given:
            yield from paths_of(each, checkpoints)
    elif isinstance(given, dict | ProcessorMixin):
        yield from paths_of(list((given if isinstance(given, dict) else vars(given)).values()), checkpoints)
    elif isinstance(given, Dataset | IterableDataset):
        yield from paths_of(list(given.info.download_checksums or {}), checkpoints)
    elif isinstance(given, PreTrainedTokenizerBase):
        yield from paths_of(given.name_or_path, checkpoints)
    elif isinstance(given, torch.nn.Module):
        models = [module for module in given.modules() if isinstance(module, PreTrainedModel)][:1]
        yield from paths_of([model.name_or_path for model in models], checkpoints)
        if is_peft_model(given) or (isinstance(given, PreTrainedModel) and given._hf_peft_config_loaded):
            with_adapter = [folder for folder in checkpoints if (folder / ADAPTER_SAFE_WEIGHTS_NAME).is_file()]
            yield from (folder.resolve() for folder in with_adapter if _has_adapter_of(folder, given))


def _has_adapter_of(checkpoint: Path, model: Any) -> bool:
    """A model does not remember where its adapter came from, so the weights have to tell."""
    from peft import get_peft_model_state_dict

    adapter = get_peft_model_state_dict(model, adapter_name=next(iter(model.peft_config)), save_embedding_layers=False)
    prefix = "" if is_peft_model(model) else "base_model.model."
    try:
        with safe_open(checkpoint / ADAPTER_SAFE_WEIGHTS_NAME, "pt") as saved:
            return all(
                not weight.is_meta and torch.equal(saved.get_tensor(prefix + name).to(weight), weight)
                for name, weight in adapter.items()
            )
    except SafetensorError:
        return False
