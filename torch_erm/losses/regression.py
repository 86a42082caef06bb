"""Losses for real targets and counts."""

import math

import torch
from torch import Tensor

from torch_erm.checks import real_number
from torch_erm.losses.base import Loss, Pieces, Pointwise, Target


class _Regression(Pointwise):
    target = Target.REAL
    convex = True
    range = (0.0, math.inf)


class _Squared(_Regression):
    """`(ŷ - y)²`, with no half."""

    name = "squared"
    smooth = True
    quadratic = True
    typical_curvature = 2.0

    def value(self, u: Tensor, y: Tensor) -> Tensor:
        return (u - y).square()

    def slopes(self, u: Tensor, y: Tensor) -> Tensor:
        return 2 * (u - y)

    def second_derivative(self, u: Tensor, y: Tensor) -> Tensor:
        return torch.full_like(u, 2.0)


class _TwoSlopes(_Regression):
    """Zero at the target, with slope `low` to its left and `high` to its right."""

    kinked = True

    def __init__(self, name: str, low: float, high: float) -> None:
        self.name, self.low, self.high = name, low, high
        self.lipschitz = max(-low, high)

    def value(self, u: Tensor, y: Tensor) -> Tensor:
        return self.high * (u - y).relu() - self.low * (y - u).relu()

    def slopes(self, u: Tensor, y: Tensor) -> Tensor:
        return (u - y).sign().clamp(self.low, self.high)

    def pieces(self, y: Tensor) -> Pieces:
        return Pieces(self.low, self.high, y)


class _Huber(_Regression):
    name = "huber"
    smooth = True

    def __init__(self, delta: float) -> None:
        self.delta = self.lipschitz = delta

    def value(self, u: Tensor, y: Tensor) -> Tensor:
        slope = self.slopes(u, y)
        return slope * (u - y - slope / 2)

    def slopes(self, u: Tensor, y: Tensor) -> Tensor:
        return (u - y).clamp(-self.delta, self.delta)

    def second_derivative(self, u: Tensor, y: Tensor) -> Tensor:
        return ((u - y).abs() <= self.delta).to(u.dtype)

    def pieces(self, y: Tensor) -> Pieces:
        return Pieces(-self.delta, self.delta, y, softness=1.0)


class _Poisson(Pointwise):
    """`exp(ŷ) - y ŷ` for a log-rate `ŷ`: the negative log-likelihood, less `log y!`."""

    name = "poisson"
    target = Target.COUNT
    convex = True
    smooth = True
    attains_minimum = False

    def value(self, u: Tensor, y: Tensor) -> Tensor:
        return u.exp() - y * u

    def slopes(self, u: Tensor, y: Tensor) -> Tensor:
        return u.exp() - y

    def second_derivative(self, u: Tensor, y: Tensor) -> Tensor:
        return u.exp()


squared: Loss = _Squared()
absolute: Loss = _TwoSlopes("absolute", -1.0, 1.0)
poisson: Loss = _Poisson()


def huber(delta: float = 1.0) -> Loss:
    """`r² / 2` where `|r| ≤ delta`, and `delta (|r| - delta / 2)` beyond, for `r = ŷ - y`.

    >>> huber(1.0)(torch.tensor([0.5, 3.0]), torch.zeros(2))
    tensor([0.1250, 2.5000])
    """
    return _Huber(real_number("delta", delta, positive=True))


def pinball(quantile: float = 0.5) -> Loss:
    """`max(q (y - ŷ), (q - 1) (y - ŷ))`, whose minimiser is the `q`-quantile of `y`.

    >>> pinball(0.9)(torch.tensor([-1.0, 1.0]), torch.zeros(2))
    tensor([0.9000, 0.1000])
    """
    if not 0 < quantile < 1:
        raise ValueError(f"quantile must lie strictly between 0 and 1, not {quantile}")
    return _TwoSlopes("pinball", -float(quantile), 1 - float(quantile))
