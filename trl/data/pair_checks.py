"""Names the row and the column of a pair that cannot be trained on."""

import math
from typing import Any, SupportsFloat

from .row_checks import misspelt_column, text_or_messages_fault


SIDES = ("chosen", "rejected")


def check_columns(columns: list[str], is_tokenized: bool, dataset_name: str) -> None:
    for name in ("margin",) if is_tokenized else (*SIDES, "prompt", "margin"):
        if name in columns:
            continue
        # Left alone, a misspelt `prompt` or `margin` would be dropped without a word.
        if similar := misspelt_column(name, columns):
            raise ValueError(
                f"The {dataset_name} dataset has a column {similar!r}, but none named {name!r}. Rename it, for "
                f"example with `dataset.rename_column({similar!r}, {name!r})`, or remove it if it is unrelated."
            )
        if name in SIDES:
            raise ValueError(
                f"The {dataset_name} dataset has no {name!r} column, only {columns}. A pair needs 'chosen' and "
                "'rejected', with an optional 'prompt', or tokens in 'chosen_ids' and 'rejected_ids'. Rename yours "
                "with `dataset.rename_column`."
            )


def margin_fault(margin: Any) -> str | None:
    if isinstance(margin, SupportsFloat) and math.isfinite(margin):
        return None
    return f"is {'null' if margin is None else repr(margin)}, where a number is needed (0 for no margin)"


def pair_fault(pair: dict[str, Any]) -> tuple[str, str] | None:
    """The column and what is wrong with it. `pair` holds 'chosen', 'rejected' and perhaps 'prompt'."""
    for column, value in pair.items():
        if fault := text_or_messages_fault(value):
            return column, fault
        if value == [] and column != "prompt":
            return column, "has no messages"
    for column, value in pair.items():
        if isinstance(value, str) != isinstance(pair["chosen"], str):
            kinds = ("text", "a list of messages") if isinstance(value, str) else ("a list of messages", "text")
            return column, "is {}, but 'chosen' is {}, and they must be alike".format(*kinds)
    return None
