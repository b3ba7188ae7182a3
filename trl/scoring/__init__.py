"""Scoring: what the trainers ask of a model, with each common prefix computed once."""

from .completions import CompletionScorer
from .scorer import in_passes, overridden_method


__all__ = ["CompletionScorer", "in_passes", "overridden_method"]
