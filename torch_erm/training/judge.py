"""When each member of a run is looked at, whether it stops, and why."""

from typing import Any

import torch
from torch import Tensor

from torch_erm.problem.problem import Problem
from torch_erm.solvers import Solver, State
from torch_erm.solvers.base import Tolerance
from torch_erm.stacked import Stacked
from torch_erm.status import CODE, Status

RUNNING, DROPPED = -1, -2
"""Codes for members that have no status."""

_BLOW_UP = 1e4
_FADED = 100
_LOOKS_PER_DOUBLING = 16


def sparse_stride(step: int, per_doubling: int) -> int:
    """A power of two that leaves about `per_doubling` multiples between `step` and twice that."""
    return 1 << max((step // per_doubling).bit_length() - 1, 0)


class Judge(Stacked):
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

    def verdicts(
        self,
        state: State,
        step: int,
        hopeless: Tensor | None,
        waited: Tensor | None,
        halt: Status | None,
    ) -> Tensor | None:
        """A code for each member, or `None` if all go on. Later rules override earlier ones."""
        objective, residual = state.at.objective, state.residual
        rules: list[tuple[Tensor | None, int]] = [(hopeless, DROPPED)]
        if state.stalled is not None:
            rules.append((state.stalled, CODE[Status.STALLED]))
        if step >= self.earliest_end:
            spent = self.budget <= step
            rules.insert(1, (spent, CODE[Status.BUDGET]))
            rules.append((spent & (objective > self.ceiling), CODE[Status.DIVERGED]))
        rules.append((waited, CODE[Status.EARLY_STOPPED]))
        if halt is not None:
            rules.append((torch.ones_like(residual, dtype=torch.bool), CODE[halt]))
        converged = residual <= self.tolerance.target
        if state.stalled is not None:
            converged |= state.stalled & (residual <= self.tolerance.acceptable)
        rules.append((converged, CODE[self.success]))
        rules.append((state.unbounded, CODE[Status.NO_MINIMISER]))
        if self.separated is not None:
            # On separated rows the gradient fades into rounding, which can pass for convergence.
            level = torch.where(converged, _FADED * self.separated, self.separated)
            rules.append((objective < level, CODE[Status.NO_MINIMISER]))
        rules.append((~objective.isfinite() | residual.isnan(), CODE[Status.DIVERGED]))
        if state.fault is not None:
            rules.append((torch.ones_like(residual, dtype=torch.bool), CODE[Status.DIVERGED]))
        active = [(mask, code) for mask, code in rules if mask is not None]
        if not torch.stack([mask for mask, _ in active]).any():
            return None
        codes = torch.full_like(self.budget, RUNNING)
        for mask, code in active:
            codes.masked_fill_(mask, code)
        return codes
