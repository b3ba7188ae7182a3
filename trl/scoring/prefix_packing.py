"""Packs sequences into one row that holds each common prefix once, and no padding.

a b c d .
a b e . .    becomes    a b c d  e  g h
g h . . .
"""

from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

import torch

from .packing import Sequence


@dataclass(frozen=True)
class PackedPrefixes:
    slots: list[list[int]]  # for each row, where its tokens are
    sequences: list[Sequence] = field(default_factory=list)  # the rows that have a token of their own
    input_ids: list[int] = field(default_factory=list)
    position_ids: list[int] = field(default_factory=list)

    @property
    def last_slots(self) -> list[int]:
        return [slots[-1] for slots in self.slots]

    def model_inputs(self, device: torch.device) -> dict[str, Any]:
        return {
            "input_ids": torch.tensor([self.input_ids], device=device),
            "position_ids": torch.tensor([self.position_ids], device=device),
            "use_cache": False,
            "return_dict": True,
        }


def pack_prefixes(rows: list[list[int]]) -> PackedPrefixes:
    packed = PackedPrefixes([[] for _ in rows])
    previous: list[int] = []
    slots: list[int] = []
    # In sorted order, no earlier row shares more with a row than the one just before it.
    for index in sorted(range(len(rows)), key=rows.__getitem__):
        row = rows[index]
        borrowed = len(commonprefix([previous, row]))
        slots = [*slots[:borrowed], *range(len(packed.input_ids), len(packed.input_ids) + len(row) - borrowed)]
        if borrowed < len(row):
            packed.sequences.append(Sequence(torch.tensor(slots), borrowed))
            packed.input_ids.extend(row[borrowed:])
            packed.position_ids.extend(range(borrowed, len(row)))
        packed.slots[index] = slots
        previous = row
    return packed
