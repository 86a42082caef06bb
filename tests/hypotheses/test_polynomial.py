import mpmath
import numpy as np
import pytest
import sklearn.preprocessing
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torch_erm as erm
from tests.helpers import array, close
from torch_erm import losses, penalties, solvers


@given(st.integers(1, 4), st.integers(1, 4))
def test_features_match_scikit_learn(variables, degree):
    x = torch.randn(6, variables, dtype=torch.float64)
    peer = sklearn.preprocessing.PolynomialFeatures(degree, include_bias=False).fit_transform(x)
    layer = erm.PolynomialFeatures(variables, degree)
    close(layer(x), peer)
    assert layer.out_features == peer.shape[1]


@given(st.integers(1, 3), st.integers(1, 4), st.booleans())
def test_coefficients_reproduce_the_predictions(fit, variables, degree, bias):
    x = torch.randn(60, variables, dtype=torch.float64) * 2 + 1
    model = erm.Polynomial(variables, degree, out_features=2, bias=bias)
    fit(model, losses.squared, (x, torch.randn(60, 2)))
    monomials = (x[:, None] ** model.exponents()).prod(2)
    close(monomials @ model.coefficients().T, model(x), 1e-8, 1e-9)
    assert bias or not model.coefficients()[:, -1].any()


@pytest.mark.parametrize("degree", [0, 1, 5])
def test_coefficients_match_polyfit(fit, degree):
    x, y = np.linspace(-1, 3, 30), np.cos(np.arange(30.0))
    close(
        fit(erm.Polynomial(1, degree), losses.squared, (x, y)).model.coefficients(),
        np.polyfit(x, y, degree),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bias", [True, False])
def test_train_risk_never_rises_with_degree_on_years(fit, dtype, bias):
    x, y = torch.arange(1990, 2026, dtype=dtype), torch.randn(36, dtype=dtype)
    fits = [fit(erm.Polynomial(1, d, bias=bias), losses.squared, (x, y)) for d in range(1, 16)]
    assert np.diff([result.train_risk for result in fits]).max() < 1e-6
    assert fits[-1].rank == 15 + bias


def exact_ridge(x, y, degree, strength):
    """The least objective and its coefficients, lowest power first, in 200 digits."""
    with mpmath.workdps(200):
        a = mpmath.matrix([[mpmath.mpf(v) ** p for p in range(degree + 1)] for v in x])
        b, ridge = mpmath.matrix(list(y)), mpmath.diag([0] + [mpmath.mpf(strength) / 2] * degree)
        w = mpmath.lu_solve(a.T * a / len(x) + ridge, a.T * b / len(x))
        objective = mpmath.norm(a * w - b) ** 2 / len(x) + (w.T * ridge * w)[0]
        return float(objective), [float(value) for value in w]


@pytest.mark.parametrize(
    ("low", "high", "rows", "degree", "strength"),
    [
        (0, 1, 10, 9, 1e-8),
        (0, 1, 6, 12, 1e-3),
        (0, 100, 40, 8, 1.0),
        (1990, 2025, 36, 4, 1e-3),
        (1990, 2025, 36, 10, 1e-3),
        (1990, 2025, 5, 8, 1e-3),
        (0, 1e-3, 30, 6, 1e-6),
    ],
)
def test_l2_acts_on_monomial_coefficients(fit, low, high, rows, degree, strength):
    x, y = np.linspace(low, high, rows), np.sin(np.arange(rows) * 7 / rows)
    result = fit(erm.Polynomial(1, degree), losses.squared, (x, y), penalty=penalties.L2(strength))
    assert result.objective == pytest.approx(exact_ridge(x, y, degree, strength)[0], rel=1e-6)
    close(result.penalty, strength / 2 * result.model.coefficients()[:-1].square().sum(), 1e-5)


def test_too_few_points_give_the_least_monomial_norm(fit):
    x, y = np.linspace(0, 2, 4), np.array([1.0, -1, 2, 0])
    result = fit(erm.Polynomial(1, 7), losses.squared, (x, y))
    close(array(result.model.coefficients())[::-1], exact_ridge(x, y, 7, 1e-60)[1], 1e-7)
    assert result.rank == 4


def test_every_solver_sees_the_same_penalty(fit):
    x, penalty = torch.rand(40, 2, dtype=torch.float64), penalties.L2(0.01)
    data = (x, torch.randn(40, dtype=torch.float64))
    layers = nn.Sequential(erm.PolynomialFeatures(2, 2), nn.Linear(5, 1))
    expected = fit(layers, losses.squared, data, penalty=penalty).objective
    optimizer = solvers.FirstOrder(
        torch.optim.LBFGS, lr=1, epochs=20, line_search_fn="strong_wolfe"
    )
    for solver in (None, optimizer):
        found = fit(erm.Polynomial(2, 2), losses.squared, data, penalty=penalty, solver=solver)
        close(found.objective, expected, 1e-7)
    opaque = nn.Sequential(erm.Polynomial(2, 2), nn.Hardtanh(-99, 99)).double()
    close(fit(opaque, losses.squared, data, penalty=penalty).objective, expected)


def test_state_dict_carries_the_basis(fit):
    x, model, other = torch.linspace(50, 60, 20), erm.Polynomial(1, 3), erm.Polynomial(1, 3)
    fit(model, losses.squared, (x, x.sin()))
    other.load_state_dict(model.state_dict())
    close(other(x), model(x))


def test_a_size_beyond_memory_is_refused_with_the_count():
    with pytest.raises(ValueError, match="29,462,227,291,176,635,718,126 terms"):
        erm.Polynomial(100, 20)
    with pytest.raises(ValueError, match="1,000,000 × 8,007"):
        erm.fit(erm.Polynomial(10, 6), losses.squared, (torch.zeros(10**6, 10), torch.zeros(10**6)))
