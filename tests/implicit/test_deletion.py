import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torch_erm as erm
from tests import reference
from tests.helpers import array, close
from torch_erm import Each, losses, penalties, solvers
from torch_erm.implicit import optimum


def ridge_without_each_row(x, y, strength, weights, bias=True):
    """By an SVD of each reduced problem, which shares nothing with the package."""
    x, y, weights, found = array(x), array(y).reshape(len(x), -1), array(weights), []
    for row in range(len(x)):
        w = np.delete(weights, row) / np.delete(weights, row).sum()
        a, b = np.delete(x, row, 0), np.delete(y, row, 0)
        centre, level = bias * w @ a, bias * w @ b
        left, values, right = np.linalg.svd((a - centre) * w[:, None] ** 0.5, full_matrices=False)
        kept = values > 1e-12 * values.max()
        gains = values[kept] / (values[kept] ** 2 + strength / 2)
        beta = right[kept].T * gains @ left[:, kept].T @ ((b - level) * w[:, None] ** 0.5)
        found.append((((x[row] - centre) @ beta + level - y[row]) ** 2).sum())
    return found


def refits(model, loss, data, **options):
    """The fits without each row, and each one's loss on its row."""
    x, y = data
    own = Each(x[:, None]), Each(y[:, None])
    return erm.fit_many(
        model, loss, data, weights=Each(1 - torch.eye(len(x))), **{"test": own} | options
    )


def correlation(a, b):
    return np.corrcoef(array(a), array(b))[0, 1]


@settings(max_examples=40)
@given(
    rows=st.integers(3, 20),
    columns=st.integers(1, 30),
    outputs=st.integers(1, 2),
    strength=st.sampled_from([0, 1e-14, 1e-10, 1e-6, 1e-2, 100]),
    weighted=st.booleans(),
    bias=st.booleans(),
)
def test_ridge_equals_refits(fit, rows, columns, outputs, strength, weighted, bias):
    torch.manual_seed(rows * columns)
    x, y = torch.randn(rows, columns).double() + 1, torch.randn(rows, outputs).double()
    weights = 1 + 5 * weighted * torch.rand(rows).double()
    model, ridge = erm.Affine(columns, outputs, bias), penalties.L2(strength)
    found = erm.leave_one_out(fit(model, losses.squared, (x, y), weights=weights, penalty=ridge))
    assert found.kind == "exact"
    close(found, ridge_without_each_row(x, y, strength, weights, bias), rtol=1e-8, atol=1e-10)


def test_ridge_by_hand(fit):
    data, ridge = ([1, 2, 3], [1, 2, 2]), penalties.L2(1.0)
    result = fit(erm.Affine(1, bias=False), losses.squared, data, penalty=ridge)
    close(erm.leave_one_out(result), np.square([2 / 7, 8 / 11, -1 / 2]))


@pytest.mark.parametrize("columns", [6, 30])
def test_ridge_with_repeated_rows_lone_columns_and_idle_rows(fit, columns):
    x, y, weights = torch.randn(14, columns).double(), torch.randn(14).double(), torch.ones(14)
    x[1], x[:, 0], x[:, 1], weights[5] = x[0], torch.arange(14) == 3, x[:, 2], 0
    result = fit(
        erm.Affine(columns), losses.squared, (x, y), weights=weights, penalty=penalties.L2(1e-9)
    )
    close(
        erm.leave_one_out(result), ridge_without_each_row(x, y, 1e-9, weights.double()), rtol=1e-8
    )


@pytest.mark.parametrize(
    ("model", "penalty"),
    [
        (erm.Polynomial(4, 2), penalties.L2(0.01)),
        (erm.Polynomial(4, 4), penalties.L2(0.01)),
        (erm.Affine(4), penalties.L2([0.0, 0.1, 1.0, 10.0])),
        (nn.Sequential(erm.Standardize(4), nn.Linear(4, 1)), penalties.L2(0.5)),
        (erm.Affine(4), penalties.L1(0.2)),
    ],
    ids=["polynomial", "wide polynomial", "per feature", "standardised", "lasso"],
)
def test_squared_loss_equals_refits(fit, line, model, penalty):
    data = line[0][:30], line[1][:30]
    found = erm.leave_one_out(fit(model, losses.squared, data, penalty=penalty))
    assert found.kind == "exact"
    close(found, refits(model, losses.squared, data, penalty=penalty).test_risk, 1e-6, 1e-7)


def table(name):
    if name == "heart":
        frame = reference.table("SAheart.data", index_col=0)
        frame["famhist"] = frame.famhist == "Present"
        x, y = frame.drop(columns="chd"), frame.chd
    else:
        frame = reference.table("penguins.csv").dropna()
        x, y = frame.select_dtypes("number"), frame.species.factorize()[0]
    x, order = torch.tensor(x.to_numpy(float)), torch.randperm(len(x))
    return ((x - x.mean(0)) / x.std(0))[order], torch.tensor(np.array(y))[order]


