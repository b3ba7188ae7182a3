"""The auxiliary loss that balances a mixture of experts, with each slot counted once for each row through it.

It is the product of two means over a batch's tokens: how often each expert is chosen, and the router's probability for
it. Sums of both are kept by node, so they can be carried and added up for any rows.
"""

from collections.abc import Iterable
from typing import Any

import torch

from ..prefix.carry import Carry
from ..prefix.tree import Node


def routing_by_row(
    router_logits: list[torch.Tensor], config: Any, carry: Carry, last_nodes: Iterable[Node]
) -> list[torch.Tensor]:
    """For each row, (2, experts): the choices and the probabilities, summed over its tokens, for a mean layer."""
    layout, device = carry.layout, router_logits[0].device
    by_slot = torch.zeros((), device=device)
    for logits in router_logits:
        probabilities = logits.to(device).flatten(0, -2).softmax(-1)
        chosen = probabilities.topk(config.get_text_config().num_experts_per_tok).indices
        choices = torch.zeros_like(probabilities).scatter_(1, chosen, 1.0)
        by_slot = by_slot + torch.stack([choices, probabilities], 1).float()
    by_node = torch.stack([part.sum(0) for part in by_slot.split([len(node) for node in layout.computed])])
    places = {node: place for place, node in enumerate(layout.spans)}
    spans = {node: slice(place, place + 1) for node, place in places.items()}
    sums = carry.join((None, "routing"), by_node / len(router_logits), spans).unbind()
    return [torch.stack([sums[places[node]] for node in last.path]).sum(0) for last in last_nodes]


def auxiliary_loss(routings: list[torch.Tensor], tokens: int, device: torch.device) -> torch.Tensor:
    if not routings:  # some models of a family have no experts
        return torch.zeros((), device=device)
    choices, probabilities = torch.stack(routings).sum(0).to(device)
    return len(choices) * (choices * probabilities).sum() / tokens**2
