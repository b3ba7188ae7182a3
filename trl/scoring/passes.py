"""Runs batches of rows through a model, pass by pass."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch

from ..prefix.carry import Carry, States
from ..prefix.images import RowImages
from ..prefix.tree import Layout, Node, Tree
from .budget import Costs
from .schedule import Demand, Pass


@dataclass(eq=False)
class Row:
    tokens: np.ndarray
    wanted: np.ndarray  # the positions whose outputs are needed, in order
    labels: np.ndarray | None = None  # the token that each of those predicts
    columns: np.ndarray | None = None  # where each output belongs in the padded row
    candidates: torch.Tensor | None = None  # (wanted, K), the tokens that each label was drawn among
    images: RowImages | None = None
    is_flat: bool = False  # the loss has no gradient with respect to them
    scores: dict[str, torch.Tensor] = field(default_factory=dict)  # once its pass has run

    @property
    def prompt(self) -> np.ndarray:
        """The tokens that only need to be attended to."""
        end = self.wanted[0] if len(self.wanted) else len(self.tokens)
        if self.images is not None and end < self.images.positions.stop:  # a tool has returned one
            end = min(end, self.images.positions.start)
        return self.tokens[:end]

    def take_scores(self) -> dict[str, torch.Tensor]:
        """They hold their pass's graph, so the row does not keep them."""
        scores, self.scores = self.scores, {}
        return scores


# Gives each row, which comes with its last node, its scores.
Head = Callable[[Carry, dict[Row, Node]], None]


class Passes:
    """
    Args:
        batches (`list[list[Row]]`):
            Rows that must be in one pass.
    """

    def __init__(self, batches: list[list[Row]]) -> None:
        self._tree, self._batches = Tree(), [[row for row in rows if len(row.tokens)] for rows in batches]
        prompts = {row: self._tree.add(row.prompt) for row in chain(*self._batches)}
        self._last_nodes = {row: self._tree.add(row.tokens) for row in prompts}
        self._paths = {row: node.path for row, node in self._last_nodes.items()}
        self._nodes = list(dict.fromkeys(chain(*self._paths.values())))
        # A carried node has no outputs.
        self._wanted = {node for row, path in self._paths.items() for node in path if node.end > prompts[row].end}
        self._states: States = {}
        self.waiting: deque[Pass] = deque()
        self.computed_tokens = 0

    def demand(self, budget: int, costs: Costs) -> Demand:
        index = {node: number for number, node in enumerate(self._nodes)}
        nodes_by_batch = [
            list(dict.fromkeys(index[node] for row in rows for node in self._paths[row])) for rows in self._batches
        ]
        can_carry = [
            node not in self._wanted
            and len(node) >= costs.shortest_carried
            and (costs.carries_images or node.tokens.min() >= 0)
            for node in self._nodes
        ]
        sizes = [len(node) if node.children else max(len(node), costs.shortest_branch) for node in self._nodes]
        return Demand(sizes, can_carry, nodes_by_batch, budget, costs.carried_token)

    def run_next(self, head: Head, must_run: bool = True) -> list[Row]:
        """If the pass has nothing to score but `must_run`, a row of one token stands in, which is returned."""
        planned = self.waiting.popleft()
        rows = {row: self._last_nodes[row] for batch in planned.batches for row in self._batches[batch]}
        stand_ins = []
        if not any(len(row.wanted) for row in rows):
            if not (must_run or rows):
                return []
            stand_ins.append(Row(np.zeros(1, dtype=np.int64), np.arange(1), labels=np.zeros(1, dtype=np.int64)))
            rows[stand_ins[0]] = Tree().add(stand_ins[0].tokens)
        layout = Layout(rows.values(), {self._nodes[node] for node in planned.carried})
        self.computed_tokens += layout.length
        with torch.set_grad_enabled(planned.has_gradient):
            head(Carry(self._states, layout, [self._nodes[node] for node in planned.kept]), rows)
        for node in planned.dropped:
            self._states.pop(self._nodes[node], None)
        return stand_ins
