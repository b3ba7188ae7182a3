"""Reads CSV and TSV files. Every cell but a margin comes out as text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from .text_files import BATCH_SIZE, ROW_LIMIT, TOO_LONG, BadLine, Rows, open_text


_SEQUENCE_COLUMNS = ("prompt", "chosen", "rejected")
TEXT_COLUMNS = (*_SEQUENCE_COLUMNS, "solution")
SEPARATORS = (",", ";", "\t", "|")
_SERIALIZED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_QUOTING = "Put quotes around a cell that holds the separator, a quote or a line break, and double the quotes in it"
_RUNAWAY = f"{TOO_LONG}, or close the quote that opens there"


class _StrayQuote(BadLine):
    pass


def read_table(file: str, quotes_are_text: bool) -> Iterator[Rows]:
    header: list[str] = []
    rows: Rows = []
    size = 0
    for line, cells, written in _records(file, quotes_are_text):
        if not any(map(str.strip, cells)):
            continue
        try:
            if not header:
                header = _header(cells)
                continue
            # Where quotes are text, a short row may be a piece of a cell that was meant to span lines.
            rows.append(_row(header, cells, may_be_short=not quotes_are_text))
        except ValueError as error:
            raise BadLine(file, line, str(error)) from None
        size += sum(map(len, written))
        if size >= BATCH_SIZE:
            yield rows
            rows, size = [], 0
    yield rows


def has_quotes_as_text(file: str) -> bool:
    """Some programs quote a TSV file's cells as in CSV. Others never do, and only they leave stray quotes."""
    if _separator(file) != "\t":
        return False
    first_spanning_line, tab_counts = None, set()
    try:
        for line, _, written in _records(file, quotes_are_text=False):
            tab_counts |= {text.count("\t") for text in written if text.strip()}
            if len(written) > 1:
                first_spanning_line = first_spanning_line or line
    except _StrayQuote:
        return True
    if first_spanning_line and len(tab_counts) == 1 and tab_counts != {0}:
        fault = (
            "a quote there closes on a later line, yet each line also reads as a row. Save the file as CSV or JSONL"
        )
        raise BadLine(file, first_spanning_line, fault)
    return False


def _first_line(file: str) -> str:
    with open_text(file) as text:
        return next(filter(str.strip, iter(lambda: text.readline(ROW_LIMIT), "")), "")


def _separator(file: str) -> str:
    # A lone column shows no separator, so the file's name breaks the tie.
    by_name = "\t" if re.search(r"\.tsv(\.\w+)?($|::)", file.lower()) else ","
    return max((by_name, *SEPARATORS), key=_first_line(file).count)


def _records(file: str, quotes_are_text: bool) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each record's first line number, its cells, and the lines that it is written on."""
    separator = _separator(file)
    line, size = 1, 0
    written: list[str] = []

    def lines_within_limit() -> Iterator[str]:
        nonlocal size
        while text := source.readline(ROW_LIMIT + 1):
            size += len(text)
            if size > ROW_LIMIT:
                raise _StrayQuote(file, line, _RUNAWAY) if written else BadLine(file, line, TOO_LONG)
            written.append(text)
            yield text

    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    with open_text(file) as source:
        reader = csv.reader(
            lines_within_limit(),
            delimiter=separator,
            quoting=csv.QUOTE_NONE if quotes_are_text else csv.QUOTE_MINIMAL,
            skipinitialspace=f"{separator} " in _first_line(file),  # typed as "a, b"
            strict=True,
        )
        try:
            for cells in reader:
                yield line, cells, written
                line, size, written = reader.line_num + 1, 0, []
        except csv.Error:
            raise _StrayQuote(file, line, f"a quote opens a cell, and does not close at its end. {_QUOTING}") from None


def _header(cells: list[str]) -> list[str]:
    names = [name.lower() if name.lower() in (*TEXT_COLUMNS, "margin") else name for name in map(str.strip, cells)]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"several columns are named {repeated[0]!r}. Rename or remove all but one")
    return names


def _row(header: list[str], cells: list[str], may_be_short: bool) -> dict[str, Any]:
    missing = len(header) - len(cells)
    if missing < 0 or (missing and not may_be_short):
        raise ValueError(
            f"it has {len(cells)} cell(s), but the first line must name the columns, and names {header!r:.200}. "
            f"{_QUOTING}"
        )
    row: dict[str, Any] = dict(zip(header, cells + [""] * missing, strict=True))
    if row.pop("", None) is not None and row.keys().isdisjoint(_SEQUENCE_COLUMNS):
        if any(cell.strip().lower() in _SEQUENCE_COLUMNS for cell in cells):
            raise ValueError("it has the column names, which must come first. Remove the lines above it")
    for name in _SEQUENCE_COLUMNS:
        if name in row and _SERIALIZED_MESSAGES.match(row[name]):
            raise ValueError(f"{name!r} holds a conversation, which needs a JSONL or Parquet file")
    if row.get("chosen") == row.get("rejected") == "":  # such as a line of totals
        raise ValueError("'chosen' is empty, and so is 'rejected'. Correct or remove the row")
    if "margin" in row:
        try:
            row["margin"] = float(row["margin"])
        except ValueError:
            raise ValueError(f"'margin' is {row['margin']!r:.60}, not a number such as 1.5") from None
    return row
