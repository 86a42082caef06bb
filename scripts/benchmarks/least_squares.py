"""Least squares and ridge regression against torch.linalg.lstsq and scikit-learn."""

import torch
from sklearn.linear_model import Ridge

import torch_erm as erm
from scripts.benchmarks.measure import correlated, extra_megabytes, report, timed


def compare(rows, columns, dtype, targets):
    x = correlated(rows, columns, dtype=dtype) + 1
    y = x @ torch.randn(columns, dtype=dtype) + torch.randn(rows, dtype=dtype)
    with_ones = torch.cat([x, torch.ones_like(x[:, :1])], 1)
    work, strength = f"{rows:,} × {columns} {dtype}", 1e-3

    def fit(penalty=None):
        return erm.fit(erm.Affine(columns), erm.losses.squared, (x, y), penalty=penalty)

    result, cold, ours = timed(fit, 9)
    _, _, peer = timed(lambda: torch.linalg.lstsq(with_ones, y[:, None]), 3)
    exact = torch.linalg.lstsq(with_ones.double(), y[:, None].double()).solution[:-1, 0]
    error = (result.model.weight[0] - exact).abs().max()
    memory = f"{extra_megabytes(fit):.0f} MB beside {x.nbytes / 1e6:.0f} MB of data"
    report(
        work,
        ours,
        "lstsq",
        peer,
        targets[0],
        f"cold {cold * 1e3:.0f} ms, error {error:.0e}, {memory}",
    )
    result, _, ours = timed(lambda: fit(erm.penalties.L2(strength)), 9)
    ridge, _, peer = timed(lambda: Ridge(strength * rows / 2).fit(x.numpy(), y.numpy()), 9)
    apart = abs(result.model.weight[0].detach().numpy() - ridge.coef_).max()
    report(f"{work}, L2", ours, "Ridge", peer, targets[1], f"weights {apart:.0e} apart")


def main():
    torch.manual_seed(0)
    for dtype in (torch.float64, torch.float32):
        compare(200_000, 100, dtype, (4, 1.5))
    for shape in [(20_000, 100), (2_000_000, 10), (20_000, 1000)]:
        compare(*shape, torch.float64, (None, None))
