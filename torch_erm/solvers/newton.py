"""Newton's method for classes that are linear in their parameters."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_erm.problem.problem import Evaluation, Problem
from torch_erm.solvers.base import (
    Solver,
    State,
    Tolerance,
    needs_curvature,
    needs_linear,
    relative_residual,
)
from torch_erm.solvers.lbfgs import LBFGS
from torch_erm.solvers.line_search import line_search, sufficient
from torch_erm.solvers.linear_algebra import damped_cholesky, diagonal, solve
from torch_erm.solvers.quasi_newton import LimitedMemory
from torch_erm.solvers.recession import follow_ray
from torch_erm.stacked import Stacked, dot

_PATIENCE = 200
_CHEAP = 2e7
"""Multiplications below which a fresh Hessian costs less than one more step."""
_QUICK = 0.15
"""While each step shrinks the residual by this factor, an old estimate of the Hessian serves."""
_SIZE_PER_STEP = 25
_PAIRS = 6


@dataclass
class _Factor(Stacked):
    lower: Tensor

    def times(self, vector: Tensor) -> Tensor:
        return solve(self.lower, vector)


@dataclass(kw_only=True)
class NewtonState(State):
    direction: Tensor
    inverse: LimitedMemory | _Factor
    initial_size: Tensor
    was_fresh: bool = False
    tol: float
    steps: int


@dataclass(frozen=True)
class Newton(Solver[NewtonState]):
    """Damped Newton steps with a line search. It detects a minimum that is not attained.

    In a large problem a Hessian is formed only when progress slows. Until then the whitened
    coordinates' identity serves, with quasi-Newton corrections.
    """

    def objection(self, problem: Problem) -> str | None:
        if problem.loss.kinked:
            return "a smooth loss"
        return super().objection(problem) or needs_linear(problem) or needs_curvature(problem)

    def tolerance(self, problem: Problem) -> Tolerance:
        return Tolerance(3e-7, 1e-5)

    def start(self, problem: Problem, point: Tensor, tol: float) -> NewtonState:
        at = problem.sensible_start(point)
        blank = NewtonState(
            at=at,
            residual=torch.full_like(at.size, torch.inf),
            direction=point,
            inverse=LimitedMemory.empty(torch.ones_like(point), _PAIRS),
            initial_size=at.size,
            tol=tol,
            steps=-1,
        )
        return self._advanced(problem, blank, at, trusted=False)

    def step(self, problem: Problem, state: NewtonState) -> NewtonState:
        assert problem.linear is not None
        before, direction = state.at, state.direction
        assert before.scores is not None
        # Trial points along the step need no pass over the features, only over these rates.
        rates, slope = problem.linear.scores(direction), dot(before.gradient, direction)
        length = torch.ones_like(slope)
        if not _is_cheap(problem, direction) and (state.residual > 0.03).any():
            # Far from the optimum of a loss that flattens out, a full step falls short.
            further = problem.slope_along(before, direction, rates, length)
            length = (slope / (slope - further)).nan_to_num(1.0).clamp(0.1, 4)
        point = torch.addcmul(before.point, length[:, None], direction)
        at = problem.evaluate(
            point, scores=torch.addcmul(before.scores, length[:, None, None], rates)
        )
        moved = sufficient(before, at, slope, length, dot(at.gradient, direction))
        if not moved.all():
            rest = (~moved).nonzero()[:, 0]
            part = problem.select(rest)
            shorter, moved[rest] = line_search(
                part, before.select(rest), direction[rest] / 2, wolfe=False
            )
            assert part.linear is not None
            at = at.put(rest, shorter.replace(scores=part.linear.scores(shorter.point)))
        return self._advanced(problem, state, at, trusted=bool(moved.all()), moved=moved)

    def successor(self, problem: Problem) -> Solver[Any] | None:
        # A loss that does not declare itself smooth may have kinks.
        return None if problem.loss.smooth else LBFGS()

    def _advanced(
        self,
        problem: Problem,
        old: NewtonState,
        at: Evaluation,
        trusted: bool,
        moved: Tensor | None = None,
    ) -> NewtonState:
        """The state at `at`, with a new Hessian if the old estimate is no longer `trusted`."""
        inverse, fresh = old.inverse, _is_cheap(problem, at.point)
        if not fresh:
            if isinstance(inverse, LimitedMemory):
                if moved is not None:
                    inverse = inverse.update(at.point - old.at.point, at.gradient - old.at.gradient)
                assert at.scores is not None
                share = problem.relative_curvature(at.scores).nan_to_num(1.0).clamp(min=1e-3)
                inverse = inverse.replace(shape=(1 / share)[:, None])
            direction, gain, residual = self._predict(problem, at, inverse)
            ratio = (residual / old.residual).nan_to_num(0.0)
            # The steps still needed at this pace, against those that a Hessian would cost.
            remaining = (old.tol / residual).log() / ratio.clamp(max=0.99).log()
            slow = (ratio > _QUICK) & (remaining > problem.model.size / _SIZE_PER_STEP)
            # No verdict rests on an estimate that has not just shown itself to be good. Without a
            # penalty, a modest pace may be the tail of a loss that has no minimiser.
            doubtful = (residual <= old.tol) & (
                (ratio > (_QUICK if problem.ridge is None else 0.5)) | (not trusted)
            )
            # The last step is taken unchecked, and gains less where the pace is modest.
            residual = residual * (ratio / _QUICK).clamp(1, 10)
            failed = moved is not None and not trusted
            fresh = failed or bool(doubtful.any()) or 2 * int(slow.sum()) > len(slow)
        if fresh:
            inverse = _factorised(problem, at)
            direction, gain, residual = self._predict(problem, at, inverse)
        unbounded = None
        if fresh and not problem.loss.attains_minimum:
            direction, unbounded, residual = follow_ray(
                problem, at, direction, gain, residual, old.initial_size
            )
        if (done := residual <= old.tol).any():
            # The last step is too short to go wrong, so it needs no evaluation.
            at = problem.moved(at, at.point + done[:, None] * direction, at.objective - done * gain)
        stalled = None
        if moved is not None:
            stuck = ~moved & (fresh and old.was_fresh)
            stalled = stuck | (old.steps >= _PATIENCE)
        return old.replace(
            at=at,
            residual=residual,
            stalled=stalled,
            unbounded=unbounded,
            direction=direction,
            inverse=inverse,
            was_fresh=fresh,
            steps=old.steps + 1,
        )

    def _predict(
        self, problem: Problem, at: Evaluation, inverse: LimitedMemory | _Factor
    ) -> tuple[Tensor, Tensor, Tensor]:
        direction = -inverse.times(at.gradient)
        if problem.loss.shift_invariant:
            assert problem.linear is not None
            direction = problem.linear.without_common_shift(direction)
        gain = dot(at.gradient, direction) / -2
        return direction, gain, relative_residual(problem, at, gain, self.tolerance(problem).target)


def _is_cheap(problem: Problem, points: Tensor) -> bool:
    return len(points) * problem.curvature_cost <= _CHEAP


def _factorised(problem: Problem, at: Evaluation) -> _Factor:
    """The damped Hessian's factor: from float32 products, unless it turns out ill-conditioned."""
    assert at.scores is not None
    assert problem.linear is not None
    narrow = problem.linear.suits_float32 and not _is_cheap(problem, at.point)
    tiny = torch.finfo(torch.float64).tiny
    # This bounds the step where the loss is straight, and vanishes at the optimum.
    bound = 1e-3 * dot(at.gradient, at.gradient) / at.size.clamp(min=tiny)
    for dtype in [torch.float32] * narrow + [torch.float64]:
        curvature = problem.curvature_at(at.scores, dtype)
        largest = diagonal(curvature).abs().amax(1)
        if problem.loss.shift_invariant:
            problem.linear.pin_common_shift(curvature, largest)
        damping = 16 * torch.finfo(torch.float64).eps * largest + bound
        lower = damped_cholesky(curvature, damping.clamp(min=tiny**0.5)[:, None])
        if dtype == torch.float64 or (diagonal(lower).amin(1).square() > 1e-3 * largest).all():
            break
    return _Factor(lower)
