"""Sends a vLLM server one request for each prompt, where prompts need sampling settings of their own."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any


_MOST_WITH_IMAGES = 64


def _most_in_flight() -> int:
    """A request holds a socket, so half of the files that this process may open."""
    return min(os.sysconf("SC_OPEN_MAX") // 2, 8192)


def generate_each(
    client: Any,
    prompts: list[list[int]],
    features: list[dict[str, Any] | None] | None,
    own_kwargs: list[dict[str, Any]],
    copies: int = 1,
    **sampling: Any,
) -> dict[str, Any]:
    """Do what `client.generate` does, with `generation_kwargs` for each prompt, and `copies` of each completion."""

    def generate(index: int) -> dict[str, Any]:
        own_features = None if features is None else [features[index]]
        return client.generate([prompts[index]], own_features, generation_kwargs=own_kwargs[index], **sampling)

    # Upstream's client sends all prompts of text at once, and limits only those with images.
    with ThreadPoolExecutor(_MOST_WITH_IMAGES if features is not None else _most_in_flight()) as pool:
        outputs = list(pool.map(generate, range(len(prompts))))
    joined: dict[str, Any] = {}
    for key, first in outputs[0].items():
        repeats = range(1 if key == "prompt_ids" else copies)
        rows = (copy.copy(row) for output in outputs for row in output[key] for _ in repeats)  # tool calls extend them
        joined[key] = None if first is None else list(rows)
    return joined


def limited_to_context(prompts: list[Any], sampling: dict[str, Any], context: int | None) -> list[dict[str, Any]]:
    """Settings for each prompt, if one leaves no room for `max_tokens`. Older servers refuse such a request."""
    most = sampling["max_tokens"]
    if context is None or most is None or any(isinstance(prompt, str) for prompt in prompts):
        return []
    rooms = [context - len(prompt) for prompt in prompts]
    if not 0 < min(rooms, default=0) < most:
        return []
    return [sampling | {"max_tokens": min(room, most)} for room in rooms]
