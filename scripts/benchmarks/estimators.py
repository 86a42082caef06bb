"""The scikit-learn adapters against scikit-learn's own estimators, input checks included."""

import torch
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV

from scripts.benchmarks.measure import correlated, fastest_accurate, labels_for, report, timed
from torch_erm import penalties
from torch_erm.sklearn import ERMClassifier, ERMRegressor


def regression(rows, columns, target=None):
    x = correlated(rows, columns)
    x, y = x.numpy(), (x.sum(1) + torch.randn(rows)).numpy()
    ours, _, seconds = timed(lambda: ERMRegressor().fit(x, y), 3)
    peers = [timed(lambda p=peer: p.fit(x, y), 3) for peer in (LinearRegression(), Ridge(0))]
    peer, _, least = min(peers, key=lambda timing: timing[2])
    note = f"coefficients differ by {abs(ours.coef_ - peer.coef_).max():.0e}"
    report(f"ERMRegressor, {rows:,} × {columns}", seconds, repr(peer), least, target, note)


def classification(rows, columns, target=None):
    features = correlated(rows, columns)
    x, y = features.numpy(), labels_for(features).numpy()

    def objective(estimator):
        margins = torch.from_numpy((2 * y - 1) * estimator.decision_function(x))
        return (-margins).exp().log1p().sum().item() + (estimator.coef_**2).sum() / 2

    def peer(name):
        return lambda tol: LogisticRegression(solver=name, tol=tol, max_iter=10_000).fit(x, y)

    best = objective(ERMClassifier(tol=1e-9).fit(x, y))
    ours, _, seconds = timed(lambda: ERMClassifier().fit(x, y), 3)
    peers = {name: peer(name) for name in ("lbfgs", "newton-cholesky")}
    name, least = fastest_accurate(peers, lambda found: objective(found) / best - 1, 1e-8)
    note = f"excess {objective(ours) / best - 1:.0e}"
    report(f"ERMClassifier, {rows:,} × {columns}", seconds, name, least, target, note)


def search(rows, columns):
    features = correlated(rows, columns)
    x, y = features.numpy(), labels_for(features).numpy()
    strengths = [1e-4, 1e-3, 1e-2, 1e-1]

    def seconds(estimator, grid):
        return timed(lambda: GridSearchCV(estimator, grid, cv=5, refit=False).fit(x, y), 1)[2]

    ours = seconds(ERMClassifier(), {"penalty": [penalties.L2(s) for s in strengths]})
    grid = {"C": [1 / (0.8 * rows * strength) for strength in strengths]}
    peers = {
        s: seconds(LogisticRegression(solver=s, tol=1e-5), grid)
        for s in ("lbfgs", "newton-cholesky")
    }
    name = min(peers, key=peers.get)
    report(f"GridSearchCV, 20 fits of {rows:,} × {columns}", ours, name, peers[name], 2)


def main():
    torch.manual_seed(0)
    for compare in (regression, classification):
        compare(100, 5)
        compare(200_000, 100, target=2)
    search(50_000, 50)
