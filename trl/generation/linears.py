"""Takes the casting and repacking of weights out of the decode loop.

Autocast casts a weight for each forward pass, and a CPU rearranges it for each product. With few rows, that is most of
the work. So for one rollout, each linear layer gets a copy of its weight in the form that is multiplied.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import psutil
import torch
import torch.nn.functional as F
from torch import nn


Forward = Callable[[torch.Tensor], torch.Tensor]

# Making the copies costs about as much as they save over this many steps.
_FEWEST_TOKENS = 8
_FEWEST_TOKENS_TO_REPACK = 24


def _can_repack(weight: torch.Tensor, dtype: torch.dtype) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _prepared(linear: nn.Linear, dtype: torch.dtype, rows: int, tokens: int) -> Forward:
    weight, bias = linear.weight.to(dtype), None if linear.bias is None else linear.bias.to(dtype)
    if tokens < _FEWEST_TOKENS_TO_REPACK or not _can_repack(weight, dtype):
        return lambda inputs: F.linear(inputs, weight, bias)
    # The operators that `torch.compile` uses for frozen weights.
    weight, multiply = (
        torch.ops.mkldnn._reorder_linear_weight(weight, rows),
        torch.ops.mkldnn._linear_pointwise.default,
    )
    return lambda inputs: multiply(inputs if inputs.dtype is dtype else inputs.to(dtype), weight, bias, "none", [], "")


def _prepare_at_first_call(linear: nn.Linear, tokens: int, keep: bool) -> Forward:
    # Only then is it known whether autocast is on, and an adapter that is switched off is never copied.
    def forward(inputs: torch.Tensor) -> torch.Tensor:
        device = linear.weight.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else linear.weight.dtype
        prepare = partial(_prepared, linear, dtype, inputs.numel() // inputs.size(-1), tokens)
        # Repacked weights round differently, and a seeded run must not depend on how much memory was free.
        vars(linear)["forward"] = prepare() if keep else lambda later_inputs: prepare()(later_inputs)
        return linear.forward(inputs)

    return forward


def _free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    return 0


@contextmanager
def prepared_linears(model: nn.Module, tokens: int) -> Iterator[None]:
    """The parameters are only read, and the copies are dropped on the way out, so they never go stale."""
    # Quantized, offloaded and otherwise patched layers keep their own forward.
    linears = [
        module
        for module in model.modules()
        if type(module) is nn.Linear and type(module.weight) is nn.Parameter and "forward" not in vars(module)
    ]
    size = sum(linear.weight.nbytes for linear in linears)
    fit = all(size <= _free_memory(device) / 2 for device in {linear.weight.device for linear in linears})
    if tokens < _FEWEST_TOKENS:
        linears = []
    elif not fit:
        linears = [linear for linear in linears if linear.weight.is_cpu and tokens >= _FEWEST_TOKENS_TO_REPACK]
    try:
        for linear in linears:
            vars(linear)["forward"] = _prepare_at_first_call(linear, tokens, keep=fit)
        yield
    finally:
        for linear in linears:
            del vars(linear)["forward"]
