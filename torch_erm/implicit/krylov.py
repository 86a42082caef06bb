"""Linear algebra with a symmetric matrix that is known only by its products."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_erm.implicit.errors import INDEFINITE, SINGULAR, DerivativeError
from torch_erm.solvers.conjugate_gradients import Recurrence
from torch_erm.stacked import dot

Operator = Callable[[Tensor], Tensor]
"""Multiplies each of a stack of vectors."""

MOST_STEPS = 20_000
_FLAT = 1e-14


def conjugate_gradients(matrix: Operator, right: Tensor, tol: float) -> Tensor:
    """Solve for each row of `right`, to relative residual `tol`, or raise."""
    norms = right.norm(dim=1, keepdim=True)
    run = Recurrence(right / torch.where(norms > 0, norms, 1.0))
    steepest, steps = 0.0, min(100 + 20 * right.shape[1], MOST_STEPS)
    for _ in range(steps):
        if not (going := run.size > tol**2).any():
            return run.solution * norms
        product = matrix(run.search)
        curvature = dot(run.search, product)
        quotients = (curvature / dot(run.search, run.search))[going]
        steepest = max(steepest, float(quotients.abs().max()))
        if not (least := float(quotients.min())) > _FLAT * steepest:
            raise DerivativeError(INDEFINITE if least < -1e-8 * steepest else SINGULAR)
        run.turn(run.advance(curvature, going), product, going)
    raise DerivativeError(
        f"the linear solve did not converge in {steps:,} steps: its residual is "
        f"{run.size.max().sqrt():.1e}. The Hessian is singular or ill-conditioned; strengthen the "
        "penalty or the damping, or scale the inputs with erm.Standardize."
    )


def inverse_root(matrix: Operator, vectors: Tensor, steps: int) -> Tensor:
    """About `matrix ** -0.5` times each vector, by Lanczos' method."""
    norms = vectors.norm(dim=1, keepdim=True)
    basis, small = [vectors / norms], vectors.new_zeros(len(vectors), steps + 1, steps + 1)
    for step in range(steps):
        product = matrix(basis[-1])
        small[:, step, step] = dot(product, basis[-1])
        for earlier in reversed(basis):
            product = product - dot(product, earlier)[:, None] * earlier
        small[:, step + 1, step] = product.norm(dim=1)
        if step + 1 == steps or (small[:, step + 1, step] < 1e-6 * small[:, step, step]).any():
            break
        basis.append(product / small[:, step + 1, step, None])
    values, axes = torch.linalg.eigh(small[:, : len(basis), : len(basis)])
    shares = (axes * values.rsqrt()[:, None] @ axes[:, 0, :, None])[..., 0]
    return norms * sum(own[:, None] * axis for own, axis in zip(shares.T, basis, strict=True))


def largest_eigenvalue(matrix: Operator, start: Tensor, steps: int = 8) -> float:
    """From below, by power iteration."""
    for _ in range(steps):
        start = matrix(start / start.norm().clamp(min=1e-300))
    return float(start.norm())
