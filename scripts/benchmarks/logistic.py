"""One L2-logistic fit against scikit-learn's fastest solver."""

import torch
from sklearn.linear_model import LogisticRegression

import torch_erm as erm
from scripts.benchmarks.measure import (
    correlated,
    costs,
    fastest_accurate,
    labels_for,
    report,
    timed,
)


def compare(rows, columns, classes=2, rho=0.5, strength=1e-4, target=None):
    torch.manual_seed(0)
    x = correlated(rows, columns, rho=rho)
    y, outputs = labels_for(x, classes), 1 if classes == 2 else classes
    loss = erm.losses.logistic if classes == 2 else erm.losses.cross_entropy

    def objective(weight, bias):
        weight, bias = torch.as_tensor(weight), torch.as_tensor(bias)
        risk = loss(x @ weight.T + bias, 2 * y - 1 if classes == 2 else y).mean()
        return (risk + strength / 2 * weight.square().sum()).item()

    def fit(**options):
        model = erm.Affine(columns, outputs)
        erm.fit(model, loss, (x, y), penalty=erm.penalties.L2(strength), **options)
        return model

    def peer(name):
        options = {"C": 1 / (strength * rows), "solver": name, "max_iter": 10_000}
        return lambda tol: LogisticRegression(tol=tol, **options).fit(x.numpy(), y.numpy())

    best = objective(*fit(tol=1e-9).parameters())
    model, cold, ours = timed(fit, 3)
    names = ["lbfgs", "newton-cg"] + ["newton-cholesky"] * (columns * outputs <= 1100)
    name, seconds = fastest_accurate(
        {name: peer(name) for name in names},
        lambda found: objective(found.coef_, found.intercept_) / best - 1,
        1e-8,
    )
    note = costs(fit, cold, objective(*model.parameters()) / best - 1)
    report(f"{rows:,} × {columns}, {classes} classes, ρ={rho}", ours, name, seconds, target, note)


def main():
    compare(200_000, 100, target=3)
    compare(200_000, 100, rho=0.99)
    for shape in [(20_000, 100), (2_000_000, 10), (20_000, 1000), (20_000, 50, 10)]:
        compare(*shape)
    compare(200, 2000, strength=1e-2)
