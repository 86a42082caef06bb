"""The direct solution of least squares and ridge regression."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_erm.problem.problem import Evaluation, Problem
from torch_erm.problem.stacked import dot
from torch_erm.solvers.base import Solver, State, needs_linear, relative_residual

_MOST_REFINEMENTS = 30


@dataclass(kw_only=True)
class DirectState(State):
    solution: Evaluation


@dataclass(frozen=True)
class LeastSquares(Solver[DirectState]):
    """One factorisation, then iterative refinement to float64 accuracy.

    The problem comes whitened, so its curvature is the identity up to the factorisation's
    error, and each refinement subtracts the gradient.
    """

    def objection(self, problem: Problem) -> str | None:
        return needs_linear(problem) or (None if problem.loss.quadratic else "losses.squared")

    def default_steps(self, problem: Problem) -> int:
        return 1

    def start(self, problem: Problem, point: Tensor, tol: float) -> DirectState:
        assert problem.linear is not None
        guess = problem.linear.guess
        near = problem.evaluate(torch.zeros_like(point) if guess is None else guess.expand_as(point))
        # The objective is a known parabola, so the start's value needs no pass over the data.
        offset = point - near.point
        objective = near.objective + dot(offset, near.gradient + offset / 2)
        usable = objective.isfinite()
        risk = objective
        if problem.ridge is not None:
            risk = (objective - problem.ridge.value_and_gradient(point)[0]).clamp(min=0)
        at = near.replace(point=point, objective=objective, risk=risk).where(usable, near)
        return DirectState(at=at, residual=torch.ones_like(objective), solution=near)

    def step(self, problem: Problem, state: DirectState) -> DirectState:
        at, tol = state.solution, self.tolerance(problem).target
        for _ in range(_MOST_REFINEMENTS):
            gain = dot(at.gradient, at.gradient) / 2
            residual = relative_residual(problem, at, gain, tol)
            # The last correction is too small to change the objective, so it needs no new pass.
            corrected = at.point - at.gradient
            if not (residual > tol / 10).any():
                break
            at = problem.evaluate(corrected)
        done = torch.ones_like(residual, dtype=torch.bool)
        return DirectState(
            at=at.replace(point=corrected), residual=residual, stalled=done, solution=at
        )
