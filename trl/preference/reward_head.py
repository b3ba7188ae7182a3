"""Makes sure that a reward model gives one score per sequence, and that its head is saved."""

from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model
from safetensors.torch import load_file, save_file


_NEED = "RewardTrainer needs a model that gives one score per sequence"
_REMEDY = (
    "Pass the model's name, or load it with `AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)`."
)


def _unwrapped(model: Any) -> Any:
    return model.get_base_model() if is_peft_model(model) else model


def _name(model: Any) -> str:
    return type(_unwrapped(model)).__name__ + (" (under a PEFT adapter)" if is_peft_model(model) else "")


def _remedy(model: Any) -> str:
    return _REMEDY + (' Then add the adapter, with `task_type="SEQ_CLS"`.' if is_peft_model(model) else "")


def check_reward_model(model: Any, has_own_loss: bool) -> None:
    """Refuse a transformers model with another head. A custom model, or loss, is left to `check_scores`."""
    base = _unwrapped(model)
    stock: Any = next((cls for cls in type(base).__mro__ if cls.__module__.startswith("transformers.models.")), None)
    is_stock = stock is not None and getattr(base.forward, "__func__", None) is stock.forward
    if is_stock and not has_own_loss and "ForSequenceClassification" not in stock.__name__:
        if base.can_generate():
            found = "is a language model: its head scores the vocabulary at every token, whatever `num_labels` says"
        elif "ForTokenClassification" in stock.__name__:
            found = "is a token classifier: its head gives a score for every token"
        elif base.base_model is base:
            found = "is a bare backbone, without a head"
        else:
            found = "has a head for another task"
        raise ValueError(f"{_NEED}, but {_name(model)} {found}. {_remedy(model)}")
    if base.config.num_labels != 1:
        raise ValueError(
            f"{_NEED}, but {_name(model)} has `num_labels={base.config.num_labels}`, and reward models require "
            f"`num_labels=1`. {_remedy(model)}"
        )


def check_scores(model: Any, outputs: Any, sequences: int) -> None:
    logits = getattr(outputs, "logits", None)
    if logits is None or tuple(logits.shape) not in [(sequences, 1), (sequences,)]:
        found = "no `logits`" if logits is None else f"`logits` of shape {tuple(logits.shape)}"
        raise ValueError(
            f"{_NEED}, but for {sequences} sequences {_name(model)} gave {found}. {_remedy(model)} A model of your "
            f"own must return `logits` of shape ({sequences}, 1)."
        )


def save_head_with_adapter(model: Any, state_dict: dict[str, torch.Tensor] | None, folder: str) -> None:
    """An adapter leaves out a head that it does not train, and a language model loaded later draws a new one."""
    file = Path(folder) / "adapter_model.safetensors"
    if not is_peft_model(model) or not file.is_file():
        return
    backbone = model.get_base_model().base_model
    if backbone is model.get_base_model():  # a custom model, whose head cannot be told from the rest
        return
    in_backbone = {id(parameter) for parameter in backbone.parameters()}
    weights = state_dict or model.state_dict()
    # PEFT loads any plain key of the file. It saves a module that it trains, and never reads that one's original.
    head = {
        key: weights[key]
        for key, parameter in model.named_parameters()
        if id(parameter) not in in_backbone and not parameter.requires_grad and ".original_module." not in key
        if key in weights
    }
    if head:
        # Written aside first: the loaded tensors still map the old file.
        save_file(load_file(file) | head, file.with_suffix(".partial"), metadata={"format": "pt"})
        file.with_suffix(".partial").replace(file)
