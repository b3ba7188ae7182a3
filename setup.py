"""Builds `trl` from the pinned upstream wheel, the patch series and our own modules."""

import sys
from pathlib import Path

from setuptools import setup


ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))  # build front ends leave the project's folder off the path

from scripts.series import SeriesError  # noqa: E402
from scripts.series.checkout import Checkout  # noqa: E402
from scripts.series.distribution import setup_arguments  # noqa: E402


try:
    setup(**setup_arguments(Checkout(ROOT)))
except SeriesError as error:
    sys.exit(f"error: {error}")
