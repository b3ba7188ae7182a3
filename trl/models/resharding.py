"""FSDP2 leaves part of a model gathered after a forward pass that no backward pass follows, as a reference's are."""

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


def reshard(model: nn.Module) -> None:
    """Make `model.parameters()` this process's shards again, which are what later passes read."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def own_pieces(model: nn.Module) -> list[torch.Tensor]:
    """This process's part of each parameter, under ZeRO-3 or FSDP, or else all of it."""
    reshard(model)
    return [
        parameter.to_local() if isinstance(parameter, DTensor) else vars(parameter).get("ds_tensor", parameter)
        for parameter in model.parameters()
    ]
