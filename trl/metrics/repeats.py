"""Finds the samples that accelerate's loader repeats, so that every process gets a full last batch."""

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderShard, IterableDatasetShard


def processes_per_batch(accelerator: Accelerator) -> int:
    """How many neighbouring processes see the same batch, as tensor parallel ranks do."""
    parallelism = accelerator.parallelism_config
    return 1 if parallelism is None else parallelism.tp_size


def count_real_rows(accelerator: Accelerator, rows: int, rows_per_example: int = 1, training: bool = False) -> int:
    """
    Count the rows of this process's batch that come before the repeats.

    Args:
        accelerator ([`~accelerate.Accelerator`]):
            Accelerator whose loader gave the batch.
        rows (`int`):
            Size of the batch.
        rows_per_example (`int`, *optional*, defaults to `1`):
            How often the sampler gives each example of a dataset that has a length.
        training (`bool`, *optional*, defaults to `False`):
            Whether this is a training batch.
    """
    copies = processes_per_batch(accelerator)
    processes, process = accelerator.num_processes // copies, accelerator.process_index // copies
    loader = accelerator.gradient_state.active_dataloader
    if processes == 1 or not isinstance(loader, DataLoaderShard) or not loader.end_of_dataloader:
        return rows
    # `Trainer` fetches all of a step's batches at once, so the loader has ended before the last of them is reached.
    if training and not accelerator.sync_gradients:
        return rows

    if isinstance(loader.dataset, IterableDatasetShard) and not loader.dataset.drop_last:
        total = sum(
            1 for _ in loader.dataset.dataset
        )  # the loader keeps no count of a stream, so read it again once it has ended
    elif loader.remainder > 0 and accelerator.even_batches:
        total = loader.remainder * rows_per_example  # accelerate counts the dataset's examples, not the sampler's rows
    else:
        return rows
    last_batch = total % (rows * processes) or rows * processes
    return min(max(last_batch - process * rows, 0), rows)
