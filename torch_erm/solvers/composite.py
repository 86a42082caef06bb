"""Bounds on the optimality gap, for problems with a constraint or a non-smooth penalty."""

import torch
from torch import Tensor

from torch_erm.losses import Target
from torch_erm.problem.problem import Evaluation, Problem


def first_order_gap(problem: Problem, at: Evaluation, subgradient: Tensor) -> Tensor:
    """How far a convex objective can fall within a distance as large as the weights themselves."""
    weights = at.point
    if problem.linear is not None and problem.linear.shift is not None:
        # A free intercept may be large without being uncertain.
        weights = weights.view(len(weights), problem.outputs, -1)[..., 1:].flatten(1)
    least = 1.0
    if problem.model.normalised and problem.linear and problem.loss.target is Target.REAL:
        least = at.size.sqrt() if problem.loss.quadratic else at.size / problem.loss.lipschitz  # type: ignore[assignment]
    return subgradient.norm(dim=1) * (weights.norm(dim=1) + least)


def relative_gap(problem: Problem, at: Evaluation, gap: Tensor, tol: float) -> Tensor:
    """`gap / objective`, padded so that a gap lost in rounding meets the solver's usual `tol`."""
    gap = torch.minimum(gap, problem.headroom(at.objective)).clamp(min=0)
    return gap / (at.size + at.noise / tol).clamp(min=torch.finfo(gap.dtype).tiny)
