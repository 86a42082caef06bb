"""Solving with the Hessian of a Lagrangian, bordered by the Jacobian of its constraints."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_erm.implicit.autograd import ENTRIES, noise
from torch_erm.implicit.errors import INDEFINITE, SINGULAR, DerivativeError
from torch_erm.implicit.krylov import Operator, conjugate_gradients

_ROUNDING = 4e-15


class Frame:
    """Coordinates for the parameters that are not pinned, in which curvature is about 1."""

    size: int
    rough = False
    """Whether `matrix` has only float32 accuracy."""

    def expand(self, moves: Tensor) -> Tensor:
        """`(m, size)` to `(m, P)`."""
        raise NotImplementedError

    def reduce(self, slopes: Tensor) -> Tensor:
        """The transpose of `expand`."""
        raise NotImplementedError

    def matrix(self, hessian: Operator) -> Tensor | None:
        """The Hessian in these coordinates, if it is cheap enough to form."""
        raise NotImplementedError


@dataclass
class Whitened(Frame):
    """The forward solve's coordinates, with the Hessian that its problem computed in them."""

    basis: Tensor
    curvature: Tensor
    rough: bool

    def __post_init__(self) -> None:
        self.size = len(self.basis)

    def expand(self, moves: Tensor) -> Tensor:
        return moves @ self.basis

    def reduce(self, slopes: Tensor) -> Tensor:
        return slopes @ self.basis.T

    def matrix(self, hessian: Operator) -> Tensor:
        return self.curvature


class Scaled(Frame):
    """Each free parameter in its own unit. Up to `most_dense` of them get a matrix."""

    def __init__(self, units: Tensor, pinned: Tensor, most_dense: int) -> None:
        free = torch.ones_like(units, dtype=torch.bool).index_fill(0, pinned, False)
        self.free, self.width = free.nonzero()[:, 0], len(units)
        self.units, self.size, self.most_dense = units[self.free], len(self.free), most_dense

    def expand(self, moves: Tensor) -> Tensor:
        return moves.new_zeros(len(moves), self.width).index_copy_(1, self.free, moves * self.units)

    def reduce(self, slopes: Tensor) -> Tensor:
        return slopes[:, self.free] * self.units

    def matrix(self, hessian: Operator) -> Tensor | None:
        if self.size > self.most_dense:
            return None
        axes = torch.eye(self.size, dtype=self.units.dtype, device=self.units.device)
        blocks = axes.split(max(ENTRIES // self.width, 1))
        return torch.cat([self.reduce(hessian(self.expand(some))) for some in blocks])


class System:
    """`[[H, Cᵀ], [C, 0]]`, where C holds the `pinned` parameters, then the rows of `jacobian`.

    Making one raises unless H is positive definite where C is zero. A matrix-free one knows that
    only of the directions that its solves have met, until `probe` is called.
    """

    def __init__(
        self, frame: Frame, hessian: Operator, pinned: Tensor, jacobian: Tensor, tol: float
    ) -> None:
        self.frame, self.hessian, self.pinned, self.jacobian = frame, hessian, pinned, jacobian
        self.tol, matrix = tol, frame.matrix(hessian)
        self.normals, tangents = jacobian.new_zeros(0, frame.size), None
        self.pseudoinverse = torch.zeros_like(jacobian)
        if len(jacobian) and frame.size:
            rows = frame.reduce(jacobian)
            lengths = rows.norm(dim=1, keepdim=True)
            lengths = torch.where(lengths > 0, lengths, torch.inf)
            whole = matrix is not None and len(rows) < frame.size
            left, values, right = torch.linalg.svd(rows / lengths, full_matrices=whole)
            rank = int((values > 1e-11).sum())
            self.normals, tangents = right[:rank], right[rank:]
            self.pseudoinverse = frame.expand(
                left[:, :rank] / values[:rank] @ self.normals / lengths
            )
        self.half: Tensor | None = None
        """With a matrix: its inverse on the free directions is `halfᵀ half`, in the frame."""
        if matrix is not None and tangents is None:
            self.half = _inverse_half(matrix)
        elif matrix is not None and tangents is not None:
            self.half = _inverse_half(tangents @ matrix @ tangents.T) @ tangents

    def probe(self) -> None:
        """A random right side meets every direction, so its solve fails if any does not curve."""
        if self.half is None:
            right = self.along(noise(self.normals, 1, self.frame.size))
            conjugate_gradients(self.product, right, max(self.tol, 1e-6))

    def along(self, moves: Tensor) -> Tensor:
        return moves - moves @ self.normals.T @ self.normals if len(self.normals) else moves

    def product(self, moves: Tensor) -> Tensor:
        """H in the frame, on the directions that keep the constraints, and 1 on the others."""
        along = self.along(moves)
        return self.along(self.frame.reduce(self.hessian(self.frame.expand(along)))) + (
            moves - along
        )

    def inverse(self, slopes: Tensor, refined: bool = True) -> Tensor:
        """`(m, P)`: the response to each force, within the constraints."""
        right = self.frame.reduce(slopes)
        if self.half is not None:
            moves = self.frame.expand(right @ self.half.T @ self.half)
            if self.frame.rough and refined:
                # One round of refinement squares the error.
                moves = moves + self.inverse(slopes - self.hessian(moves), refined=False)
            return moves
        return self.frame.expand(conjugate_gradients(self.product, self.along(right), self.tol))

    @property
    def redundant(self) -> bool:
        """Whether some constraints follow from the others, as for tied rows on a kink."""
        return len(self.normals) < len(self.jacobian)

    def forceless(self, multipliers: Tensor) -> Tensor:
        """The nearest multipliers that together exert no force."""
        own = multipliers[len(self.pinned) :]
        own = own - self.pseudoinverse @ (own @ self.jacobian)
        return torch.cat([-(own @ self.jacobian)[self.pinned], own])

    def solve(self, right: Tensor, refined: bool = True) -> Tensor:
        """The move, followed by the multipliers."""
        count = len(self.pinned)
        slope, pins, equations = right.split([self.jacobian.shape[1], count, len(self.jacobian)])
        if len(slope) == len(right):
            return self.inverse(slope[None], refined)[0]
        move = torch.zeros_like(slope).index_copy(0, self.pinned, pins)
        move = move + (equations - self.jacobian @ move) @ self.pseudoinverse
        move = move + self.inverse(slope - self.hessian(move[None]), refined)[0]
        rest = slope - self.hessian(move[None])[0]
        multipliers = self.pseudoinverse @ rest
        return torch.cat([move, (rest - multipliers @ self.jacobian)[self.pinned], multipliers])


def _inverse_half(matrix: Tensor) -> Tensor:
    if not len(matrix):
        return matrix
    if not matrix.isfinite().all():
        raise DerivativeError(
            "the Hessian at the fit is not finite; use a loss and a model that are smooth there"
        )
    factor, info = torch.linalg.cholesky_ex(matrix)
    largest = max(float(matrix.diagonal().abs().max()), 1.0)
    if not info:
        identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
        half = torch.linalg.solve_triangular(factor, identity, upper=False)
        # The trace of the inverse bounds the error of a solve, which must keep a few digits.
        if float(half.square().sum()) * largest * _ROUNDING < 1e-2:
            return half
    lowest = float(torch.linalg.eigvalsh(matrix)[0])
    raise DerivativeError(INDEFINITE if lowest < -1e-4 * largest else SINGULAR)
