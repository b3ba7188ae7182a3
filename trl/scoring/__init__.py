"""Scoring: the log-probabilities of completions, with each prompt run through the model once."""

from .attention_hook import remove_attention_hooks
from .shared_prompts import enable_prompt_sharing, score_with_shared_prompts


__all__ = ["enable_prompt_sharing", "remove_attention_hooks", "score_with_shared_prompts"]
