"""Whitening by orthogonal factorisations, for ill-conditioned, singular and wide designs.

`torch.linalg.lstsq` is avoided: on CUDA it assumes full rank, and on CPU its rank cut-off
ignores the scale of each column. Only QR, LU and SVD are used, which behave alike on both.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_erm.problem.design import Design, row_blocks

_EPS = torch.finfo(torch.float64).eps


class RowSpace(NamedTuple):
    """What one design's basis needs, whatever the strength of the penalty."""

    intercept_row: Tensor | None
    basis: Tensor
    transform: Tensor | None
    condition: float
    orthogonal: bool = False
    """Whether the columns of `basis` are orthogonal to each other as well."""

    @classmethod
    def of(
        cls, design: Design, weights: Tensor, matrix: Tensor | None, exempt: int, eps: float
    ) -> "RowSpace":
        """Span the solutions of least norm, which is where every ridge optimum lies too."""
        is_wide = matrix is None and design.rows < design.width
        if is_wide and (space := cls._from_kernel(design, weights[0], exempt, eps)):
            return space
        factor = triangular_factor(design, weights)[0]
        magnitude = _norms(factor.T)
        if design.shift is not None:
            # A column is only known to the rounding of its values before they were centred.
            magnitude[1:] = magnitude[1:].hypot(factor[0, 0] * design.shift[0, 0])
        magnitude = torch.where(magnitude > 0, magnitude, 1.0)[exempt:]
        transform = None if matrix is None else matrix[0, exempt:, exempt:]
        # The intercept comes first, so the rest of the factor describes exactly centred columns.
        basis, condition = _row_space_basis(factor[exempt:, exempt:], magnitude, transform, eps)
        return cls(factor[0] if exempt else None, basis, transform, condition)

    @classmethod
    def _from_kernel(
        cls, design: Design, weights: Tensor, exempt: int, eps: float
    ) -> "RowSpace | None":
        """From the rows' inner products, if the rows are clearly independent."""
        rows = design.block(slice(None), torch.float64)[0, weights > 0]
        weights = weights[weights > 0]
        means = weights @ rows / weights.sum()
        centred = (rows[:, exempt:] - exempt * means[exempt:]) * weights.sqrt()[:, None]
        kernel = centred @ centred.T
        if len(kernel) <= exempt or not kernel.isfinite().all():
            return None
        # Centring takes away exactly one direction.
        values, vectors = (part[..., exempt:] for part in torch.linalg.eigh(kernel))
        offsets = (
            0 if design.shift is None else weights.sum() * design.shift.double().square().sum()
        )
        if not values[0] > max(1e-8 * values[-1], eps**2 * (values[-1] + offsets)):
            return None
        row = means * weights.sum().sqrt() if exempt else None
        condition = float(values[-1] / values[0]) ** 0.5
        return cls(row, centred.T @ (vectors / values), None, condition, orthogonal=True)

    def whitened(self, strength: float) -> tuple[Tensor, float]:
        """The `(width, rank)` basis for this penalty, and its condition number."""
        row, basis, transform, condition, orthogonal = self
        if orthogonal:
            basis = basis / (1 + strength * basis.square().sum(0)).sqrt()
        elif strength and basis.shape[1]:
            coefficients = basis if transform is None else transform @ basis
            identity = torch.eye(basis.shape[1], dtype=basis.dtype, device=basis.device)
            stacked = torch.cat([math.sqrt(strength) * coefficients, identity])
            order = _norms(stacked.T).argsort(descending=True)
            basis = _divide(basis[:, order], _graded_factor(stacked[:, order]))
            condition = condition if transform is None else math.inf
        if row is not None:
            first = torch.cat([row.new_ones(1), -row[1:] @ basis]) / row[0]
            basis = torch.cat([first[None], torch.nn.functional.pad(basis, (1, 0))])
        return basis, condition


def triangular_factor(design: Design, weights: Tensor, extra: Tensor | None = None) -> Tensor:
    """R of each weighted design, folded in one block of rows at a time."""
    slices = list(row_blocks(design.rows, design.block_rows(len(design.x))))
    earlier: list[Tensor] = []
    for rows, block in zip(slices, design.blocks(slices, torch.float64, extra), strict=True):
        stacked = torch.cat([*earlier, block * weights[:, rows, None].sqrt()], 1)
        earlier = [torch.linalg.qr(stacked, mode="r").R]
    return earlier[0]


