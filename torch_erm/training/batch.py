"""Some fits that are solved together: from a task to their parameters and statuses."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_erm.problem.build import build_problem
from torch_erm.problem.layout import Params
from torch_erm.solvers import Newton, Solver
from torch_erm.stacked import Stacked
from torch_erm.status import Status
from torch_erm.training import choice, verdict
from torch_erm.training.driver import CODE, Run
from torch_erm.training.options import Options
from torch_erm.training.starts import Starts
from torch_erm.training.surrogate import start_from_surrogate
from torch_erm.training.task import Task


@dataclass
class Solution(Stacked):
    params: Params
    """Parameters and learned buffers, in the module's dtypes."""
    status: Tensor
    steps: Tensor
    residual: Tensor
    risk: Tensor
    """As the solver found it, before the weights were rounded."""
    penalty: Tensor


class Batch:
    """Making one checks that the solver suits the problem; nothing is trained until `solve`."""

    def __init__(self, task: Task, options: Options, fits: int, solver: Solver[Any] | None) -> None:
        statement = task.statement.replace(train=task.statement.train.without_idle_rows())
        statement = statement.with_statistics()
        self.task, self.options, self.fits = task.replace(statement=statement), options, fits
        solver = solver or choice.foregone_solver(statement)
        restarts = options.restarts or (1 if solver else choice.default_restarts(statement))
        own_coordinates = solver is not None and solver.own_coordinates
        problem = build_problem(statement, own_coordinates, fits * restarts)
        problem.compiled = bool(options.compile)
        self.solver = solver or choice.choose_solver(problem)
        if self.solver.own_coordinates and not own_coordinates:
            problem = build_problem(statement, True, fits * restarts)
        choice.check_solver(self.solver, problem, statement)
        self.problem = problem
        if restarts > 1 and fits > 1:
            owners = torch.arange(fits, device=problem.weights.device).repeat_interleave(restarts)
            problem, self.solver = problem.select(owners), self.solver.for_members(owners)
        starts = Starts(self.task, problem, fits, restarts)
        self.run = Run(problem, starts.first(options.fresh), restarts, options.tol)
        if options.restarts is None and restarts > 1:
            self.run.vary = starts.again
        asked = [n for n in (options.max_steps, self.solver.chosen_steps) if n is not None]
        self.budget_was_asked = bool(asked)
        self.budget = min(asked, default=self.solver.default_steps(problem))

    def solve(self) -> None:
        run = self.run
        unasked = self.options.solver is None and not self.solver.exact
        if unasked and run.problem.loss.surrogate is not None:
            run.move_start(start_from_surrogate(run.problem, run.start, run.restarts))
        run.minimise(self.solver, self.budget)

    @property
    def solver_names(self) -> str:
        return ", then ".join(self.run.solvers)

    @property
    def ranks(self) -> Tensor | None:
        linear = self.problem.linear
        if linear is None or linear.whitened is None or self.problem.ridge is not None:
            return None
        return linear.whitened.rank.expand(self.fits)

    def best_so_far(self) -> Solution:
        statement, outcome = self.task.statement, self.run.outcome.select(self.run.winners())
        decoded, dtypes = self.problem.parameters(outcome.point), statement.layout.dtypes
        params = {name: value.to(dtypes[name]) for name, value in decoded.items()}
        # Weights can be finite in the solver's float64 and yet overflow the module's dtype.
        finite = statement.layout.flatten(params, torch.float64).isfinite().all(1)
        status = outcome.status.masked_fill(~finite, CODE[Status.DIVERGED])
        params |= {n: s.expand(self.fits, *s.shape[1:]) for n, s in statement.statistics.items()}
        penalty = (outcome.objective - outcome.risk).double()
        return Solution(
            params, status, outcome.steps, outcome.residual.double(), outcome.risk.double(), penalty
        )

    def solution(self) -> Solution:
        found = self.best_so_far()
        if not isinstance(self.solver, Newton):
            lacking = verdict.lacks_minimiser(self.task.statement, found.params)
            if lacking is not None:
                lacking &= found.status != CODE[Status.DIVERGED]
                found.status = found.status.masked_fill(lacking, CODE[Status.NO_MINIMISER])
        return found
