"""Scoring: the log-probabilities of completions, with each prompt run through the model once."""

from .packing import prompt_groups
from .shared_prompts import enable_prompt_sharing, score_with_shared_prompts


__all__ = ["enable_prompt_sharing", "prompt_groups", "score_with_shared_prompts"]
