"""Metrics: each logged number is one statistic over all the samples of its logging window."""

from . import records, user_metrics
from .repeats import count_real_rows
from .statistics import Kind
from .user_metrics import aggregate_rollout_metrics
from .window import MetricWindow, MetricWindows


__all__ = [
    "Kind",
    "MetricWindow",
    "MetricWindows",
    "aggregate_rollout_metrics",
    "count_real_rows",
    "records",
    "user_metrics",
]
