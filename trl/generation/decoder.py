"""What the decoding loop asks of whatever holds the state of a batch."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch


@dataclass
class Prompts:
    """The distinct prompts of a batch."""

    tokens: list[np.ndarray]
    ids: torch.Tensor  # the same, padded on the left, on the model's device
    of_row: list[int]  # for each row to decode, its prompt
    max_new_tokens: int
    image_inputs: dict[str, Any] = field(default_factory=dict)
    # For each prompt, how many of its tokens an earlier turn has run, and the state that they left.
    known: list[tuple[int, Any]] = field(default_factory=list)


class Decoder(Protocol):
    """Logits are (rows, vocabulary), for the rows that are left."""

    def prefill(self) -> torch.Tensor: ...

    def step(self, tokens: torch.Tensor) -> torch.Tensor: ...

    def keep(self, places: list[int]) -> None:
        """Drop all rows but those at these places among the ones that are left."""

    def state(self, place: int) -> Any:
        """A copy of one row's, from which a later turn can go on."""


class Turns:
    """Keeps the state in which each row ended, so that after a tool call only the new tokens are prefilled."""

    def __init__(self) -> None:
        self._ended: list[tuple[np.ndarray, Any]] = []

    def add(self, tokens: np.ndarray, state: Any) -> None:
        self._ended.append((tokens, state))

    def take(self, prompts: list[np.ndarray]) -> list[tuple[int, Any]]:
        """For each prompt, the length and the state of the longest row that it continues. Forgets all the rows."""
        ended, self._ended = sorted(self._ended, key=lambda row: -len(row[0])), []

        def continued_by(prompt: np.ndarray) -> tuple[int, Any]:
            for tokens, state in ended:
                if len(tokens) < len(prompt) and np.array_equal(tokens, prompt[: len(tokens)]):
                    return len(tokens), state
            return 0, None

        known = list(map(continued_by, prompts))
        return known if any(length for length, _ in known) else []
