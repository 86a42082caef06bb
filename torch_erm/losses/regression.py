"""Losses for real targets and counts."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_erm.checks import real_number
from torch_erm.losses.base import Loss, Pieces, Pointwise, Target


def _value_of(setting: float | Tensor) -> float:
    return setting.item() if isinstance(setting, Tensor) else setting


def _beside(setting: float | Tensor, like: Tensor) -> Any:
    """A tensor is read at each use, so that it keeps its graph and follows its updates."""
    if not isinstance(setting, Tensor):
        return setting
    return setting.reshape(()).to(like.device, torch.float64)


def _setting(name: str, value: Any) -> float | Tensor:
    if not isinstance(value, Tensor):
        return real_number(name, value, positive=True)
    if value.numel() != 1:
        raise ValueError(f"{name} must be one number, not a tensor of shape {tuple(value.shape)}")
    real_number(name, value.item(), positive=True)
    return value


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
    """Zero at the target, with slope `-share · span` to its left, and `span` more to its right."""

    kinked = True

    def __init__(self, name: str, share: float | Tensor, span: float) -> None:
        self.name, self.share, self.span = name, share, span
        self.lipschitz = span * max(_value_of(share), 1 - _value_of(share))

    def _arms(self, like: Tensor) -> tuple[Any, Any]:
        low = -self.span * _beside(self.share, like)
        return low, low + self.span

    def value(self, u: Tensor, y: Tensor) -> Tensor:
        low, high = self._arms(u)
        return high * (u - y).relu() - low * (y - u).relu()

    def slopes(self, u: Tensor, y: Tensor) -> Tensor:
        return (u - y).sign().clamp(*self._arms(u))

    def pieces(self, y: Tensor) -> Pieces:
        return Pieces(*self._arms(y), y)


class _Absolute(_TwoSlopes):
    """`|ŷ - y|`, whose minimiser is the median of `y`."""


class _Huber(_Regression):
    name = "huber"
    smooth = True

    def __init__(self, delta: float | Tensor) -> None:
        self.delta, self.lipschitz = delta, _value_of(delta)

    def value(self, u: Tensor, y: Tensor) -> Tensor:
        slope = self.slopes(u, y)
        return slope * (u - y - slope / 2)

    def slopes(self, u: Tensor, y: Tensor) -> Tensor:
        delta = _beside(self.delta, u)
        return (u - y).clamp(-delta, delta)

    def second_derivative(self, u: Tensor, y: Tensor) -> Tensor:
        return ((u - y).abs() <= _beside(self.delta, u)).to(u.dtype)

    def pieces(self, y: Tensor) -> Pieces:
        delta = _beside(self.delta, y)
        return Pieces(-delta, delta, y, softness=1.0)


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
absolute: Loss = _Absolute("absolute", 0.5, 2.0)
poisson: Loss = _Poisson()


def huber(delta: float | Tensor = 1.0) -> Loss:
    """`r² / 2` where `|r| ≤ delta`, and `delta (|r| - delta / 2)` beyond, for `r = ŷ - y`.

    >>> huber(1.0)(torch.tensor([0.5, 3.0]), torch.zeros(2))
    tensor([0.1250, 2.5000])
    """
    return _Huber(_setting("delta", delta))


def pinball(quantile: float | Tensor = 0.5) -> Loss:
    """`max(q (y - ŷ), (q - 1) (y - ŷ))`, whose minimiser is the `q`-quantile of `y`.

    >>> pinball(0.9)(torch.tensor([-1.0, 1.0]), torch.zeros(2))
    tensor([0.9000, 0.1000])
    """
    if not 0 < quantile < 1:
        raise ValueError(f"quantile must lie strictly between 0 and 1, not {quantile}")
    return _TwoSlopes("pinball", _setting("quantile", quantile), 1.0)
