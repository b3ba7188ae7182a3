"""Finds and switches off the random noise that a model draws in training mode."""

import dis
import inspect
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from torch import nn


_NOISE = re.compile(r"dropout|pdrop|layerdrop|drop_prob|drop_path|_drop$|jitter")
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


class _AsInEvaluation:
    """Hooks that run one module's own code, and not its children's, in evaluation mode."""

    def __init__(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self.enter)
        module.register_forward_hook(self.leave, always_call=True)

    def enter(self, module: nn.Module, inputs: Any) -> None:
        self.was_training, module.training = module.training, False

    def leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        module.training = self.was_training


def _rates(owner: Any) -> list[str]:
    return [name for name, rate in vars(owner).items() if isinstance(rate, float) and rate > 0 and _NOISE.search(name)]


def _rates_read_from_config(module: nn.Module) -> list[str]:
    config = vars(module).get("config")
    if config is None or not inspect.isfunction(forward := inspect.unwrap(type(module).forward)):
        return []
    if not (rates := _rates(config)):
        return []
    reads = set(pairwise(step.argval for step in dis.get_instructions(forward) if step.opname == "LOAD_ATTR"))
    return [f"config.{name}" for name in rates if ("config", name) in reads]


def noise_sources(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """The name of each module that draws noise in training mode, the module, and its setting."""
    for name, module in model.named_modules():
        if isinstance(module, _DROPOUTS):
            settings = ["p"] if module.p > 0 else []
        else:
            settings = [] if "_as_in_evaluation" in vars(module) else _rates(module) + _rates_read_from_config(module)
        yield from ((name, module, setting) for setting in settings)


def noisy_module(model: nn.Module) -> str | None:
    return next((name for name, _, _ in noise_sources(model)), None)


def disable_noise(model: nn.Module) -> None:
    """Make `model` compute in training mode what it does in evaluation mode. Its config, which is saved, stays."""
    for _, module, setting in list(noise_sources(model)):
        # PhiMoE's jitter is also a threshold of its router, which evaluation uses too.
        if setting in vars(module) and "jitter" not in setting:
            vars(module)[setting] = 0.0
        elif "_as_in_evaluation" not in vars(module):
            vars(module)["_as_in_evaluation"] = _AsInEvaluation(module)
