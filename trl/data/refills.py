"""An endless supply of further prompts, which depends only on the seed and on how many were drawn before."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset


def _rows_from(dataset: Dataset | IterableDataset, seed: int, start: int) -> Iterator[dict[str, Any]]:
    def generator(epoch: int) -> np.random.Generator:
        return np.random.default_rng([seed, epoch, 1])  # the 1 keeps this order apart from the loader's

    if isinstance(dataset, IterableDataset):
        yield from islice(
            (row for epoch in count() for row in dataset.shuffle(generator=generator(epoch))), start, None
        )
    first_epoch, start = divmod(start, len(dataset))
    for epoch in count(first_epoch):
        yield from map(dataset.__getitem__, generator(epoch).permutation(len(dataset))[start:].tolist())
        start = 0


class Refills:
    def __init__(self, dataset: Dataset | IterableDataset, seed: int) -> None:
        self.dataset, self.seed = dataset, seed
        self._next: int | None = None

    def take(self, start: int, prompts: int) -> list[dict[str, Any]]:
        if start != self._next:  # a new or resumed run
            self._rows = _rows_from(self.dataset, self.seed, start)
        self._next = start + prompts
        return list(islice(self._rows, prompts))