def _row_space_basis(
    factor: Tensor, magnitude: Tensor, transform: Tensor | None, eps: float
) -> tuple[Tensor, float]:
    """Columns that `factor` maps to orthonormal ones, and that span the least-norm solutions."""
    width = factor.shape[1]
    if not factor.numel():
        return factor.new_zeros(width, 0), 1.0
    _, values, directions = torch.linalg.svd(factor / magnitude, full_matrices=False)
    # The cut-off is the rounding in the columns and in the factorisations. It does not grow with n.
    arithmetic = 16 * _EPS * max(float(values[0]), 1.0)
    rank = int((values > max(eps, arithmetic)).sum())
    if rank == 0:
        return factor.new_zeros(width, 0), 1.0
    condition = 1 / float(values[rank - 1])
    if rank == width:
        span = torch.eye(width, dtype=factor.dtype, device=factor.device)
        return _divide(span, factor[:width]), condition
    dropped = float(values[rank]) if rank < len(values) else 0.0
    error = 4 * max(arithmetic, dropped) * condition
    span = _least_norm_span(directions[:rank].T, magnitude, transform, error)
    return _divide(span, torch.linalg.qr(factor @ span, mode="r").R), condition


def _least_norm_span(
    directions: Tensor, magnitude: Tensor, transform: Tensor | None, error: float
) -> Tensor:
    """Weights that reach every fit with the least norm, in the user's own units.

    `directions` span the row space for columns scaled to unit `magnitude`, up to `error`.
    Changing units would magnify that error by the ratio of the scales, so the directions are
    first put in echelon form, where a column that takes no part in a dependency shows as zero.
    """
    width, rank = directions.shape
    size = magnitude
    if transform is not None:
        identity = torch.eye(width, dtype=size.dtype, device=size.device)
        inverse = torch.linalg.solve_triangular(transform, identity, upper=True)
        size = magnitude * _norms(inverse)
    # Large columns make the best pivots, but the preference must not outweigh rounding.
    logs = (size / size.max()).log()
    preference = (logs * min(1.0, math.log(1e4) / max(-float(logs.min()), 1.0))).exp()
    pivots = _pivot_rows(directions * preference[:, None])
    echelon = torch.linalg.solve(directions[pivots], directions, left=False)
    echelon[echelon.abs() < min(error, 1e-4)] = 0
    echelon[pivots] = torch.eye(rank, dtype=size.dtype, device=size.device)
    constraints = magnitude[:, None] * echelon
    if transform is not None:
        constraints = inverse.T @ constraints
    rest = torch.ones(width, dtype=torch.bool, device=size.device).index_fill(0, pivots, False)
    order = size[pivots].argsort(descending=True)
    rows = torch.cat([pivots[order], rest.nonzero()[:, 0]])
    span = torch.empty_like(constraints)
    span[rows] = torch.linalg.qr(constraints[rows][:, order]).Q
    return span if transform is None else inverse @ span


def _pivot_rows(matrix: Tensor) -> Tensor:
    """The rows that partial pivoting picks in a tall matrix."""
    order = list(range(len(matrix)))
    for row, swap in enumerate(torch.linalg.lu_factor(matrix).pivots.tolist()):
        order[row], order[swap - 1] = order[swap - 1], order[row]
    return torch.tensor(order[: matrix.shape[1]], device=matrix.device)


def _graded_factor(matrix: Tensor) -> Tensor:
    """Householder QR keeps the digits of small rows if the large ones come first."""
    return torch.linalg.qr(matrix[matrix.abs().amax(1).argsort(descending=True)], mode="r").R


def _divide(matrix: Tensor, triangular: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(triangular, matrix, upper=True, left=False)


def _norms(rows: Tensor) -> Tensor:
    """Euclidean norms that neither overflow nor underflow."""
    largest = rows.abs().amax(1, keepdim=True).clamp(min=torch.finfo(rows.dtype).tiny)
    return (rows / largest).norm(dim=1) * largest[:, 0]
