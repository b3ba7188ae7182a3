"""The rewards of the examples in `grpo.yaml` and `adapter.yaml`."""

import re
from typing import Any


def bare_answer(completions: list[list[dict[str, str]]], solution: list[str], **kwargs: Any) -> list[float]:
    """The share of a reply's words that the right answer makes up: 1 for the answer alone, 0 without it."""
    replies = (re.findall(r"\w+", completion[0]["content"].lower()) for completion in completions)
    return [
        1 / len(words) if answer.lower() in words else 0.0 for words, answer in zip(replies, solution, strict=True)
    ]


def right_word(completions: list[list[dict[str, str]]], solution: list[str], **kwargs: Any) -> list[float]:
    """1 if a reply has the right answer in it at all, however long it is."""
    return [float(share > 0) for share in bare_answer(completions, solution)]
