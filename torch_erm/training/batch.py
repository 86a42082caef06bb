"""Some fits that are solved together: from a task to their parameters and statuses."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_erm.data.sparse import SparseRows
from torch_erm.problem.build import build_problem
from torch_erm.problem.layout import Params
from torch_erm.problem.problem import Problem
from torch_erm.problem.sparse import sparse_problem
from torch_erm.problem.streamed import (
    StreamedProblem,
    StreamedSample,
    on_excerpt,
    streamed_problem,
    with_streamed_statistics,
)
from torch_erm.problem.summed import among
from torch_erm.problem.team import ALONE, Team
from torch_erm.solvers import Newton, Solver
from torch_erm.stacked import Stacked
from torch_erm.status import CODE, Status
from torch_erm.training import choice, verdict
from torch_erm.training.driver import Run
from torch_erm.training.early_stopping import EarlyStopping
from torch_erm.training.environment import unchecked_distributions
from torch_erm.training.lookup import LookupForm
from torch_erm.training.measure import excerpt_index, validation_risk
from torch_erm.training.options import Options
from torch_erm.training.starts import Starts
from torch_erm.training.surrogate import start_from_surrogate
from torch_erm.training.task import Task

_HEAVY_ROW = 100_000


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


def _problem(task: Task, own_coordinates: bool, members: int, team: Team) -> Problem:
    s, form = task.statement, task.predictor.form
    if s.structure.sparse_layer is not None and not own_coordinates and len(s.train.x) == 1:
        assert isinstance(form, LookupForm)
        (rows,) = (part for part in form.rows_at(s.train.x[0])[:1] if isinstance(part, SparseRows))
        return sparse_problem(s, rows)
    if isinstance(s.train, StreamedSample):
        return streamed_problem(s, own_coordinates, members, team)
    return among(team, build_problem(s, own_coordinates, members))


def _excerpt(problem: Problem) -> Problem | None:
    """Where the model's arithmetic, not the loop around it, takes the time of an epoch."""
    if isinstance(problem, StreamedProblem):
        return on_excerpt(problem)
    rows, work = max(problem.rows // 128, 128), problem.model.multiplications
    if work < _HEAVY_ROW or problem.rows < 4 * rows or not problem.weights.all():
        return None
    whole = problem.undivided()
    assert whole is not None
    part = whole.on_rows(excerpt_index(problem.rows, rows)[None].to(problem.weights.device))
    return part.scaled(1 / part.weights.sum(1, keepdim=True))


class Batch:
    """Making one checks that the solver suits the problem; nothing is trained until `solve`."""

    def __init__(
        self,
        task: Task,
        options: Options,
        fits: int,
        solver: Solver[Any] | None,
        team: Team = ALONE,
    ) -> None:
        statement = task.statement.replace(train=task.statement.train.without_idle_rows())
        if isinstance(statement.train, StreamedSample):
            statement = with_streamed_statistics(statement)
        else:
            statement = statement.with_statistics()
        self.task, self.options, self.fits = task.replace(statement=statement), options, fits
        solver = solver or choice.foregone_solver(statement, options.batch_size, options.max_steps)
        # Restarts hunt for the lowest train risk, which early stopping is there to avoid.
        alone = solver is not None or task.validation is not None
        restarts = options.restarts or (1 if alone else choice.default_restarts(statement))
        own_coordinates = solver is not None and solver.own_coordinates
        problem = _problem(self.task, own_coordinates, fits * restarts, team)
        self.solver = solver or choice.choose_solver(problem)
        if self.solver.own_coordinates and not own_coordinates:
            problem = _problem(self.task, True, fits * restarts, team)
        choice.check_solver(self.solver, problem, statement)
        problem.compiled = bool(options.compile)
        if self.solver.precision is not None:
            problem.model = problem.model.replace(precision=self.solver.precision)
        if self.solver.batch_size is not None or (problem.own_batches and own_coordinates):
            problem.model = problem.model.for_minibatches()
            problem.excerpt = _excerpt(problem) if restarts == 1 else None

        self.problem = problem
        if restarts > 1 and fits > 1:
            owners = torch.arange(fits, device=problem.weights.device).repeat_interleave(restarts)
            problem, self.solver = problem.select(owners), self.solver.for_members(owners)
        starts = Starts(self.task, problem, fits, restarts)
        self.run = Run(problem, starts.first(options.fresh), restarts, options.tol, team=team)
        if options.restarts is None and restarts > 1:
            self.run.vary = starts.again
        if task.validation is not None:
            self.run.stopping = EarlyStopping(
                lambda params, members: validation_risk(self.task, params, members // restarts),
                options.patience,
            )
        asked = [n for n in (options.max_steps, self.solver.chosen_steps) if n is not None]
        self.budget = min(asked, default=self.solver.default_steps(problem))

    def solve(self) -> None:
        run = self.run
        unasked = self.options.solver is None and not self.solver.exact
        with unchecked_distributions():
            if unasked and run.problem.loss.surrogate is not None and not self.solver.batch_size:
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
        if not isinstance(self.solver, Newton) and self.problem.undivided() is not None:
            lacking = verdict.lacks_minimiser(self.task.statement, found.params)
            if lacking is not None:
                for status in (Status.DIVERGED, Status.EARLY_STOPPED):
                    lacking &= found.status != CODE[status]
                found.status = found.status.masked_fill(lacking, CODE[Status.NO_MINIMISER])
        return found
