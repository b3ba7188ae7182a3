"""Sends the attention of a packed row, and of nothing else, through a plan.

The packed row's description travels as a keyword argument, and hooks on the attention modules react to it. They
outlive the forward pass, because activation checkpointing runs the layers again in the backward pass. A call without
the keyword goes through them untouched.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .attention_plans import BlockPlan, VarlenPlan
from .packing import Sequence


_NAME = "trl_packed_attention"
_hooks: WeakKeyDictionary[nn.Module, list[RemovableHandle]] = WeakKeyDictionary()


def is_supported_implementation(implementation: str) -> bool:
    return implementation in ("sdpa", "eager") or "flash" in implementation


class PackedAttention:
    """The attention of one packed row, through all of a model's layers."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self.sequences = sequences
        self.implementation = ""  # the model's own, kept here while its config names ours
        self._plans: dict[torch.device, BlockPlan | VarlenPlan] = {}  # `device_map` spreads layers over devices

    def model_kwargs(self, device: torch.device) -> dict[str, Any]:
        # Given a 4D mask, transformers builds none. This one is empty, so that a layer that used it would fail.
        return {_NAME: self, "attention_mask": torch.empty(1, 1, 0, 0, device=device)}

    def plan(self, device: torch.device) -> BlockPlan | VarlenPlan:
        if device not in self._plans:
            self._plans[device] = (
                VarlenPlan(self.sequences, device)
                if "flash" in self.implementation
                else BlockPlan(self.sequences, device, kernel_is_causal=self.implementation == "sdpa")
            )
        return self._plans[device]

    def observe(self, module: nn.Module, key: torch.Tensor, value: torch.Tensor) -> None:
        """Gets each layer's keys and values, for a subclass that keeps them."""


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    packed = kwargs.pop(_NAME)
    packed.observe(module, key, value)
    module.config._attn_implementation = packed.implementation  # flash attention finds its kernel by this name
    kwargs.pop("position_ids", None)  # they describe the packed row, which the kernel never sees
    if packed.implementation == "eager":
        kernel = sys.modules[type(module).__module__].eager_attention_forward
    else:
        kernel = ALL_ATTENTION_FUNCTIONS[packed.implementation]
    return packed.plan(query.device).attend(partial(kernel, module), query, key, value, **kwargs), None


AttentionInterface.register(_NAME, _attend)


def _before_attention(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if _NAME in kwargs:
        kwargs[_NAME].implementation = module.config._attn_implementation
        module.config._attn_implementation = _NAME


def _after_attention(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    # `_attend` has restored the name, unless the module failed first or never called it.
    if _NAME in kwargs and module.config._attn_implementation == _NAME:
        module.config._attn_implementation = kwargs[_NAME].implementation
        if output is not None:
            raise RuntimeError(
                f"Sharing a prompt needs attention to go through transformers' `AttentionInterface`, but the forward "
                f"of {type(module).__name__} has been replaced by one that does not. Set `share_prompts=False`, and "
                "in GRPO and RLOO `grouped_generation=False`."
            )


@contextmanager
def attention_hooks(model: nn.Module) -> Iterator[None]:
    """Hook `model` for a forward pass. If a backward pass can follow, they stay until `remove_attention_hooks`."""
    if model in _hooks:
        yield
        return
    _hooks[model] = handles = []
    for module in model.modules():
        if type(module).__name__.endswith("Attention"):
            handles.append(module.register_forward_pre_hook(_before_attention, with_kwargs=True))
            handles.append(module.register_forward_hook(_after_attention, with_kwargs=True, always_call=True))
    try:
        yield
    finally:
        if not torch.is_grad_enabled():
            remove_attention_hooks(model)


def remove_attention_hooks(model: nn.Module) -> None:
    """Take the hooks off `model`, which may be wrapped, so that they cost generation nothing."""
    for hooked in [hooked for hooked in _hooks if hooked in model.modules()]:
        for handle in _hooks.pop(hooked):
            handle.remove()
