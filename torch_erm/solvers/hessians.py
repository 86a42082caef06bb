"""Factorised Hessians of linear problems, which quasi-Newton pairs keep up to date."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from torch_erm.problem.problem import Evaluation, Problem
from torch_erm.solvers.linear_algebra import damped_cholesky, diagonal, solve
from torch_erm.solvers.quasi_newton import LimitedMemory
from torch_erm.stacked import Stacked, dot, pick

PAIRS = 6
CAUTION = 1e-3
"""The first damping, in units of the squared gradient over the objective."""
_CHEAP = 2e7
"""Multiplications below which a fresh Hessian costs less than one more step."""
_LEAST_POOL = 4
_FLOAT32_ERROR = 1e-7


@dataclass
class Factor(Stacked):
    lower: Tensor
    memory: LimitedMemory | None = None
    """Corrections, in the coordinates in which the factorised Hessian is the identity."""

    def times(self, vector: Tensor) -> Tensor:
        if self.memory is None:
            return solve(self.lower, vector)
        return _divided(self.memory.times(_divided(vector, self.lower.mT, True)), self.lower, False)

    def update(self, step: Tensor, change: Tensor) -> Self:
        memory = self.memory or LimitedMemory.empty(torch.ones_like(step), PAIRS)
        step, change = (step[:, None] @ self.lower)[:, 0], _divided(change, self.lower.mT, True)
        # The factor's scale is better than any that one pair could suggest.
        return self.replace(memory=memory.update(step, change).replace(shape=memory.shape))

    def renewed(self, members: Tensor, part: "Factor", count: int) -> "Factor":
        lower = self.lower.expand(count, -1, -1).index_copy(0, members, part.lower)
        if self.memory is None:
            return Factor(lower)
        blank = LimitedMemory.empty(self.memory.shape[members], PAIRS)
        return Factor(lower, self.memory.put(members, blank))


def _divided(rows: Tensor, triangular: Tensor, upper: bool) -> Tensor:
    """`(B, P)` rows times the inverses of `(B or 1, P, P)` matrices."""
    shaped = rows[None] if len(triangular) == 1 else rows[:, None]
    return torch.linalg.solve_triangular(triangular, shaped, upper=upper, left=False).view_as(rows)


def is_cheap(problem: Problem, points: Tensor) -> bool:
    return len(points) * problem.curvature_cost <= _CHEAP


def own_factor(problem: Problem, at: Evaluation, caution: Tensor) -> Factor:
    """The damped Hessian's factor: from float32 products, unless it turns out ill-conditioned."""
    assert at.scores is not None
    for dtype in _dtypes(problem, at):
        lower, sound = _damped(problem, at, problem.curvature_at(at.scores, dtype), caution)
        if sound:
            break
    return Factor(lower)


def pools_of(problem: Problem, members: int) -> Tensor | None:
    """A number for each member, the same for those that weight the same rows under one ridge."""
    linear, ridge = problem.linear, problem.ridge
    if linear is None or ridge is None or members < _LEAST_POOL or problem.loss.quadratic:
        return None
    if len(linear.design.x) > 1 or len(problem.targets) > 1 or not ridge.strength.all():
        return None
    strengths, pools = ridge.strength.expand(members).unique(return_inverse=True)
    if _LEAST_POOL * len(strengths) > members:
        return None
    if linear.deferred is not None and len(linear.deferred) > 1:
        # A pool needs one basis, which its members have if they were whitened together.
        last = pools.new_zeros(len(strengths)).scatter(0, pools, torch.arange(members).to(pools))
        corners = diagonal(linear.deferred)
        return pools if torch.equal(corners, corners[last[pools]]) else None
    return pools


def pooled_factor(problem: Problem, at: Evaluation, pools: Tensor) -> Factor:
    """One Hessian for each pool, from its members' mean curvature on each row."""
    assert at.scores is not None
    shares = torch.nn.functional.one_hot(pools).T.to(at.scores)
    each = problem.loss.curvatures(at.scores, problem.targets) * problem.weights[:, None, None]
    means = torch.tensordot(shares / shares.sum(1, keepdim=True), each, 1)
    leaders = shares.argmax(1)
    part, there = problem.select(leaders), at.replace(scores=None).select(leaders)
    assert part.linear is not None
    assert part.ridge is not None
    for dtype in _dtypes(problem, at):
        curvature = part.linear.curvature(lambda rows: means[..., rows], len(means), dtype)
        part.ridge.add_curvature(curvature := curvature.contiguous())
        lower, sound = _damped(part, there, curvature, CAUTION)
        if sound:
            break
    return Factor(pick(lower, pools))


def _dtypes(problem: Problem, at: Evaluation) -> list[torch.dtype]:
    assert problem.linear is not None
    narrow = problem.linear.suits_float32 and not is_cheap(problem, at.point)
    return [torch.float32] * narrow + [torch.float64]


def _damped(
    problem: Problem, at: Evaluation, curvature: Tensor, caution: Tensor | float
) -> tuple[Tensor, bool]:
    """The Cholesky factor, and whether it is well enough conditioned for float32 products."""
    assert problem.linear is not None
    limits, largest = torch.finfo(torch.float64), diagonal(curvature).abs().amax(1)
    # This bounds the step where the loss is straight, and vanishes at the optimum.
    bound = caution * dot(at.gradient, at.gradient) / at.size.clamp(min=limits.tiny)
    if problem.loss.shift_invariant:
        problem.linear.pin_common_shift(curvature, largest)
    damping = 16 * limits.eps * largest + bound
    lower = damped_cholesky(curvature, damping.clamp(min=limits.tiny**0.5)[:, None])
    least = diagonal(lower).amin(1).square()
    return lower, bool((least > _FLOAT32_ERROR * problem.linear.magnification**2 * largest).all())
