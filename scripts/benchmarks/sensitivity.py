"""Hypergradients, leave-one-out, tuning and influence, against the usual ways to get them."""

import time

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, RidgeCV
from torch import nn

import torch_erm as erm
from scripts.benchmarks.measure import correlated, extra_megabytes, labels_for, report, timed
from torch_erm import losses, penalties

STRENGTH = 1e-3
ACCURACY = 1e-6
"""The relative error in a hypergradient that every contender must meet."""


def logistic_data(rows, columns, held_out=500):
    torch.manual_seed(0)
    x = correlated(rows + held_out, columns)
    y = 2.0 * labels_for(x).double() - 1
    return (x[:rows], y[:rows]), (x[rows:], y[rows:])


def risk_of(weight, bias, data):
    return losses.logistic(data[0] @ weight.flatten() + bias, data[1]).mean()


def our_hypergradient(train, validation, **options):
    model = erm.Affine(train[0].shape[1])

    def run():
        strength = torch.tensor(STRENGTH, dtype=torch.float64, requires_grad=True)
        ridge = penalties.L2(strength)
        params = erm.argmin(model, losses.logistic, train, penalty=ridge, **options)
        risk_of(params["weight"], params["bias"], validation).backward()
        return strength.grad.item()

    return run


def fastest(candidates, truth):
    """The quickest of the peer's settings that is accurate, or else the most accurate one."""
    found = []
    for name, settings in candidates.items():
        for setting in settings:
            if (error := abs(setting[1]() / truth - 1)) <= ACCURACY:
                break
        label, run = setting
        seconds = timed(run, 2)[2]
        found.append((max(error, ACCURACY), seconds, f"{name} ({label}, error {error:.0e})"))
    _, seconds, label = min(found)
    return label, seconds


def cvxpylayers_settings(train, validation):
    import cvxpy as cp
    from cvxpylayers.torch import CvxpyLayer

    x, y = (part.numpy() for part in train)
    weight, bias, strength = cp.Variable(x.shape[1]), cp.Variable(), cp.Parameter(nonneg=True)
    risk = cp.sum(cp.logistic(-cp.multiply(y, x @ weight + bias))) / len(x)
    problem = cp.Problem(cp.Minimize(risk + strength / 2 * cp.sum_squares(weight)))
    layer = CvxpyLayer(problem, parameters=[strength], variables=[weight, bias])

    def run(arguments):
        own = torch.tensor(STRENGTH, dtype=torch.float64, requires_grad=True)
        risk_of(*layer(own, solver_args=arguments), validation).backward()
        return own.grad.item()

    def of(each):
        return [(str(own), lambda own=own: run(own)) for own in each]

    return {
        "cvxpylayers, SCS": of({"eps": eps} for eps in (1e-4, 1e-6, 1e-9)),
        "cvxpylayers, Clarabel": of([{"solve_method": "Clarabel"}]),
    }


def optimistix_settings(train, validation):
    import jax
    import jax.numpy as jnp
    import lineax
    import optimistix

    jax.config.update("jax_enable_x64", True)
    train, validation = ([jnp.asarray(t.numpy()) for t in part] for part in (train, validation))

    def risk(theta, data):
        return jnp.logaddexp(0, -data[1] * (data[0] @ theta[1:] + theta[0])).mean()

    def objective(theta, arguments):
        strength, data = arguments
        return risk(theta, data) + strength / 2 * theta[1:] @ theta[1:]

    def runner(kind, tol, linear):
        def held_out(strength, train, validation):
            start, adjoint = jnp.zeros(train[0].shape[1] + 1), optimistix.ImplicitAdjoint(linear)
            found = optimistix.minimise(
                objective,
                kind(rtol=tol, atol=tol),
                start,
                (strength, train),
                adjoint=adjoint,
                max_steps=2000,
                throw=False,
                tags=frozenset({lineax.positive_semidefinite_tag}),
            )
            return risk(found.value, validation)

        slope = jax.jit(jax.grad(held_out))
        return lambda: float(slope(STRENGTH, train, validation))

    linear = {"CG": lineax.CG(rtol=1e-7, atol=1e-7), "Cholesky": lineax.Cholesky()}
    return {
        f"jitted optimistix, {kind.__name__} and {name}": [
            (f"tol {tol:g}", runner(kind, tol, solver)) for tol in (1e-5, 1e-6, 1e-7, 1e-9)
        ]
        for kind in (optimistix.BFGS, optimistix.LBFGS)
        for name, solver in linear.items()
    }