@pytest.mark.parametrize(
    ("name", "outputs", "loss"),
    [("heart", 1, losses.logistic), ("penguins", 3, losses.cross_entropy)],
)
def test_logistic_regression_on_real_tables(fit, name, outputs, loss):
    x, y = table(name)
    train, test, ridge = (x[:200], y[:200]), (x[200:], y[200:]), penalties.L2(1e-3)
    model = erm.Affine(x.shape[1], outputs)
    result = fit(model, loss, train, test=test, penalty=ridge)
    exact = refits(model, loss, train, penalty=ridge).test_risk
    close(erm.leave_one_out(result).mean(), exact.mean(), rtol=0.01)
    changes = refits(model, loss, train, test=test, penalty=ridge).test_risk - result.test_risk
    assert correlation(erm.influence(result), changes) > 0.99


@pytest.fixture
def split(signs):
    x, y = signs
    return (x[:80], y[:80]), (x[80:], y[80:])


@pytest.mark.parametrize("dense", [2000, 0], ids=["factorised", "matrix-free"])
@pytest.mark.parametrize("penalty", [penalties.L2(0.1), penalties.L1(0.03)], ids=str)
def test_first_order_influence_is_the_derivative_in_the_weights(
    fit, split, monkeypatch, dense, penalty
):
    monkeypatch.setattr(optimum, "_MOST_DENSE", dense)
    (train, (x, y)), weights = split, (torch.rand(80).double() + 0.5).requires_grad_()
    model, options = (
        nn.Sequential(erm.Standardize(4), erm.Affine(4)).double(),
        {"weights": weights, "penalty": penalty},
    )
    params = erm.argmin(model, losses.logistic, train, **options)
    losses.logistic(torch.func.functional_call(model, params, (x,)), y).mean().backward()
    found = erm.influence(fit(model, losses.logistic, train, **options), (x, y), first_order=True)
    close(found, -weights * weights.grad, atol=1e-9)


@pytest.mark.parametrize("first_order", [False, True])
def test_per_test_row_and_self_influence(fit, split, first_order):
    (train, test), shares = split, torch.arange(40).double()
    result = fit(erm.Affine(4), losses.logistic, train, penalty=penalties.L2(0.05))
    each = erm.influence(result, test, per_test=True, first_order=first_order)
    total = erm.influence(result, test, test_weights=shares, first_order=first_order)
    assert each.shape == (80, 40)
    close(each.cpu() @ shares / shares.sum(), total, atol=1e-10)
    own = erm.influence(result, train, per_test=True, first_order=first_order).diagonal()
    assert correlation(own, erm.self_influence(result)) > 0.99


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (losses.logistic, {"penalty": penalties.L1(0.02)}),
        (losses.logistic, {"constraint": penalties.L2Ball(1.0)}),
        (losses.hinge, {"penalty": penalties.L2(0.1)}),
    ],
    ids=["lasso", "ball", "hinge"],
)
def test_the_check_reports_true_refits(fit, split, loss, options):
    train, test = split
    result = fit(erm.Affine(4), loss, train, test=test, **options)
    changes = refits(erm.Affine(4), loss, train, test=test, **options).test_risk - result.test_risk
    found = erm.influence(result, check=30)
    close(found.check.exact, changes[found.check.rows.cpu()], atol=1e-6)
    close(found.check.correlation, correlation(found.check.approximate, found.check.exact))
    assert correlation(found, changes) > 0.98
    found = erm.leave_one_out(result, max_refits=0, check=[3, 5])
    close(
        found.check.exact,
        refits(erm.Affine(4), loss, train, **options).test_risk[[3, 5]],
        atol=1e-6,
    )
    assert found.kind == "approximate"
    assert "against 2 refits" in repr(found)


