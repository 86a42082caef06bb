"""The one loop that runs any solver on B problems: budgets, stopping, statuses and restarts."""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_erm.problem.problem import Problem
from torch_erm.solvers import Solver, State
from torch_erm.solvers.base import Tolerance
from torch_erm.stacked import Stacked
from torch_erm.status import Status

STATUSES = list(Status)
CODE = {status: code for code, status in enumerate(STATUSES)}
_RUNNING, _DROPPED = -1, -2

_MATRIX_ENTRIES = 2**23
_BLOW_UP = 1e4
_LOOKS_PER_DOUBLING = 16
_PACE_WINDOW = 4
_HORIZON = 10
_PERFECT = 1e-9
_MOST_ROUNDS = 10
_IDLE_ROUNDS = 4
_WORTHWHILE = 2e-3


def sparse_stride(step: int, per_doubling: int) -> int:
    """A power of two that leaves about `per_doubling` multiples between `step` and twice that."""
    return 1 << max((step // per_doubling).bit_length() - 1, 0)


class Progress(NamedTuple):
    """What observers are shown after each step."""

    solver: str
    spent: Tensor
    """The steps that earlier solvers took on each member."""
    step: int
    budget: int
    members: Tensor
    state: State


Observer = Callable[[Progress], None]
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
class Run:
    """Minimise from each of `start`'s points. Each `restarts` in a row compete for one fit."""

    problem: Problem
    start: Tensor
    restarts: int = 1
    tol: float | None = None
    vary: Vary | None = None
    observers: list[Observer] = field(default_factory=list)

    def __post_init__(self) -> None:
        unknown = self.start.new_full((len(self.start),), torch.inf)
        codes = torch.full_like(unknown, _RUNNING, dtype=torch.long)
        self.outcome = Outcome(
            self.start, unknown, unknown, unknown, codes, torch.zeros_like(codes)
        )
        self.solvers: list[str] = []
        self.starts = torch.full_like(codes[:: self.restarts], self.restarts)
        self._live: tuple[Tensor, Tensor, Tensor] | None = None

    def move_start(self, start: Tensor) -> None:
        self.start = self.outcome.point = start

    def minimise(self, solver: Solver[Any], max_steps: int) -> None:
        members = torch.arange(len(self.start), device=self.start.device)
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
            if not len(losers):
                return
            fresh = self.outcome.select(losers)
            fresh.point = vary(self.outcome.point[winners[fit[losers]]], losers, number)
            fresh.objective, fresh.steps = fresh.objective + torch.inf, 0 * fresh.steps
            fresh.status = torch.full_like(fresh.status, _RUNNING)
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
        objectives = objectives.masked_fill(status == _DROPPED, torch.inf)
        return first + objectives.view(-1, self.restarts).argmin(1)

    def salvage(self) -> None:
        """After an interruption, put each running member's best point in the outcome."""
        if self._live is not None:
            members, point, objective = self._live
            best = self.outcome.select(members).replace(point=point, objective=objective)
            self.outcome = self.outcome.put(members, best)

    def _stage(self, solver: Solver[Any], members: Tensor, max_steps: int, contest: bool) -> None:
        everyone = len(members) == len(self.start)
        problem = self.problem if everyone else self.problem.select(members)
        tolerance = solver.tolerance(problem) if self.tol is None else Tolerance(self.tol, self.tol)
        state = (solver if everyone else solver.for_members(members)).start(
            problem, self.outcome.point[members], tolerance.target
        )
        spent = self.outcome.steps[members]
        if solver.name not in self.solvers:
            self.solvers.append(solver.name)
        judge = _Judge(problem, state, tolerance, max_steps - spent, solver)
        rivalry = _Rivalry(self) if contest and self.restarts > 1 and solver.descends else None
        best_point, best = state.at.point, state.at.objective.nan_to_num(torch.inf, torch.inf)
        step = 0
        while True:
            at = state.at
            improved = at.objective < best
            best_point = torch.where(improved[:, None], at.point, best_point)
            best = torch.where(improved, at.objective, best)
            self._live = (members, best_point, best)
            if step or contest:
                progress = Progress(solver.name, spent, step, max_steps, members, state)
                for observer in self.observers:
                    observer(progress)
            hopeless = None if rivalry is None else rivalry.hopeless(members, at.objective)
            codes = judge.verdicts(state, step, hopeless)
            if codes is not None:
                done, keep = (
                    (codes != _RUNNING).nonzero()[:, 0],
                    (codes == _RUNNING).nonzero()[:, 0],
                )
                lost = codes == CODE[Status.DIVERGED]
                point = torch.where(lost[:, None], best_point, at.point)
                objective = torch.where(lost, best, at.objective)
                ended = Outcome(point, objective, at.risk, state.residual, codes, spent + step)
                whole = len(done) == len(self.start)
                self.outcome = (
                    ended if whole else self.outcome.put(members[done], ended.select(done))
                )
                if not len(keep):
                    self._live = None
                    return
                members, spent, best_point, best = (
                    t[keep] for t in (members, spent, best_point, best)
                )
                problem, state, judge = problem.select(keep), state.select(keep), judge.select(keep)
            state, taken = solver.leap(problem, state, judge.steps_unjudged(step))
            step += taken


class _Judge(Stacked):
    """Decides which members stop, and why."""

    def __init__(
        self,
        problem: Problem,
        state: State,
        tolerance: Tolerance,
        budget: Tensor,
        solver: Solver[Any],
    ) -> None:
        self.tolerance, self.budget, self.earliest_end = tolerance, budget, int(budget.min())
        self.success = Status.OPTIMAL if problem.convex or solver.exact else Status.STATIONARY
        self.ceiling = state.at.objective + _BLOW_UP * state.at.size
        # A method that the user runs for its own sake is not stopped for separating the classes.
        self.separated = problem.separation_level() if solver.descends else None

    def steps_unjudged(self, step: int) -> int:
        """How many steps may pass before the next look: a small share of those already taken."""
        return max(min(sparse_stride(step, _LOOKS_PER_DOUBLING), self.earliest_end - step), 1)

    def verdicts(self, state: State, step: int, hopeless: Tensor | None) -> Tensor | None:
        """A code for each member, or `None` if all go on. Later rules override earlier ones."""
        objective, residual = state.at.objective, state.residual
        rules: list[tuple[Tensor | None, int]] = [(hopeless, _DROPPED)]
        if state.stalled is not None:
            rules.append((state.stalled, CODE[Status.STALLED]))
        if step >= self.earliest_end:
            spent = self.budget <= step
            rules.insert(1, (spent, CODE[Status.BUDGET]))
            rules.append((spent & (objective > self.ceiling), CODE[Status.DIVERGED]))
        converged = residual <= self.tolerance.target
        if state.stalled is not None:
            converged |= state.stalled & (residual <= self.tolerance.acceptable)
        rules.append((converged, CODE[self.success]))
        rules.append((state.unbounded, CODE[Status.NO_MINIMISER]))
        if self.separated is not None:
            rules.append((objective < self.separated, CODE[Status.NO_MINIMISER]))
        rules.append((~objective.isfinite() | residual.isnan(), CODE[Status.DIVERGED]))
        active = [(mask, code) for mask, code in rules if mask is not None]
        if not torch.stack([mask for mask, _ in active]).any():
            return None
        codes = torch.full_like(self.budget, _RUNNING)
        for mask, code in active:
            codes.masked_fill_(mask, code)
        return codes


class _Rivalry:
    """Drops restarts that, at their recent pace, will not catch up with the best of their fit."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.recent: deque[Tensor] = deque([run.outcome.objective], maxlen=_PACE_WINDOW + 1)

    def hopeless(self, members: Tensor, objective: Tensor) -> Tensor:
        now = self.recent[-1].index_copy(0, members, objective.nan_to_num(torch.inf, torch.inf))
        self.recent.append(now)
        each = now.view(-1, self.run.restarts)
        leader = each.amin(1, keepdim=True)
        allowance = _HORIZON * (self.recent[0].view_as(each) - each)
        allowance = allowance.masked_fill(self.run.is_perfect(leader[:, 0])[:, None], 0)
        hopeless = (each - leader > allowance).flatten()
        now.masked_fill_(hopeless, torch.inf)
        return hopeless[members]
