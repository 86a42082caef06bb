"""A least-squares problem on n rows as an equal one on about as many rows as features."""

import torch
from torch import Tensor

from torch_erm.problem.design import Design
from torch_erm.problem.orthogonal import triangular_factor

_SMALLEST_PIVOT = 1e-3


def moment_factor(design: Design, weights: Tensor, extra: Tensor | None = None) -> Tensor:
    """R of the weighted design: from its Gram matrix, unless that would lose digits."""
    moments = design.gram(weights, torch.float64, extra)
    factor, info = torch.linalg.cholesky_ex(moments, upper=True)
    pivots = factor.diagonal(dim1=1, dim2=2) / moments.diagonal(dim1=1, dim2=2).sqrt()
    if info.any() or not (pivots > _SMALLEST_PIVOT).all():
        return triangular_factor(design, weights, extra)
    return factor


def compress(design: Design, targets: Tensor, weights: Tensor) -> tuple[Design, Tensor, Tensor]:
    """The design, targets and weights of rows that give every point the same squared risk."""
    if max(len(targets), len(weights)) > len(design.x):
        return design, targets, weights  # Each fit would need its own copy of shared rows.
    factor = moment_factor(design, weights, targets.mT)
    rows = factor.shape[1]
    factor = factor * rows**0.5
    return (
        Design(factor[..., : design.width].contiguous()),
        factor[..., design.width :].mT.contiguous(),
        weights.new_full((1, rows), 1 / rows),
    )
