"""Splitting many fits into chunks that stay within a memory budget."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_erm.problem.modules import activations_per_row
from torch_erm.problem.problem import MAX_DENSE_SIZE
from torch_erm.problem.statement import Statement
from torch_erm.solvers import Solver
from torch_erm.training import choice
from torch_erm.training.batch import Solution
from torch_erm.training.options import Options
from torch_erm.training.task import Task

_CACHE_BYTES = 16e6
_FEWEST_FOR_CACHE = 64


def plan_chunks(task: Task, options: Options, fits: int, memory: float) -> tuple[Tensor, ...]:
    """The fits of each chunk. A path runs from its strongest penalty down."""
    s = task.statement
    solver = options.solver or choice.foregone_solver(s)
    restarts = options.restarts or (1 if solver else choice.default_restarts(s))
    size = memory // (8 * restarts * _entries_per_fit(s, solver))
    if s.train.x.is_cpu and len(s.train.x) > 1:
        size = min(size, max(_CACHE_BYTES // s.train.x[0].nbytes, _FEWEST_FOR_CACHE))
    if (
        _rows_of_zero_weight_matter(s, solver)
        and len(s.train.weights) > 1
        and not s.train.weights.all()
    ):
        size = 1
    order = torch.arange(fits)
    if _is_path(s) and s.penalty is not None:
        order = s.penalty.strength[:, 0].argsort(descending=True, stable=True)
    return order.tensor_split(math.ceil(fits / max(size, 1)))


def warm_started(task: Task, options: Options, previous: Solution) -> Task:
    """On a convex path, begin where the nearest solved neighbour ended."""
    s = task.statement
    if not _is_path(s) or options.fresh or (options.solver and options.solver.own_coordinates):
        return task
    return task.replace(current={name: previous.params[name][-1:] for name in task.current})


def _is_path(s: Statement) -> bool:
    shared = len(s.train.x) == len(s.train.y) == len(s.train.weights) == 1
    convex = s.structure.linear and s.loss.convex
    return shared and convex and s.penalty is not None and len(s.penalty.strength) > 1


def _rows_of_zero_weight_matter(s: Statement, solver: Solver[Any] | None) -> bool:
    """They would enter BatchNorm's statistics, and change which rows share a minibatch."""
    return bool(s.structure.running_buffers) or (
        solver is not None and "batch_size" in solver.settings
    )


def _entries_per_fit(s: Statement, solver: Solver[Any] | None) -> int:
    """Roughly how many numbers one start needs at its peak."""
    rows, size, row = s.train.rows, s.layout.size, s.train.x[0, 0].numel()
    width = s.layout.shapes[s.layers[0][0]][1] if s.structure.chain else row
    own_rows = len(s.train.x) > 1 or (bool(s.structure.learners) and len(s.train.weights) > 1)
    entries = 24 * rows * s.outputs + 16 * size + own_rows * rows * (row + 3 * width)
    if solver is not None and solver.own_coordinates:
        return entries + (not s.structure.linear) * 3 * rows * activations_per_row(
            s.module, s.train.x[0]
        )
    if s.structure.linear and s.proximal:
        one_part = s.constraint is None or s.penalty is None or s.penalty.quadratic
        matrix_free = solver is None and s.loss.smooth and one_part and not s.structure.learners
        return entries + 30 * size + (not matrix_free) * 5 * min(size, MAX_DENSE_SIZE) ** 2
    if s.structure.linear:
        factorised = width * min(width, rows)
        ill_conditioned_copy = rows * min(width, rows)
        return (
            entries
            + 8 * max(min(size, MAX_DENSE_SIZE) ** 2 if width <= rows else 0, factorised)
            + ill_conditioned_copy
        )
    return entries + 12 * min(size, 1000) ** 2 + 100 * size + min(rows, 256) * size * s.outputs
