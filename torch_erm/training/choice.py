"""Choosing a solver, and a number of restarts, from a problem's structure."""

from typing import Any

from torch import nn

from torch_erm.hypotheses import ReLUNet
from torch_erm.hypotheses.enumerable import Enumerable
from torch_erm.problem.modules import row_cost
from torch_erm.problem.problem import MAX_DENSE_SIZE, Problem
from torch_erm.problem.statement import Statement
from torch_erm.problem.streamed import StreamedSample, total_rows
from torch_erm.solvers import (
    LBFGS,
    AugmentedLagrangian,
    FirstOrder,
    InteriorPoint,
    LeastSquares,
    LevenbergMarquardt,
    Newton,
    NewtonCG,
    ProximalGradient,
    Solver,
    WorkingSet,
)
from torch_erm.solvers.exhaustive import Exhaustive
from torch_erm.solvers.tuned_adam import TunedAdam

# Costs are multiplications for one step of one problem.
_MOST_FOR_NEWTON = 2e11
_MOST_FOR_GAUSS_NEWTON = 2e9
_MOST_FOR_FULL_BATCH = 5e7
_MOST_FOR_RESTARTS = 2e8
_RESTARTS = 16
_MOST_FOR_SPARSE_NEWTON = 500
_MOST_FOR_A_NET = 4e8
_FEW_ROWS = 1000
_SMALL = 200
"""A model with so few parameters is a formula to be solved, not a network to be trained."""


def foregone_solver(
    statement: Statement, batch_size: int | None = None, epochs: int | None = None
) -> Solver[Any] | None:
    """The solver that the statement alone decides, if any.

    That is Adam where training is random, or a pass over the data is too dear for a line search.
    """
    structure, train = statement.structure, statement.train
    if isinstance(statement.module, Enumerable):
        return Exhaustive()
    if structure.linear or structure.sparse_layer is not None:
        return None
    rows, size = total_rows(train), statement.layout.size
    layers = [part for part in statement.module.modules() if isinstance(part, nn.Linear)]
    # A full-batch method would spend all its steps on such a net, and only to fit the noise.
    large = sum(layer.weight.requires_grad for layer in layers) > 1 and size > _SMALL
    large &= rows > _FEW_ROWS and rows * size**2 > _MOST_FOR_A_NET
    if structure.chain:
        large |= size > MAX_DENSE_SIZE and rows * size > _MOST_FOR_FULL_BATCH
    else:
        cost = row_cost(statement.module, train.x[0])
        # Convolutional, recurrent and attention layers use each weight at many positions.
        large |= size > _SMALL and cost.shares_weights
        large |= (
            size > MAX_DENSE_SIZE
            and rows * (cost.multiplications + cost.activations) > _MOST_FOR_FULL_BATCH
        )
    if isinstance(train, StreamedSample):
        large |= size > _SMALL
        if train.own_batches:
            batch_size = min(train.largest_batch, 512)
    return TunedAdam(rows, batch_size, epochs) if structure.stochastic or large else None


def choose_solver(problem: Problem) -> Solver[Any]:
    candidates: list[Solver[Any]] = []
    if problem.terms:
        if not problem.loss.kinked and not _loss_curves(problem):
            candidates.append(LBFGS())  # A user's loss may have kinks that it does not declare.
        candidates += [ProximalGradient(), AugmentedLagrangian(), LBFGS()]
        return next(
            (solver for solver in candidates if not solver.objection(problem)), FirstOrder()
        )
    if problem.linear:
        candidates += [LeastSquares(), WorkingSet(), InteriorPoint()]
        if problem.linear.sparse:
            cheap = problem.model.size <= _MOST_FOR_SPARSE_NEWTON
            candidates += [Newton()] * cheap + [NewtonCG()] if _loss_curves(problem) else []
            candidates.append(AugmentedLagrangian())
        elif problem.curvature_cost <= _MOST_FOR_NEWTON and _loss_curves(problem):
            # Straight arms, as Huber's, leave a rare feature without curvature.
            candidates += [Newton()] * (problem.loss.pieces(problem.targets[..., :1]) is None)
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
    except (RuntimeError, ValueError):
        return False  # It has no second derivative, or refuses a score of zero.
    return bool((curvatures != 0).any())


def check_solver(solver: Solver[Any], problem: Problem, statement: Statement) -> None:
    if lack := solver.objection(problem):
        better = foregone_solver(statement) or choose_solver(problem)
        raise ValueError(
            f"solver {solver.name} needs {lack}; leave solver= out to get {better.name}"
        )


def default_restarts(statement: Statement) -> int:
    """Many for a small `ReLUNet`; one for any other module, whose weights may be pretrained."""
    if len(statement.structure.chain) < 2 or isinstance(statement.train, StreamedSample):
        return 1
    size = statement.layout.size
    nets = [part for part in statement.module.modules() if isinstance(part, ReLUNet)]
    if not any(sum(p.numel() for p in net.parameters()) == size for net in nets):
        return 1
    cost = (statement.train.rows * statement.outputs + size) * size**2
    return min(max(int(_MOST_FOR_RESTARTS / cost), 1), _RESTARTS)
