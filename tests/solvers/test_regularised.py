"""Every convex loss with every penalty and constraint, against CVXPY."""

import cvxpy as cp
import numpy as np
import pytest
import torch
from sklearn import linear_model

import torch_erm as erm
from tests.helpers import array, close
from torch_erm import Status, losses, penalties

GROUPS = [[0, 1, 2], [3, 4], [5]]
LOSSES = {
    "squared": (losses.squared, lambda u, y: cp.square(u - y)),
    "absolute": (losses.absolute, lambda u, y: cp.abs(u - y)),
    "huber": (losses.huber(0.5), lambda u, y: cp.huber(u - y, 0.5) / 2),
    "pinball": (losses.pinball(0.8), lambda u, y: cp.maximum(0.8 * (y - u), 0.2 * (u - y))),
    "poisson": (losses.poisson, lambda u, y: cp.exp(u) - cp.multiply(y, u)),
    "hinge": (losses.hinge, lambda u, y: cp.pos(1 - cp.multiply(y, u))),
    "squared_hinge": (losses.squared_hinge, lambda u, y: cp.square(cp.pos(1 - cp.multiply(y, u)))),
    "logistic": (losses.logistic, lambda u, y: cp.logistic(-cp.multiply(y, u))),
    "exponential": (losses.exponential, lambda u, y: cp.exp(-cp.multiply(y, u))),
    "cross_entropy": (
        losses.cross_entropy,
        lambda u, y: cp.log_sum_exp(u, axis=1) - cp.sum(cp.multiply(np.eye(3)[y], u), axis=1),
    ),
}
PENALTIES = {
    None: (None, lambda w: 0),
    "L2": (penalties.L2(0.05), lambda w: 0.025 * cp.sum_squares(w)),
    "L1": (penalties.L1(0.03), lambda w: 0.03 * cp.sum(cp.abs(w))),
    "ElasticNet": (
        penalties.ElasticNet(0.03, 0.1),
        lambda w: 0.03 * cp.sum(cp.abs(w)) + 0.05 * cp.sum_squares(w),
    ),
    "GroupLasso": (
        penalties.GroupLasso(0.05, GROUPS),
        lambda w: 0.05 * sum(cp.norm(w[:, group], "fro") for group in GROUPS),
    ),
}
CONSTRAINTS = {
    None: (None, lambda w: []),
    "L2Ball": (penalties.L2Ball(0.5), lambda w: [cp.norm(w, "fro") <= 0.5]),
    "L1Ball": (penalties.L1Ball(0.8), lambda w: [cp.sum(cp.abs(w)) <= 0.8]),
    "Box": (penalties.Box(-0.1, 0.3), lambda w: [w >= -0.1, w <= 0.3]),
    "Simplex": (penalties.Simplex(), lambda w: [w >= 0, cp.sum(w) == 1]),
}


def sample(loss, rows=60, columns=6, spread=1.0, seed=0):
    random = np.random.default_rng(seed)
    z = random.normal(size=(rows, columns)) + 0.7 * random.normal(size=(rows, 1))
    y = z[:, :3] @ [1.0, -1.0, 0.5] + random.normal(size=rows)
    x = (z + 1) * np.geomspace(1 / spread, spread, columns)
    if loss == "poisson":
        return x, random.poisson(np.exp(y / 3)).astype(float)
    if loss == "cross_entropy":
        return x, np.digitize(y, [-0.7, 0.7])
    return x, np.sign(y) if LOSSES[loss][0].target is losses.Target.SIGN else y


def check_against_cvxpy(fit, loss, penalty, constraint, data):
    (x, y), outputs = data, 3 if loss == "cross_entropy" else 1
    w, b = cp.Variable((outputs, x.shape[1])), cp.Variable((1, outputs))
    scores = x @ w.T + np.ones((len(x), 1)) @ b
    risk = cp.sum(LOSSES[loss][1](scores if outputs > 1 else scores[:, 0], y)) / len(x)
    peer = cp.Problem(cp.Minimize(risk + PENALTIES[penalty][1](w)), CONSTRAINTS[constraint][1](w))
    best = peer.solve(cp.CLARABEL)
    model = erm.Affine(x.shape[1], outputs)
    options = {"penalty": PENALTIES[penalty][0], "constraint": CONSTRAINTS[constraint][0]}
    result = fit(model, LOSSES[loss][0], (x, y), **options)
    w.value, b.value = array(model.weight), array(model.bias)[None]
    close(result.objective, peer.objective.value)
    assert all(np.max(rule.violation()) < 1e-12 for rule in peer.constraints)
    close(result.objective, best, 1e-6, 1e-9)
    assert result.status is Status.OPTIMAL
    assert result.residual <= 1e-6


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_the_whole_grid(fit, loss, penalty, constraint):
    check_against_cvxpy(fit, loss, penalty, constraint, sample(loss))