@pytest.mark.parametrize("dense", [2000, 0], ids=["factorised", "matrix-free"])
def test_an_early_stopped_network_gets_damped_gauss_newton(fit, split, monkeypatch, dense):
    monkeypatch.setattr(optimum, "_MOST_DENSE", dense)
    model = nn.Sequential(nn.Linear(4, 5), nn.Dropout(0.1), nn.ReLU(), nn.Linear(5, 1)).double()
    solver = solvers.FirstOrder(torch.optim.Adam, lr=0.02, epochs=30)
    result = fit(model, losses.squared, split[0], solver=solver)
    found = erm.influence(result, split[1], first_order=True, damping=0.1)
    assert "damped Gauss-Newton" in found.method
    assert found.damping == 0.1

    def jacobian_and_slopes(x, y):
        scores = model.eval()(x)[:, 0]
        rows = [torch.autograd.grad(u, [*model.parameters()], retain_graph=True) for u in scores]
        jacobian = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
        return jacobian, jacobian * 2 * (scores.detach() - y)[:, None]

    (jacobian, slopes), (_, test_slopes) = (jacobian_and_slopes(*part) for part in split)
    inverse = torch.linalg.inv(jacobian.T @ jacobian / 40 + 0.1 * torch.eye(31).double())
    expected = (slopes - slopes.mean(0)) @ inverse @ test_slopes.mean(0) / 80
    close(found, expected, atol=5e-3 * float(expected.abs().max()))
    own = (slopes @ inverse * slopes).sum(1)
    assert correlation(erm.self_influence(result, damping=0.1), own) > 0.9
    assert erm.leave_one_out(result).mean() > result.train_risk


def test_frames_string_labels_and_dependent_columns(fit, signs):
    frame = pd.DataFrame(signs[0].float().numpy(), columns=[*"abcd"]).assign(e=lambda f: f.a)
    labels = np.where(signs[1] > 0, "yes", "no")
    result = fit(erm.Affine(5), nn.BCEWithLogitsLoss(), (frame, labels))
    found = erm.influence(result, (frame.iloc[:9, ::-1], labels[:9]), check=True)
    assert found.damping == 0
    assert found.check.correlation > 0.99
    for twin in (copy.deepcopy(found), pickle.loads(pickle.dumps(found))):
        assert twin.method == found.method
    assert type(found.abs()) is torch.Tensor


def test_bad_input(fit, fit_many, line):
    result = fit(erm.Affine(4), losses.squared, line)
    with pytest.raises(ValueError, match="needs test rows"):
        erm.influence(result)
    with pytest.raises(TypeError, match=r"fits\[0\]"):
        erm.leave_one_out(fit_many(erm.Affine(4), losses.squared, line))
    with pytest.raises(ValueError, match=r"rows 0\.\.119"):
        erm.leave_one_out(result, check=[120])
    with pytest.raises(ValueError, match="damping must be positive"):
        erm.influence(result, line, damping=0)
    with pytest.raises(ValueError, match="at least two rows"):
        erm.leave_one_out(fit(erm.Affine(1), losses.squared, ([1.0], [2.0])))


def test_a_row_that_sets_a_standardised_scale_is_refitted(fit, signs):
    x, y = signs[0].clone(), signs[1]
    x[3, 1] = -300 * y[3]  # So far on the right side that it has no slope and no leverage.
    model, ridge = nn.Sequential(erm.Standardize(4), erm.Affine(4)), penalties.L2(0.3)
    train, test = (x[:80], y[:80]), (x[80:], y[80:])
    result = fit(model, losses.logistic, train, test=test, penalty=ridge)
    changes = refits(model, losses.logistic, train, test=test, penalty=ridge).test_risk
    assert correlation(erm.influence(result), changes - result.test_risk) > 0.99
    assert 3 in erm.leave_one_out(result).refitted
    assert 3 in erm.leave_one_out(result, max_refits=0).unreliable


def test_a_loaded_result_matches_columns_by_name(fit, signs, tmp_path):
    frame, y = pd.DataFrame(signs[0].numpy(), columns=[*"abcd"]), signs[1]
    result = fit(erm.Affine(4), losses.logistic, (frame, y), penalty=penalties.L2([1, 0.1, 0, 0]))
    result.save(tmp_path / "fit")
    turned = frame.iloc[:, ::-1], y
    found = erm.influence(erm.load(tmp_path / "fit"), turned, data=turned)
    close(found, erm.influence(result, (frame, y)))


def test_rows_that_the_fit_did_not_see_are_refused(fit, line):
    x, y = line
    result = fit(erm.Affine(4), losses.squared, (x, y))
    for other in ({"data": (x[:60], y[:60])}, {"weights": torch.arange(120) < 30}):
        with pytest.raises(ValueError, match="rows and weights that the result was fitted on"):
            erm.leave_one_out(result, **other)
    x *= 2
    with pytest.raises(ValueError, match="changed after the fit"):
        erm.influence(result, line)


def test_a_risk_that_is_all_rounding_is_no_sign_of_other_rows(fit_many):
    data, ridge = (torch.randn(20, 30), 1e8 * torch.randn(20)), penalties.L2(Each([0, 1e-9]))
    fits = fit_many(erm.Affine(30), losses.squared, data, penalty=ridge)
    close(erm.leave_one_out(fits[0]), erm.leave_one_out(fits[1]), rtol=1e-3)
