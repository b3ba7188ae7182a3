"""Evaluation: its own sampling, its own random numbers, and the results that need whole groups."""

from .mlflow_names import pass_rates_in_words
from .run import Evaluation
from .sampling import samples_unlike_training, with_evaluation_sampling
from .settings import check_evaluation_settings


__all__ = [
    "Evaluation",
    "check_evaluation_settings",
    "pass_rates_in_words",
    "samples_unlike_training",
    "with_evaluation_sampling",
]
