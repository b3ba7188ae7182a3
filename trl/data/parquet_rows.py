"""Holds the rows of Parquet files, which `datasets` reads as written, to the size limit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from .text_files import ROW_LIMIT


_BATCH = 1000


def within_row_limit(dataset: Any, path: str) -> Any:
    """Check a dataset now, or return a stream that checks its rows as they are read."""
    if isinstance(dataset, dict):
        return type(dataset)({split: within_row_limit(rows, path) for split, rows in dataset.items()})

    def check(table: pa.Table, rows: Sequence[int]) -> pa.Table:
        sizes = sum(_text_bytes(column) for column in table.columns)
        for place in np.flatnonzero(sizes > ROW_LIMIT).tolist():
            raise ValueError(
                f"Row {rows[place]} (counting from 0) of the {dataset.split} split of {path} is over the limit of "
                f"{ROW_LIMIT:,} bytes of text. Shorten or remove it."
            )
        return table

    tables = dataset.with_format("arrow")
    if not isinstance(dataset, Dataset):
        checked = tables.map(check, batched=True, batch_size=_BATCH, with_indices=True)
        # Given to `map`, the features would keep a later `filter` from decoding images and JSON.
        return checked.with_format(None).cast(dataset.features)
    for index, table in enumerate(tables.iter(_BATCH)):
        check(table, range(index * _BATCH, len(dataset)))
    return dataset


def _text_bytes(values: Any) -> np.ndarray:
    """For each value. Images and other binary data do not count, as no tokenizer sees them."""
    kind = values.type
    none = np.zeros(len(values), dtype=np.int64)
    if isinstance(values, pa.ChunkedArray):
        return np.concatenate([_text_bytes(chunk) for chunk in values.chunks])
    if isinstance(values, pa.ExtensionArray):
        return _text_bytes(values.storage)
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return pc.binary_length(values).fill_null(0).to_numpy()
    if pa.types.is_struct(kind):
        return sum(map(_text_bytes, values.flatten()), none)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        owners = np.repeat(np.arange(len(values)), pc.list_value_length(values).fill_null(0).to_numpy())
        return np.bincount(owners, _text_bytes(values.flatten()), minlength=len(values))
    return none
