"""Sparse rows give the answers of dense ones."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from sklearn.linear_model import LogisticRegression

import torch_erm as erm
from tests.helpers import close, weights_of
from torch_erm import Each, Status, losses, penalties, solvers


def table(rows, columns, per_row):
    rng = np.random.default_rng(0)
    x = sp.random_array((rows, columns), density=per_row / columns, rng=rng, format="csr")
    x.data *= np.logspace(-1, 1, columns)[x.indices]
    return x, x @ rng.normal(size=columns) + rng.normal(size=rows) + 1


FORMATS = {
    "csr": lambda x: sp.csr_matrix(x),
    "csc": lambda x: x.tocsc(),
    "repeated entries": lambda x: sp.hstack([x / 2]).tocoo() + x.tolil() / 2,
    "torch coo": lambda x: torch.tensor(x.toarray()).to_sparse(),
    "batches": None,
}


@pytest.mark.parametrize("form", FORMATS)
def test_every_format(fit, form):
    x, y = table(200, 12, 4)
    dense = fit(erm.Affine(12), losses.squared, (x.toarray(), y))
    given = x if form == "batches" else FORMATS[form](x)
    data = (
        [(x[a : a + 50], y[a : a + 50]) for a in range(0, 200, 50)]
        if form == "batches"
        else (given, y)
    )
    result = fit(erm.Affine(12), losses.squared, data, test=(x.toarray()[:9], y[:9]))
    assert result.status is Status.OPTIMAL
    close(weights_of(result.model), weights_of(dense.model), 1e-7)
    close(result.predict(given), dense.predict(x.toarray()), 1e-7)


@pytest.mark.parametrize("columns", [30, 3500])
@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (losses.squared, {"penalty": penalties.L2(0.01)}),
        (losses.squared, {"penalty": penalties.L1(0.02)}),
        (losses.huber(), {"penalty": penalties.L2(0.01)}),
        (losses.absolute, {"penalty": penalties.L2(0.01)}),
        (losses.logistic, {"penalty": penalties.ElasticNet(0.002, 0.01)}),
        (losses.logistic, {"constraint": penalties.L2Ball(2.0)}),
        (losses.hinge, {"penalty": penalties.L2(0.01)}),
        (losses.cross_entropy, {"penalty": penalties.L2(0.01)}),
    ],
    ids=str,
)
def test_losses_and_penalties(fit, columns, loss, options):
    x, y = table(150, columns, 8)
    outputs = 3 if loss is losses.cross_entropy else 1
    y = {"class indices": np.digitize(y, [0, 2]), "labels -1 and +1": y > 1}.get(
        loss.target.value, y
    )
    options = options | {"weights": np.arange(150) % 4}
    result = fit(erm.Affine(columns, outputs), loss, (x, y), **options)
    used = x[:, np.unique(x.indices)].toarray()
    expected = fit(erm.Affine(used.shape[1], outputs), loss, (used, y), **options)
    assert result.status is Status.OPTIMAL
    close(result.objective, expected.objective, 1e-6)


def test_far_too_wide_to_be_dense(fit):
    x, y = table(20_000, 1_000_000, 5)
    peer = LogisticRegression(
        solver="liblinear", dual=True, fit_intercept=False, tol=1e-8, max_iter=9999
    ).fit(x, y > 1)
    model = torch.nn.Linear(1_000_000, 1, bias=False)
    result = fit(model, losses.logistic, (x, y > 1), penalty=penalties.L2(1 / 20_000))
    assert (result.status, result.solver) == (Status.OPTIMAL, "NewtonCG")
    close(model.weight, peer.coef_, 0, 2e-4)


def test_many_fits_and_networks(fit, fit_many):
    x, y = table(200, 600, 8)
    options = {"penalty": penalties.L2(Each([0.1, 0.01]))}
    sparse, dense = (
        fit_many(erm.Affine(600), losses.squared, (own, y), **options) for own in (x, x.toarray())
    )
    close(sparse.objective, dense.objective)
    net, solver = erm.ReLUNet(600, 4, 1).double(), solvers.FirstOrder(epochs=3, batch_size=50)
    risks = [
        fit(net, losses.squared, (own, y), solver=solver, init="fresh").train_risk
        for own in (x, x.toarray())
    ]
    close(*risks)


def test_nan_is_placed(fit):
    x = sp.csr_array(([1.0, np.nan], ([0, 2], [1, 3])), shape=(3, 5))
    with pytest.raises(ValueError, match="x has NaN in row 2, column 3"):
        fit(erm.Affine(5), losses.squared, (x, [1, 2, 3]))
