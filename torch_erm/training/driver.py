"""The one loop that runs any solver on B problems: budgets, stopping, statuses and restarts."""

import functools
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_erm.problem.problem import Problem
from torch_erm.problem.team import ALONE, Team
from torch_erm.solvers import Solver, State
from torch_erm.solvers.base import Tolerance
from torch_erm.stacked import Stacked
from torch_erm.status import CODE, Status
from torch_erm.training.early_stopping import Best, EarlyStopping
from torch_erm.training.environment import diverging, random_states, restore_random_states
from torch_erm.training.judge import DROPPED, RUNNING, Judge
from torch_erm.training.resuming.checkpoint import Checkpoint
from torch_erm.training.rivalry import Rivalry

_MATRIX_ENTRIES = 2**23
_PERFECT = 1e-9
_MOST_ROUNDS = 10
_IDLE_ROUNDS = 4
_WORTHWHILE = 2e-3


class Progress(NamedTuple):
    """What observers are shown after each step."""

    solver: str
    spent: Tensor
    """The steps that earlier solvers took on each member."""
    step: int
    budget: int
    members: Tensor
    state: State
    validation: Tensor | None = None


Observer = Callable[[Progress], bool | None]
"""It may return `True` to end the fit."""
Vary = Callable[[Tensor, Tensor, int], Tensor]
"""New starts, given their fits' best points, the members to restart, and the round."""


@dataclass
class Outcome(Stacked):
    point: Tensor
    objective: Tensor
    risk: Tensor
    residual: Tensor
    status: Tensor
    """Indices into `STATUSES`."""
    steps: Tensor


@dataclass
class _Flight(Stacked):
    """The members of a stage that are still running."""

    members: Tensor
    spent: Tensor
    state: State
    judge: Judge
    best_point: Tensor
    best: Tensor
    step: int = 0
    due: int = 0
    """The step of the next look."""


