"""Joins datasets whose columns were typed one dataset at a time."""

from collections import defaultdict
from typing import Any

import pyarrow as pa
from datasets import Dataset, Features, List, Value, concatenate_datasets

from .exact_json import ExactJson


def concatenate_as_written(parts: list[Any]) -> Any:
    """As [`~datasets.concatenate_datasets`], but a column may have another type in each part, and keeps its values."""
    types = defaultdict(list)
    for part in parts:
        for name, feature in (part.features or {}).items():
            if feature != Value("null"):
                types[name].append(feature)
    for name, features in types.items():
        # Text beside conversations is a mistake, which `datasets` names.
        if not _can_join(features) and not {Value, List} <= set(map(type, features)):
            parts = [_retyped(part, name) if name in (part.features or {}) else part for part in parts]
    joined = concatenate_datasets(parts)
    joined.info.download_checksums = {file: {} for part in parts for file in part.info.download_checksums or {}}
    return joined


def _can_join(features: list[Any]) -> bool:
    try:
        concatenate_datasets([Dataset.from_dict({"column": [None]}, Features(column=each)) for each in features])
    except (KeyError, ValueError):
        return False
    return True


def _retyped(part: Any, name: str) -> Any:
    if name == "margin":  # reward training reads it straight from Arrow
        return part.cast_column(name, Value("float64"))
    features, exact = part.features, ExactJson()

    def encode(table: pa.Table) -> pa.Table:
        values = features.decode_column(table[name].to_pylist(), name)
        column = pa.array(map(exact.encode_example, values), exact())
        return table.set_column(table.column_names.index(name), name, column).replace_schema_metadata()

    # A stream that has left Arrow would no longer decode its JSON.
    encoded = part.with_format("arrow").map(encode, batched=True).with_format(None)
    return encoded.cast(Features(features | {name: exact}))