@pytest.mark.parametrize("loss", ["squared", "absolute", "hinge", "logistic"])
@pytest.mark.parametrize(
    ("penalty", "constraint"), [("L1", None), (None, "L2Ball"), (None, "L1Ball"), ("L1", "Box")]
)
@pytest.mark.parametrize("shape", [{"columns": 90, "rows": 30}, {"spread": 300}], ids=str)
def test_wide_and_badly_scaled_data(fit, loss, penalty, constraint, shape):
    check_against_cvxpy(fit, loss, penalty, constraint, sample(loss, **shape))


def test_a_lasso_path_matches_scikit_learn_with_exact_zeros(fit_many):
    x, y = sample("squared", 200, 30)
    alphas, expected, _ = linear_model.lasso_path(x, y, alphas=20, tol=1e-13, max_iter=10**5)
    order = np.random.default_rng(0).permutation(np.arange(1, 20))
    penalty = penalties.L1(erm.Each(2 * alphas[order]))
    for memory in (1e9, 3e5):
        fits = fit_many(
            erm.Affine(30, bias=False), losses.squared, (x, y), penalty=penalty, memory=memory
        )
        found = array(fits.params["weight"][:, 0])
        close(found, expected.T[order], 0, 1e-6)
        assert ((found == 0) == (expected.T[order] == 0)).all()


@pytest.mark.parametrize("loss", [losses.squared, losses.absolute], ids=repr)
@pytest.mark.parametrize(
    "options", [{"penalty": penalties.L1(0.01)}, {"constraint": penalties.L2Ball(2)}], ids=str
)
def test_on_a_polynomial_they_act_on_monomials(fit, loss, options):
    x = torch.linspace(0, 2, 40, dtype=torch.float64)
    y = (3 * x).sin() + 0.1 * torch.randn(40)
    found = fit(erm.Polynomial(1, 5), loss, (x, y), **options)
    expected = fit(erm.Affine(5), loss, (erm.PolynomialFeatures(1, 5)(x), y), **options)
    close(found.objective, expected.objective, 1e-6)
    close(found.model.coefficients()[:-1].flip(0), expected.model.weight[0], 0, 1e-3)


class OwnL1:
    def value(self, w):
        return 0.03 * w.abs().sum()

    def prox(self, w, step):
        return torch.nn.functional.softshrink(w, 0.03 * step)


class OwnBox:
    convex = True

    def project(self, w):
        return np.clip(array(w), -0.1, 0.3)


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_a_users_own_prox_and_projection(fit, loss):
    def solve(**options):
        return fit(erm.Affine(6), LOSSES[loss][0], sample(loss), **options)

    penalised, boxed = solve(penalty=OwnL1()), solve(constraint=OwnBox())
    close(penalised.objective, solve(penalty=PENALTIES["L1"][0]).objective, 1e-6)
    close(boxed.objective, solve(constraint=CONSTRAINTS["Box"][0]).objective, 1e-6)
    assert (penalised.status, boxed.status) == (Status.STATIONARY, Status.OPTIMAL)


def test_a_constrained_network_is_feasible_and_stationary(fit):
    x, y = sample("squared")
    net = torch.nn.Sequential(
        torch.nn.Linear(6, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1)
    ).double()
    result = fit(net, losses.squared, (x, y), constraint=penalties.L2Ball(1.5))
    weights = [net[0].weight, net[2].weight]
    slopes = torch.autograd.grad(erm.empirical_risk(net, losses.squared, (x, y)), weights)
    w, g = (torch.cat([part.flatten() for part in parts]) for parts in (weights, slopes))
    close(w.norm(), 1.5)
    close(g / g.norm(), -w / 1.5, 0, 1e-3)
    assert result.status is Status.STATIONARY
