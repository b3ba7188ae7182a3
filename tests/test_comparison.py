"""Paired changes, and whether their intervals cover as they claim."""

import math
import statistics

import pytest
import torch

from trl.evaluation.comparison import compare, paired_change
from trl.evaluation.estimates import Estimate
from trl.evaluation.result import Result


def change_between(before, after):
    return paired_change(Estimate(torch.tensor(before)), Estimate(torch.tensor(after)))


def result(rewards, prompts="abc", rows=None, names=("x",), weights=(1.0,)):
    rewards = torch.tensor(rewards, dtype=torch.float32).view(len(prompts), -1, len(names))
    return Result("model", {}, list(prompts), list(rows or prompts), list(names), list(weights), [], 1.0, rewards)


@pytest.mark.parametrize(("prompts", "tabulated_t"), [(2, 12.706), (5, 2.776), (31, 2.042), (1001, 1.962)])
def test_the_interval_is_students_over_the_prompts_differences(prompts, tabulated_t):
    torch.manual_seed(0)
    before, after = torch.rand(prompts, 2).tolist(), torch.rand(prompts, 3).tolist()
    differences = [statistics.mean(new) - statistics.mean(old) for old, new in zip(before, after, strict=True)]
    change = change_between(before, after)
    assert change.size == pytest.approx(statistics.mean(differences))
    assert change.stderr == pytest.approx(statistics.stdev(differences) / math.sqrt(prompts))
    assert change.margin / change.stderr == pytest.approx(tabulated_t, abs=1e-3)


@pytest.mark.parametrize(("flips", "is_beyond"), [(0, False), (5, False), (6, True)])
def test_it_takes_as_many_changed_prompts_as_a_sign_test_would(flips, is_beyond):
    change = change_between([[0.0]] * 8, [[1.0]] * flips + [[0.0]] * (8 - flips))
    assert change.is_beyond_noise == is_beyond


def simulate(prompts, generations, gain, missing=0.0, trials=1000):
    """The shares of trials whose interval holds the true change, and that call it beyond noise."""
    torch.manual_seed(0)
    covered = beyond = 0
    for _ in range(trials):
        # A prompt's chance is uniform on (0, 1), and training takes away a share `gain` of its failures.
        chance = torch.rand(prompts, 1)
        samples = [(torch.rand(prompts, generations) < p).float() for p in (chance, chance + gain * (1 - chance))]
        before, after = (Estimate(each.masked_fill(torch.rand_like(each) < missing, math.nan)) for each in samples)
        change = paired_change(before, after)
        covered += abs(change.size - gain / 2) <= change.margin
        beyond += change.is_beyond_noise
    return covered / trials, beyond / trials


@pytest.mark.parametrize(
    ("prompts", "generations", "gain", "missing"),
    [(16, 8, 0, 0), (16, 8, 0.4, 0), (200, 1, 0, 0), (200, 4, 0.2, 0), (50, 4, 0, 0.4)],
)
def test_intervals_cover_the_true_change_19_times_in_20(prompts, generations, gain, missing):
    covered, beyond = simulate(prompts, generations, gain, missing)
    assert covered == pytest.approx(0.95, abs=0.021)  # three standard errors of 1000 trials
    assert beyond > 0.8 if gain else beyond < 0.071


def test_prompts_are_paired_in_any_order_and_equal_ones_by_their_other_columns():
    changes, remarks = compare(result([1, 5, 9], "aab", "pqr"), result([10, 6, 2], "baa", "rqp"))
    assert (changes["reward"].size, changes["reward"].stderr, remarks) == (1, 0, [])
    changes, (remark,) = compare(result([1, 5, 9], "abc", "pqr"), result([10, 2, 6], "cab", "stu"))
    assert (changes["reward"].size, changes["reward"].stderr) == (1, 0) and "other columns differ" in remark


def test_other_weights_are_not_taken_for_a_change():
    changes, (remark,) = compare(result([1, 5, 9]), result([1, 5, 9], weights=[2.0]))
    assert changes["reward"].size == 0 and "reward_weights" in remark


def test_a_new_reward_has_no_change_and_neither_has_the_total():
    changes, remarks = compare(result([1, 5, 9]), result([7, 2, 7, 6, 7, 10], names="yx", weights=[1.0, 1.0]))
    assert {key: change.size for key, change in changes.items()} == {"rewards/x/mean": 1}
    assert "has no y, so the total is not compared" in remarks[0]
