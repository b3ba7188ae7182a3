"""Cuts a sequence of batches into passes that fit a budget of tokens, and says which nodes each carries.

It works on plain numbers, so that every process can work out the same passes from what all of them need.
"""

from dataclasses import dataclass, field
from itertools import chain


# What a pass costs however few tokens it has, in tokens. It reads every weight, and adds to every gradient.
_PASS_COST = 128


@dataclass(frozen=True)
class Demand:
    """What one process's batches need. Nodes are known by their index."""

    sizes: list[int]
    can_carry: list[bool]
    nodes_by_batch: list[list[int]]  # parents first
    budget: int
    carry_cost: float  # the memory of a carried token, as a share of a computed one's


@dataclass
class Pass:
    batches: range
    has_gradient: bool
    carried: set[int]  # nodes that it reads
    kept: set[int] = field(default_factory=set)  # nodes that it computes for later passes to read
    dropped: set[int] = field(default_factory=set)  # nodes that it is the last to need


class _Planner:
    def __init__(self, demand: Demand, batches: range, has_gradient: bool) -> None:
        self.demand, self.has_gradient = demand, has_gradient
        self.last_batch = {node: batch for batch in batches for node in demand.nodes_by_batch[batch]}
        self.held: dict[int, Pass] = {}  # by the pass that computed each
        self.passes: list[Pass] = []

    def _is_carried(self, node: int, end: int) -> bool:
        # The last pass that needs a node computes it again, for the gradient that the others have left.
        return node in self.held and not (self.has_gradient and self.last_batch[node] < end)

    def _held_tokens(self) -> int:
        return sum(self.demand.sizes[node] for node in self.held)

    def options(self, batches: range) -> list[int]:
        """For each count of `batches` that fits in the next pass, the tokens that it would leave to be run again."""
        sizes, computed = self.demand.sizes, set()
        room, unfinished = self.demand.budget - self.demand.carry_cost * self._held_tokens(), 0
        options: list[int] = []
        for batch in batches:
            for node in self.demand.nodes_by_batch[batch]:
                if node not in computed and not self._is_carried(node, batch + 1):
                    computed.add(node)
                    room, unfinished = room - sizes[node], unfinished + sizes[node]
                if node in computed and self.last_batch[node] == batch:
                    unfinished -= sizes[node]
            if room < 0 and options:  # one batch always fits, as it does upstream
                break
            options.append(unfinished if self.has_gradient else 0)
        return options

    def add(self, batches: range) -> None:
        nodes = dict.fromkeys(chain.from_iterable(self.demand.nodes_by_batch[batch] for batch in batches))
        new = Pass(batches, self.has_gradient, {node for node in nodes if self._is_carried(node, batches.stop)})
        for node in new.carried:
            self.held[node].kept.add(node)
        new.dropped = {node for node in self.held if self.last_batch[node] < batches.stop}
        for node in new.dropped:
            del self.held[node]
        room = self.demand.budget - self._held_tokens()
        for node in nodes:
            is_wanted = self.demand.can_carry[node] and self.last_batch[node] >= batches.stop and node not in self.held
            if is_wanted and self.demand.sizes[node] <= room:
                self.held[node] = new
                room -= self.demand.sizes[node]
        self.passes.append(new)


def plan(demands: list[Demand], own: int, batches: range, has_gradient: bool) -> list[Pass]:
    """The passes of process `own`. All cut alike, since a model or a loss may talk to the others."""
    planners = [_Planner(demand, batches, has_gradient) for demand in demands]
    while batches:
        # The shortest list decides what fits. Stopping before that may keep a group's prompt from being run twice.
        again = list(map(max, zip(*(planner.options(batches) for planner in planners), strict=False)))
        count = min(range(1, len(again) + 1), key=lambda count: (again[count - 1] + _PASS_COST) / count)
        if len(again) == len(batches):
            count = len(batches)
        for planner in planners:
            planner.add(batches[:count])
        batches = batches[count:]
    return planners[own].passes


def plan_step(demands: list[Demand], own: int, flat_batches: int, may_add_passes: bool) -> list[Pass]:
    """The first `flat_batches` need no gradient. Unless `may_add_passes`, they skip it only if that adds no pass."""
    batches = range(len(demands[own].nodes_by_batch))

    def cut_at(count: int) -> list[Pass]:
        return plan(demands, own, batches[:count], False) + plan(demands, own, batches[count:], True)

    if may_add_passes or not flat_batches:
        return cut_at(flat_batches)
    uncut = cut_at(0)
    earlier_cut = max(each.batches.start for each in uncut if each.batches.start <= flat_batches)
    return next((cut for cut in map(cut_at, (flat_batches, earlier_cut)) if len(cut) <= len(uncut)), uncut)
