"""A linear support vector machine against ReHLine."""

import torch
from rehline import plqERM_Ridge

import torch_erm as erm
from scripts.benchmarks.measure import (
    correlated,
    costs,
    fastest_accurate,
    labels_for,
    report,
    timed,
)


def compare(rows, columns, strength=1e-3, rho=0.5, target=None):
    torch.manual_seed(0)
    x = correlated(rows, columns, rho=rho)
    y = 2.0 * labels_for(x).double() - 1

    def objective(weight):
        weight = torch.as_tensor(weight).flatten()
        return ((1 - y * (x @ weight)).relu().mean() + strength / 2 * weight.square().sum()).item()

    def fit():
        model = erm.Affine(columns, bias=False)  # ReHLine has no free intercept.
        return erm.fit(model, erm.losses.hinge, (x, y), penalty=erm.penalties.L2(strength))

    def peer(tol):
        model = plqERM_Ridge(loss={"name": "svm"}, C=1 / (strength * rows), tol=tol, max_iter=10**6)
        model.fit(x.numpy(), y.numpy())
        return model.coef_

    result, cold, ours = timed(fit, 3)
    best = result.objective * (1 - result.residual)
    name, seconds = fastest_accurate({"ReHLine": peer}, lambda w: objective(w) / best - 1, 1e-7)
    note = costs(fit, cold, objective(result.model.weight) / best - 1)
    report(f"{rows:,} × {columns}, λ={strength:g}, ρ={rho}", ours, name, seconds, target, note)


def main():
    compare(50_000, 50, target=2)
    compare(50_000, 50, strength=2e-5, target=2)
    compare(50_000, 50, rho=0.99)
    for shape in [(5000, 50), (500_000, 50), (50_000, 5), (20_000, 500)]:
        compare(*shape)
