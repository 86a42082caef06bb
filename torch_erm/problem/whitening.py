"""Coordinates in which a linear problem's typical curvature is the identity.

For design A, row weights W and penalty `λ/2 ‖T θ‖²`, the basis M has `Mᵀ (c AᵀWA + λ TᵀT) M = I`.
Every convex solver works in these coordinates, so none has to cope with scale or collinearity.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_erm.problem.design import Design, row_blocks, sample_mean
from torch_erm.problem.orthogonal import RowSpace
from torch_erm.stacked import Stacked, pick

# Rounding in the Gram matrix, times its condition number, may be at most this.
_GRAM_ERROR = {torch.float32: 2e-3, torch.float64: 1e-5}
_WORTH_FLOAT32 = 1e8
_MOST_UNLIKE = 1e3


@dataclass
class Norm(Stacked):
    """The norm that the penalty squares, and that picks one solution among many."""

    strength: Tensor
    """`(B,)`, zero without a penalty."""
    matrix: Tensor | None
    """`(B, width, width)`: the triangular map from weights to coefficients, if there is one."""
    exempt: int
    """How many leading coefficients are left out: 1 for a free intercept, or 0."""

    def of(self, basis: Tensor) -> Tensor:
        """The coefficients of each column of `basis`."""
        return (basis if self.matrix is None else self.matrix @ basis)[:, self.exempt :]


@dataclass
class Whitening(Stacked):
    basis: Tensor
    """`(B, width, r)`. A problem of lower rank has zero columns at the end."""
    triangular: bool
    rank: Tensor
    condition: float
    """About how much a product with the design and then the basis magnifies rounding."""
    error: float
    """A bound on how far the whitened curvature is from the identity."""
    guess: Tensor | None
    """`(B, k, r)`: the least-squares solution, where it came with the Gram matrix."""


def whiten(
    design: Design,
    weights: Tensor,
    curvature: float,
    norm: Norm,
    eps: float,
    targets: Tensor | None,
) -> Whitening:
    """Use the cheapest factorisation that the conditioning allows.

    `eps` is the precision of the module's weights: directions that it cannot resolve count as
    singular. `targets`, `(B, k, n)`, asks for the least-squares solution as well.
    """
    members = max(len(design.x), len(weights), len(norm.strength))
    everyone = torch.arange(members, device=weights.device)
    basis, failed, condition = None, everyone, 1.0
    if design.rows >= design.width or (targets is None and _ridge_fills_rank(design, norm)):
        if targets is None and _may_pool(design, weights, curvature, norm):
            pooled = whiten(design, weights.mean(0, keepdim=True), curvature, norm, eps, None)
            if pooled.triangular:
                return pooled
        for dtype in _gram_dtypes(design, weights, curvature, norm, eps):
            basis, guess, good, condition = _gram_basis(
                design, weights, curvature, norm, eps, targets, dtype
            )
            failed = everyone[~good]
            if not len(failed):
                error = 10 * condition**2 * torch.finfo(dtype).eps
                rank = torch.full_like(everyone, design.width)
                return Whitening(basis, True, rank, condition, error, guess)
    if basis is None:
        basis = weights.new_zeros(members, design.width, min(design.rows, design.width))
    size = basis.shape[2]
    rank, worst = torch.full_like(everyone, size), condition
    space, shared = None, len(design.x) == len(weights) == 1
    for member in failed.split(1):
        own = norm.select(member)
        if space is None or not shared:
            scaled = pick(weights, member) * curvature
            space = RowSpace.of(design.select(member), scaled, own.matrix, own.exempt, eps)
        own_basis, own_condition = space.whitened(float(own.strength))
        basis[member] = torch.nn.functional.pad(own_basis, (0, size - own_basis.shape[1]))
        rank[member], worst = own_basis.shape[1], max(worst, own_condition)
    return Whitening(basis[..., : max(int(rank.max()), 1)], False, rank, worst, 1.0, None)


def _ridge_fills_rank(design: Design, norm: Norm) -> bool:
    """Whether a slightly wide design can be factorised in one batch, as a tall one is."""
    return norm.matrix is None and design.width <= 1.5 * design.rows and bool(norm.strength.all())


def _may_pool(design: Design, weights: Tensor, curvature: float, norm: Norm) -> bool:
    """Whether one Gram matrix will do for many weightings of the same rows.

    A ridge leaves no rank to find, so the basis need only suit each of them roughly.
    """
    if len(design.x) > 1 or len(weights) == 1 or norm.matrix is not None:
        return False
    if not norm.strength.all():
        return False
    slices = list(row_blocks(design.rows, design.block_rows()))
    squares = weights.new_zeros(len(weights), design.width)
    for rows, block in zip(slices, design.blocks(slices, torch.float64), strict=True):
        squares.addmm_(weights[:, rows], block[0].square(), alpha=curvature)
    return bool((squares.mean(0) < _MOST_UNLIKE * (squares + norm.strength[:, None])).all())


def _gram_dtypes(
    design: Design, weights: Tensor, curvature: float, norm: Norm, eps: float
) -> list[torch.dtype]:
    """Float32 first where it pays, unless a sample of the rows shows that it would fail.

    It is left to CPUs, because a GPU may have been told to multiply in fewer bits.
    """
    if not weights.is_cpu or design.rows * design.width**2 < _WORTH_FLOAT32:
        return [torch.float64]
    stride = design.rows // (8 * design.width)
    if stride < 8:
        return [torch.float32, torch.float64]
    sample = design.replace(x=design.x[:, ::stride])
    some = weights[:, ::stride] * stride
    good = _gram_basis(sample, some, curvature, norm, eps, None, torch.float32)[2]
    return [torch.float32, torch.float64] if good.all() else [torch.float64]


def _gram_basis(
    design: Design,
    weights: Tensor,
    curvature: float,
    norm: Norm,
    eps: float,
    targets: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor | None, Tensor, float]:
    width, extra, level = design.width, None, None
    if targets is not None and len(targets) <= len(design.x):
        extra = targets.mT
        if design.intercept and norm.exempt:
            level = sample_mean(
                extra, weights if len(design.x) > 1 else weights.mean(0, keepdim=True)
            )
            extra = extra - level
    moments = curvature * design.gram(weights, dtype, extra)
    gram = moments[:, :width, :width]
    squares = gram.diagonal(dim1=1, dim2=2)
    identity = torch.eye(width, dtype=gram.dtype, device=gram.device)[None]
    root = norm.of(identity)
    penalty = root.mT @ root if norm.matrix is not None else torch.diag_embed(root.sum(1))
    total = gram + norm.strength[:, None, None] * penalty
    factor, info = torch.linalg.cholesky_ex(total, upper=True)
    basis = torch.linalg.solve_triangular(factor, identity, upper=True)

    # The inverse's diagonal says how much an error in each column is magnified.
    gain, diagonal = basis.square().sum(2), total.diagonal(dim1=1, dim2=2)
    if design.shift is not None:
        squares = (
            squares + curvature * torch.nn.functional.pad(design.shift[:, 0], (1, 0)).double() ** 2
        )
    limits, magnified = torch.finfo(dtype), (gain * diagonal).sum(1)
    good = (
        (info == 0)
        & (magnified * limits.eps < _GRAM_ERROR[dtype])
        & ((gain * squares).sum(1) * eps**2 < 1)
        & (diagonal.amin(1) > limits.tiny / limits.eps)
    )
    condition = float(torch.where(good, magnified, 1.0).max()) ** 0.5
    if extra is None:
        return basis, None, good, condition
    guess = moments[:, width:, :width] @ basis
    if level is not None:
        # The basis is triangular, so its first coordinate moves the intercept alone.
        guess[..., 0] += level[:, 0] / basis[:, :1, 0]
    return basis, guess.nan_to_num(0.0, 0.0, 0.0), good, condition
