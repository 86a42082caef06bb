"""Many small L2-logistic fits against vmapped Newton steps in JAX, and a scikit-learn loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

import torch_erm as erm
from scripts.benchmarks.measure import correlated, costs, labels_for, report, timed

STRENGTH = 1e-2


@functools.partial(jax.jit, static_argnums=2)
def jax_newton(xs, ys, steps):
    def one(x, y):
        a = jnp.c_[x, jnp.ones(len(x))]
        ridge = STRENGTH * (jnp.arange(a.shape[1]) < x.shape[1])

        def step(_, w):
            p = jax.nn.sigmoid(a @ w)
            hessian = (a.T * (p * (1 - p))) @ a / len(a) + jnp.diag(ridge)
            gradient = (p - y) @ a / len(a) + ridge * w
            return w - jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(hessian), gradient)

        return jax.lax.fori_loop(0, steps, step, jnp.zeros(a.shape[1]))

    return jax.vmap(one)(xs, ys)


def compare(fits, rows, columns, targets=(None, None)):
    torch.manual_seed(0)
    xs = correlated(fits, rows, columns)
    ys, work = labels_for(xs), f"{fits:,} fits of {rows:,} × {columns}"
    jax_data = jnp.asarray(xs.numpy()), jnp.asarray(ys.numpy(), dtype=float)

    def objectives(w):
        w = torch.tensor(np.array(w))
        margins = (2 * ys - 1) * ((xs @ w[:, :-1, None])[..., 0] + w[:, -1:])
        return (-margins).exp().log1p().mean(1) + STRENGTH / 2 * w[:, :-1].square().sum(1)

    def fit():
        data, penalty = (erm.Each(xs), erm.Each(ys)), erm.penalties.L2(STRENGTH)
        return erm.fit_many(erm.Affine(columns), erm.losses.logistic, data, penalty=penalty)

    best = objectives(jax_newton(*jax_data, 15))
    steps = next(
        n for n in range(3, 16) if (objectives(jax_newton(*jax_data, n)) / best).max() <= 1 + 1e-8
    )
    result, cold, ours = timed(fit)
    peer = timed(lambda: jax_newton(*jax_data, steps).block_until_ready())[2]
    note = costs(fit, cold, (result.objective / best - 1).max())
    report(work, ours, f"JAX ({steps} steps)", peer, targets[0], note)
    if targets[1]:
        estimator = LogisticRegression(C=1 / (STRENGTH * rows), solver="newton-cholesky", tol=1e-5)
        peer = timed(
            lambda: [estimator.fit(*d) for d in zip(xs.numpy(), ys.numpy(), strict=True)], 1
        )[2]
        report(work, ours, "scikit-learn loop", peer, targets[1])


def main():
    jax.config.update("jax_enable_x64", True)
    compare(1000, 200, 20, (2, 12))
    for shape in [(100, 200, 20), (10_000, 200, 20), (1000, 2000, 20), (100, 200, 200)]:
        compare(*shape)
