import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import softplus

import torch_erm as erm
from tests.helpers import close
from torch_erm import losses

T = torch.linspace(0, 1, 21, dtype=torch.float64)
ENTROPY = (torch.xlogy(1 + T, 1 + T) + torch.xlogy(1 - T, 1 - T)) / 2


@pytest.mark.parametrize(
    ("phi", "psi", "score"),
    [
        (losses.hinge, T, 1),
        (losses.squared, T**2, 0.6),
        (losses.squared_hinge, T**2, 0.6),
        (losses.exponential, 1 - (1 - T**2).sqrt(), math.log(2)),
        (losses.logistic, ENTROPY, math.log(4)),
        (lambda m: softplus(-m, threshold=50) / math.log(2), ENTROPY / math.log(2), math.log(4)),
        (lambda m: (1 - m / 1000).relu(), T, 1000),
    ],
)
def test_transforms_and_minimisers(phi, psi, score):
    found = erm.calibration(phi)
    assert found.calibrated
    close(found.psi(T), psi, atol=1e-12)
    close(found.minimiser([0.2, 0.8]), [-score, score], rtol=1e-6)
    close(found.excess_bound(psi[5::5]), T[5::5])


@given(st.floats(0, 1), st.floats(-5, 5))
def test_the_excess_risk_bound_at_one_point(p, score):
    found, margins = erm.calibration(losses.exponential), torch.tensor([score, -score]).double()
    excess = p * found.phi(margins)[0] + (1 - p) * found.phi(margins)[1] - 2 * (p * (1 - p)) ** 0.5
    assert found.psi(abs(2 * p - 1) * ((score > 0) != (p > 0.5))) <= excess + 1e-7


@pytest.mark.parametrize(
    ("phi", "reason"),
    [
        (lambda m: (-m).relu(), "kink"),
        (lambda m: torch.maximum(1 - m, 1 - 2 * m).relu(), "kink"),
        (lambda m: (-m).relu() ** 2, "not negative"),
        (lambda m: m.exp(), "not negative"),
    ],
)
def test_losses_that_are_not_calibrated(phi, reason):
    found = erm.calibration(phi)
    assert not found.calibrated
    assert reason in found.reason
    assert found.psi(0.2) == 0
    assert found.excess_bound(0.0) > 0.3


@pytest.mark.parametrize(
    ("phi", "assumption"),
    [
        (losses.ramp, "convex"),
        (lambda m: (-m).sigmoid(), "convex"),
        (lambda m: -m, "bounded below"),
        (losses.pinball(0.3), "function of the margin"),
        (losses.cross_entropy, "function of the margin"),
    ],
)
def test_failed_assumptions_are_refused(phi, assumption):
    with pytest.raises(ValueError, match=assumption):
        erm.calibration(phi)


def test_arguments_out_of_range():
    with pytest.raises(ValueError, match="excess must lie in"):
        erm.calibration(losses.hinge).excess_bound(-0.1)
    assert erm.calibration(losses.hinge).excess_bound(5.0) == 1
