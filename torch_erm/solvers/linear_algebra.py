"""Batched solves with curvature matrices that may be singular or indefinite."""

import torch
from torch import Tensor

_ATTEMPTS = 40


def diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=1, dim2=2)


def damped_cholesky(matrix: Tensor, damping: Tensor) -> Tensor:
    """Factor `matrix + diag(damping)`, raising each member's damping until it is definite."""
    for _ in range(_ATTEMPTS):
        damped = matrix.clone()
        diagonal(damped).add_(damping)
        factor, info = torch.linalg.cholesky_ex(damped)
        if not info.any():
            break
        failed = (info > 0) & matrix.isfinite().all((1, 2))
        if not failed.any():
            break
        damping = torch.where(failed[:, None], damping * 10, damping)
    return factor


def solve(factor: Tensor, vector: Tensor) -> Tensor:
    return torch.cholesky_solve(vector[..., None], factor)[..., 0]


def rounding_damping(matrix: Tensor) -> Tensor:
    """The least damping that outweighs rounding in each diagonal entry."""
    limits = torch.finfo(matrix.dtype)
    return (16 * limits.eps * diagonal(matrix).abs()).clamp(min=limits.tiny**0.5)
