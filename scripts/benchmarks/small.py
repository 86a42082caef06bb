"""One small fit, checks included, against scikit-learn."""

import torch
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge

import torch_erm as erm
from scripts.benchmarks.measure import correlated, labels_for, report, timed


def main():
    torch.manual_seed(0)
    x = correlated(100, 5)
    x, y, labels = x.numpy(), (x.sum(1) + torch.randn(100)).numpy(), labels_for(x).numpy()
    penalty = erm.penalties.L2(0.01)
    logistic = [LogisticRegression(solver=s, tol=1e-5) for s in ("lbfgs", "newton-cholesky")]
    for loss, target, options, peers in [
        (erm.losses.squared, y, {}, [LinearRegression(), Ridge(0)]),
        (erm.losses.logistic, labels, {"penalty": penalty}, logistic),
    ]:
        data = x, target
        ours = timed(lambda f=loss, d=data, o=options: erm.fit(erm.Affine(5), f, d, **o), 200)[2]
        peer = min(timed(lambda p=p, d=data: p.fit(*d), 200)[2] for p in peers)
        report(f"100 × 5, {loss}", ours, "scikit-learn", peer, 1)