def hypergradient(rows, columns, peers, target):
    data = logistic_data(rows, columns)
    truth = our_hypergradient(*data, tol=1e-12)()
    found, cold, ours = timed(our_hypergradient(*data))
    note = f"cold {cold * 1e3:.0f} ms, error {abs(found / truth - 1):.0e}"
    work = f"fit and hypergradient, logistic, {rows:,} × {columns}"
    report(work, ours, *fastest(peers(*data), truth), target, note)


def left_out_logistic(rows=1000, columns=20, sampled=100):
    (x, y), _ = logistic_data(rows, columns)
    model, ridge = erm.Affine(columns), penalties.L2(STRENGTH)
    result = erm.fit(model, losses.logistic, (x, y), penalty=ridge)
    found, _, ours = timed(lambda: erm.leave_one_out(result))
    both = timed(lambda: erm.leave_one_out(erm.fit(model, losses.logistic, (x, y), penalty=ridge)))
    x, y = x.numpy(), y.numpy()

    def loop(solver):
        peer = LogisticRegression(C=1 / (STRENGTH * (rows - 1)), solver=solver)
        fits = (peer.fit(np.delete(x, i, 0), np.delete(y, i)) for i in range(sampled))
        scores = [own.decision_function(x[i : i + 1])[0] for i, own in enumerate(fits)]
        return np.logaddexp(0, -y[:sampled] * scores)

    times = {name: timed(lambda name=name: loop(name), 1) for name in ("lbfgs", "newton-cholesky")}
    name = min(times, key=lambda own: times[own][2])
    error = found[:sampled].mean() / times[name][0].mean() - 1
    note = f"with the fit {both[2] * 1e3:.3g} ms; mean differs by {error:.0e}"
    peer = f"a scikit-learn loop ({name}, scaled from {sampled} rows)"
    work = f"leave-one-out, logistic, {rows:,} × {columns}"
    report(work, ours, peer, times[name][2] * rows / sampled, 200, note)


def left_out_ridge(rows, columns):
    x, y = correlated(rows, columns), torch.randn(rows, dtype=torch.float64)
    ridge = penalties.L2(STRENGTH)

    def ours():
        return erm.leave_one_out(
            erm.fit(erm.Affine(columns), losses.squared, (x, y), penalty=ridge)
        )

    peer = RidgeCV([STRENGTH * (rows - 1) / 2], store_cv_results=True)
    found, _, seconds = timed(ours, 3)
    theirs = timed(lambda: peer.fit(x.numpy(), y.numpy()), 3)[2]
    note = f"largest difference {np.abs(found.numpy() - peer.cv_results_[:, 0]).max():.0e}"
    report(
        f"fit and leave-one-out, ridge, {rows:,} × {columns}", seconds, "RidgeCV", theirs, note=note
    )


def tuning():
    train, validation = logistic_data(300, 100)
    model, grid = erm.Affine(100), erm.Each(torch.logspace(-5, 2, 100))
    for kind in (penalties.L2, penalties.L1):
        tuned = erm.tune(model, losses.logistic, train, validation=validation, penalty=kind(1.0))
        fits = erm.fit_many(model, losses.logistic, train, test=validation, penalty=kind(grid))
        values, best = tuned.path["criterion"], fits.test_risk.min()
        missed = values.min() > best or len(values) + 1 > 20
        print(
            f"  tune, {kind.__name__}: validation risk {values.min():.6f} in {len(values) + 1} "
            f"fits; a grid {best:.6f} in 100 (target: as low in 20{', MISSED' * bool(missed)})"
        )


def influence_memory():
    torch.manual_seed(0)
    for rows in (12_500, 50_000):
        x = torch.randn(rows + 500, 390)
        y = labels_for(x)
        model = nn.Sequential(nn.Linear(390, 256), nn.ReLU(), nn.Linear(256, 1))
        solver = erm.solvers.FirstOrder(torch.optim.Adam, lr=1e-3, epochs=1, batch_size=256)
        result = erm.fit(model, losses.logistic, (x[:rows], y[:rows]), solver=solver)
        size, test = sum(map(torch.numel, model.parameters())), (x[rows:], y[rows:])
        began = time.perf_counter()
        used = extra_megabytes(lambda result=result, test=test: erm.influence(result, test))
        print(
            f"  influence, {size:,} parameters, {rows:,} rows: {used:.0f} MB, "
            f"{time.perf_counter() - began:.1f} s; all the rows' gradients would take "
            f"{4e-6 * size * rows:,.0f} MB"
        )


def main():
    left_out_logistic()
    left_out_ridge(20_000, 100)
    left_out_ridge(300, 3000)
    tuning()
    influence_memory()
    hypergradient(500, 20, cvxpylayers_settings, 20)
    hypergradient(50_000, 100, optimistix_settings, 2)
