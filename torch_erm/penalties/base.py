"""What penalties and constraints have in common.

Both act on `w`: the chosen parameters, flattened and joined along the last axis. Solvers pass
`(B, Q)` tensors, and settings are stored as `(B or 1, ...)` tensors to match.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torch_erm.each import Each, count_fits
from torch_erm.penalties.settings import detached, read_number
from torch_erm.stacked import Stacked

On = str | Iterable[str] | None


class Face(NamedTuple):
    """The smooth piece of a penalty or constraint on which one vector `(Q,)` lies."""

    pattern: Tensor
    """Differs between faces."""
    cost: Callable[[Tensor], Tensor] | None = None
    """The penalty on this face."""
    pinned: Tensor | None = None
    """Which coefficients are held at `level`."""
    level: Tensor | float = 0.0
    boundary: Callable[[Tensor], Tensor] | None = None
    """`(m,)` further quantities that are held at zero."""


class Regulariser(Stacked):
    convex = True
    differentiable = True
    """Whether autograd can follow `nearest` and `cost`."""
    separable = False
    """Whether each coefficient is treated alone, so that each may have its own step."""

    def __init__(self, on: On, **settings: Any) -> None:
        self.on = None if on is None else (on,) if isinstance(on, str) else tuple(on)
        self.settings = tuple(settings.items())
        count_fits(settings)
        if self.on == ():
            raise ValueError("on= names no parameter")
        self._read(*settings.values())

    def _read(self, *settings: Any) -> None:
        """Check the settings, and store them as tensors that keep their graph."""

    def _number(self, name: str, value: Any) -> Tensor:
        return read_number(f"the {name} of {type(self).__name__}", value)

    def current(self) -> Self:
        """A copy with the values that the tensors among its settings hold now."""
        new = self.replace()
        new._read(*(value for _, value in self.settings))
        return new

    def frozen(self) -> Self:
        """A copy with no graph, which later changes to those tensors do not reach."""
        settings = tuple((name, detached(value)) for name, value in self.settings)
        if all(new is old for (_, new), (_, old) in zip(settings, self.settings, strict=True)):
            return self
        return self.replace(settings=settings).current()

    def of_fit(self, fit: int) -> Self:
        """The regulariser with one fit's value in place of each `Each`."""
        if not any(isinstance(value, Each) for _, value in self.settings):
            return self
        own = tuple((n, v.values[fit] if isinstance(v, Each) else v) for n, v in self.settings)
        return self.select(torch.tensor([fit])).replace(settings=own)

    def bound_to(self, size: int, columns: int | None) -> Self:
        """This regulariser, checked against `size` coefficients in rows of `columns`."""
        return self

    def nearest(self, w: Tensor, step: Tensor) -> Tensor:
        """The proximal map of `(B, Q)` coefficients."""
        raise NotImplementedError

    def jacobian(self, w: Tensor, step: Tensor) -> Tensor:
        """The derivative of `nearest`: its `(B, Q)` diagonal if separable, else `(B, Q, Q)`."""
        raise NotImplementedError

    def cost(self, w: Tensor) -> Tensor:
        """`(B,)`: what `(B, Q)` coefficients add to the objective."""
        return w.new_zeros(len(w))

    def face(self, w: Tensor, step: Tensor, slack: Tensor) -> Face | None:
        """The face of `nearest(w, step)` for one `(1, Q)` vector, if it is known in closed form.

        A coefficient within its `slack` of a kink or a bound counts as lying on it.
        """
        return None

    def __repr__(self) -> str:
        parts = [_shown(value) for _, value in self.settings]
        parts += [f"on={list(self.on)}"] if self.on else []
        return f"{type(self).__name__}({', '.join(parts)})"


def _shown(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.item():g}" if value.numel() == 1 else f"{value.numel():,} values"
    return f"{value:g}" if isinstance(value, float) else repr(value)


def _as_rows(w: Tensor) -> Tensor:
    w = torch.as_tensor(w)
    return (w if w.is_floating_point() else w.double()).reshape(-1, w.shape[-1])


def _shaped_like(rows: Tensor, w: Tensor) -> Tensor:
    """Settings wrapped in `Each` turn one vector into one per fit."""
    shape = torch.as_tensor(w).shape
    return rows.view(shape) if rows.numel() == shape.numel() else rows


class Penalty(Regulariser):
    """What the objective adds to the risk. A subclass defines `cost`, `nearest` and `jacobian`."""

    quadratic = False
    """Whether this is `strength / 2 · ‖w‖²`, which the smooth solvers take."""
    strength: Tensor
    """`(B, 1)`: the largest, if the coefficients have strengths of their own."""
    shares: Tensor | None = None
    """`(B, features)`: each feature's share of a quadratic penalty's strength, if they differ."""

    def value(self, w: Tensor) -> Tensor:
        """The penalty of each vector along the last axis."""
        rows = _as_rows(w)
        costs = self.bound_to(rows.shape[1], None).cost(rows)
        return costs.view(torch.as_tensor(w).shape[:-1]) if len(costs) == len(rows) else costs

    def prox(self, w: Tensor, step: float = 1.0) -> Tensor:
        """The minimiser of `‖v - w‖² / 2 + step · value(v)`, along the last axis."""
        rows = _as_rows(w)
        bound = self.bound_to(rows.shape[1], None)
        return _shaped_like(bound.nearest(rows, rows.new_full((1, 1), step)), w)

    @property
    def vanishes(self) -> bool:
        return not self.strength.any()


class Constraint(Regulariser):
    """A set that the weights must lie in. A subclass defines `nearest`, `jacobian` and `vertex`."""

    bounded = True
    """Whether `vertex` is available."""

    def project(self, w: Tensor) -> Tensor:
        """The nearest point of the set, along the last axis."""
        rows = _as_rows(w)
        return _shaped_like(self.bound_to(rows.shape[1], None).nearest(rows, rows[:1, :1]), w)

    def vertex(self, gradient: Tensor) -> Tensor:
        """The point of the set that minimises its product with each `(B, Q)` gradient."""
        raise NotImplementedError
