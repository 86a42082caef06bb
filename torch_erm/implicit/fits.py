"""The fits that derivatives start from."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_erm.hypotheses.enumerable import Enumerable
from torch_erm.problem.problem import Problem
from torch_erm.problem.statement import Statement
from torch_erm.training.batch import Batch
from torch_erm.training.chunks import plan_chunks
from torch_erm.training.environment import seeded
from torch_erm.training.options import Options
from torch_erm.training.task import Task

_MEMORY = 512e6


def solve_in_chunks(task: Task, options: Options, fits: int) -> Iterator[tuple[Tensor, Batch]]:
    """Each chunk's fits, and their solved batch."""
    chunks = plan_chunks(task, options, fits, _MEMORY) if fits > 1 else [torch.zeros(1).long()]
    for members in chunks:
        part, solver = task.select(members), options.solver
        with torch.no_grad(), seeded(int(part.statement.seeds[0]), task.statement.train.y.device):
            batch = Batch(part, options, len(members), solver and solver.for_members(members))
            batch.solve()
        yield members, batch


def is_whitened(problem: Problem, s: Statement) -> bool:
    """Whether `problem` can give the Hessian of a smooth objective in whitened coordinates."""
    linear = problem.linear
    return bool(linear and linear.whitened and problem.dense and not s.loss.kinked)


def check_supported(function: str, task: Task) -> None:
    if isinstance(module := task.statement.module, Enumerable):
        raise TypeError(
            f"{function} needs derivatives, which a {type(module).__name__} does not have; "
            "erm.cross_validate(..., folds='loo') refits it instead"
        )
    for sample in filter(None, (task.statement.train, task.test)):
        if not isinstance(sample.x, Tensor) or sample.x.layout is not torch.strided:
            raise TypeError(f"{function} needs x as one dense tensor, array or data frame")
