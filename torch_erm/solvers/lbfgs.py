"""Quasi-Newton descent, for smooth objectives and for those with kinks."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_erm.checks import whole_number
from torch_erm.problem.problem import Evaluation, Problem
from torch_erm.solvers.base import Solver, State, Tolerance
from torch_erm.solvers.line_search import line_search
from torch_erm.solvers.linear_algebra import damped_cholesky
from torch_erm.solvers.quasi_newton import FullMemory, LimitedMemory
from torch_erm.solvers.stationarity import Trail, Yardstick, first_order_tolerance
from torch_erm.stacked import dot

_MOST_FOR_FULL_MEMORY = 1000
_DEFAULT_PAIRS = 20
_CHECK_EVERY = 10
_SLOW = 100
_MOST_FAILURES = 50


@dataclass(kw_only=True)
class QuasiNewtonState(State):
    memory: FullMemory | LimitedMemory
    direction: Tensor
    yardstick: Yardstick
    trail: Trail
    failures: Tensor
    steps: int
    tol: float


@dataclass(frozen=True)
class LBFGS(Solver[QuasiNewtonState]):
    """L-BFGS with a weak Wolfe line search.

    `memory` is the number of curvature pairs kept. By default a problem with up to 1,000
    parameters keeps them all, which is BFGS, and a larger one keeps 20.

    The residual is the least norm of a convex combination of nearby gradients, so it also
    vanishes at a minimum that lies on a kink. Constraints and non-smooth penalties are treated as
    further kinks.
    """

    memory: int | None = None
    proximal: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.memory is not None:
            whole_number("memory", self.memory)

    def objection(self, problem: Problem) -> str | None:
        if not all(term.regulariser.differentiable for term in problem.terms):
            return "a built-in penalty and constraint"
        if problem.constraint is not None and not problem.constraint.coefficients.diagonal:
            return "a constraint on the parameters themselves, which a Polynomial's is not"
        return super().objection(problem)

    def tolerance(self, problem: Problem) -> Tolerance:
        return first_order_tolerance(problem)

    def default_steps(self, problem: Problem) -> int:
        return 10_000 if problem.model.size <= _MOST_FOR_FULL_MEMORY else 3000

    def start(self, problem: Problem, point: Tensor, tol: float) -> QuasiNewtonState:
        problem = problem.absorbed()
        at = problem.sensible_start(point)
        yardstick, metric = Yardstick.at(problem, at)
        memory = self._blank_memory(yardstick, metric)
        size = point.shape[1]
        trail = Trail.starting(at, min(4 * size + 20, 500 if size <= _MOST_FOR_FULL_MEMORY else 30))
        direction = -memory.times(at.gradient)
        return QuasiNewtonState(
            at=at,
            residual=_smooth_residual(problem, at, yardstick, direction),
            memory=memory,
            direction=direction,
            yardstick=yardstick,
            trail=trail,
            failures=torch.zeros_like(at.objective),
            steps=0,
            tol=tol,
        )

    def step(self, problem: Problem, state: QuasiNewtonState) -> QuasiNewtonState:
        problem = problem.absorbed()
        before, trail, yardstick = state.at, state.trail, state.yardstick
        trail.advance()
        at, moved = line_search(problem, before, state.direction, wolfe=True, visit=trail.add)
        memory = state.memory.update(at.point - before.point, at.gradient - before.gradient)
        direction = -memory.times(at.gradient)
        residual = _smooth_residual(problem, at, yardstick, direction)
        steps, stalled = state.steps + 1, torch.zeros_like(moved)
        stuck = ~moved | ~(dot(direction, at.gradient) < 0)
        # Only real progress clears the count of failed line searches.
        failures = (state.failures + stuck) * (before.objective - at.objective <= 1e3 * at.noise)
        on_kink = stuck
        if steps % _CHECK_EVERY == 0:
            on_kink = stuck | (trail.nearby(at, yardstick, state.tol).sum(1) > 3)
        if (check := on_kink | (residual <= state.tol)).any():
            # The yardstick was measured elsewhere, so no verdict is given without a new one.
            new_yardstick, metric = Yardstick.at(problem, at)
            yardstick = new_yardstick.where(check, yardstick)
            residual = _smooth_residual(problem, at, yardstick, direction)
            if on_kink.any():
                shortest = trail.shortest(at, yardstick, state.tol)
                combined = yardstick.relative(problem, at, shortest)
                residual = torch.where(on_kink, torch.minimum(residual, combined), residual)
            if stuck.any():
                memory = self._blank_memory(yardstick, metric).where(stuck, memory)
                direction = torch.where(stuck[:, None], -shortest / yardstick.curvatures, direction)
                stalled = failures >= _MOST_FAILURES
        if stalled.any() or (steps % _SLOW == 0 and not problem.convex):
            # Where many kinks meet, the last digits take long and change nothing.
            loose = self.tolerance(problem).acceptable
            widely = yardstick.relative(problem, at, trail.shortest(at, yardstick, loose))
            settled = (widely <= loose) & (stalled | (state.tol == self.tolerance(problem).target))
            residual = torch.where(settled, residual.clamp(max=loose), residual)
            stalled = stalled | settled
        return state.replace(
            at=at,
            residual=residual,
            stalled=stalled,
            memory=memory,
            direction=direction,
            yardstick=yardstick,
            failures=failures,
            steps=steps,
        )

    def _blank_memory(self, yardstick: Yardstick, metric: Tensor | None) -> Any:
        shape = 1 / yardstick.curvatures
        if self.memory is not None or shape.shape[1] > _MOST_FOR_FULL_MEMORY:
            return LimitedMemory.empty(shape, self.memory or _DEFAULT_PAIRS)
        if metric is None:
            return FullMemory(torch.diag_embed(shape))
        return FullMemory(
            torch.cholesky_inverse(damped_cholesky(metric, 1e-4 * yardstick.curvatures))
        )


def _smooth_residual(
    problem: Problem, at: Evaluation, yardstick: Yardstick, direction: Tensor
) -> Tensor:
    """Both the gradient and the gain that the next step promises must be small."""
    return yardstick.residual(problem, at, -dot(at.gradient, direction) / 2)
