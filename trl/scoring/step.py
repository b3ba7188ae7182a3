"""Runs the batches of an optimizer step in passes, and works out their losses when their pass has run.

The trainer's loop is as it was. A batch that is not the last of its pass has no loss and no backward pass.
That last one has the sum of them all.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, takewhile

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from .budget import Costs
from .passes import Head, Passes, Row
from .schedule import plan_step


@dataclass
class Batch:
    """One of the padded batches that upstream would run."""

    rows: list[Row]
    padded_tokens: int
    room: int  # the most tokens that it could have had


def _groups_without_signal(batches: list[list[Row]]) -> dict[Row, None]:
    """A flat row stays with any other of its prompt that is not, since apart it would cost the prompt again."""
    with_signal = {row.prompt.tobytes() for row in chain(*batches) if not row.is_flat}
    return dict.fromkeys(row for row in chain(*batches) if row.prompt.tobytes() not in with_signal)


class Step:
    """
    The batches that are known ahead: to the end of an optimizer step, or to the next generation.

    Build it on every process, which all get the same passes. Without `costs`, each batch is run as it comes.
    """

    def __init__(self, accelerator: Accelerator, batches: list[Batch], budget: int, costs: Costs | None) -> None:
        self.accelerator, self.batches = accelerator, batches
        self.passes: Passes | None = None
        self.current: int | None = None  # the batch whose loss is being worked out
        self._ends = set(range(1, len(batches) + 1))  # counts of batches, at which a pass has all of its own
        self._arrived = self._first_batch = 0
        self._losses: list[Callable[[], torch.Tensor]] = []

        rows, is_alone = [batch.rows for batch in batches], accelerator.num_processes == 1
        # On several processes, whole batches skip their gradient, everywhere or nowhere, and the last one never does.
        flat = len(list(takewhile(lambda own: all(row.is_flat for row in own), rows[:-1])))
        if costs is None:
            for row in [] if is_alone else chain(*rows[min(gather_object([flat])) :]):
                row.is_flat = False
            return
        if is_alone:
            apart = _groups_without_signal(rows)
            self._first_batch = flat = len(apart)
            rows = [[row] for row in apart] + [[row for row in own if row not in apart] for own in rows]
        self.passes = Passes(rows)
        demands, flats = zip(*gather_object([(self.passes.demand(budget, costs), flat)]), strict=True)
        planned = plan_step(list(demands), accelerator.process_index, min(flats), may_add_passes=is_alone)
        self.passes.waiting.extend(planned)
        self._ends = {each.batches.stop - self._first_batch for each in planned if each.has_gradient}

    @property
    def has_ended(self) -> bool:
        return self._arrived == len(self.batches)

    def loss(self, compute: Callable[[], torch.Tensor]) -> torch.Tensor | None:
        self._losses.append(compute)
        self._arrived += 1
        if self._arrived not in self._ends:
            return None
        ends_the_step, losses = self.accelerator.sync_gradients, []
        try:
            for batch, each in enumerate(self._losses, self._arrived - len(self._losses)):
                # A loss may act on the step's last batch, as the adaptive entropy bonus does.
                self.current, self.accelerator.sync_gradients = batch, ends_the_step and batch == self._arrived - 1
                losses.append(each())
        finally:
            self.current, self.accelerator.sync_gradients, self._losses = None, ends_the_step, []
        return sum(losses[1:], losses[0])

    def run(self, head: Head, needs_backward_pass: Callable[[], bool]) -> list[Row]:
        """The current batch's rows with their scores, and then any row that stood in for them."""
        assert self.passes is not None and self.current is not None
        stand_ins = []
        while self.passes.waiting and self.passes.waiting[0].batches.start <= self._first_batch + self.current:
            has_gradient = self.passes.waiting[0].has_gradient
            must_run = self.accelerator.num_processes > 1 or (has_gradient and needs_backward_pass())
            stand_ins += self.passes.run_next(head, must_run)
        return self.batches[self.current].rows + stand_ins
