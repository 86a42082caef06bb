"""The quadratic model of the objective at a fit, which predicts what deleting a row does."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_erm.checks import real_number
from torch_erm.implicit.autograd import ENTRIES, gradient, leaf, noise, pull_back
from torch_erm.implicit.errors import DerivativeError
from torch_erm.implicit.fits import is_whitened, solve_in_chunks
from torch_erm.implicit.fitted import Fitted
from torch_erm.implicit.hypothesis import Hypothesis, Linear, Linearisation, Network
from torch_erm.implicit.krylov import Operator, largest_eigenvalue
from torch_erm.implicit.objective import Objective
from torch_erm.implicit.optimum import most_dense, refine
from torch_erm.implicit.system import Scaled, System
from torch_erm.losses.smoothing import Rounded
from torch_erm.problem.build import build_problem
from torch_erm.problem.design import row_blocks
from torch_erm.problem.modules import snapshot
from torch_erm.problem.problem import MAX_DENSE_SIZE, Problem
from torch_erm.problem.statement import Statement

_DAMPING = 1e-3
"""As a share of the largest curvature."""
_DAMPING_AT_A_MINIMUM = 1e-5
_TOLERANCE = 1e-3


@dataclass
class Expansion:
    fitted: Fitted
    objective: Objective
    theta: Tensor
    system: System
    penalty_hessian: Operator
    """The curvature that does not come from the rows, damping included."""
    method: str
    damping: float = 0.0
    problem: Problem | None = None
    slope: Tensor | None = None
    """The gradient of the risk, where it is known."""

    def blocks(
        self, rows: Tensor | None = None, copies: int = 1
    ) -> Iterator[tuple[slice, Linearisation]]:
        """Blocks of the training rows, or of `rows`, for `copies` products with the Jacobian."""
        return _blocks(self.objective, self.theta, rows, copies)

    def curvatures(self, scores: Tensor, some: slice) -> Tensor:
        return _curvatures(self.objective, scores, some, convex=self.damping > 0)


def expand(fitted: Fitted, damping: float | None) -> Expansion:
    """With the exact Hessian at a linear model's minimiser, else with damped Gauss-Newton."""
    if damping is not None:
        damping = real_number("damping", damping, positive=True)
    s, note = fitted.task.statement, ""
    objective = _objective(fitted, s)
    theta = objective.hypothesis.layout.flatten(fitted.task.current, torch.float64)[0]
    if s.loss.kinked and s.loss.pieces(objective.y[:, :1]) is not None:
        objective, theta = _rounded(fitted, objective, theta)
        s, note = objective.statement, f", the kink of {s.loss.name} rounded off"
    if fitted.linear and fitted.converged and damping is None:
        with torch.no_grad():
            problem = None if s.proximal or not s.structure.linear else build_problem(s, False, 1)
        problem = problem if problem is not None and is_whitened(problem, s) else None
        # Where the Hessian fails, the damped curvature takes over, and the result says so.
        with contextlib.suppress(DerivativeError):
            found = refine(objective, theta, problem, rough=False)
            penalty, slope = found.residual.penalty_hessian, found.residual.of_risk.detach()
            method = f"the exact Hessian{note}"
            return Expansion(
                fitted, objective, found.theta, found.system, penalty, method, 0.0, problem, slope
            )
    return _gauss_newton(fitted, objective, theta, damping, note)


def _objective(fitted: Fitted, s: Statement) -> Objective:
    x, dtype = s.train.x[0], fitted.task.predictor.form.dtype
    # Refits write their own statistics to the statement's module.
    module = snapshot(s.module) if s.structure.learners or not s.structure.linear else s.module
    hypothesis: Hypothesis = (
        Linear(s, module, dtype)
        if s.structure.linear
        else Network(s, module, dtype, x, widen=fitted.linear or s.layout.size <= MAX_DENSE_SIZE)
    )
    parts = [(s.penalty, s.penalised), (s.constraint, s.constrained)]
    return Objective.of(s, hypothesis, (x, s.train.y[0], fitted.weights), [*parts])


