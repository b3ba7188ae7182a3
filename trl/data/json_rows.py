"""Reads JSON objects, on lines of their own or in a list, without holding the whole file."""

import json
import re
from collections.abc import Iterator
from typing import Any

from .text_files import BATCH_SIZE, ROW_LIMIT, TOO_LONG, BadLine, Rows, open_text


_BETWEEN_ROWS = re.compile(r"[\s,\[\]]*")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_FORM = "The file must have one JSON object on each line, or one list of them"


def read_json(file: str) -> Iterator[Rows]:
    decode = json.JSONDecoder().raw_decode
    rows: Rows = []
    text, end, first_line, open_lists = "", 0, 1, 0

    def line_at(place: int) -> int:
        return first_line + text.count("\n", 0, place)

    with open_text(file) as source:
        while True:
            gap = _BETWEEN_ROWS.match(text, end)[0]  # type: ignore[index]  # it also matches nothing
            open_lists += gap.count("[") - gap.count("]")
            start = end + len(gap)
            try:
                row, end = decode(text, start)
            except json.JSONDecodeError as error:
                # The row may only be cut off, so its error counts once no more text can be added.
                yield rows
                unread = len(text) - start
                if unread <= ROW_LIMIT and (more := source.read(max(BATCH_SIZE, unread))):
                    rows, text, end, first_line = [], text[start:] + more, 0, line_at(start)
                    continue
                if unread == 0:
                    break
                raise BadLine(file, line_at(start), _syntax_fault(error, start, line_at(error.pos))) from None
            if fault := _row_fault(row, text[start:end]):
                raise BadLine(file, line_at(start), fault)
            rows.append(row)
    if open_lists:
        raise BadLine(file, first_line, "the file ends without a ']' for each '['. Check that it is whole")


def _syntax_fault(error: json.JSONDecodeError, start: int, line: int) -> str:
    # An unterminated string is reported where it starts.
    reached = len(error.doc) if error.msg.startswith("Unterminated") else error.pos
    if reached - start > ROW_LIMIT:
        return TOO_LONG
    found = error.doc[error.pos : error.pos + 30]
    return f"the row that starts there is not JSON ({error.msg}: {found!r} on line {line}). {_FORM}"


def _row_fault(row: Any, written: str) -> str | None:
    if len(written) > ROW_LIMIT:
        return TOO_LONG
    if not isinstance(row, dict):
        return f"{written:.60} is not an object. {_FORM}"
    if _ESCAPED_SURROGATE.search(written):
        try:
            json.dumps(row, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            return f"{error.object[error.start]!a} is half of a character, as when an emoji is cut. Remove it"
    return None
