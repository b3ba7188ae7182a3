"""Lets evaluation draw random numbers without moving the generators that training draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    """A seed that is the same in every run for the same parts, and unrelated for others."""
    return random.Random(repr(parts)).getrandbits(32)


@contextmanager
def restored_randomness(device: torch.device) -> Iterator[None]:
    """Put Python's, NumPy's and PyTorch's generators back as they were. Reward functions may use any of them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # Seeding reaches every device, and a model may be spread over several.
    devices = 0 if device.type == "cpu" else torch.get_device_module(device).device_count()
    try:
        with torch.random.fork_rng(range(devices), device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
