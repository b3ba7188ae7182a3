"""Loads a reward model that was saved as an adapter as it was trained."""

from typing import Any

from transformers.utils import find_adapter_config_file, is_peft_available


_HEADS = {"score", "classifier"}
_HUB_OPTIONS = ("token", "cache_dir", "subfolder", "local_files_only")


def with_trained_dtype(source: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """
    `kwargs` for `from_pretrained`, which would otherwise load an adapter's base in the precision it was published in.

    The head that is saved with an adapter has the precision that its base had. The adapter's own weights do not tell,
    because PEFT keeps them in float32.
    """
    hub_options = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
    is_chosen = any(kwargs.get(name) not in (None, "auto") for name in ("dtype", "torch_dtype"))
    if is_chosen or not is_peft_available() or find_adapter_config_file(source, **hub_options) is None:
        return kwargs
    from peft import load_peft_weights

    for key, weight in load_peft_weights(source, device="cpu", **hub_options).items():
        if _HEADS.intersection(key.split(".")) and "lora_" not in key:
            return kwargs | {"dtype": weight.dtype}
    return kwargs
