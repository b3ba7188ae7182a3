"""Gives each reward function its own name, its own copy of its arguments, and the precision it was trained in."""

from typing import Any

from transformers.utils import find_adapter_config_file, is_peft_available


_CONTAINERS = {list, dict}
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


def name_of(given: Any, model_id: str) -> str:
    """Of a reward model. An adapter's config has its base model's ID, so the name that was given comes first."""
    return (given if isinstance(given, str) else model_id).rstrip("/").split("/")[-1]


def distinct_names(names: list[str]) -> list[str]:
    """The first of a name keeps it, and the next ones get `_2`, `_3` and so on."""
    distinct: list[str] = []
    for name in names:
        own, number = name, 1
        while own in distinct or (number > 1 and own in names):
            number += 1
            own = f"{name}_{number}"
        distinct.append(own)
    return distinct


def _copied(value: Any) -> Any:
    """Lists and dicts only: images are large, and a function must get the trainer's own state and environments."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return value.copy() if _CONTAINERS.isdisjoint(map(type, value)) else [_copied(item) for item in value]
    return value


def own_arguments(prompts: list[Any], completions: list[Any], completion_ids: list[Any], others: Any) -> Any:
    """A reward function's keyword arguments, which it may edit without anything else seeing that."""
    return _copied(dict(prompts=prompts, completions=completions, completion_ids=completion_ids, **others))
