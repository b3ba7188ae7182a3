"""Names the row and the column of a pair that cannot be trained on."""

import math
from typing import Any, SupportsFloat


SIDES = ("chosen", "rejected")


def check_columns(columns: list[str], is_tokenized: bool, dataset_name: str) -> None:
    for name in ("margin",) if is_tokenized else (*SIDES, "prompt", "margin"):
        if name in columns:
            continue
        # Left alone, a misspelt `prompt` or `margin` would be dropped without a word.
        if similar := [column for column in columns if column.strip().casefold() == name]:
            raise ValueError(
                f"The {dataset_name} dataset has a column {similar[0]!r}, but none named {name!r}. Rename it, for "
                f"example with `dataset.rename_column({similar[0]!r}, {name!r})`, or remove it if it is unrelated."
            )
        if name in SIDES:
            raise ValueError(
                f"The {dataset_name} dataset has no {name!r} column, only {columns}. A pair needs 'chosen' and "
                "'rejected', with an optional 'prompt', or tokens in 'chosen_ids' and 'rejected_ids'. Rename yours "
                "with `dataset.rename_column`."
            )


def bad_row(dataset_name: str, row: int, column: str, fault: str) -> ValueError:
    return ValueError(
        f"In row {row} of the {dataset_name} dataset (counting from 0), {column!r} {fault}. Correct or remove the row."
    )


def margin_fault(margin: Any) -> str | None:
    if isinstance(margin, SupportsFloat) and math.isfinite(margin):
        return None
    return f"is {'null' if margin is None else repr(margin)}, where a number is needed (0 for no margin)"


def pair_fault(pair: dict[str, Any]) -> tuple[str, str] | None:
    """The column and what is wrong with it. `pair` holds 'chosen', 'rejected' and perhaps 'prompt'."""
    for column, value in pair.items():
        if value is None:
            return column, "is null"
        if not isinstance(value, str) and (fault := _conversation_fault(value, may_be_empty=column == "prompt")):
            return column, fault
    for column, value in pair.items():
        if isinstance(value, str) != isinstance(pair["chosen"], str):
            kinds = ("text", "a list of messages") if isinstance(value, str) else ("a list of messages", "text")
            return column, "is {}, but 'chosen' is {}, and they must be alike".format(*kinds)
    return None


def _conversation_fault(messages: Any, may_be_empty: bool) -> str | None:
    if not isinstance(messages, list):
        return f"is {messages!r:.60}, which is neither text nor a list of messages"
    if not messages and not may_be_empty:
        return "has no messages"
    for message in messages:
        if not isinstance(message, dict) or not message.get("role"):
            return f"has {message!r:.60}, which is not a message with a 'role' and a 'content'"
        # Templates print a null as "None", unless the message carries something else, such as tool calls.
        if all(value is None for key, value in message.items() if key != "role"):
            return f"has a message from {message['role']!r} whose 'content' is null"
    return None
