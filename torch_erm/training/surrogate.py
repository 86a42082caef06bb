"""A start for a non-convex loss, from the minimiser of its convex surrogate."""

import torch
from torch import Tensor

from torch_erm.problem.problem import Problem
from torch_erm.training.choice import choose_solver
from torch_erm.training.driver import Run


def start_from_surrogate(problem: Problem, start: Tensor, restarts: int) -> Tensor:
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
