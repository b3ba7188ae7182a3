"""Gives each column a type that changes none of its values."""

import logging
import math
import re
from collections.abc import Iterable
from itertools import chain
from typing import Any

import pyarrow as pa
from datasets import Features, Value

from .exact_json import ExactJson
from .table_rows import TEXT_COLUMNS
from .text_files import Rows


logger = logging.getLogger(__name__)

_LIKE_A_NUMBER = re.compile(r"[-+ ]*[.,]?\d[\d.,]*([eE][-+]?\d+)? *")
_WORDS = {"": None, "True": True, "False": False}


class _NoCommonType(Exception):
    pass


class _TextCell(Exception):
    pass


def column_types(batches: Iterable[Rows], is_table: bool) -> Features:
    specimens: dict[str, Any] = {}
    text = set(TEXT_COLUMNS if is_table else ())
    mixed = set()
    for rows in batches:
        for name in dict.fromkeys(chain.from_iterable(rows)):
            specimens.setdefault(name, None)
            if name in text:
                continue
            try:
                values = [specimens[name], *_column(rows, name, parse_cells=is_table)]
                # Reward training reads margins straight from Arrow, so 1 and 0.5 must both be floats there.
                is_margin = name == "margin" and {int, float} <= set(map(type, values)) <= {int, float, type(None)}
                specimens[name] = 0.0 if is_margin else _specimen(values)
            except _NoCommonType:
                mixed.add(name)
            except _TextCell as cell:
                text.add(name)
                if specimens[name] is not None or any(_LIKE_A_NUMBER.fullmatch(row[name]) for row in rows):
                    logger.warning(f"The column {name!r} is read as text, to keep its cell {str(cell)!r:.60}.")

    def feature(name: str) -> Any:
        if name in text:
            return Value("string")
        if name in mixed:
            return ExactJson()
        if is_table and specimens[name] is None:
            return Value("string")
        return Features.from_arrow_schema(pa.table({name: [specimens[name]]}).schema)[name]

    return Features({name: feature(name) for name in specimens})


def as_arrow(rows: Rows, features: Features, is_table: bool) -> pa.Table:
    columns = {}
    for name, feature in features.items():
        values = _column(rows, name, parse_cells=is_table and feature != Value("string"))
        columns[name] = list(map(feature.encode_example, values)) if isinstance(feature, ExactJson) else values
    return pa.table(columns, schema=features.arrow_schema)


def _column(rows: Rows, name: str, parse_cells: bool) -> list[Any]:
    values = [row.get(name) for row in rows]
    return [_cell_value(value) if isinstance(value, str) else value for value in values] if parse_cells else values


def _cell_value(cell: str) -> int | float | bool | None:
    """The value that Python writes just so."""
    if cell in _WORDS:
        return _WORDS[cell]
    try:
        number = int(cell) if cell.removeprefix("-").isdigit() else float(cell)
    except ValueError:
        raise _TextCell(cell) from None
    if str(number) != cell or (isinstance(number, float) and not math.isfinite(number)):
        raise _TextCell(cell)
    return number


def _specimen(values: Iterable[Any]) -> Any:
    """One value with the Arrow type of them all."""
    present = [value for value in values if value is not None]
    if not present:
        return None
    first = present[0]
    if len(set(map(type, present))) > 1:
        raise _NoCommonType
    if isinstance(first, list):
        return [_specimen(chain.from_iterable(present))]
    if isinstance(first, dict):
        # Arrow would give every object the same keys in the same order, and a chat template shows both.
        if not first or len(set(map(tuple, present))) > 1:
            raise _NoCommonType
        return {key: _specimen([each[key] for each in present]) for key in first}
    if isinstance(first, int) and not -(2**63) <= min(present) <= max(present) < 2**63:
        raise _NoCommonType
    return first
