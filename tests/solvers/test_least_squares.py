import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

import torch_erm as erm
from tests.helpers import array, close
from torch_erm import Status, losses, penalties


def least_norm(x, y):
    """The weights of least norm among the best fits with a free intercept."""
    return np.linalg.lstsq(x - x.mean(0), y - y.mean(0), rcond=1e-11)[0]


@given(
    rows=st.integers(2, 40),
    columns=st.integers(1, 40),
    strength=st.sampled_from([1e-6, 1e-2, 10.0]),
    bias=st.booleans(),
)
def test_weighted_ridge_matches_scikit_learn(fit, rows, columns, strength, bias):
    random = np.random.default_rng(rows * columns)
    x, y, w = (
        random.normal(2, 1, (rows, columns)),
        random.normal(size=(rows, 2)),
        random.random(rows),
    )
    peer = Ridge(strength * w.sum() / 2, fit_intercept=bias, solver="svd").fit(x, y, w)
    model = erm.Affine(columns, 2, bias)
    result = fit(model, losses.squared, (x, y), weights=w, penalty=penalties.L2(strength))
    close(model.weight, peer.coef_, 1e-7, 1e-9)
    assert result.status is Status.OPTIMAL


@pytest.mark.parametrize("shape", [(30, 5), (5, 30)])
def test_a_penalised_bias(fit, shape):
    x, y = np.random.default_rng(0).normal(size=shape), np.arange(shape[0]) + 5.0
    a, model = np.c_[x, np.ones(len(x))], erm.Affine(shape[1])
    for on, mask in [(["weight", "bias"], np.ones(a.shape[1])), ("bias", np.eye(a.shape[1])[-1])]:
        w = np.linalg.lstsq(a.T @ a / len(a) + np.diag(mask) / 2, a.T @ y / len(a))[0]
        result = fit(model, losses.squared, (x, y), penalty=penalties.L2(1.0, on=on))
        close(result.objective, np.mean((a @ w - y) ** 2) + mask @ w**2 / 2, atol=1e-10)


@pytest.mark.parametrize(
    ("extend", "rank"),
    [
        (lambda x: np.c_[x, x[:, 0]], 5),
        (lambda x: np.c_[x, 1000 * x[:, 0] - x[:, 1]], 5),
        (lambda x: np.c_[x, np.full(len(x), 0.1), np.zeros(len(x))], 5),
        (lambda x: np.c_[x, np.eye(3)[np.arange(len(x)) % 3]], 7),
        (lambda x: np.c_[x, np.random.default_rng(0).normal(size=(len(x), 300))], 120),
        (lambda x: np.ones_like(x), 1),
    ],
)
def test_singular_designs_give_least_norm_and_rank(fit, line, extend, rank):
    x, y = extend(line[0].numpy()), line[1].numpy()
    result = fit(erm.Affine(x.shape[1]), losses.squared, (x, y))
    close(result.model.weight[0], least_norm(x, y), 1e-7, 1e-9)
    assert (result.rank, result.status) == (rank, Status.OPTIMAL)


@pytest.mark.parametrize("loss", [losses.squared, losses.huber(1), losses.absolute], ids=repr)
@pytest.mark.parametrize("duplicates", [[], [0, 3]])
def test_scales_and_timestamps_do_not_matter(fit, line, loss, duplicates):
    x, y = line
    wild = x * torch.tensor([1e-6, 1, 1e5, 1e9]) + torch.tensor([0, 0, 1.7e9, 0])
    wild = torch.cat([wild, wild[:, duplicates]], 1)
    result = fit(erm.Affine(wild.shape[1]), loss, (wild, y))
    close(result.train_risk, fit(erm.Affine(4), loss, line).train_risk)
    close(result.model.weight[0, duplicates], result.model.weight[0, 4:], 1e-6, 0)


def test_half_a_million_float32_rows_keep_every_direction(fit):
    x = torch.randn(500_000, 6)
    x[:, 5] = x[:, 4] + 1e-3 * x[:, 5]
    y = (x[:, 5] - x[:, 4]) * 1e3 + x[:, 0] + 0.1 * torch.randn(500_000)
    result = fit(erm.Affine(6), losses.squared, (x, y))
    assert (result.rank, result.model.weight.dtype) == (7, torch.float32)
    close(result.model.weight[0], least_norm(array(x.double()), array(y.double())), 1e-6, 1e-9)


def test_a_dependency_that_float32_rounds_is_still_one(fit, line):
    x, y = line[0].float(), line[1].float()
    result = fit(erm.Affine(5), losses.squared, (torch.cat([x, x[:, :1] + x[:, 1:2]], 1), y))
    assert result.rank == 5
    close(result.train_risk, fit(erm.Affine(4), losses.squared, (x, y)).train_risk, 1e-6)


@pytest.mark.parametrize(("offset", "mixing"), [(0, 0), (300, 0.5), (1e7, 0.5), (0, 30), (0, 1e6)])
@pytest.mark.parametrize("noise", [0, 1])
def test_large_problems_reach_float64_accuracy(fit, offset, mixing, noise):
    z = torch.randn(60_001, 45, dtype=torch.float64)
    x = z + mixing * z[:, :1] + offset
    y = z @ torch.randn(45).double() + 5 + noise * torch.randn(len(z))
    result = fit(erm.Affine(45), losses.squared, (x, y))
    # The same fit on the well-conditioned columns that x mixes.
    best = array(z - z.mean(0)) @ least_norm(array(z), array(y)) + array(y).mean()
    close(result.predict(x), best, 0, 1e-10 + 1e-14 * (offset + 10 * mixing))
    close(result.train_risk, np.mean((best - array(y)) ** 2), atol=1e-13)


def test_weights_too_fine_for_float32_are_not_called_optimal(fit):
    x = 1e7 + torch.arange(200.0)
    with pytest.warns(erm.ConvergenceWarning, match="Use float64"):
        result = fit(erm.Affine(1), losses.squared, (x, (x - 1e7) / 3 + 1e-3 * torch.randn(200)))
    assert result.status is Status.STALLED


def test_history_holds_the_start_and_the_solution(fit, line):
    model = erm.Affine(4).double()
    before = erm.empirical_risk(model, losses.squared, line).item()
    result = fit(model, losses.squared, line, penalty=penalties.L2(0.1))
    assert result.history["step"] == [0, 1]
    close(result.history["train_risk"], [before, result.train_risk])
