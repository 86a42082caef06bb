"""Choosing a solver, and a number of restarts, from a problem's structure."""

from typing import Any

import torch

from torch_erm.hypotheses import ReLUNet
from torch_erm.hypotheses.enumerable import Enumerable
from torch_erm.problem.problem import MAX_DENSE_SIZE, Problem
from torch_erm.problem.statement import Statement
from torch_erm.solvers import (
    LBFGS,
    AugmentedLagrangian,
    FirstOrder,
    InteriorPoint,
    LeastSquares,
    LevenbergMarquardt,
    Newton,
    ProximalGradient,
    Solver,
    WorkingSet,
)
from torch_erm.solvers.exhaustive import Exhaustive

# Costs are multiplications for one step of one problem.
_MOST_FOR_NEWTON = 2e11
_MOST_FOR_GAUSS_NEWTON = 2e9
_MOST_FOR_FULL_BATCH = 2e9
_MOST_FOR_RESTARTS = 2e8
_RESTARTS = 16


def foregone_solver(statement: Statement) -> Solver[Any] | None:
    """The solver that the statement alone decides, if any.

    That is Adam where training is random, or a pass over the data is too dear for a line search.
    """
    if isinstance(statement.module, Enumerable):
        return Exhaustive()
    rows, size = statement.train.rows, statement.layout.size
    large = size > MAX_DENSE_SIZE and rows * size > _MOST_FOR_FULL_BATCH
    if statement.structure.stochastic or (large and not statement.structure.linear):
        batch = 128 if rows > 1000 else 32
        epochs = min(max(10_000 * batch // rows, 20), 500)
        return _DefaultAdam(torch.optim.Adam, lr=1e-3, epochs=epochs, batch_size=batch)
    return None


class _DefaultAdam(FirstOrder):
    """The user did not choose these epochs, so running out of them warns."""

    def default_steps(self, problem: Problem) -> int:
        return self.steps or 0

    @property
    def chosen_steps(self) -> None:
        return None


def choose_solver(problem: Problem) -> Solver[Any]:
    candidates: list[Solver[Any]] = []
    if problem.terms:
        candidates += [ProximalGradient(), AugmentedLagrangian(), LBFGS()]
        return next(
            (solver for solver in candidates if not solver.objection(problem)), FirstOrder()
        )
    if problem.linear:
        candidates += [LeastSquares(), WorkingSet(), InteriorPoint()]
        if problem.curvature_cost <= _MOST_FOR_NEWTON and _loss_curves(problem):
            candidates.append(Newton())
    elif problem.curvature_cost <= _MOST_FOR_GAUSS_NEWTON and _loss_curves(problem):
        candidates.append(LevenbergMarquardt())
    return next((solver for solver in candidates if not solver.objection(problem)), LBFGS())


def _loss_curves(problem: Problem) -> bool:
    """Whether the loss has curvature to use. One that declares nothing is asked at zero scores."""
    if problem.loss.smooth:
        return True
    targets = problem.targets[:1, :, :256]
    scores = problem.weights.new_zeros(1, problem.outputs, targets.shape[2])
    try:
        curvatures = problem.loss.curvatures(scores, targets)
    except RuntimeError:
        return False  # Autograd cannot differentiate this loss twice.
    return bool((curvatures != 0).any())


def check_solver(solver: Solver[Any], problem: Problem, statement: Statement) -> None:
    if lack := solver.objection(problem):
        better = foregone_solver(statement) or choose_solver(problem)
        raise ValueError(
            f"solver {solver.name} needs {lack}; leave solver= out to get {better.name}"
        )


def default_restarts(statement: Statement) -> int:
    """Many for a small `ReLUNet`; one for any other module, whose weights may be pretrained."""
    if len(statement.structure.chain) < 2:
        return 1
    size = statement.layout.size
    nets = [part for part in statement.module.modules() if isinstance(part, ReLUNet)]
    if not any(sum(p.numel() for p in net.parameters()) == size for net in nets):
        return 1
    cost = (statement.train.rows * statement.outputs + size) * size**2
    return min(max(int(_MOST_FOR_RESTARTS / cost), 1), _RESTARTS)
