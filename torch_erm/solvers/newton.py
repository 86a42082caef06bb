"""Newton's method for classes that are linear in their parameters."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_erm.problem.problem import Evaluation, Problem
from torch_erm.solvers.base import Solver, State, needs_curvature, needs_linear, relative_residual
from torch_erm.solvers.lbfgs import LBFGS
from torch_erm.solvers.line_search import line_search
from torch_erm.solvers.linear_algebra import damped_cholesky, diagonal, solve
from torch_erm.solvers.recession import follow_ray
from torch_erm.stacked import dot

_PATIENCE = 200


@dataclass(kw_only=True)
class NewtonState(State):
    direction: Tensor
    initial_size: Tensor
    steps: int


@dataclass(frozen=True)
class Newton(Solver[NewtonState]):
    """Damped Newton steps with a line search. It detects a minimum that is not attained."""

    def objection(self, problem: Problem) -> str | None:
        if problem.loss.kinked:
            return "a smooth loss"
        return super().objection(problem) or needs_linear(problem) or needs_curvature(problem)

    def start(self, problem: Problem, point: Tensor, tol: float) -> NewtonState:
        at = problem.sensible_start(point)
        return self._state(problem, at, at.size, 0)

    def step(self, problem: Problem, state: NewtonState) -> NewtonState:
        at, moved = line_search(problem, state.at, state.direction, wolfe=False)
        new = self._state(problem, at, state.initial_size, state.steps + 1)
        new.stalled = ~moved | (new.steps >= _PATIENCE)
        return new

    def successor(self, problem: Problem) -> Solver[Any] | None:
        # A loss that does not declare itself smooth may have kinks.
        return None if problem.loss.smooth else LBFGS()

    def _state(self, problem: Problem, at: Evaluation, initial: Tensor, steps: int) -> NewtonState:
        assert problem.linear is not None
        curvature = problem.curvature_at(problem.linear.scores(at.point))
        limits = torch.finfo(curvature.dtype)
        # The second term bounds the step where the loss is straight, and vanishes at the optimum.
        damping = 16 * limits.eps * diagonal(curvature).abs().amax(1)
        damping = damping + 1e-3 * dot(at.gradient, at.gradient) / at.size.clamp(min=limits.tiny)
        factor = damped_cholesky(curvature, damping.clamp(min=limits.tiny**0.5)[:, None])
        direction = -solve(factor, at.gradient)
        if problem.loss.shift_invariant:
            direction = problem.linear.without_common_shift(direction)
        gain = -dot(at.gradient, direction) / 2
        residual = relative_residual(problem, at, gain, self.tolerance(problem).target)
        unbounded = None
        if not problem.loss.attains_minimum:
            direction, unbounded, escaping = follow_ray(problem, at, direction, gain, initial)
            residual = residual.masked_fill(escaping, 1.0)
        return NewtonState(
            at=at,
            residual=residual,
            unbounded=unbounded,
            direction=direction,
            initial_size=initial,
            steps=steps,
        )
