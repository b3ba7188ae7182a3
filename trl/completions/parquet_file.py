"""Writes any number of rows to one Parquet file, and holds only one batch of them at a time."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch

from ..data.columns import as_arrow, column_types


Rows = list[dict[str, Any]]


def plain(value: Any) -> Any:
    """The value as JSON can hold it. A dataset or `log_extra` may bring any object, and a log must not end a run."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return plain(value.tolist())
    return str(value)


class ParquetFile:
    """A column's type is known only after its last row, so the rows wait on the disk."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._draft = folder / "_completions.draft"  # a name that no upload takes
        self._waiting = tempfile.TemporaryFile("w+", dir=folder, prefix="_")

    def add(self, rows: Rows) -> None:
        """Takes `plain` rows."""
        if rows:
            print(json.dumps(rows), file=self._waiting)

    def _batches(self) -> Iterator[Rows]:
        self._waiting.seek(0)
        return map(json.loads, self._waiting)

    def write(self, path: Path) -> None:
        """Writes nothing without rows."""
        if not (features := column_types(self._batches(), is_table=False)):
            return
        # Without the names of our column types, `datasets` reads the file where TRL is not installed.
        with pq.ParquetWriter(self._draft, features.arrow_schema.remove_metadata()) as writer:
            for rows in self._batches():
                writer.write_table(as_arrow(rows, features, is_table=False))
        path.parent.mkdir(exist_ok=True)
        self._draft.replace(path)

    def close(self) -> None:
        self._waiting.close()
