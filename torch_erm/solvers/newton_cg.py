"""Newton's method without a Hessian matrix, for linear problems with very many features."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from torch_erm.problem.problem import Evaluation, Problem
from torch_erm.solvers.base import Solver, State, Tolerance, needs_sparse, relative_residual
from torch_erm.solvers.conjugate_gradients import newton_direction, preconditioner_for
from torch_erm.solvers.line_search import zero_of_slope
from torch_erm.stacked import inner


@dataclass(kw_only=True)
class KrylovState(State):
    direction: Tensor
    rates: Tensor
    """The scores of `direction`."""
    ridge: Tensor
    """The penalty's Hessian, which is diagonal."""
    preconditioner: Tensor
    tol: float


@dataclass(frozen=True)
class NewtonCG(Solver[KrylovState]):
    """Conjugate gradients find each step, and a search on the scores alone finds its length."""

    holds_rows: ClassVar[bool] = True

    def objection(self, problem: Problem) -> str | None:
        if problem.loss.kinked:
            return "a smooth loss"
        return super().objection(problem) or needs_sparse(problem)

    def tolerance(self, problem: Problem) -> Tolerance:
        return Tolerance(1e-5, 1e-4)

    def default_steps(self, problem: Problem) -> int:
        return 500

    def start(self, problem: Problem, point: Tensor, tol: float) -> KrylovState:
        assert problem.linear is not None
        at, ridge = problem.sensible_start(point), problem.ridge_diagonal(point)
        typical = problem.loss.typical_curvature * problem.weights[:, None].expand(
            -1, problem.outputs, -1
        )
        blank = KrylovState(
            at=at,
            residual=torch.ones_like(at.size),
            direction=point,
            rates=point,
            ridge=ridge,
            preconditioner=preconditioner_for(problem.linear, typical, ridge),
            tol=tol,
        )
        return self._advanced(problem, blank, at)

    def step(self, problem: Problem, state: KrylovState) -> KrylovState:
        before, direction, rates = state.at, state.direction, state.rates
        assert before.scores is not None
        scores, pulled = before.scores, state.ridge * direction
        ridge_slope, ridge_rate = inner(pulled, before.point), inner(pulled, direction)
        weighted = rates * problem.weights[:, None]

        def slope(length: Tensor) -> Tensor:
            slopes = problem.loss.slopes(scores + length[:, None, None] * rates, problem.targets)
            return (slopes * weighted).sum((1, 2)) + ridge_slope + length * ridge_rate

        length = zero_of_slope(slope, inner(before.gradient, direction), flat=0.02)
        point = torch.addcmul(before.point, length[:, None], direction)
        at = problem.evaluate(point, scores=scores + length[:, None, None] * rates)
        stalled = ~(at.objective < before.objective)
        return self._advanced(problem, state, at).replace(stalled=stalled)

    def _advanced(self, problem: Problem, old: KrylovState, at: Evaluation) -> KrylovState:
        assert problem.linear is not None
        assert at.scores is not None
        curvatures = problem.loss.curvatures(at.scores, problem.targets)
        curvatures = curvatures * problem.weights[:, None, None]
        direction, rates = newton_direction(
            problem.linear,
            curvatures,
            old.ridge,
            at.gradient,
            old.preconditioner,
            0.5 if (old.residual > 0.05).all() else 0.3,
        )
        gain = inner(at.gradient, direction) / -2
        residual = relative_residual(problem, at, gain, self.tolerance(problem).target)
        if (done := residual <= old.tol).any():
            at = problem.moved(at, at.point + done[:, None] * direction, at.objective - done * gain)
        return old.replace(at=at, residual=residual, direction=direction, rates=rates)
