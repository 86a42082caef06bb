"""Convex sets with exact projections. `on` works as it does for penalties."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from torch_erm.each import Each
from torch_erm.penalties.base import Constraint, Face, On
from torch_erm.penalties.settings import per_coefficient, read_values


def _outer(vectors: Tensor) -> Tensor:
    return vectors[..., None] * vectors[:, None]


class L2Ball(Constraint):
    """`‖w‖₂ ≤ radius`.

    >>> L2Ball(1.0).project(torch.tensor([3.0, 4.0]))
    tensor([0.6000, 0.8000])
    """

    def __init__(self, radius: float | Tensor | Each, *, on: On = None) -> None:
        super().__init__(on, radius=radius)

    def _read(self, *settings: Any) -> None:
        self.radius = self._number("radius", *settings)

    def _norm(self, w: Tensor) -> Tensor:
        return w.norm(dim=1, keepdim=True).clamp(min=torch.finfo(w.dtype).tiny)

    def nearest(self, w: Tensor, step: Tensor) -> Tensor:
        return w * (self.radius.to(w) / self._norm(w)).clamp(max=1)

    def jacobian(self, w: Tensor, step: Tensor) -> Tensor:
        norm = self._norm(w)
        ratio = (self.radius.to(w) / norm).clamp(max=1)
        normal = w / norm * (ratio < 1)
        return ratio[..., None] * (torch.diag_embed(torch.ones_like(w)) - _outer(normal))

    def vertex(self, gradient: Tensor) -> Tensor:
        return -self.radius.to(gradient) * (gradient / self._norm(gradient))

    def face(self, w: Tensor, step: Tensor, slack: Tensor) -> Face:
        radius = self.radius[0].to(w)
        active = w.norm() + slack.amin() >= radius
        return Face(active, boundary=(lambda v: v.norm() - radius) if active else None)


def _water_level(w: Tensor, total: Tensor) -> Tensor:
    """The `t` for which `max(w - t, 0)` sums to `total`."""
    sums = w.sort(1, descending=True).values.cumsum(1)
    counts = torch.arange(1, w.shape[1] + 1, dtype=w.dtype, device=w.device)
    return ((sums - total) / counts).amax(1, keepdim=True)


def _onto_simplex(w: Tensor, total: Tensor) -> Tensor:
    # Measured from the largest entry, huge inputs do not swamp the total.
    w = w - w.amax(1, keepdim=True)
    return (w - _water_level(w, total)).clamp(min=0)


def _face_projector(signs: Tensor) -> Tensor:
    support = signs.abs()
    return torch.diag_embed(support) - _outer(signs) / support.sum(1).clamp(min=1)[:, None, None]


class Simplex(Constraint):
    """`w ≥ 0` and `Σ w = total`.

    >>> Simplex().project(torch.tensor([1.0, 0.5, -1.0]))
    tensor([0.7500, 0.2500, 0.0000])
    """

    def __init__(self, total: float | Tensor | Each = 1.0, *, on: On = None) -> None:
        super().__init__(on, total=total)

    def _read(self, *settings: Any) -> None:
        self.total = self._number("total", *settings)

    def nearest(self, w: Tensor, step: Tensor) -> Tensor:
        return _onto_simplex(w, self.total.to(w))

    def jacobian(self, w: Tensor, step: Tensor) -> Tensor:
        return _face_projector(self.nearest(w, step).sign())

    def vertex(self, gradient: Tensor) -> Tensor:
        corner = torch.zeros_like(gradient).scatter(1, gradient.argmin(1, keepdim=True), 1.0)
        return self.total.to(gradient) * corner

    def face(self, w: Tensor, step: Tensor, slack: Tensor) -> Face:
        pinned, total = (self.nearest(w, step) <= slack)[0], self.total[0].to(w)
        return Face(pinned, pinned=pinned, boundary=lambda v: (v * ~pinned).sum() - total)


class L1Ball(Constraint):
    """`‖w‖₁ ≤ radius`: the convex hull of the signed basis vectors, scaled by `radius`."""

    def __init__(self, radius: float | Tensor | Each, *, on: On = None) -> None:
        super().__init__(on, radius=radius)

    def _read(self, *settings: Any) -> None:
        self.radius = self._number("radius", *settings)

    def _inside(self, w: Tensor) -> Tensor:
        return w.abs().sum(1, keepdim=True) <= self.radius.to(w)

    def nearest(self, w: Tensor, step: Tensor) -> Tensor:
        return torch.where(self._inside(w), w, w.sign() * _onto_simplex(w.abs(), self.radius.to(w)))

    def jacobian(self, w: Tensor, step: Tensor) -> Tensor:
        on_face = _face_projector(self.nearest(w, step).sign())
        return torch.where(
            self._inside(w)[..., None], torch.diag_embed(torch.ones_like(w)), on_face
        )

    def vertex(self, gradient: Tensor) -> Tensor:
        axis = torch.zeros_like(gradient).scatter(1, gradient.abs().argmax(1, keepdim=True), 1.0)
        return -self.radius.to(gradient) * gradient.sign() * axis

    def face(self, w: Tensor, step: Tensor, slack: Tensor) -> Face:
        if self._inside(w.abs() + slack.amin()):
            return Face(torch.zeros_like(w[0]))
        pinned, radius = (self.nearest(w, step).abs() <= slack)[0], self.radius[0].to(w)
        signs = w[0].sign() * ~pinned
        return Face(signs, pinned=pinned, boundary=lambda v: signs @ v - radius)


class Box(Constraint):
    """`low ≤ w ≤ high`. Each bound is a number, which may be infinite, or one per coefficient."""

    separable = True

    def __init__(self, low: Any = -math.inf, high: Any = math.inf, *, on: On = None) -> None:
        super().__init__(on, low=low, high=high)

    def _read(self, *settings: Any) -> None:
        self.low, self.high = map(read_values, ("low of Box", "high of Box"), settings)
        if 1 < self.low.shape[1] != self.high.shape[1] > 1:
            raise ValueError("low and high of Box differ in length")
        if not ((self.low <= self.high) & (self.low < math.inf) & (self.high > -math.inf)).all():
            raise ValueError(f"{self} is empty: it needs low ≤ high, with a finite number between")
        self.bounded = bool((self.high - self.low).isfinite().all())

    def bound_to(self, size: int, columns: int | None) -> Self:
        low, high = (
            per_coefficient("Box has bounds", b, size, columns) for b in (self.low, self.high)
        )
        return self.replace(low=low, high=high)

    def nearest(self, w: Tensor, step: Tensor) -> Tensor:
        return torch.minimum(torch.maximum(w, self.low.to(w)), self.high.to(w))

    def jacobian(self, w: Tensor, step: Tensor) -> Tensor:
        return ((self.low.to(w) < w) & (w < self.high.to(w))).to(w.dtype)

    def vertex(self, gradient: Tensor) -> Tensor:
        return torch.where(gradient > 0, self.low.to(gradient), self.high.to(gradient))

    def face(self, w: Tensor, step: Tensor, slack: Tensor) -> Face:
        low, high = self.low[0].to(w), self.high[0].to(w)
        below, above = (w - slack)[0] <= low, (w + slack)[0] >= high
        return Face(above.int() - below.int(), None, below | above, torch.where(below, low, high))
