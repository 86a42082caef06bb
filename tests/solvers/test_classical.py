"""The classical methods against their textbook rates."""

import numpy as np
import pytest
import torch

import torch_erm as erm
from tests.helpers import array, close
from torch_erm import Each, losses, penalties, solvers

BALL = penalties.L2Ball(1.0)


def origin():
    model = erm.Affine(4, bias=False).double()
    torch.nn.init.zeros_(model.weight)
    return model


@pytest.mark.parametrize("steps", [10, 100, 1000])
def test_averaged_subgradient_descent(fit, signs, steps):
    lipschitz = float(signs[0].norm(dim=1).mean())
    best = fit(origin(), losses.hinge, signs, constraint=BALL).objective
    solver = solvers.ProjectedGradient(lr=1 / (lipschitz * steps**0.5), steps=steps)
    found = fit(origin(), losses.hinge, signs, constraint=BALL, solver=solver)
    assert -1e-9 <= found.objective - best <= lipschitz / steps**0.5


def test_the_average_is_over_the_first_points(fit, signs):
    (x, y), points = (array(part) for part in signs), [np.zeros(4)]
    for _ in range(6):
        w = points[-1] + 0.9 * (y * (y * (x @ points[-1]) < 1)) @ x / len(x)
        points.append(w / max(np.linalg.norm(w), 1))
    for average, expected in [(True, np.mean(points[:6], 0)), (False, points[6])]:
        solver = solvers.ProjectedGradient(0.9, 6, average=average)
        close(
            fit(origin(), losses.hinge, signs, constraint=BALL, solver=solver).model.weight[0],
            expected,
        )


@pytest.mark.parametrize("steps", [20, 500])
def test_strongly_convex_rate(fit, signs, steps):
    options = {"constraint": BALL, "penalty": penalties.L2(0.5)}
    lipschitz = float(signs[0].norm(dim=1).mean()) + 0.5
    best = fit(origin(), losses.hinge, signs, **options).objective
    solver = solvers.ProjectedGradient(steps=steps, strong_convexity=0.5)
    found = fit(origin(), losses.hinge, signs, solver=solver, **options)
    assert -1e-9 <= found.objective - best <= 2 * lipschitz**2 / (0.5 * (steps + 1))


@pytest.mark.parametrize("steps", [5, 50])
def test_smooth_rate(fit, signs, steps):
    smoothness = float(torch.linalg.matrix_norm(signs[0], 2) ** 2 / 120 / 4)
    best = fit(origin(), losses.logistic, signs, constraint=BALL).objective
    solver = solvers.ProjectedGradient(1 / smoothness, steps, average=False)
    found = fit(origin(), losses.logistic, signs, constraint=BALL, solver=solver)
    assert found.objective - best <= (3 * smoothness + np.log(2) - best) / steps


def test_projected_sgd_in_expectation(fit, fit_many, signs):
    lipschitz, updates = float(signs[0].square().sum(1).mean().sqrt()), 5 * 120
    best = fit(origin(), losses.hinge, signs, constraint=BALL).objective
    solver = solvers.ProjectedSGD(lr=1 / (lipschitz * updates**0.5), epochs=5)
    options = {"constraint": BALL, "solver": solver, "seed": Each(range(50)), "init": "current"}
    fits = fit_many(origin(), losses.hinge, signs, **options)
    assert 0 < fits.objective.mean() - best <= lipschitz / updates**0.5
    assert len(fits.objective.unique()) == 50


@pytest.mark.parametrize("steps", [2, 30, 300])
@pytest.mark.parametrize("constraint", [penalties.L1Ball(1.0), penalties.Simplex(), BALL], ids=repr)
def test_frank_wolfe_rate_and_gap(fit, line, steps, constraint):
    smoothness = float(2 * torch.linalg.matrix_norm(line[0], 2) ** 2 / 120)
    best = fit(origin(), losses.squared, line, constraint=constraint).objective
    found = fit(
        origin(), losses.squared, line, constraint=constraint, solver=solvers.FrankWolfe(steps)
    )
    assert found.objective - best <= min(
        8 * smoothness / (steps + 2), found.residual * found.objective + 1e-9
    )
    assert constraint is BALL or found.model.weight.count_nonzero() <= steps


def test_frank_wolfe_leaves_a_bias_free(fit, line):
    best = fit(erm.Affine(4), losses.squared, line, constraint=BALL)
    found = fit(
        erm.Affine(4), losses.squared, line, constraint=BALL, solver=solvers.FrankWolfe(500)
    )
    close(found.objective, best.objective, 1e-4)
