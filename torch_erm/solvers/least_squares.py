"""The direct solution of least squares and ridge regression."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_erm.problem.problem import Evaluation, Problem
from torch_erm.problem.whitening import Whitening
from torch_erm.solvers.base import Solver, State, needs_linear, relative_residual
from torch_erm.stacked import dot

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
        lack = None if problem.loss.quadratic else "losses.squared"
        if problem.linear is not None and problem.linear.whitened is None:
            lack = lack or "dense rows"
        return super().objection(problem) or needs_linear(problem) or lack

    def default_steps(self, problem: Problem) -> int:
        return 1

    def start(self, problem: Problem, point: Tensor, tol: float) -> DirectState:
        guess = _whitening(problem).guess
        near = problem.evaluate(
            torch.zeros_like(point) if guess is None else guess.flatten(1).expand_as(point)
        )
        # The objective is a known parabola, so the start's value needs no pass over the data.
        offset = point - near.point
        objective = near.objective + dot(offset, near.gradient + offset / 2)
        at = problem.moved(near, point, objective).where(objective.isfinite(), near)
        return DirectState(at=at, residual=torch.ones_like(objective), solution=near)

    def step(self, problem: Problem, state: DirectState) -> DirectState:
        at, tol = state.solution, self.tolerance(problem).target
        for _ in range(_MOST_REFINEMENTS):
            gain = dot(at.gradient, at.gradient) / 2
            point, objective = at.point - at.gradient, (at.objective - gain).clamp(min=0)
            # A correction shrinks the gradient by a known factor, which spares the last pass.
            residual = relative_residual(problem, at, gain, tol) * _whitening(problem).error
            if not (residual > tol).any():
                break
            at = problem.evaluate(point)
        residual = residual.clamp(min=torch.finfo(residual.dtype).eps)
        done = torch.ones_like(residual, dtype=torch.bool)
        at = problem.moved(at, point, objective)
        return DirectState(at=at, residual=residual, stalled=done, solution=at)


def _whitening(problem: Problem) -> Whitening:
    assert problem.linear is not None
    assert problem.linear.whitened is not None
    return problem.linear.whitened
