"""What methods with a fixed schedule share: they run in the module's own coordinates."""

import copy
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor

from torch_erm.checks import real_number, whole_number
from torch_erm.each import Each, read_each
from torch_erm.problem.problem import Evaluation, Problem
from torch_erm.solvers.base import Solver, State, Tolerance
from torch_erm.solvers.stationarity import Yardstick, first_order_tolerance
from torch_erm.stacked import pick

_DEFAULT_STEPS = 1000


@dataclass(kw_only=True)
class ScheduledState(State):
    yardstick: Yardstick
    tol: float
    generators: tuple[torch.Generator, ...]
    """One for each problem, or one for all if they share a seed."""

    def select(self, members: Tensor) -> Self:
        own = self.generators
        chosen = own if len(own) == 1 else tuple(own[member] for member in members.tolist())
        return super().select(members).replace(generators=chosen)


S = TypeVar("S", bound=ScheduledState)


class Scheduled(Solver[S]):
    own_coordinates: ClassVar[bool] = True
    proximal: ClassVar[bool] = True
    descends: ClassVar[bool] = False

    def __init__(self, lr: float | Each | None, steps: int | None, **settings: Any) -> None:
        self.given = {"lr": lr, **settings}
        rates = read_each(
            "lr", 1 if lr is None else lr, lambda n, v: real_number(n, v, positive=True)
        )
        self.rates = torch.tensor(rates, dtype=torch.float64)[:, None]
        self.steps = steps

    @staticmethod
    def _count(name: str, value: int | None) -> int | None:
        return None if value is None else whole_number(name, value)

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.given.items() if value is not None}

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v!r}' for k, v in self.settings.items())})"

    def for_members(self, members: Tensor) -> Self:
        own = copy.copy(self)
        own.rates = pick(self.rates, members)
        return own

    def objection(self, problem: Problem) -> str | None:
        return None

    def tolerance(self, problem: Problem) -> Tolerance:
        # The test is the same in float32, so that a run is not cut short of the steps asked for.
        return Tolerance(1e-6, first_order_tolerance(problem).target)

    def default_steps(self, problem: Problem) -> int:
        return _DEFAULT_STEPS

    @property
    def chosen_steps(self) -> int | None:
        return self.steps

    def step(self, problem: Problem, state: S) -> S:
        return self.leap(problem, state, 1)[0]

    def _first_fields(self, problem: Problem, point: Tensor, tol: float) -> dict[str, Any]:
        sampled = problem.excerpt is not None
        seeds, problem = problem.seeds.tolist(), problem.excerpt or problem
        at = problem.with_penalty(problem.evaluate(point))
        yardstick = Yardstick.at(problem, at)[0]
        return {
            "at": at,
            "residual": _residual(problem, at, yardstick).clamp(min=2 * tol * sampled),
            "yardstick": yardstick,
            "tol": tol,
            "generators": tuple(torch.Generator().manual_seed(seed) for seed in seeds),
        }

    def _judged(self, problem: Problem, state: S, point: Tensor) -> S:
        """`state` with the evaluation and the residual at `point`."""
        seen, yardstick = problem.excerpt or problem, state.yardstick
        at = seen.with_penalty(seen.evaluate(point))
        residual = _residual(seen, at, yardstick)
        if (passed := residual <= state.tol).any():
            if seen is not problem:
                at = problem.with_penalty(problem.evaluate(point))
            yardstick = Yardstick.at(problem, at)[0].where(passed, yardstick)
            residual = _residual(problem, at, yardstick)
        return state.replace(at=at, residual=residual, yardstick=yardstick)


def _residual(problem: Problem, at: Evaluation, yardstick: Yardstick) -> Tensor:
    """With regularisers, the gradient gives way to the move of a short proximal step."""
    if problem.terms:
        if not all(term.coefficients.diagonal for term in problem.terms):
            return torch.ones_like(at.size)
        length = 1 / yardstick.curvatures.amax(1, keepdim=True)
        point = at.point - length * at.gradient
        for term in problem.terms:
            point = term.nearest(point, length)
        at = at.replace(gradient=(at.point - point) / length)
    return yardstick.residual(problem, at)
