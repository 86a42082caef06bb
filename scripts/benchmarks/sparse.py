"""Sparse L2-logistic regression against liblinear's dual solver, at its objective or better."""

import numpy as np
import scipy.sparse as sp
from sklearn.linear_model import LogisticRegression

import torch_erm as erm
from scripts.benchmarks.measure import costs, report, timed


def table(rows, columns, kind):
    rng = np.random.default_rng(0)
    if kind == "uniform":
        where, values = rng.integers(columns, size=rows * 50), rng.normal(size=rows * 50)
    else:
        where, values = (columns ** rng.random(rows * 50)).astype(int) - 1, np.ones(rows * 50)
    starts = np.arange(0, rows * 50 + 1, 50, dtype=np.int32)
    x = sp.csr_matrix((values, where.astype(np.int32), starts), (rows, columns))
    x.sum_duplicates()
    scores = x @ rng.normal(size=columns) / 3
    return x, scores - np.median(scores) + rng.logistic(size=rows) > 0


def compare(rows, columns, kind, target=None):
    x, y = table(rows, columns, kind)

    def objective(weight):
        return np.logaddexp(0, (1 - 2 * y) * (x @ weight)).mean() + weight @ weight / (2 * rows)

    def fit():
        model, penalty = erm.Affine(columns, bias=False), erm.penalties.L2(1 / rows)
        return erm.fit(model, erm.losses.logistic, (x, y), penalty=penalty)

    peer = LogisticRegression(solver="liblinear", dual=True, fit_intercept=False, max_iter=1000)
    (result, cold, ours), (_, _, seconds) = timed(fit, 3), timed(lambda: peer.fit(x, y), 1)
    excess = objective(result.model.weight.detach().numpy()[0]) / objective(peer.coef_[0]) - 1
    work = f"{rows:,} × {columns:,}, {kind} columns"
    report(work, ours, "liblinear", seconds, target, costs(fit, cold, excess))


def main():
    compare(100_000, 1_000_000, "uniform", 2)
    compare(100_000, 1_000_000, "Zipf")
    compare(10_000, 100_000, "uniform")
