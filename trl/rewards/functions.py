"""Keeps reward functions apart: each has its own name, and its own copy of what it is given."""

from typing import Any


_CONTAINERS = {list, dict}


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
