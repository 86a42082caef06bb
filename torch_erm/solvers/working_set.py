"""The interior-point method on only the rows near their kink."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_erm.losses import Target
from torch_erm.losses.smoothing import Rounded
from torch_erm.problem.design import Design
from torch_erm.problem.problem import Problem
from torch_erm.solvers.base import Solver, State, Tolerance
from torch_erm.solvers.interior_point import InteriorPoint
from torch_erm.solvers.newton import Newton

_FEWEST_ROWS = 1000
_ROWS_PER_COORDINATE = 8
_FEWEST_BANDS = 4
_ROUNDING_STEPS = 12
_STEPS_PER_LOOK = 4


@dataclass(kw_only=True)
class WorkingState(State):
    stand_in: Problem
    solver: Solver[Any]
    inner: State
    band: int
    """How many rows count as near their kink."""
    steps: int


@dataclass(frozen=True)
class WorkingSet(Solver[WorkingState]):
    """For hinge, absolute and pinball losses on many more rows than features.

    Newton steps on a loss with rounded kinks show on which arm most rows end. Those on one arm
    are merged into their mean, which by convexity can only lower the objective. So the small
    problem's dual value bounds the true minimum, and the residual is a true duality gap.
    """

    holds_rows: ClassVar[bool] = True
    resumable: ClassVar[bool] = False

    def objection(self, problem: Problem) -> str | None:
        if lack := InteriorPoint().objection(problem):
            return lack
        if problem.linear is not None and problem.linear.sparse:
            return "dense rows"
        if not problem.loss.kinked or problem.outputs > 1:
            return "the hinge, absolute or pinball loss on one output"
        return (
            None
            if problem.rows >= _FEWEST_BANDS * _final_band(problem)
            else "many more rows than features"
        )

    def tolerance(self, problem: Problem) -> Tolerance:
        return InteriorPoint().tolerance(problem)

    def successor(self, problem: Problem) -> Solver[Any] | None:
        return InteriorPoint()

    def start(self, problem: Problem, point: Tensor, tol: float) -> WorkingState:
        model = problem.linear
        assert model is not None
        point = model.adjoint(
            (problem.weights[:, None] * problem.targets).expand(len(point), -1, -1)
        )
        return self._begin(problem, point, problem.rows // 3)

    def step(self, problem: Problem, state: WorkingState) -> WorkingState:
        inner = state.solver.step(state.stand_in, state.inner)
        if isinstance(state.solver, InteriorPoint):
            # Steps on the small problem cost less than the look at all rows that follows them.
            for _ in range(_STEPS_PER_LOOK - 1):
                if (inner.residual <= self.tolerance(problem).target).any() or inner.stalled.any():
                    break
                inner = state.solver.step(state.stand_in, inner)
        state, point = state.replace(inner=inner, steps=state.steps + 1), inner.at.point
        stalled = (
            torch.zeros_like(inner.residual, dtype=torch.bool)
            if inner.stalled is None
            else inner.stalled
        )
        if isinstance(state.solver, Newton):
            if (stalled | (inner.residual < 3e-3)).all() or state.steps >= _ROUNDING_STEPS:
                return self._begin(problem, point, state.band // 4)
            return state.replace(at=problem.value(point, inner.at.scores))
        at, tol = problem.value(point), self.tolerance(problem).target
        excess = (at.objective - inner.at.objective - at.noise).clamp(min=0)
        residual = inner.residual + excess / at.size.clamp(min=1e-300)
        solved = stalled | (inner.residual <= torch.clamp(1e-3 * residual, min=tol))
        if (solved & (residual > 2 * inner.residual) & (residual > tol)).any():
            # Some merged rows lie on the other arm, so the band was too narrow.
            if 2 * state.band > problem.rows // 2:
                return state.replace(at=at, residual=residual, stalled=torch.ones_like(stalled))
            return self._begin(problem, point, 2 * state.band, rounded=False)
        return state.replace(at=at, residual=residual, stalled=stalled)

    def _begin(
        self, problem: Problem, point: Tensor, band: int, rounded: bool = True
    ) -> WorkingState:
        assert problem.linear is not None
        scores, final = problem.linear.scores(point), _final_band(problem)
        errors, band = (scores - problem.targets)[:, 0], max(band, final)
        solver: Solver[Any]
        if rounded and band > final:
            some = errors[:, :: problem.rows // 2000 + 1].abs()
            reach = float(some.quantile(band / problem.rows).clamp(min=1e-9 * some.mean() + 1e-100))
            solver, stand_in = Newton(), problem.replace(loss=Rounded(problem.loss, reach))
        else:
            solver, stand_in = InteriorPoint(near=True), _merged(problem, errors, band)
        return WorkingState(
            at=problem.value(point, scores),
            residual=torch.ones_like(errors[:, 0]),
            stand_in=stand_in,
            solver=solver,
            inner=solver.start(stand_in, point, 0.0),
            band=band,
            steps=0,
        )


def _final_band(problem: Problem) -> int:
    return max(_FEWEST_ROWS, _ROWS_PER_COORDINATE * problem.model.size, problem.rows // 100)


def _merged(problem: Problem, errors: Tensor, band: int) -> Problem:
    """The `band` rows nearest their kink, and one mean row for each arm and sign of the target."""
    model, members = problem.linear, len(errors)
    assert model is not None
    y, weights = problem.targets[:, 0].expand_as(errors), problem.weights.expand_as(errors)
    near = (
        errors.abs()
        .masked_fill(weights == 0, torch.inf)
        .topk(band, largest=False, sorted=False)
        .indices
    )
    kinds = 2 * (errors > 0) + (y > 0)
    shares = errors.new_zeros(members, 4, problem.rows).scatter_(
        1, kinds[:, None], weights.scatter(1, near, 0.0)[:, None]
    )
    totals = shares.sum(2)
    shares /= totals.clamp(min=1e-300)[..., None]
    mean_targets = (shares @ y[..., None])[..., 0]
    if problem.loss.target is Target.SIGN:
        mean_targets = y.new_tensor([-1, 1, -1, 1]).expand(members, -1)
    rows = torch.cat([model.rows_at(near), model.adjoint(shares).view(members, 4, -1)], 1)
    return problem.replace(
        model=model.replace(design=Design(rows), deferred=None),
        targets=torch.cat([y.gather(1, near), mean_targets], 1)[:, None],
        weights=torch.cat([weights.gather(1, near), totals], 1),
    )
