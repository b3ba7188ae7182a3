"""Runs transformers' own model code, with mixers of ours in the layers where tokens meet.

They travel as a keyword argument. While they are in use, the model's config names our attention function, and hooks
stand around its recurrent layers.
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
from .images import Processor, image_inputs, slots_seen_ahead
from .mixers.attention import Kernel, TreeAttention
from .mixers.recurrent import TreeRecurrence, cache_argument, recurrent_layers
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
def attention_named(config: Any, implementation: str) -> Iterator[None]:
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
    with attention_named(module.config, implementation):  # flash attention finds its kernel by this name
        return ALL_ATTENTION_FUNCTIONS[implementation](module, *args, **kwargs)


class _Route:
    """One forward pass's way to its mixers. A checkpointed layer holds on to it for as long as it may run again."""

    def __init__(self, mixer: Mixer, recurrence: TreeRecurrence | None, implementation: str) -> None:
        self.mixer, self.recurrence, self.implementation = mixer, recurrence, implementation
        self.seen: list[nn.Module] = []
        self.is_in_forward_pass = True
        self.calls: Any = None  # of the recurrent layer that is running


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    route = options.pop(_NAME)
    route.seen.append(module)
    options.pop("position_ids", None)  # they describe the whole tree, which a kernel never sees
    return route.mixer.attend(
        module, partial(_own_kernel, route.implementation, module), query, key, value, options
    ), None


AttentionInterface.register(_NAME, _attend)


def _rename_when_run_again(route: weakref.ref[_Route], name: str, module: Any, args: Any, *rest: Any) -> None:
    own = route()
    if own is not None and not own.is_in_forward_pass and rest and rest[0].get(_NAME) is own:
        module.config._attn_implementation = name


def _is_routed(own: _Route | None, kwargs: dict[str, Any]) -> bool:
    return own is not None and kwargs.get(_NAME) is own


def _make_first_call(route: weakref.ref[_Route], layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Further calls skip the layer's hooks, so an engine that gathers weights there sees one call on every process."""
    own: Any = route()
    if not _is_routed(own, kwargs) or own.recurrence is None:
        return None
    own.seen.append(layer)
    own.calls = own.recurrence.calls(layer, args[0] if args else kwargs["hidden_states"])
    return (), kwargs | _arguments(layer, *next(own.calls))


def _make_other_calls(route: weakref.ref[_Route], layer: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    own: Any = route()
    if not _is_routed(own, kwargs):
        return None
    calls, own.calls = own.calls, None
    try:
        while True:
            output = layer.forward(**kwargs | _arguments(layer, *calls.send(output)))
    except StopIteration as end:
        return end.value


def _arguments(layer: nn.Module, hidden: torch.Tensor, cache: Any) -> dict[Any, Any]:
    return {"hidden_states": hidden, cache_argument(layer): cache, "attention_mask": None}


class PrefixModel:
    """
    Args:
        model (`torch.nn.Module`):
            Model that [`fallback_reason`] has nothing against, with or without a PEFT adapter.
    """

    def __init__(self, model: nn.Module) -> None:
        self.outer, self.inner = model, without_adapters(model)
        self.config = self.inner.config.get_text_config()
        self.decoder = self.inner if self.config is self.inner.config else self.inner.get_decoder()
        self.recurrent_layers = list(recurrent_layers(self.decoder))
        declared = self.config.to_dict()
        kinds = declared.get("layer_types") or declared.get("layers_block_type") or []
        self._mixing_layers = self.config.num_hidden_layers - sum(kind in ("mlp", "moe") for kind in kinds)

    def attention(self, carry: Carry) -> TreeAttention:
        is_checkpointed = self.inner.training and any(
            vars(module).get("gradient_checkpointing") for module in self.decoder.modules()
        )
        return TreeAttention(carry, self.config._attn_implementation, is_checkpointed)

    def run(
        self,
        wrapped: Any,
        carry: Carry,
        device: torch.device,
        mixer: Mixer | None = None,
        images: tuple[dict[int, list[Any]], Processor] | None = None,
        **options: Any,
    ) -> Any:
        """The model's outputs for the computed slots. `wrapped` is the model, perhaps inside a distributed engine."""
        layout, attention = carry.layout, self.attention(carry)
        if images is not None:
            inputs = image_inputs(self.inner, layout, *images, device)
            attention.ahead = slots_seen_ahead(self.inner, layout)
        else:
            on_host = {"input_ids": layout.tokens, "position_ids": layout.positions[: layout.length]}
            inputs = {name: torch.from_numpy(each)[None].to(device) for name, each in on_host.items()}
        return self.call(wrapped, mixer or attention, TreeRecurrence(carry), **inputs, **options)

    def call(self, wrapped: Any, mixer: Mixer, recurrence: TreeRecurrence | None = None, **inputs: Any) -> Any:
        route = _Route(mixer, recurrence, self.config._attn_implementation)
        self._hook_for_the_life_of(route)
        if vars(self.config).get("output_router_logits"):
            inputs.setdefault("output_router_logits", False)  # the model would work out a loss from the mask
        # Given a 4D mask, transformers builds none. This one is empty, so a layer that used it would fail.
        no_mask = torch.empty(1, 1, 0, 0, device=inputs["input_ids"].device)
        with attention_named(self.config, _NAME):
            outputs = wrapped(attention_mask=no_mask, use_cache=False, return_dict=True, **{_NAME: route}, **inputs)
        route.is_in_forward_pass = False
        if len(route.seen) < self._mixing_layers or not set(self.recurrent_layers) <= set(route.seen):
            raise RuntimeError(
                f"Some layers of {type(self.inner).__name__} mix tokens by another way than transformers' "
                "`AttentionInterface` or its cache, so they cannot share a prompt.\n"
                "Set `share_prompts=False`, and in GRPO and RLOO `grouped_generation=False`."
            )
        return outputs

    def _hook_for_the_life_of(self, route: _Route) -> None:
        """Activation checkpointing runs the layers again in the backward pass, when the config has its name back."""
        handles, weak = [], weakref.ref(route)
        enter, leave = (partial(_rename_when_run_again, weak, name) for name in (_NAME, route.implementation))
        for module in self.decoder.modules() if torch.is_grad_enabled() else ():
            if type(module).__name__.endswith(("Attention", "MLA")) and module not in self.recurrent_layers:
                handles.append(module.register_forward_pre_hook(enter, with_kwargs=True))
                handles.append(module.register_forward_hook(leave, with_kwargs=True, always_call=True))
        first, others = partial(_make_first_call, weak), partial(_make_other_calls, weak)
        for layer in self.recurrent_layers:
            handles.append(layer.register_forward_pre_hook(first, with_kwargs=True))
            handles.append(layer.register_forward_hook(others, with_kwargs=True, prepend=True))
        for handle in handles:
            weakref.finalize(route, handle.remove)
