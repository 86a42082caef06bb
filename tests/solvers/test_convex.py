"""Newton, the interior-point method and L-BFGS on linear classes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets, linear_model, svm
from torch import nn

import torch_erm as erm
from tests import reference
from tests.helpers import close
from torch_erm import Status, losses, penalties, solvers

SMOOTH_SOLVERS = [None, solvers.LBFGS(), solvers.LBFGS(memory=3), solvers.LevenbergMarquardt()]


@pytest.mark.parametrize("solver", SMOOTH_SOLVERS, ids=repr)
@pytest.mark.parametrize("classes", [2, 4])
def test_logistic_matches_scikit_learn(fit, solver, classes):
    x, y = datasets.make_classification(200, 8, n_informative=5, n_classes=classes, random_state=0)
    peer = linear_model.LogisticRegression(C=1 / 2, solver="newton-cholesky", tol=1e-12).fit(x, y)
    loss = losses.logistic if classes == 2 else losses.cross_entropy
    model = erm.Affine(8, len(peer.coef_))
    result = fit(model, loss, (x, y), penalty=penalties.L2(0.01), solver=solver)
    close(model.weight, peer.coef_, 0, 1e-7 if solver is None else 1e-4)
    assert result.status is Status.OPTIMAL
    assert result.residual <= 1e-6


def test_poisson_matches_scikit_learn(fit, line):
    x, counts = line[0], torch.poisson((line[0][:, 0] + 7).exp())
    peer = linear_model.PoissonRegressor(alpha=0.1, solver="newton-cholesky", tol=1e-12)
    result = fit(erm.Affine(4), losses.poisson, (x, counts), penalty=penalties.L2(0.1))
    close(result.model.weight[0], peer.fit(x, counts).coef_, 0, 1e-8)


@given(st.floats(0.02, 0.98), st.integers(3, 80), st.integers(1, 6))
def test_quantile_regression_matches_a_linear_programme(fit, quantile, rows, columns):
    random = np.random.default_rng(rows)
    x, y = random.normal(size=(rows, columns)), random.standard_t(2, rows).round(1)
    errors = y - linear_model.QuantileRegressor(quantile=quantile, alpha=0).fit(x, y).predict(x)
    result = fit(erm.Affine(columns), losses.pinball(quantile), (x, y))
    close(result.train_risk, np.maximum(quantile * errors, (quantile - 1) * errors).mean(), 1e-8)
    assert (result.status, result.solver) == (Status.OPTIMAL, "InteriorPoint")


@pytest.mark.parametrize("strength", [1e-3, 1.0])
@pytest.mark.parametrize("solver", [None, solvers.LBFGS()], ids=repr)
def test_hinge_matches_libsvm(fit, signs, strength, solver):
    x, y = (part.numpy() for part in signs)
    peer = svm.SVC(C=1 / (strength * len(x)), kernel="linear", tol=1e-10).fit(x, y)
    best = (
        np.maximum(1 - y * peer.decision_function(x), 0).mean()
        + strength / 2 * (peer.coef_**2).sum()
    )
    result = fit(erm.Affine(4), losses.hinge, signs, penalty=penalties.L2(strength), solver=solver)
    close(result.objective, best, 1e-6)
    assert result.status is Status.OPTIMAL


@pytest.mark.parametrize(
    "loss", [losses.huber(0.1), losses.squared_hinge, losses.exponential], ids=repr
)
def test_the_gradient_vanishes(fit, signs, loss):
    model = erm.Affine(4)
    assert fit(model, loss, signs).status is Status.OPTIMAL
    slopes = torch.autograd.grad(erm.empirical_risk(model, loss, signs), list(model.parameters()))
    assert max(slope.abs().max() for slope in slopes) < 1e-7


@pytest.mark.parametrize("solver", SMOOTH_SOLVERS, ids=repr)
def test_scales_and_timestamps_do_not_matter(fit, signs, solver):
    x, y = signs
    wild = x * torch.tensor([1e-6, 1, 1e5, 1e9]) + torch.tensor([0, 0, 1.7e9, 0])
    found = fit(erm.Affine(4), losses.logistic, (wild, y), solver=solver)
    close(found.train_risk, fit(erm.Affine(4), losses.logistic, signs).train_risk)


def test_unscaled_spambase(fit):
    table = reference.table("spambase.data", header=None).to_numpy()
    x, y = table[:, :-1], table[:, -1]
    peer = linear_model.LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12)
    scores = peer.fit(x / x.std(0), y).decision_function(x / x.std(0))
    result = fit(erm.Affine(57), losses.logistic, (x, y))
    close(result.train_risk, np.logaddexp(0, (1 - 2 * y) * scores).mean())


@pytest.mark.parametrize(
    "loss", [losses.logistic, losses.exponential, losses.cross_entropy], ids=repr
)
@pytest.mark.parametrize(
    "solver", [None, solvers.LBFGS(), solvers.FirstOrder(lr=0.3, epochs=400)], ids=repr
)
def test_separable_classes_have_no_minimiser(fit, line, loss, solver):
    x = line[0][line[0][:, 0].abs() > 0.1]
    y = x[:, 0] > 0
    model = erm.Affine(4, 1 + (loss is losses.cross_entropy))
    with pytest.warns(erm.ConvergenceWarning, match="penalties.L2"):
        result = fit(model, loss, (x, y), solver=solver)
    assert (result.status, result.converged) == (Status.NO_MINIMISER, False)
    assert model.weight.abs().max() < 1e4
    assert torch.equal(result.predict(x).cpu(), y)
    assert fit(model, loss, (x, y), penalty=penalties.L2(1e-10)).status is Status.OPTIMAL


@pytest.mark.parametrize("solver", [None, solvers.LBFGS()], ids=repr)
def test_partly_separable_data_have_no_minimiser(fit, signs, solver):
    x, y = signs
    flag = (torch.arange(120) < 10) & (y > 0)
    flagged = torch.cat([x, flag[:, None]], 1)
    for model, loss, data in [
        (erm.Affine(5), losses.logistic, (flagged, y)),
        (erm.Affine(5), losses.poisson, (flagged, torch.randint(1, 9, (120,)) * ~flag)),
        (erm.Affine(4, 3), losses.cross_entropy, datasets.load_iris(return_X_y=True)),
    ]:
        with pytest.warns(erm.ConvergenceWarning, match="no minimiser"):
            assert fit(model, loss, data, solver=solver).status is Status.NO_MINIMISER


@pytest.mark.parametrize("value", [999, 999_999])
def test_a_far_outlier_is_not_mistaken_for_separation(fit, signs, value):
    x, y = signs
    far = torch.cat([x, torch.tensor([[value, 0, 0, 0]])]), torch.cat([y, torch.ones(1)])
    result = fit(erm.Affine(4), losses.logistic, far)
    close(
        result.train_risk * 121 / 120, fit(erm.Affine(4), losses.logistic, signs).train_risk, 1e-8
    )


@pytest.mark.parametrize("loss", [losses.hinge, losses.squared_hinge], ids=repr)
@pytest.mark.parametrize("strength", [0, 1e-6])
def test_hinges_attain_their_minimum_on_separable_classes(fit, line, loss, strength):
    x = line[0]
    result = fit(erm.Affine(4), loss, (x, x[:, 0] > 0), penalty=penalties.L2(strength))
    assert result.status is Status.OPTIMAL
    assert result.train_risk < 1e-12 + 1e3 * strength


def test_a_users_kinked_loss_reaches_the_optimum(fit, line):
    found = fit(erm.Affine(4), lambda p, t: (p - t).abs(), line)
    close(found.train_risk, fit(erm.Affine(4), losses.absolute, line).train_risk, 1e-6)
    assert found.status is Status.STATIONARY


def test_a_users_phi_declared_convex_is_optimal(fit, signs):
    phi = losses.margin(lambda m: nn.functional.softplus(-m), convex=True)
    found = fit(erm.Affine(4), phi, signs)
    close(found.train_risk, fit(erm.Affine(4), losses.logistic, signs).train_risk)
    assert found.status is Status.OPTIMAL


def test_ramp_improves_on_the_hinge_solution(fit, signs):
    x, y = 100 * signs[0], signs[1]
    hinge = fit(erm.Affine(4), losses.hinge, (x, y), metrics=[losses.ramp])
    result = fit(erm.Affine(4), losses.ramp, (x, y))
    assert result.train_risk < hinge.train_metrics["ramp"]
    assert result.status is Status.STATIONARY


@pytest.mark.parametrize("loss", [losses.hinge, losses.absolute, losses.pinball(0.97)], ids=repr)
@pytest.mark.parametrize("discrete", [False, True])
def test_a_working_set_reaches_the_optimum_of_all_rows(fit_many, loss, discrete):
    x = torch.randn(9000, 5, dtype=torch.float64).exp()
    y = x[:, 0] - x[:, 1] + torch.randn(9000) * x[:, 2]
    x, y = (x.round(), y.round()) if discrete else (x, y)
    data = x, y > 0 if loss is losses.hinge else y
    options = {"penalty": penalties.L2(erm.Each([0, 0.1])), "weights": torch.rand(9000)}
    found, expected = (
        fit_many(erm.Affine(5), loss, data, solver=solver, **options)
        for solver in (None, solvers.InteriorPoint())
    )
    close(found.objective, expected.objective)
    assert found[0].solver.startswith("WorkingSet")


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("signal", [0.5, 20])
def test_large_problems_with_reused_hessians_match_scikit_learn(fit, classes, signal):
    x = torch.randn(30_000, 30, dtype=torch.float64) ** 3
    y = torch.distributions.Categorical(logits=signal * x[:, :classes]).sample()
    peer = linear_model.LogisticRegression(C=1 / 3, solver="newton-cholesky", tol=1e-12).fit(x, y)
    model, loss = (
        erm.Affine(30, len(peer.coef_)),
        [losses.logistic, losses.cross_entropy][classes - 2],
    )
    assert fit(model, loss, (x, y), penalty=penalties.L2(1e-4)).status is Status.OPTIMAL
    close(model.weight, peer.coef_, 0, 1e-6)


def test_a_rare_separating_feature_is_found_in_a_large_problem(fit):
    x = torch.randn(30_000, 30, dtype=torch.float64)
    y = x[:, 0] + torch.randn(30_000) > 0
    x[:, 29] = y & (torch.arange(30_000) < 6)
    with pytest.warns(erm.ConvergenceWarning, match="no minimiser"):
        fit(erm.Affine(30), losses.logistic, (x, y))
