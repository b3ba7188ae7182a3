"""What prompts and pairs are both checked for."""

from typing import Any


def bad_row(dataset_name: str, row: int, column: str, fault: str) -> ValueError:
    return ValueError(
        f"In row {row} of the {dataset_name} dataset (counting from 0), {column!r} {fault}. Correct or remove the row."
    )


def misspelt_column(name: str, columns: list[str]) -> str | None:
    return next((column for column in columns if column.strip().casefold() == name), None)


def text_or_messages_fault(value: Any) -> str | None:
    if value is None:
        return "is null"
    if isinstance(value, str):
        return None
    if not isinstance(value, list):
        return f"is {value!r:.60}, which is neither text nor a list of messages"
    for message in value:
        if not isinstance(message, dict) or not message.get("role"):
            return f"has {message!r:.60}, which is not a message with a 'role' and a 'content'"
        # Templates print a null as "None", unless the message carries something else, such as tool calls.
        if all(part is None for key, part in message.items() if key != "role"):
            return f"has a message from {message['role']!r} whose 'content' is null"
    return None