def _rounded(fitted: Fitted, objective: Objective, theta: Tensor) -> tuple[Objective, Tensor]:
    """A kink has no curvature but on a few rows, so it is spread over the nearest ones."""
    s, pieces = objective.statement, objective.loss.pieces(objective.y)
    assert pieces is not None
    scores = torch.cat([local.scores for _, local in _blocks(objective, theta, None, 1)], 1)
    distances = (scores - pieces.centre)[:, objective.weights > 0].abs().flatten()
    distances = distances[distances > 1e-6 * distances.mean()]
    reach = 1.0
    if len(distances):
        reach = float(distances.kthvalue(max(int(len(distances) ** 0.5), 1)).values)
    s = s.replace(loss=Rounded(s.loss, reach))
    if s.structure.linear and fitted.converged:
        ((_, batch),) = solve_in_chunks(fitted.task.replace(statement=s), fitted.options, 1)
        theta = objective.hypothesis.layout.flatten(batch.best_so_far().params, torch.float64)[0]
    objective.statement = s
    return objective, theta


def _blocks(
    objective: Objective, theta: Tensor, rows: Tensor | None, copies: int
) -> Iterator[tuple[slice, Linearisation]]:
    hypothesis, outputs = objective.hypothesis, objective.statement.outputs
    rows = objective.rows if rows is None else rows
    size = ENTRIES // max(hypothesis.row_cost, outputs * max(copies, outputs))
    for some in row_blocks(len(rows), max(size, 16)):
        yield some, hypothesis.linearise(theta, rows[some])


def _curvatures(objective: Objective, scores: Tensor, some: slice, convex: bool) -> Tensor:
    """`(n, k, k)`, without their negative part if `convex`."""
    each = objective.loss.curvatures(scores, objective.y[:, some]).detach().permute(2, 0, 1)
    if objective.loss.convex or not convex:
        return each
    values, axes = torch.linalg.eigh(each)
    return axes * values.clamp(min=0)[:, None] @ axes.mT


def _gauss_newton(
    fitted: Fitted, objective: Objective, theta: Tensor, damping: float | None, note: str
) -> Expansion:
    def of_rows(moves: Tensor, blocks: Iterator[tuple[slice, Linearisation]]) -> Tensor:
        total = torch.zeros_like(moves)
        for some, local in blocks:
            each = _curvatures(objective, local.scores, some, convex=True)
            each = each * objective.weights[some, None, None]
            total += local.pull(torch.einsum("njk,mkn->mjn", each, local.push(moves)))
        return total

    def everywhere(moves: Tensor) -> Tensor:
        return of_rows(moves, _blocks(objective, theta, None, len(moves)))

    at, cost = leaf(theta), theta.new_zeros(())
    for term in objective.terms:
        if term.regulariser.differentiable:
            cost = cost + term.value(at[None])[0]
    pull, dense = gradient(cost, at, True), len(theta) <= most_dense(objective)
    if damping is None:
        largest = largest_eigenvalue(everywhere, noise(theta, 1, len(theta)), 4)
        damping = (_DAMPING_AT_A_MINIMUM if fitted.converged and dense else _DAMPING) * (
            largest or 1.0
        )

    def penalty(moves: Tensor) -> Tensor:
        return pull_back(pull, at, moves, len(theta)) + damping * moves

    none = theta.new_zeros(0, dtype=torch.long)
    frame = Scaled(torch.full_like(theta, damping**-0.5), none, most_dense(objective))
    equations = theta.new_zeros(0, len(theta))
    system = System(frame, lambda v: everywhere(v) + penalty(v), none, equations, _TOLERANCE)
    method = f"damped Gauss-Newton curvature (damping {damping:.3g}){note}"
    return Expansion(fitted, objective, theta, system, penalty, method, damping)
