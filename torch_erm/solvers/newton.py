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
from torch_erm.solvers.hessians import (
    CAUTION,
    PAIRS,
    Factor,
    is_cheap,
    own_factor,
    pooled_factor,
    pools_of,
)
from torch_erm.solvers.lbfgs import LBFGS
from torch_erm.solvers.line_search import line_search, sufficient
from torch_erm.solvers.quasi_newton import LimitedMemory
from torch_erm.solvers.recession import follow_ray
from torch_erm.stacked import dot

_PATIENCE = 200
_QUICK = 0.15
"""While each step shrinks the residual by this factor, an old estimate of the Hessian serves."""
_SIZE_PER_STEP = 25
_SIZE_PER_SHARED_STEP = 12
"""A step costs less where members share their rows, but a Hessian of their own does not."""
_FAR = 0.02
_MOST_POOLED_STEPS = 6


@dataclass(kw_only=True)
class NewtonState(State):
    direction: Tensor
    inverse: LimitedMemory | Factor
    initial_size: Tensor
    fresh: Tensor
    """Which members have their own Hessian at this very point."""
    caution: Tensor
    far: bool = True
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
            inverse=LimitedMemory.empty(torch.ones_like(point), PAIRS),
            initial_size=at.size,
            fresh=torch.zeros_like(at.size, dtype=torch.bool),
            caution=torch.full_like(at.size, CAUTION),
            tol=tol,
            steps=-1,
        )
        return self._advanced(problem, blank, at, None)

    def step(self, problem: Problem, state: NewtonState) -> NewtonState:
        assert problem.linear is not None
        before, direction = state.at, state.direction
        assert before.scores is not None
        # Trial points along the step need no pass over the features, only over these rates.
        rates, slope = problem.linear.scores(direction), dot(before.gradient, direction)
        length = torch.ones_like(slope)
        if not is_cheap(problem, direction) and (state.residual > 0.03).any():
            # Far from the optimum of a loss that flattens out, a full step falls short.
            further = problem.slope_along(before, direction, rates, length)
            length = (slope / (slope - further)).nan_to_num(1.0).clamp(0.1, 4)
        point = torch.addcmul(before.point, length[:, None], direction)
        at = problem.evaluate(
            point, scores=torch.addcmul(before.scores, length[:, None, None], rates)
        )
        moved = sufficient(before, at, slope, length, dot(at.gradient, direction))
        # Damping that stayed would make a feature with little curvature creep.
        caution = torch.where(moved, state.caution / 4, state.caution * 100).clamp(1e-16, 1)
        if not moved.all():
            rest = (~moved).nonzero()[:, 0]
            part = problem.select(rest)
            shorter, moved[rest] = line_search(
                part, before.select(rest), direction[rest] / 2, wolfe=False
            )
            assert part.linear is not None
            at = at.put(rest, shorter.replace(scores=part.linear.scores(shorter.point)))
        return self._advanced(problem, state.replace(caution=caution), at, moved)

    def successor(self, problem: Problem) -> Solver[Any] | None:
        # A loss that does not declare itself smooth may have kinks.
        return None if problem.loss.smooth else LBFGS()

    def _advanced(
        self, problem: Problem, old: NewtonState, at: Evaluation, moved: Tensor | None
    ) -> NewtonState:
        """The state at `at`, with a new Hessian wherever the old estimate no longer serves."""
        inverse, far = old.inverse, old.far
        fresh = torch.ones_like(old.fresh)
        if not is_cheap(problem, at.point):
            if moved is not None:
                inverse = inverse.update(at.point - old.at.point, at.gradient - old.at.gradient)
            # While every member is far off, one Hessian for each pool does as well as their own.
            far = far and (moved is None or bool(moved.all() & (old.residual.median() > _FAR)))
            pools = pools_of(problem, len(fresh)) if far else None
            far = pools is not None and old.steps < _MOST_POOLED_STEPS
            if pools is not None:
                inverse = pooled_factor(problem, at, pools)
            elif isinstance(inverse, LimitedMemory):
                assert at.scores is not None
                share = problem.relative_curvature(at.scores).nan_to_num(1.0).clamp(min=1e-3)
                inverse = inverse.replace(shape=(1 / share)[:, None])
            direction, gain, residual = self._predict(problem, at, inverse)
            ratio = (residual / old.residual).nan_to_num(0.0)
            # The steps still needed at this pace, against those that a Hessian would cost.
            remaining = (old.tol / residual).log() / ratio.clamp(max=0.99).log()
            assert problem.linear is not None
            shared = len(fresh) > 1 and len(problem.linear.design.x) == 1
            price = problem.model.size / (_SIZE_PER_SHARED_STEP if shared else _SIZE_PER_STEP)
            slow = (ratio > _QUICK) & (remaining > price) & (pools is None)
            # No verdict rests on an estimate that has not just shown itself to be good. Without a
            # penalty, a modest pace may be the tail of a loss that has no minimiser.
            doubtful = (residual <= old.tol) & (
                (ratio > (_QUICK if problem.ridge is None else 0.5)) | (moved is None)
            )
            # The last step is taken unchecked, and gains less where the pace is modest.
            residual = residual * (ratio / _QUICK).clamp(1, 10)
            needed = doubtful if moved is None else doubtful | ~moved
            fresh = needed | slow
            if isinstance(inverse, LimitedMemory) or problem.ridge is None:
                fresh.fill_(bool(needed.any()) or 2 * int(slow.sum()) > len(slow))
        unbounded = None
        if len(renew := fresh.nonzero()[:, 0]):
            if isinstance(inverse, LimitedMemory) or len(renew) == len(fresh):
                inverse = own_factor(problem, at, old.caution)
                direction, gain, residual = self._predict(problem, at, inverse)
            else:
                part = own_factor(problem.select(renew), at.select(renew), old.caution[renew])
                inverse = inverse.renewed(renew, part, len(fresh))
                direction, gain, exact = self._predict(problem, at, inverse)
                residual = exact.where(fresh, residual)
            if not problem.loss.attains_minimum:
                direction, unbounded, residual = follow_ray(
                    problem, at, direction, gain, residual, old.initial_size.where(fresh, -1.0)
                )
        if (done := residual <= old.tol).any():
            # The last step is too short to go wrong, so it needs no evaluation.
            at = problem.moved(at, at.point + done[:, None] * direction, at.objective - done * gain)
        stalled = None
        if moved is not None:
            stuck = ~moved & fresh & old.fresh
            stalled = stuck | (old.steps >= _PATIENCE)
        return old.replace(
            at=at,
            residual=residual,
            stalled=stalled,
            unbounded=unbounded,
            direction=direction,
            inverse=inverse,
            fresh=fresh,
            far=far and not len(renew),
            steps=old.steps + 1,
        )

    def _predict(
        self, problem: Problem, at: Evaluation, inverse: LimitedMemory | Factor
    ) -> tuple[Tensor, Tensor, Tensor]:
        direction = -inverse.times(at.gradient)
        if problem.loss.shift_invariant:
            assert problem.linear is not None
            direction = problem.linear.without_common_shift(direction)
        gain = dot(at.gradient, direction) / -2
        return direction, gain, relative_residual(problem, at, gain, self.tolerance(problem).target)