@dataclass
class Run:
    """Minimise from each of `start`'s points. Each `restarts` in a row compete for one fit."""

    problem: Problem
    start: Tensor
    restarts: int = 1
    tol: float | None = None
    vary: Vary | None = None
    observers: list[Observer] = field(default_factory=list)
    every_step: bool = False
    """Whether the observers must see every step."""
    stopping: EarlyStopping | None = None
    deadline: float = math.inf
    """On `time.monotonic`'s clock."""
    checkpoint: Checkpoint | None = None
    team: Team = ALONE

    def __post_init__(self) -> None:
        unknown = self.start.new_full((len(self.start),), torch.inf)
        codes = torch.full_like(unknown, RUNNING, dtype=torch.long)
        self.outcome = Outcome(
            self.start, unknown, unknown, unknown, codes, torch.zeros_like(codes)
        )
        self.solvers: list[str] = []
        self.starts = torch.full_like(codes[:: self.restarts], self.restarts)
        self.fault: str | None = None
        self.cut_short = False
        """Whether the clock or an observer has ended the run."""
        self._flight: _Flight | None = None
        self._best: Best | None = None
        self._ended: list[tuple[Outcome, bool]] = []
        """The outcome after each stage, from which a resumed run retraces its way."""
        self._stages = 0

    def move_start(self, start: Tensor) -> None:
        self.start = self.outcome.point = start

    def minimise(self, solver: Solver[Any], max_steps: int) -> None:
        members = torch.arange(len(self.start), device=self.start.device)
        if self.stopping is not None:
            self._best = self.stopping.blank(self.start)
        if self.checkpoint is not None:
            self._ended, self._best = self.checkpoint.recall("stages", ([], self._best))
            self.checkpoint.track("stages", lambda: (self._ended, self._best))
        self._stage(solver, members, max_steps, contest=True)
        if self.vary is not None:
            self._retry_near_winners(self.vary, solver, members, max_steps)
        while (successor := solver.successor(self.problem)) is not None:
            winners = self.winners()
            stalled = winners[self.outcome.status[winners] == CODE[Status.STALLED]]
            if not len(stalled):
                break
            # A successor may form matrices that the first solver, and so the chunk, did not need.
            for some in stalled.split(max(_MATRIX_ENTRIES // self.start.shape[1] ** 2, 1)):
                self._stage(successor, some, max_steps, contest=False)
            solver = successor
        self._restore_best()

    def _restore_best(self) -> None:
        """Go back to the weights of least validation risk. That counts as one more step."""
        if (best := self._best) is None:
            return
        last = self.outcome
        earlier = (best.step < last.steps) & best.validation.isfinite()
        status = last.status.masked_fill(
            last.status != CODE[Status.DIVERGED], CODE[Status.EARLY_STOPPED]
        )
        back = Outcome(best.point, best.objective, best.risk, best.residual, status, last.steps + 1)
        self.outcome = back.where(earlier & (last.status != DROPPED), last)

    def _retry_near_winners(
        self, vary: Vary, solver: Solver[Any], members: Tensor, max_steps: int
    ) -> None:
        """Restart the losers from variations of their winner, for as long as that pays."""
        fit, idle = members // self.restarts, torch.zeros_like(self.winners())
        for number in range(_MOST_ROUNDS):
            winners = self.winners()
            before, status = self.outcome.objective[winners], self.outcome.status[winners]
            settled = (status == CODE[Status.STATIONARY]) | (status == CODE[Status.STALLED])
            trying = settled & (idle < _IDLE_ROUNDS) & ~self.is_perfect(before)
            losers = members[trying[fit] & (members != winners[fit])]
            if self.cut_short or not len(losers):
                return
            fresh = self.outcome.select(losers)
            fresh.point = vary(self.outcome.point[winners[fit[losers]]], losers, number)
            fresh.objective, fresh.steps = fresh.objective + torch.inf, 0 * fresh.steps
            fresh.status = torch.full_like(fresh.status, RUNNING)
            self.outcome = self.outcome.put(losers, fresh)
            self.starts += trying * (self.restarts - 1)
            self._stage(solver, losers, max_steps, contest=True)
            after = self.outcome.objective[self.winners()]
            idle = (idle + 1) * (before - after < _WORTHWHILE * before.abs())

    def is_perfect(self, objectives: Tensor) -> Tensor:
        """Whether each fit's objective is too near its lower bound for another start to matter."""
        return self.problem.headroom(objectives) <= self._perfect

    @functools.cached_property
    def _perfect(self) -> Tensor:
        return _PERFECT * self.problem.baseline()[:: self.restarts]

    def winners(self) -> Tensor:
        """The member of each fit with the lowest objective."""
        first = torch.arange(0, len(self.start), self.restarts, device=self.start.device)
        if self.restarts == 1:
            return first
        status, worst = self.outcome.status, torch.finfo(self.outcome.objective.dtype).max
        objectives = self.outcome.objective.nan_to_num(worst, worst)
        objectives = objectives.masked_fill(status == CODE[Status.DIVERGED], worst)
        objectives = objectives.masked_fill(status == DROPPED, torch.inf)
        return first + objectives.view(-1, self.restarts).argmin(1)

    def salvage(self) -> None:
        """After an interruption, put each running member's best point in the outcome."""
        if (flight := self._flight) is not None:
            own = self.outcome.select(flight.members)
            best = own.replace(point=flight.best_point, objective=flight.best)
            self.outcome = self.outcome.put(flight.members, best)
        if self._best is not None:
            self.outcome.steps = self._best.step + 1
            self._restore_best()

    def _stage(self, solver: Solver[Any], members: Tensor, max_steps: int, contest: bool) -> None:
        if self.cut_short:
            return
        if solver.name not in self.solvers:
            self.solvers.append(solver.name)
        self._stages += 1
        if self._stages <= len(self._ended):
            self.outcome, self.cut_short = self._ended[self._stages - 1]
            return
        self._fly(solver, members, max_steps, contest)
        self._flight = None
        if self.checkpoint is not None:
            self._ended.append((self.outcome, self.cut_short))
            self.checkpoint.forget("running", "flight")

    def _fly(self, solver: Solver[Any], members: Tensor, max_steps: int, contest: bool) -> None:
        everyone = len(members) == len(self.start)
        problem = self.problem if everyone else self.problem.select(members)
        if solver.holds_rows:
            problem = problem.undivided() or problem
        tolerance = solver.tolerance(problem) if self.tol is None else Tolerance(self.tol, self.tol)
        state = (solver if everyone else solver.for_members(members)).start(
            problem, self.outcome.point[members], tolerance.target
        )
        spent, best = (
            self.outcome.steps[members],
            state.at.objective.nan_to_num(torch.inf, torch.inf),
        )
        judge = Judge(problem, state, tolerance, max_steps - spent, solver)
        flight = _Flight(members, spent, state, judge, state.at.point, best)
        rivalry = None
        if contest and self.restarts > 1 and solver.descends:
            rivalry = Rivalry(self.outcome.objective, self.restarts, self.is_perfect)
        saving = self.checkpoint is not None and solver.resumable
        looked = False
        if saving:
            problem, flight, looked = self._resumed(problem, flight, rivalry)
        late = False
        while True:
            self._flight = flight
            if not (looked or flight.state.midway):
                shown = solver.name if (flight.step or contest) and not late else None
                keep = self._look(problem, flight, rivalry, shown, max_steps, late)
                if keep is not None:
                    if not len(keep):
                        return
                    problem, self._flight = problem.select(keep), flight.select(keep)
                    flight = self._flight
                watched = self.every_step or self.stopping is not None
                flight.due = flight.step + (
                    1 if watched else flight.judge.steps_unjudged(flight.step)
                )
            looked = False
            late = self.deadline < math.inf and self.team.any(time.monotonic() >= self.deadline)
            if self.checkpoint is not None and saving:
                self.checkpoint.save_if_due()
            if late:
                if self.checkpoint is not None:
                    self.checkpoint.close(save=saving)
                if flight.state.midway:
                    flight.state, flight.step = (
                        solver.settle(problem, flight.state),
                        flight.step + 1,
                    )
                continue
            # Each worker needs its own dropout masks, from a state that they all share.
            apart = self.team.size > 1 and problem.stochastic
            with diverging(self.team.rank, self.start.device) if apart else nullcontext():
                flight.state, taken = solver.leap(problem, flight.state, flight.due - flight.step)
            flight.step += taken

    def _resumed(
        self, problem: Problem, flight: _Flight, rivalry: Rivalry | None
    ) -> tuple[Problem, _Flight, bool]:
        """Have the stage saved from now on. If it was saved before, go on from there."""
        checkpoint, device = self.checkpoint, self.start.device
        assert checkpoint is not None
        checkpoint.track("running", lambda: self._flight and self._flight.members)
        checkpoint.track(
            "flight", lambda: (self._flight, self.outcome, rivalry, random_states(device))
        )
        if (running := checkpoint.recall("running")) is None:
            return problem, flight, False
        if len(running) < len(flight.members):
            keep = torch.isin(flight.members, running).nonzero()[:, 0]
            problem, flight = problem.select(keep), flight.select(keep)
        flight, self.outcome, _, states = checkpoint.recall("flight", (flight, None, rivalry))
        restore_random_states(device, states)
        return problem, flight, True

    def _look(
        self,
        problem: Problem,
        flight: _Flight,
        rivalry: Rivalry | None,
        shown: str | None,
        max_steps: int,
        late: bool,
    ) -> Tensor | None:
        """Show the step to the observers, and judge it. If some members end, return the others."""
        state, at, members = flight.state, flight.state.at, flight.members
        improved, steps = at.objective < flight.best, flight.spent + flight.step
        flight.best_point = torch.where(improved[:, None], at.point, flight.best_point)
        flight.best = torch.where(improved, at.objective, flight.best)
        validation = waited = None
        if self.stopping is not None and self._best is not None:
            validation = self.stopping.risk_of(problem.parameters(at.point), members)
            now = Best(at.point, at.objective, at.risk, state.residual, validation, steps)
            self._best, waited = self.stopping.updated(self._best, members, now)
        halt = Status.BUDGET if late else None
        if shown is not None:
            progress = Progress(
                shown, flight.spent, flight.step, max_steps, members, state, validation
            )
            asked = any([observer(progress) for observer in self.observers])  # noqa: C419
            if self.every_step and self.team.any(asked):
                halt = Status.EARLY_STOPPED
        self.cut_short, self.fault = halt is not None, state.fault
        hopeless = None if rivalry is None else rivalry.hopeless(members, at.objective)
        codes = flight.judge.verdicts(state, flight.step, hopeless, waited, halt)
        if codes is None:
            return None
        done, lost = (codes != RUNNING).nonzero()[:, 0], codes == CODE[Status.DIVERGED]
        point = torch.where(lost[:, None], flight.best_point, at.point)
        objective = torch.where(lost, flight.best, at.objective)
        ended = Outcome(point, objective, at.risk, state.residual, codes, steps)
        whole = len(done) == len(self.start)
        self.outcome = ended if whole else self.outcome.put(members[done], ended.select(done))
        return (codes == RUNNING).nonzero()[:, 0]
