"""Finds the tools and environments that the command line names."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any


def import_tools(paths: list[str] | str | None) -> list[Callable[..., Any]] | None:
    paths = [paths] if isinstance(paths, str) else paths  # as in YAML's `tools: my_tools.search`
    return [_callable(_imported(path, "tools"), path, "tools") for path in paths] if paths else None


def import_environment_factory(path: str | dict[str, str] | None) -> Any:
    """`path` leads to a factory or to a dict of them. In YAML it may also be a dict of paths."""
    if path is None:
        return None
    option = "environment_factory"
    if isinstance(path, dict):
        return {name: _callable(_imported(each, option), each, option) for name, each in path.items()}
    found = _imported(path, option)
    if isinstance(found, dict):
        return {name: _callable(each, f"{path}[{name!r}]", option) for name, each in found.items()}
    return _callable(found, path, option)


def _imported(path: Any, option: str) -> Any:
    parts = path.split(".") if isinstance(path, str) else []
    if len(parts) < 2 or not all(parts) or "/" in path or ":" in path:
        raise ValueError(f"`{option}` has {path!r}. Use an import path: for `search` in my/tools.py, my.tools.search.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    module_name, _, name = path.rpartition(".")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not path.startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports failed
        raise ValueError(
            f"`{option}` has {path!r}, but there is no module {error.name!r} in {os.getcwd()} or among the installed "
            "packages. Run the command from the folder that holds it."
        ) from None
    try:
        return getattr(module, name)
    except AttributeError:
        defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise ValueError(f"`{option}` has {path!r}, but {module_name} has no {name!r}. It has {defined}.") from None


def _callable(found: Any, path: str, option: str) -> Callable[..., Any]:
    if not callable(found):
        raise ValueError(f"`{option}` has {path!r}, which is a {type(found).__name__}. Name a function or a class.")
    return found
