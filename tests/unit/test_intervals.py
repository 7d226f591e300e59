"""The statistics of `confirm`, against SciPy and in seeded simulations."""

import math

import numpy as np
import pytest
from scipy import stats

from optuna_mn._search.confirm.intervals import Measurement, critical_t, is_clearly_worse

CASES = 2000


@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 9, 30, 4999])
@pytest.mark.parametrize("confidence", [0.95, 0.9999])
def test_the_critical_value_is_students(confidence, degrees):
    expected = stats.t.ppf((1 + confidence) / 2, degrees)
    assert critical_t(confidence, degrees) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
def test_the_interval_holds_the_true_mean_in_95_percent_of_cases(seeds):
    samples = np.random.default_rng(seeds).normal(0.72, 0.03, (CASES, seeds)).tolist()

    intervals = [Measurement.of(values).interval for values in samples]

    assert np.mean([low < 0.72 < high for low, high in intervals]) == pytest.approx(0.95, abs=0.015)


def verdicts(true_losses, seeds=5):
    """For each case, whether each finalist is called clearly worse than the one that came first."""
    rng, count = np.random.default_rng(0), len(true_losses)
    # A seed is partly good or bad for all finalists alike, which pairing takes out.
    noise = rng.normal(0, 1, (CASES, count, seeds)) + rng.normal(0, 5, (CASES, 1, seeds))
    for case in noise + np.array(true_losses)[:, None]:
        best = case[case.mean(axis=1).argmin()].tolist()
        yield [is_clearly_worse(losses, best, count) for losses in case.tolist()]


@pytest.mark.parametrize("finalists", [2, 3, 8])
def test_equal_finalists_are_seldom_called_different(finalists):
    assert 0.005 < np.mean([any(case) for case in verdicts([0] * finalists)]) < 0.06


def test_a_finalist_that_is_far_worse_is_found_despite_noise_that_all_share():
    assert np.mean([case[2] for case in verdicts([0, 0, 4])]) > 0.9


@pytest.mark.parametrize(
    ("values", "mean"),
    [([0.1], 0.1), ([0.1] * 3, 0.1), ([1, math.inf], math.inf), ([], math.nan)],
)
def test_values_that_give_no_interval(values, mean):
    measured = Measurement.of(values)
    assert (repr(measured.mean), measured.interval) == (repr(mean), None)


def test_no_verdict_comes_from_one_seed_or_from_seeds_that_were_not_used():
    assert not is_clearly_worse([9], [1], 2)
    assert not is_clearly_worse([9, 9, 9], [1, 1, 1], 2)
    assert is_clearly_worse([9, 9, 9], [1, 1.1, 0.9], 2)
