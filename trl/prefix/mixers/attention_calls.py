"""Decides which branches of a tree share a call to an attention kernel."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from ..tree import Branch, Layout, Node


# What one more call costs, in query-key pairs, and what copying a key for it costs, in queries.
_CPU_CALL_COST = 2**12
_ACCELERATOR_CALL_COST = 2**21
_COPY_COST = 32


@dataclass(frozen=True)
class Call:
    keys: np.ndarray  # slots: the prefixes, and then the branches
    queries: np.ndarray
    owned: int  # how many of the last queries are wanted
    is_square: bool = False  # a plain causal mask serves it


def _prefixes(branches: list[Branch], layout: Layout) -> list[Node]:
    own = range(branches[0].slots.start, branches[-1].slots.stop)
    nodes = dict.fromkeys(node for branch in branches for node in branch.prefix)
    return [node for node in nodes if layout.spans[node].start not in own]


def _call(branches: list[Branch], layout: Layout, has_masks: bool) -> Call:
    prefix = layout.slots(_prefixes(branches, layout))
    own = np.arange(branches[0].slots.start, branches[-1].slots.stop)
    # Behind a short prefix, dummy queries are cheaper than a mask, since causal kernels skip half of a square.
    is_square = has_masks and len(branches) == 1 and len(prefix) <= len(own)
    queries = np.pad(own, (len(prefix), 0)) if is_square else own
    return Call(np.concatenate([prefix, own]), queries, len(own), is_square)


def _cost(queries: int, keys: int) -> int:
    return (queries + _COPY_COST) * keys


def calls_for(layout: Layout, device: torch.device, has_masks: bool) -> Iterator[Call]:
    """Neighbouring branches share a call, under a mask, until the pairs that it hides cost more than another call."""
    call_cost = _CPU_CALL_COST if device.type == "cpu" else _ACCELERATOR_CALL_COST
    together: list[Branch] = []
    borrowed: set[Node] = set()
    queries = keys = cost_apart = 0
    for branch in layout.branches():
        own, whole = len(branch.slots), len(branch.slots) + sum(map(len, branch.prefix))
        start = together[0].slots.start if together else branch.slots.start
        unseen = [n for n in branch.prefix if n not in borrowed and not start <= layout.spans[n].start < layout.length]
        cost_alone = _cost(min(own, whole // 2), whole)
        queries, keys, cost_apart = queries + own, keys + own + sum(map(len, unseen)), cost_apart + cost_alone
        if together and (not has_masks or _cost(queries, keys) > cost_apart + call_cost):
            yield _call(together, layout, has_masks)
            together, borrowed, unseen = [], set(), branch.prefix
            queries, keys, cost_apart = own, whole, cost_alone
        together.append(branch)
        borrowed.update(unseen)
    yield _call(together, layout, has_masks)
