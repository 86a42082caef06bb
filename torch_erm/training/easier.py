"""Better starts, from solving an easier problem first."""

import torch
from torch import Tensor

from torch_erm.problem.problem import Problem
from torch_erm.solvers import Newton, Solver
from torch_erm.training.choice import choose_solver
from torch_erm.training.driver import Run

_ROWS_PER_COORDINATE = 100


def improved_start(problem: Problem, solver: Solver, start: Tensor, restarts: int) -> Tensor:  # type: ignore[type-arg]
    if problem.loss.surrogate is not None:
        return _from_surrogate(problem, start, restarts)
    stride = problem.rows // (_ROWS_PER_COORDINATE * max(problem.model.size, 20))
    if isinstance(solver, Newton) and stride >= 8:
        return _from_some_rows(problem, solver, start, stride)
    return start


def _from_surrogate(problem: Problem, start: Tensor, restarts: int) -> Tensor:
    """A loss that is flat far from the boundary needs each first start to be near a good one."""
    firsts = torch.arange(0, len(start), restarts, device=start.device)
    hard = problem.select(firsts)
    easier = hard.replace(loss=problem.loss.surrogate)
    run = Run(easier, start[firsts])
    run.minimise(choose_solver(easier), 300)
    before, after = (
        hard.with_penalty(hard.evaluate(p)).objective for p in (run.start, run.outcome.point)
    )
    better = ~(before <= after) | (problem.constraint is not None)
    return start.index_copy(0, firsts, torch.where(better[:, None], run.outcome.point, run.start))


def _from_some_rows(problem: Problem, solver: Newton, start: Tensor, stride: int) -> Tensor:
    """The early steps, which are far from the optimum, do not need every row."""
    run = Run(problem.for_rows(stride), start, tol=3e-2)
    run.minimise(solver, 20)
    return torch.where(run.converged()[:, None], run.outcome.point, start)
