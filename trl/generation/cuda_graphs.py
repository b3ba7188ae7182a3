"""Records a decoding step as a CUDA graph. Launching its small kernels one by one takes longer than running them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..prefix.architectures import SHARED_PREFIXES


Step = Callable[[], torch.Tensor]

# A graph's scratch memory is closed to training. Up to this much is kept for the next rollout, to save allocating it.
_MOST_BYTES_KEPT = 2**28


def takes_graphs(model: Any) -> bool:
    device, *others = {weight.device for weight in model.parameters()}
    is_measured = device.type == "cuda" and torch.version.hip is None and not vars(model).get("is_quantized")
    return is_measured and not others and model.config.model_type in SHARED_PREFIXES


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """PyTorch then raises before CUDA would, whose own error leaves the random generator unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class Graphs:
    """Only the latest graph may be replayed, since all share their scratch memory."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._stream = device, torch.cuda.Stream(device)
        self._latest: torch.cuda.CUDAGraph | None = None
        self._bytes = 0

    def record(self, step: Step) -> Step:
        """What does the work of `step` again on each call. Recording runs nothing."""
        graph, reserved = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved(self.device)
        try:
            # Not `torch.cuda.graph`, which empties the allocator's cache each time.
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._latest.pool() if self._latest else None, capture_error_mode="thread_local")
                try:
                    with _refusing_to_wait():
                        output = step()
                finally:
                    graph.capture_end()
        except torch.OutOfMemoryError:  # the allocator cannot give back its cache while a graph is recorded
            torch.cuda.empty_cache()
            return step
        self._latest = graph
        self._bytes += torch.cuda.memory_reserved(self.device) - reserved

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay

    def release(self) -> None:
        """Call once no step will be replayed."""
        if self._bytes > _MOST_BYTES_KEPT:
            self._latest, self._bytes = None, 0
            torch.cuda.empty_cache()
