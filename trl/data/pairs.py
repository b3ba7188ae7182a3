"""Prepares a dataset of pairs for training, and accounts for every pair that is left out."""

from typing import Any

import numpy as np
import pyarrow.compute as pc
from accelerate.logging import get_logger
from datasets import Dataset, IterableDataset

from .pair_checks import SIDES, check_columns, margin_fault
from .pair_tokens import mark_trained_on_plain_text, tokenize_pairs
from .row_checks import bad_row


logger = get_logger(__name__)

_ID_COLUMNS = [f"{side}_ids" for side in SIDES]
_BATCH = 1000


def prepare_pairs(
    dataset: Dataset | IterableDataset,
    tokenizer: Any,
    args: Any,
    dataset_name: str,
    is_tokenized: bool,
    context: int | None = None,
) -> Dataset | IterableDataset:
    """
    Check and tokenize pairs, and drop those that are longer than `args.max_length` or the model's context.

    Args:
        dataset ([`~datasets.Dataset`] or [`~datasets.IterableDataset`]):
            Pairs. A stream is checked as it is read.
        tokenizer ([`~transformers.PreTrainedTokenizerBase`]):
            Tokenizer of the model.
        args ([`RewardConfig`]):
            Configuration of the run.
        dataset_name (`str`):
            Name of the dataset, for messages.
        is_tokenized (`bool`):
            Whether the dataset has 'chosen_ids' and 'rejected_ids' already.
        context (`int`, *optional*):
            Most tokens that the model takes.
    """
    first = next(iter(dataset), None)
    if first is None:
        raise ValueError(f"The {dataset_name} dataset is empty. It needs at least one pair.")
    check_columns(list(first), is_tokenized, dataset_name)
    is_stream = isinstance(dataset, IterableDataset)
    if not is_tokenized:
        # Before the map, whose cache is keyed on the tokenizer.
        if dataset_name == "train" and isinstance(first["chosen"], str):
            mark_trained_on_plain_text(tokenizer)
        options = (
            {} if is_stream else {"num_proc": args.dataset_num_proc, "desc": f"Tokenizing {dataset_name} dataset"}
        )
        fn_kwargs = {"tokenizer": tokenizer, "dataset_name": dataset_name, "keep_text": not args.remove_unused_columns}
        dataset = dataset.map(tokenize_pairs, batched=True, with_indices=True, fn_kwargs=fn_kwargs, **options)

    limit = _LengthLimit(args.max_length, context, dataset_name)
    if is_stream:
        dataset = dataset.filter(limit.filter_stream, batched=True, batch_size=_BATCH, with_indices=True)
        if next(iter(dataset), None) is None:
            limit.refuse()
        return dataset

    fits = []
    for table in dataset.with_format("arrow").iter(_BATCH):
        counts = [pc.list_value_length(table[column]).fill_null(0).to_numpy() for column in _ID_COLUMNS]
        fits.append(limit.admit(np.stack(counts, 1), table["margin"].to_pylist() if "margin" in first else []))
    kept = np.flatnonzero(np.concatenate(fits))
    if len(kept) == 0:
        limit.refuse()
    limit.report("its")
    return dataset if len(kept) == len(dataset) else dataset.select(kept)


class _LengthLimit:
    """Counts the pairs of one pass over a dataset by their longer sequence."""

    def __init__(self, max_length: int | None, context: int | None, dataset_name: str) -> None:
        self.context, self.dataset_name = context, dataset_name
        self.max_length = min((limit for limit in (max_length, context) if limit is not None), default=None)
        self.pairs_by_length = np.zeros(0, dtype=np.int64)
        self.reported = 0

    @property
    def total(self) -> int:
        return int(self.pairs_by_length.sum())

    @property
    def dropped(self) -> int:
        return 0 if self.max_length is None else int(self.pairs_by_length[self.max_length + 1 :].sum())

    def admit(self, lengths: np.ndarray, margins: list[Any]) -> np.ndarray:
        """Which of the next pairs fit. `lengths` is (pairs, 2)."""
        for place, side in np.argwhere(lengths == 0).tolist():
            raise bad_row(self.dataset_name, self.total + place, _ID_COLUMNS[side], "has no tokens")
        for place, margin in enumerate(margins):
            if fault := margin_fault(margin):
                raise bad_row(self.dataset_name, self.total + place, "margin", fault)
        longer = lengths.max(1)
        counts = np.bincount(longer, minlength=len(self.pairs_by_length))
        counts[: len(self.pairs_by_length)] += self.pairs_by_length
        self.pairs_by_length = counts
        return longer <= (np.inf if self.max_length is None else self.max_length)

    def filter_stream(self, batch: Any, rows: list[int]) -> list[bool]:
        if rows[0] == 0:
            self.pairs_by_length = self.pairs_by_length[:0]
        lengths = np.array([[0 if ids is None else len(ids) for ids in batch[column]] for column in _ID_COLUMNS]).T
        fits = self.admit(lengths, batch["margin"] if "margin" in batch else [])
        # A stream has no known end, so report whenever the count has doubled, and at a batch that must be its last.
        if self.dropped >= 2 * self.reported or len(rows) < _BATCH:
            self.report("its first")
        return fits.tolist()

    def _cause_and_advice(self) -> str:
        if self.max_length == self.context:
            return f"the model's context of {self.context} tokens. Shorten them, or use a model with a longer context."
        enough = int(np.searchsorted(100 * self.pairs_by_length.cumsum(), 99 * self.total))
        longest = len(self.pairs_by_length) - 1
        advice = f"`max_length={enough}` would keep 99% of them, and `max_length={longest}` all."
        if self.context is not None and longest > self.context:
            most = self.pairs_by_length[: self.context + 1].sum()
            advice = f"`max_length={self.context}`, the model's context, would keep {most} of them."
        return f"`max_length={self.max_length}`. {advice}"

    def report(self, which: str) -> None:
        if self.reported < self.dropped:
            self.reported = self.dropped
            logger.warning(
                f"The {self.dataset_name} dataset loses {self.dropped} of {which} {self.total} pairs, which are "
                f"longer than {self._cause_and_advice()}"
            )

    def refuse(self) -> None:
        raise ValueError(
            f"The {self.dataset_name} dataset would lose all {self.total} of its pairs, which are longer than "
            f"{self._cause_and_advice()}"
        )
