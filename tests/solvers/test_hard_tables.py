"""Real tables with rare features and nearly separated classes."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import torch_erm as erm
from tests.helpers import close
from torch_erm import Each, Status, losses, penalties, solvers

X, DIGIT = load_digits(return_X_y=True)


@pytest.mark.parametrize(
    ("outputs", "loss", "y"),
    [(10, losses.cross_entropy, DIGIT), (1, losses.logistic, DIGIT == 9)],
    ids=["separated", "separated by rare pixels"],
)
def test_digits_have_no_minimiser(fit, outputs, loss, y):
    with pytest.warns(erm.ConvergenceWarning):
        assert fit(erm.Affine(64, outputs), loss, (X, y)).status is Status.NO_MINIMISER


def test_several_hinge_outputs_equal_their_own_fits(fit):
    signs, ridge = 2 * np.eye(10)[DIGIT] - 1, penalties.L2(1e-3)
    together = fit(erm.Affine(64, 10), losses.hinge, (X, signs), penalty=ridge)
    alone = [fit(erm.Affine(64), losses.hinge, (X, y), penalty=ridge) for y in signs.T]
    close(together.objective, sum(result.objective for result in alone), 1e-7)


def test_newton_crosses_a_straight_stretch(fit, line):
    x, y = line
    x[:, 3], x[0, 3], y[0] = 0, 1, 1e3
    huber = losses.huber(1.0)
    found = fit(erm.Affine(4), huber, (x, y), solver=solvers.Newton())
    close(found.objective, fit(erm.Affine(4), huber, (x, y)).objective)


def test_fits_that_pool_hessians_equal_their_own_fits(fit, fit_many):
    weights, ridge = (torch.rand(12, len(X)) < 0.7).double(), penalties.L2(1e-2)
    problem = erm.Affine(64), losses.logistic, (X, DIGIT > 4)
    fits = fit_many(*problem, weights=Each(weights), penalty=ridge)
    assert fits.converged.all()
    for member in (0, 11):
        alone = fit(*problem, weights=weights[member], penalty=ridge)
        close(fits.objective[member], alone.objective, 1e-10)
