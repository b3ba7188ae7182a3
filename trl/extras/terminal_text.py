"""Keeps a model's output from acting on the terminal that shows it."""

import json
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any


if TYPE_CHECKING:
    from rich.text import Text

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def as_plain_text(text: "Text | str") -> "Text":
    """Text that rich reads no markup in, with a visible sign in place of each control character."""
    from rich.text import Text

    text = Text(text) if isinstance(text, str) else text
    # One character for one, so that styles keep their places. Unicode has pictures of the first 32.
    text.plain = _CONTROL_CHARACTERS.sub(
        lambda found: chr(0x2400 + ord(found[0])) if found[0] < " " else "\N{REPLACEMENT CHARACTER}", text.plain
    )
    return text


def show_arguments(arguments: Any) -> str:
    """A tool call's arguments, which a model may have written as anything."""
    with suppress(TypeError, ValueError):
        arguments = json.loads(arguments)
    if isinstance(arguments, dict):
        return ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return str(arguments)
