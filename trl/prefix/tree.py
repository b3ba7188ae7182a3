"""Rows of tokens as a tree of runs, and the part of it that one forward pass lays out in a single row.

a b c d             a b ─┬─ c d          tokens     a b c d e g h
a b e      becomes       └─ e     and    positions  0 1 2 3 2 0 1
g h                 g h
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class Node:
    tokens: np.ndarray
    start: int  # the position of its first token
    parent: "Node | None"
    children: dict[int, "Node"] = field(default_factory=dict, repr=False)  # by their first token
    shift: int = 0  # how much further than its tokens it moves a model's positions, as an image on a grid does

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def end(self) -> int:
        return self.start + len(self)

    @property
    def path(self) -> list["Node"]:
        """From the row's first node to this one."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class Tree:
    def __init__(self) -> None:
        self.root = Node(np.zeros(0, dtype=np.int64), 0, None)

    def add(self, tokens: np.ndarray) -> Node:
        """The node that ends where `tokens` do. It goes on ending there, whatever is added later."""
        node = self.root
        while node.end < len(tokens):
            rest = tokens[node.end :]
            child = node.children.get(rest[0])
            if child is None:
                child = node.children[rest[0]] = Node(rest, node.end, node)
            size = min(len(child), len(rest))
            differences = np.flatnonzero(child.tokens[:size] != rest[:size])
            common = int(differences[0]) if len(differences) else size
            if common < len(child):
                head = node.children[rest[0]] = Node(rest[:common], node.end, node, {child.tokens[common]: child})
                child.tokens, child.start, child.parent = child.tokens[common:], head.end, head
                child = head
            node = child
        return node


def _depth_first(last_nodes: Iterable[Node]) -> Iterator[Node]:
    children: dict[Node | None, dict[Node, None]] = {}
    for last in last_nodes:
        path = last.path
        for parent, child in zip([None, *path], path, strict=False):
            children.setdefault(parent, {})[child] = None
    waiting = list(reversed(children[None]))
    while waiting:
        yield (node := waiting.pop())
        waiting += reversed(children.get(node, {}))


@dataclass(frozen=True)
class Branch:
    """Neighbouring slots, each of which continues the one before."""

    prefix: list[Node]  # what its first token continues
    slots: range


class Layout:
    """
    Gives each token of some rows a slot. The first `length` are computed, and those after them are carried.

    Args:
        last_nodes (`Iterable[Node]`):
            The last node of each row.
        carried (`Collection[Node]`, *optional*):
            Nodes that an earlier pass has computed.
    """

    def __init__(self, last_nodes: Iterable[Node], carried: Collection[Node] = ()) -> None:
        self.nodes = list(_depth_first(last_nodes))
        self.computed = [node for node in self.nodes if node not in carried]
        self.carried = [node for node in self.nodes if node in carried]
        self.length = sum(map(len, self.computed))
        self.spans: dict[Node, slice] = {}
        slot = 0
        for node in self.computed + self.carried:
            self.spans[node] = slice(slot, slot := slot + len(node))
        self.tokens = np.concatenate([node.tokens for node in self.computed])
        self.positions = np.concatenate([np.arange(node.start, node.end) for node in self.spans])

    def slots(self, nodes: Iterable[Node]) -> np.ndarray:
        spans = [self.spans[node] for node in nodes]
        return np.concatenate([np.arange(0), *(np.arange(span.start, span.stop) for span in spans)])

    def branches(self) -> list[Branch]:
        branches: list[Branch] = []
        for before, node in zip([None, *self.computed], self.computed, strict=False):
            span = self.spans[node]
            if node.parent is before:
                branches[-1] = Branch(branches[-1].prefix, range(branches[-1].slots.start, span.stop))
            else:
                branches.append(Branch(node.path[:-1], range(span.start, span.stop)))
        return branches

    def ancestry(self) -> tuple[np.ndarray, np.ndarray]:
        """For each slot, its rank depth first and the rank after its last descendant. It is seen by those between."""
        first, after, rank = {}, {}, 0
        for node in self.nodes:
            first[node], after[node] = rank, (rank := rank + len(node))
        for node in reversed(self.nodes):
            if node.parent in after:
                after[node.parent] = max(after[node.parent], after[node])
        ranks = np.concatenate([np.arange(first[node], first[node] + len(node)) for node in self.spans])
        return ranks, np.repeat([after[node] for node in self.spans], [len(node) for node in self.spans])
