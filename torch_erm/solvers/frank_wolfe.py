"""The conditional gradient method: no projections, and iterates that mix few vertices."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_erm.checks import whole_number
from torch_erm.penalties import Constraint
from torch_erm.problem.problem import Evaluation, Problem
from torch_erm.solvers.base import Solver, State, Tolerance
from torch_erm.solvers.composite import first_order_gap, relative_gap
from torch_erm.solvers.line_search import line_search
from torch_erm.stacked import dot


@dataclass(kw_only=True)
class VertexState(State):
    vertex: Tensor
    free: Tensor
    """`(B, P)`: which coordinates the constraint leaves alone."""
    steps: int


@dataclass(frozen=True)
class FrankWolfe(Solver[VertexState]):
    """Move `2 / (t + 2)` of the way to the best vertex of a bounded constraint set.

    Parameters outside the constraint, such as a bias, take gradient steps in between. The
    residual is the Frank-Wolfe gap over the objective.
    """

    steps: int | None = None
    own_coordinates: ClassVar[bool] = True
    proximal: ClassVar[bool] = True
    descends: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.steps is not None:
            whole_number("steps", self.steps)

    @property
    def chosen_steps(self) -> int | None:
        return self.steps

    @property
    def settings(self) -> dict[str, Any]:
        return {} if self.steps is None else {"steps": self.steps}

    def objection(self, problem: Problem) -> str | None:
        if problem.constraint is None or not _set(problem).bounded:
            return "a bounded built-in constraint"
        if problem.penalty is not None or problem.loss.kinked:
            return "a smooth loss, and no penalty but L2"
        return super().objection(problem)

    def tolerance(self, problem: Problem) -> Tolerance:
        return Tolerance(1e-6, 1e-6)

    def start(self, problem: Problem, point: Tensor, tol: float) -> VertexState:
        assert problem.constraint is not None
        free = torch.ones_like(point)
        for piece in problem.constraint.coefficients.pieces:
            free[:, piece.positions.flatten()] = 0
        return self._state(problem, problem.evaluate(problem.feasible(point)), free, 0)

    def step(self, problem: Problem, state: VertexState) -> VertexState:
        at = problem.evaluate(torch.lerp(state.at.point, state.vertex, 2 / (state.steps + 2)))
        if state.free.any():
            direction = -state.free * at.gradient / problem.loss.typical_curvature
            at = line_search(problem, at, direction, wolfe=False)[0]
        return self._state(problem, at, state.free, state.steps + 1)

    def _state(self, problem: Problem, at: Evaluation, free: Tensor, steps: int) -> VertexState:
        assert problem.constraint is not None
        coefficients = problem.constraint.coefficients
        with torch.enable_grad():
            # The gradient in the constraint's coefficients, which on a Polynomial are monomials.
            values = coefficients.apply(at.point).requires_grad_()
            (slopes,) = torch.autograd.grad(
                coefficients.assign(at.point, values), values, at.gradient
            )
        vertex = coefficients.assign(at.point, _set(problem).vertex(slopes))
        gap = dot(at.gradient, at.point - vertex) + first_order_gap(problem, at, free * at.gradient)
        residual = relative_gap(problem, at, gap, self.tolerance(problem).target)
        return VertexState(at=at, residual=residual, vertex=vertex, free=free, steps=steps)


def _set(problem: Problem) -> Constraint:
    assert problem.constraint is not None
    assert isinstance(problem.constraint.regulariser, Constraint)
    return problem.constraint.regulariser
