"""`aggregate_rollout_metrics`, and the arithmetic behind every logged number."""

import numpy as np
import pytest
import torch

from trl import aggregate_rollout_metrics
from trl.metrics import MetricWindow
from trl.metrics.statistics import merge, result


NUMPY = {
    "min": np.min,
    "max": np.max,
    "sum": np.sum,
    "last": lambda values: values[-1],
    "mean": np.mean,
    "std": lambda values: np.std(values, ddof=1),
}


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("kind", NUMPY)
def test_no_split_into_processes_and_batches_changes_a_statistic(kind, seed):
    rng = np.random.default_rng(seed)
    # Far from 0 and close together, where a sum of squares would cancel.
    values = rng.normal(rng.choice([0, -3, 1e8]), rng.choice([1e-2, 50]), size=60)
    values[rng.random(60) < 0.2] = np.nan
    weights = rng.integers(0, 4 if kind in ("mean", "std") else 2, size=60)

    def split(indices):
        return np.split(indices, np.sort(rng.integers(0, len(indices) + 1, size=rng.integers(0, 6))))

    summaries = []
    for process in split(np.arange(60)):
        window = MetricWindow()
        for batch in split(process):
            window.add("key", kind, torch.tensor(values[batch]), torch.tensor(weights[batch]))
        summaries.append(window.summaries["key"])
    samples = values.repeat(weights)
    expected = NUMPY[kind](samples[~np.isnan(samples)])
    assert result(kind, merge(kind, torch.stack(summaries))) == pytest.approx(
        expected, rel=1e-5 if kind == "std" else 1e-12
    )


@pytest.mark.parametrize(
    ("expected", "keys"),
    [
        (1, ["min_turns", "turns_min", "turns/min", "completions/min_length", "max_depth/min"]),
        (6, ["max_turns", "turns_max", "turns/max", "total_turns_max", "max_total_tokens"]),
        (9, ["total_turns", "tools/total_calls"]),
        (3, ["timing/generate", "word_count", "minutes", "maximal", "admin_calls", "totally", "hit_max_tokens_rate"]),
    ],
)
def test_undeclared_keys_go_by_whole_words(expected, keys):
    assert aggregate_rollout_metrics(dict.fromkeys(keys, [1, 6, 2])) == dict.fromkeys(keys, expected)


def test_declared_kinds_and_weights_win():
    per_group = {"max_tokens": [1, 4], "length": [10, 40], "shortest": [0, 3]}
    kinds, weights = {"max_tokens": "sum", "shortest": "min"}, {"length": [2, 1], "shortest": [0, 5]}
    assert aggregate_rollout_metrics(per_group, kinds, weights) == {"max_tokens": 5, "length": 20, "shortest": 3}


def test_values_that_are_not_numbers_pass_through_as_a_list():
    per_group = {"max_name": ("a", "b"), "mixed": [1, "2"], "tables": [{"a": 1}], "nested": [[1, 2], [3]]}
    assert aggregate_rollout_metrics(per_group) == {key: list(values) for key, values in per_group.items()}


def test_any_type_of_number_counts():
    per_group = {
        "array": np.array([1, 2]),
        "tensor": torch.tensor([1.0, 2.0]),
        "scalars": [np.float32(1), torch.tensor(2)],
        "flags": [True, np.False_],
        "lone": 1.5,
    }
    assert aggregate_rollout_metrics(per_group) == dict.fromkeys(per_group, 1.5) | {"flags": 0.5}


def test_missing_values_are_skipped_and_no_samples_give_none():
    per_group = {"some": [None, 4, float("nan")], "total_none": [None], "max_empty": [], "one": [3]}
    expected = dict.fromkeys(per_group) | {"some": 4}
    assert aggregate_rollout_metrics(per_group, kinds={"one": "std"}) == expected
    assert aggregate_rollout_metrics({}) == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kinds": {"a": "median"}}, "'a' cannot be reduced by 'median'"),
        ({"kinds": {"b": "max"}}, r"given for \['b'\]"),
        ({"weights": {"a": [1]}}, "needs 2 finite weights"),
        ({"weights": {"a": [1, -1]}}, "needs 2 finite weights"),
        ({"weights": {"a": [1, None]}}, "needs 2 finite weights"),
    ],
)
def test_wrong_declarations_name_the_key(options, message):
    with pytest.raises(ValueError, match=message):
        aggregate_rollout_metrics({"a": [1, 2]}, **options)
