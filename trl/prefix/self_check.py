"""Proves a fast path on the model, device, precision and libraries of a run, by running a few tokens both ways."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import nn

from .carry import Carry
from .model import PrefixModel
from .tree import Layout, Tree


STEM, BRANCH = 6, 4


def sample_rows(config: Any) -> np.ndarray:
    """(2, STEM + BRANCH): two rows with a common stem, and no token that the config gives a meaning."""
    declared = config.to_dict() | config.get_text_config().to_dict()
    special = [value for name, value in declared.items() if name.endswith(("token_id", "token_index"))]
    words = [word for word in range(min(declared["vocab_size"], 1024)) if word not in special]
    tokens = np.random.default_rng(0).choice(words, STEM + 2 * BRANCH, replace=len(words) < STEM + 2 * BRANCH)
    return np.stack([tokens[: STEM + BRANCH], np.concatenate([tokens[:STEM], tokens[-BRANCH:]])])


def difference(name: str, actual: torch.Tensor, expected: torch.Tensor, model: Any) -> str | None:
    """Of (tokens, size), if it is more than rounding explains."""
    device = expected.device.type
    is_half = torch.is_autocast_enabled(device) or any(
        weight.is_floating_point() and weight.element_size() < 4 for weight in model.parameters()
    )
    errors = (actual.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1).clamp(min=1e-12)
    # In half precision, rounding may send a token to another expert. Accelerators may multiply float32 coarsely.
    error, limit = (errors.median(), 0.2) if is_half else (errors.max(), 1e-3)
    if not is_half and device != "cpu":
        error, limit = errors.median(), 0.02
    return None if error <= limit and errors.isfinite().all() else f"{name} differ by {error:.1%}"


@contextmanager
def _leaving_no_trace(model: nn.Module, device: torch.device) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    devices = [] if device.type in ("cpu", "mps") else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            for module in modes:
                module.training = False
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def failure(model: nn.Module, device: torch.device, check: Callable[[], str | None]) -> str | None:
    """Call on every process. What `check` found or raised on any of them."""
    try:
        with _leaving_no_trace(model, device), torch.inference_mode(False), torch.no_grad():
            found = check()
    except Exception as error:
        found = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
    return next((f"its self-check failed here ({each})" for each in gather_object([found]) if each), None)


def check_tree(model: PrefixModel, wrapped: nn.Module, device: torch.device, with_gradient: bool) -> str | None:
    """The gradient is that of the embeddings, so no weight gets one."""
    rows, tree = sample_rows(model.inner.config), Tree()
    last_nodes = [tree.add(row) for row in rows]
    embedded: list[torch.Tensor] = []
    hidden: list[torch.Tensor] = []

    def as_leaf(module: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_(with_gradient))
        return embedded[-1].clone()

    def keep_hidden(module: nn.Module, inputs: Any, outputs: Any) -> None:
        hidden.append(outputs.last_hidden_state)

    with (
        torch.set_grad_enabled(with_gradient),
        model.inner.get_input_embeddings().register_forward_hook(as_leaf),
        model.inner.base_model.register_forward_hook(keep_hidden),
    ):
        # A stem that is kept is forked in every kind of layer, however short it is.
        model.run(wrapped, Carry({}, Layout(last_nodes), kept=[last_nodes[0].parent]), device)  # type: ignore[list-item]
        wrapped(input_ids=torch.from_numpy(rows).to(device), use_cache=False, return_dict=True)
        actual, expected = hidden[0][0, STEM:], hidden[1][:, STEM:].flatten(0, 1)
    if (found := difference("hidden states", actual, expected, model.inner)) or not with_gradient:
        return found
    weights = torch.randn(actual.shape, generator=torch.Generator().manual_seed(0)).to(actual)
    in_tree, apart = torch.autograd.grad([actual, expected], embedded, [weights, weights])
    return difference("a prefix's gradients", in_tree[0, :STEM], apart[:, :STEM].sum(0), model.inner)
