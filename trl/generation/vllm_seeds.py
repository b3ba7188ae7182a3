"""Repeatable vLLM requests whose completions are still independent draws.

vLLM has one seed for a request. Prompts that shared it would get the same noise, and copies of one prompt the same
completion, so each prompt gets a request and a seed of its own.
"""

from random import Random
from typing import Any

from .vllm_client import VLLMClient
from .vllm_requests import generate_each


def with_next_seed(sampling: dict[str, Any], seeds: Random) -> dict[str, Any]:
    # vLLM takes signed 64-bit seeds, and counts up from one for a request's `n` completions.
    return sampling | {"seed": seeds.getrandbits(62)}


def generate_with_seeds(
    client: VLLMClient,
    seeds: Random,
    prompts: list[list[int]],
    features: list[dict[str, Any] | None] | None,
    n: int,
    generation_kwargs: dict[str, Any],
    **sampling: Any,
) -> dict[str, Any]:
    """Do what `client.generate` does."""
    # The server refuses more than one greedy completion, and they would all be the same.
    copies = n if (sampling | generation_kwargs)["temperature"] == 0 else 1
    seeded_kwargs = [with_next_seed(generation_kwargs, seeds) for _ in prompts]
    return generate_each(client, prompts, features, seeded_kwargs, copies, n=n // copies, **sampling)
