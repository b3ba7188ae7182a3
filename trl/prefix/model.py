"""Runs transformers' own model code, with a mixer of ours in place of its attention.

The mixer travels as a keyword argument, and the model's config names our attention function while it is in use.
"""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .carry import Carry
from .mixers.attention import Kernel, TreeAttention
from .support import without_adapters


_NAME = "trl_prefix_attention"


class Mixer(Protocol):
    def attend(
        self,
        module: nn.Module,
        kernel: Kernel,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        options: dict[str, Any],
    ) -> torch.Tensor: ...


@contextmanager
def _named(config: Any, implementation: str) -> Iterator[None]:
    before, config._attn_implementation = config._attn_implementation, implementation
    try:
        yield
    finally:
        config._attn_implementation = before


def _own_kernel(implementation: str, module: Any, *args: Any, **kwargs: Any) -> Any:
    if implementation == "eager":
        return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **kwargs)
    if implementation == "sdpa":
        return ALL_ATTENTION_FUNCTIONS[implementation](module, *args, **kwargs)
    with _named(module.config, implementation):  # flash attention finds its kernel by this name
        return ALL_ATTENTION_FUNCTIONS[implementation](module, *args, **kwargs)


class _Route:
    """One forward pass's way to its mixer. A checkpointed layer holds on to it for as long as it may run again."""

    def __init__(self, mixer: Mixer, implementation: str) -> None:
        self.mixer, self.implementation = mixer, implementation
        self.layers_seen = 0
        self.is_in_forward_pass = True


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    route = options.pop(_NAME)
    route.layers_seen += 1
    options.pop("position_ids", None)  # they describe the whole tree, which a kernel never sees
    return route.mixer.attend(
        module, partial(_own_kernel, route.implementation, module), query, key, value, options
    ), None


AttentionInterface.register(_NAME, _attend)


def _rename_when_run_again(route: weakref.ref[_Route], name: str, module: Any, args: Any, *rest: Any) -> None:
    own = route()
    if own is not None and not own.is_in_forward_pass and rest and rest[0].get(_NAME) is own:
        module.config._attn_implementation = name


class PrefixModel:
    """
    Args:
        model (`torch.nn.Module`):
            Model that [`fallback_reason`] has nothing against, with or without a PEFT adapter.
    """

    def __init__(self, model: nn.Module) -> None:
        self.outer, self.inner = model, without_adapters(model)
        self.config = self.inner.config

    def attention(self, carry: Carry) -> TreeAttention:
        is_checkpointed = self.inner.training and any(
            vars(module).get("gradient_checkpointing") for module in self.inner.modules()
        )
        return TreeAttention(carry, self.config._attn_implementation, is_checkpointed)

    def run(self, wrapped: Any, carry: Carry, device: torch.device, mixer: Mixer | None = None, **options: Any) -> Any:
        """The model's outputs for the computed slots. `wrapped` is the model, perhaps inside a distributed engine."""
        layout = carry.layout
        tokens, positions = (
            torch.from_numpy(each[: layout.length])[None] for each in (layout.tokens, layout.positions)
        )
        return self.call(wrapped, mixer or self.attention(carry), tokens.to(device), positions.to(device), **options)

    def call(self, wrapped: Any, mixer: Mixer, tokens: torch.Tensor, positions: torch.Tensor, **options: Any) -> Any:
        route = _Route(mixer, self.config._attn_implementation)
        if torch.is_grad_enabled():
            self._hook_for_the_life_of(route)
        if vars(self.config).get("output_router_logits"):
            options.setdefault("output_router_logits", False)  # the model would work out a loss from the mask
        with _named(self.config, _NAME):
            outputs = wrapped(
                input_ids=tokens,
                position_ids=positions,
                # Given a 4D mask, transformers builds none. This one is empty, so a layer that used it would fail.
                attention_mask=torch.empty(1, 1, 0, 0, device=tokens.device),
                use_cache=False,
                return_dict=True,
                **{_NAME: route},
                **options,
            )
        route.is_in_forward_pass = False
        if route.layers_seen < self.config.num_hidden_layers:
            raise RuntimeError(
                "Sharing a prompt needs attention to go through transformers' `AttentionInterface`, but some in "
                f"{type(self.inner).__name__} has been replaced by one that does not. Set `share_prompts=False`, and "
                "in GRPO and RLOO `grouped_generation=False`."
            )
        return outputs

    def _hook_for_the_life_of(self, route: _Route) -> None:
        """Activation checkpointing runs the layers again in the backward pass, when the config has its name back."""
        enter, leave = (partial(_rename_when_run_again, weakref.ref(route), n) for n in (_NAME, route.implementation))
        for module in self.inner.modules():
            if type(module).__name__.endswith("Attention"):
                weakref.finalize(route, module.register_forward_pre_hook(enter, with_kwargs=True).remove)
                weakref.finalize(route, module.register_forward_hook(leave, with_kwargs=True, always_call=True).remove)
