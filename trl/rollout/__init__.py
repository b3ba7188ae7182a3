"""Rollouts in the training process: each prompt is prefilled once, and only unfinished rows are decoded."""

from .grouped_generation import GroupedGeneration


__all__ = ["GroupedGeneration"]
