"""What a loader of repeated prompts needs beyond `Trainer`'s own."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from accelerate.logging import get_logger
from datasets import Dataset, IterableDataset


logger = get_logger(__name__)

_NO_WORKERS = {
    "dataloader_num_workers": 0,
    "dataloader_persistent_workers": False,
    "dataloader_prefetch_factor": None,
    "dataloader_multiprocessing_context": None,
}


def data_seed(args: Any) -> int:
    return args.seed if args.data_seed is None else args.data_seed


class WholeStream(torch.utils.data.IterableDataset):
    """Hides a stream's shards. Accelerate would give each process its own, but they must cut up the same batches."""

    def __init__(self, stream: IterableDataset) -> None:
        self.stream = stream

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.stream)

    def set_epoch(self, epoch: int) -> None:
        self.stream.set_epoch(epoch)


@contextmanager
def keeping_row_order(args: Any, dataset: Any) -> Iterator[None]:
    """Build a loader in here. Groups and their repeats are told apart by their place, so rows must come in order."""
    needed: dict[str, Any] = {"dataloader_in_order": True} | (_NO_WORKERS if isinstance(dataset, WholeStream) else {})
    originals = {name: vars(args)[name] for name in needed.keys() & vars(args).keys()}
    if originals.get("dataloader_in_order") is False:
        logger.warning_once("`dataloader_in_order=False` is ignored: it would mix up the groups of completions.")
    vars(args).update({name: needed[name] for name in originals})
    try:
        yield
    finally:
        vars(args).update(originals)


def account_for_prompts(
    dataset: Dataset | IterableDataset, args: Any, tensor_parallel: int
) -> Dataset | IterableDataset:
    """Refuse a dataset that cannot fill a generation batch, and say when some of its prompts fit in none."""
    prompts_per_batch = args.generation_batch_size // args.num_generations // tensor_parallel
    is_shuffled = args.shuffle_dataset
    is_stream = isinstance(dataset, IterableDataset)
    count = sum(1 for _ in islice(dataset, prompts_per_batch)) if is_stream else len(dataset)
    if count < prompts_per_batch:
        raise ValueError(
            f"The train dataset has {count} prompt(s), but a generation batch needs {prompts_per_batch} "
            "(`generation_batch_size` / `num_generations`). Add prompts, or lower `per_device_train_batch_size`, "
            "`gradient_accumulation_steps` or `steps_per_generation`."
        )
    if not is_stream:
        _report_remainder(count, prompts_per_batch, is_shuffled)
        return dataset

    def keep_all(batch: Any, rows: list[int]) -> list[bool]:
        if len(rows) < prompts_per_batch:
            _report_remainder(rows[-1] + 1, prompts_per_batch, is_shuffled)
        return [True] * len(rows)

    return dataset.filter(keep_all, batched=True, batch_size=prompts_per_batch, with_indices=True)


def _report_remainder(count: int, prompts_per_batch: int, is_shuffled: bool) -> None:
    if remainder := count % prompts_per_batch:
        which = "Shuffling picks them anew for each epoch." if is_shuffled else "They are always the last ones."
        logger.warning_once(
            f"An epoch leaves out {remainder} of the train dataset's {count} prompts, which do not fill a generation "
            f"batch of {prompts_per_batch}. {which} To train on all, make the count a multiple of {prompts_per_batch}."
        )
