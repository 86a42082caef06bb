"""Many 3→4→1 nets, 1,000 Adam steps each, against torch.func.vmap and tuned JAX."""

import jax
import jax.numpy as jnp
import torch

import torch_erm as erm
from scripts.benchmarks.measure import extra_megabytes, report, timed
from scripts.benchmarks.nets import RATE, STEPS, teachers, with_vmap


@jax.jit
def with_jax(params, xs, ys):
    """`xs` has examples on its last axis."""

    def risk(params, x, y):
        inner, shift, outer, bias = params
        return jnp.mean(((outer @ jax.nn.relu(inner @ x + shift[:, None]))[0] + bias - y) ** 2)

    def train(x, y):
        def step(state, t):
            params, first, second = state
            slopes = jax.grad(risk)(params, x, y)
            first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, slopes)
            second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, slopes)

            def moved(p, m, v):
                return p - RATE * m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8)

            return (jax.tree.map(moved, params, first, second), first, second), None

        zeros = jax.tree.map(jnp.zeros_like, params)
        counts = jnp.arange(1, STEPS + 1, dtype=jnp.float32)
        return risk(jax.lax.scan(step, (params, zeros, zeros), counts)[0][0], x, y)

    return jax.vmap(train)(xs, ys).mean()


def compare(fits, rows, target=None):
    (net, xs, ys), work = teachers(fits, rows), f"{fits:,} nets on {rows:,} points"
    solver = erm.solvers.FirstOrder(torch.optim.Adam, RATE, STEPS)
    in_jax = jax.tree.map(
        lambda t: jnp.asarray(t.detach().numpy()), (list(net.parameters()), xs.mT, ys)
    )

    for name, compiled, peer in [
        ("vmap", False, lambda: with_vmap(net, xs, ys)),
        ("JAX", True, lambda: float(with_jax(*in_jax))),
    ]:

        def fit(compiled=compiled):
            data = erm.Each(xs), erm.Each(ys)
            return erm.fit_many(net, erm.losses.squared, data, solver=solver, compile=compiled)

        (result, cold, ours), (risk, _, seconds) = timed(fit, 2), timed(peer, 2)
        risks = f"risk {result.train_risk.mean():.4f} and {risk:.4f}"
        note = f"cold {cold:.1f} s, {extra_megabytes(fit):.0f} MB, {risks}"
        report(f"{work}, {'compiled' if compiled else 'eager'}", ours, name, seconds, target, note)


def main():
    jax.config.update("jax_enable_x64", False)
    compare(256, 256, target=2)
    compare(26, 256)
    compare(2560, 256)
