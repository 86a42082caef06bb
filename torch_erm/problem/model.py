"""What the problem needs from a hypothesis class: outputs and their derivatives."""

import itertools
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torch_erm.problem.layout import Layout, Params
from torch_erm.stacked import Stacked

Rows = Tensor | slice | None
"""`(B or 1, m)` indices, a stretch, or all rows."""
ALL_ROWS = slice(None)


class Local(NamedTuple):
    """The outputs on a block of rows, and their derivatives in the solver's coordinates."""

    outputs: Tensor
    """`(B, k, rows)`."""
    pull_back: Callable[[Tensor], Tensor]
    """Slopes `(B, k, rows)` to the gradient `Jᵀ s`."""
    gauss_newton: Callable[[Tensor], Tensor] | None = None
    """Curvatures `(B, k, k, rows)` to `Jᵀ H J`."""

    @classmethod
    def from_jacobian(cls, outputs: Tensor, jacobian: Tensor) -> "Local":
        """For an explicit `(B, P, k, rows)` Jacobian."""
        flat = jacobian.flatten(2)

        def pull_back(slopes: Tensor) -> Tensor:
            return (slopes.flatten(1)[:, None] @ flat.mT)[:, 0]

        def gauss_newton(curvatures: Tensor) -> Tensor:
            if curvatures.shape[1] == 1:
                return (flat * curvatures[:, 0]) @ flat.mT
            return torch.einsum("bpjn,bjkn->bpkn", jacobian, curvatures).flatten(2) @ flat.mT

        return cls(outputs, pull_back, gauss_newton)


class Model(Stacked):
    """A hypothesis class on given rows, in coordinates that suit a solver.

    A *point* is `(B, size)`. The coordinates change how fast a solver gets there, and never
    the objective.
    """

    layout: Layout
    size: int
    dtype: torch.dtype
    vectorised = True
    """Whether `linearise` takes several points at once."""
    training = False
    has_curvature: bool
    """Whether `linearise` can give Gauss-Newton curvature."""
    normalised: bool
    """Whether all coordinates have about the same effect on the outputs."""

    @property
    def multiplications(self) -> int:
        """Roughly what a forward pass needs for one row."""
        return self.size

    def encode(self, params: Params) -> Tensor:
        raise NotImplementedError

    def decode(self, point: Tensor) -> Params:
        raise NotImplementedError

    def encode_draw(self, params: Params) -> Tensor:
        """The start that freshly drawn parameters stand for."""
        return self.encode(params)

    def positions(self, indices: Tensor) -> Params:
        """Where in a point each parameter lies, given `(1, size)` indices."""
        return self.layout.unflatten(indices)

    def factors(self) -> Params | None:
        """What `decode` multiplies each parameter by, for those that it does not shift."""
        return None

    def rows_per_block(self, members: int, curvature: bool) -> int:
        raise NotImplementedError

    def linearise(self, point: Tensor, rows: slice, curvature: bool) -> Local:
        raise NotImplementedError

    def on_rows(self, rows: Rows) -> Self:
        raise NotImplementedError

    def on_inputs(self, x: Tensor) -> Self:
        """The same coordinates on other rows: `(1, n, ...)` inputs, or a chain's features."""
        raise NotImplementedError

    def split(self, sizes: list[int]) -> list[Self]:
        """The model on successive stretches of its rows."""
        ends = list(itertools.accumulate(sizes))
        return [self.on_rows(slice(end - size, end)) for size, end in zip(sizes, ends, strict=True)]

    def for_minibatches(self) -> Self:
        return self

    def for_training(self, rows: Rows) -> Self:
        """The model on some rows, in training mode."""
        return self.on_rows(rows)


def stretch(data: Tensor, rows: slice) -> Tensor:
    """`data[..., rows]`. On a minibatch, indexing would cost as much as the arithmetic."""
    return data if rows == ALL_ROWS else data[..., rows]


def take_rows(data: Tensor, rows: Rows, axis: int) -> Tensor:
    """Index an axis of `(B or 1, ...)` data."""
    if rows is None:
        return data
    if isinstance(rows, slice):
        return data.narrow(axis, rows.start, rows.stop - rows.start)
    if len(rows) == 1:
        return data.index_select(axis, rows[0])
    owner = torch.arange(len(data), device=data.device)[:, None]
    return data.movedim(axis, 1)[owner, rows].movedim(1, axis)
