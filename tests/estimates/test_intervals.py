import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from torch_erm.estimates import (
    clopper_pearson,
    empirical_bernstein,
    hedged_capital,
    mean_estimate,
    skewed_student,
)


def test_reference_values():
    assert clopper_pearson(5, 100, side="upper") == pytest.approx((0, 0.10225338), abs=1e-8)
    errors = [1] * 5 + [0] * 95
    assert empirical_bernstein(errors, side="upper") == pytest.approx((0, 0.19643979), abs=1e-8)
    assert hedged_capital([0.2, 0.4] * 50) == pytest.approx((0.27042678, 0.35229106), abs=1e-8)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 10**8), st.floats(0, 1), st.sampled_from([0.9, 0.05, 1e-9]))
def test_clopper_pearson_equals_scipy(n, rate, delta):
    k = round(n * rate)
    low = stats.beta.ppf(delta / 2, k, n - k + 1) if k else 0
    high = stats.beta.isf(delta / 2, k + 1, n - k) if k < n else 1
    assert clopper_pearson(k, n, delta) == pytest.approx((low, high), rel=1e-6)


@pytest.mark.parametrize("n", [1, 7, 40])
def test_clopper_pearson_covers_at_every_rate(n):
    ends = np.array([clopper_pearson(k, n) for k in range(n + 1)])
    for rate in np.linspace(0, 1, 41):
        covers = (ends[:, 0] <= rate) & (rate <= ends[:, 1])
        assert stats.binom.pmf(np.arange(n + 1), n, rate) @ covers >= 0.95


def test_hedged_capital_covers_sorted_losses():
    samples = np.sort(np.random.default_rng(0).beta(0.5, 2, (200, 60)))
    found = [mean_estimate(2 * sample, (0, 2)) for sample in samples]
    assert np.mean([e.low <= 0.4 <= e.high for e in found]) >= 0.95
    assert {e.kind for e in found} == {"unbiased"}


@pytest.mark.parametrize("n", [2, 5, 1000])
def test_symmetric_values_get_students_interval(n):
    values = np.linspace(-1, 3, n)
    expected = stats.t.interval(0.95, n - 1, 1, stats.sem(values))
    assert skewed_student(values) == pytest.approx(expected)


def test_weights(device):
    losses = torch.tensor([0.0, 1, 1, 0, 0, 1], device=device)
    kept = mean_estimate(losses, (0, 1), [2, 2, 0, 2, 2, 0], binary=True)
    assert (kept.value, kept.low, kept.high) == (0.25, *clopper_pearson(1, 4))
    uneven = mean_estimate(losses, (0, 1), [1, 2, 3, 4, 5, 5], binary=True)
    assert (uneven.value, uneven.kind) == (pytest.approx(0.5), "approximate")


def test_unbounded_losses_are_approximate_and_stay_in_range():
    found = mean_estimate([0, 0, 9.0], (0, math.inf))
    assert (found.value, found.low, found.kind) == (3, 0, "approximate")
    assert mean_estimate([1.0], (0, math.inf)).high == math.inf
    assert mean_estimate([1.0, math.inf], (0, math.inf)).value == math.inf


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mean_estimate([0.5], delta=95), "delta"),
        (lambda: mean_estimate([]), "one number per row"),
        (lambda: mean_estimate([3.0], (0, 2)), r"\[0, 2\]"),
        (lambda: mean_estimate([0.5], weights=[-1]), "weights"),
        (lambda: clopper_pearson(3, 2), "at most"),
        (lambda: hedged_capital([0.5], side="left"), "side"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
