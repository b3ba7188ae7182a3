"""FSDP2 leaves part of a model gathered after a forward pass that no backward pass follows, as a reference's are."""

from torch import nn
from torch.distributed.fsdp import FSDPModule


def reshard(model: nn.Module) -> None:
    """Make `model.parameters()` this process's shards again, which are what later passes read."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
