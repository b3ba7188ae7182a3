"""Metrics: each logged number is one statistic over all the samples of its logging window."""

from .records import (
    record_clipping,
    record_completions,
    record_loss_per_row,
    record_pairs,
    record_per_token,
    record_rewards,
    record_sampling,
    record_tool_calls,
)
from .repeats import count_real_rows
from .statistics import Kind
from .user_metrics import aggregate_rollout_metrics, record_reward_function_metrics, record_rollout_metrics
from .window import MetricWindow, MetricWindows


__all__ = [
    "Kind",
    "MetricWindow",
    "MetricWindows",
    "aggregate_rollout_metrics",
    "count_real_rows",
    "record_clipping",
    "record_completions",
    "record_loss_per_row",
    "record_pairs",
    "record_per_token",
    "record_reward_function_metrics",
    "record_rewards",
    "record_rollout_metrics",
    "record_sampling",
    "record_tool_calls",
]
