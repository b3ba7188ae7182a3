"""Evaluation: its own sampling, its own random numbers, and the results that need whole groups."""

from .run import Evaluation
from .sampling import samples_unlike_training, with_evaluation_sampling
from .settings import check_evaluation_settings


__all__ = ["Evaluation", "check_evaluation_settings", "samples_unlike_training", "with_evaluation_sampling"]
