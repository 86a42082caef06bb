"""A lasso path of 50 strengths against skglm and scikit-learn."""

import numpy as np
import skglm
import torch
from sklearn.linear_model import lasso_path

import torch_erm as erm
from scripts.benchmarks.measure import correlated, costs, fastest_accurate, report, timed


def compare(rows, columns, rho=0.5, smallest=1e-3, target=None):
    torch.manual_seed(0)
    x = correlated(rows, columns, rho=rho)
    y = x @ (torch.randn(columns) * (torch.arange(columns) % 10 == 0)).double() + torch.randn(rows)
    # The peers halve the squared loss, so their alpha is half of the strength.
    alphas = float((y @ x).abs().max()) / rows * np.geomspace(1, smallest, 50)
    by_column, work = np.asfortranarray(x), f"{rows:,} × {columns:,}, ρ={rho}"

    def objectives(weights):
        w = torch.as_tensor(weights)
        return (w @ x.T - y).square().mean(1) + 2 * torch.tensor(alphas) * w.abs().sum(1)

    def fit(**options):
        penalty = erm.penalties.L1(erm.Each(2 * alphas))
        return erm.fit_many(
            erm.Affine(columns, bias=False), erm.losses.squared, (x, y), penalty=penalty, **options
        )

    def with_skglm(tol):
        return skglm.Lasso(fit_intercept=False, tol=tol).path(by_column, y.numpy(), alphas)[1].T

    def with_scikit_learn(tol):
        return lasso_path(by_column, y.numpy(), alphas=alphas, tol=tol, max_iter=10**6)[1].T

    fits, cold, ours = timed(fit, 3)
    best = objectives(fit(tol=1e-9).params["weight"][:, 0])
    note = costs(fit, cold, (fits.objective / best - 1).max())
    for name, solve, goal in [
        ("skglm", with_skglm, target),
        ("lasso_path", with_scikit_learn, None),
    ]:
        peer = fastest_accurate({name: solve}, lambda w: (objectives(w) / best - 1).max(), 1e-8, 2)
        report(work, ours, *peer, goal, note)
        note = ""


def main():
    compare(2000, 500, target=2)
    compare(2000, 500, rho=0.95)
    compare(20_000, 500)
    compare(2000, 50)
    compare(200, 500, smallest=1e-2)
    compare(2000, 5000, smallest=1e-2)
