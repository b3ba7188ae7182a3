"""Lends a model to continuous batching in the precision of training, and gives it back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def in_generation_precision(model: Any, args: Any, keep_head: bool = False) -> Iterator[None]:
    """Casting the weights themselves would round them for the rest of the run, so generation gets copies."""
    dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
    head = set(model.get_output_embeddings().parameters()) if keep_head else set()
    if head & set(model.get_input_embeddings().parameters()):
        dtype = None  # the cache takes its dtype from the embeddings, so a tied head decides for the whole model
    originals = {
        parameter: parameter.data
        for parameter in model.parameters()
        if dtype and parameter.is_floating_point() and parameter.dtype != dtype and parameter not in head
    }
    # Accelerate's wrapper casts all that the model returns to float32, and fails on the paged cache.
    wrappers = {module: module.forward for module in model.modules() if "_original_forward" in vars(module)}
    try:
        for parameter, data in originals.items():
            parameter.data = data.to(dtype)
        for module in wrappers:
            module.forward = torch.autocast(args.device.type, dtype, enabled=dtype is not None)(
                module._original_forward
            )
        yield
    finally:
        for parameter, data in originals.items():
            parameter.data = data
        for module, forward in wrappers.items():
            module.forward = forward
