"""The solver for suprema: projected steps whose length each problem adapts for itself."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from torch_erm.problem.problem import Problem
from torch_erm.solvers.base import Solver, State, Tolerance

_LONGEST = 1e3
_MEMORY = 0.5


@dataclass(kw_only=True)
class SteppingState(State):
    length: Tensor
    """That of the next step, as a share of the point's."""


@dataclass(frozen=True)
class AdaptiveSteps(Solver[SteppingState]):
    """Lengthen the step after a gain; after a loss, go back and shorten it.

    The objectives have no curvature to use and no scale, and their optima lie on the boundary of
    the constraint, where very long projected steps act like the power method. Where there is no
    gradient the direction is random. The residual is the recent relative gain per step.
    """

    own_coordinates: ClassVar[bool] = True
    proximal: ClassVar[bool] = True
    descends: ClassVar[bool] = False

    def tolerance(self, problem: Problem) -> Tolerance:
        return Tolerance(3e-4, 3e-4)

    def start(self, problem: Problem, point: Tensor, tol: float) -> SteppingState:
        one = torch.ones_like(point[:, 0])
        at = problem.evaluate(problem.feasible(point))
        return SteppingState(at=at, residual=one / 16, length=one / 2)

    def step(self, problem: Problem, state: SteppingState) -> SteppingState:
        at, direction = state.at, state.at.gradient.nan_to_num(0.0, 0.0, 0.0)
        if (flat := ~direction.any(1, keepdim=True)).any():
            direction = torch.where(flat, torch.randn_like(direction), direction)
        direction = direction / direction.abs().amax(1, keepdim=True)
        size = at.point.norm(dim=1)
        reach = state.length * torch.where(size > 0, size, 1.0) / direction.norm(dim=1)
        trial = problem.evaluate(problem.feasible(at.point - reach[:, None] * direction))
        better = (trial.objective < at.objective) & trial.objective.isfinite()
        gain = torch.where(better, 1 - at.objective / trial.objective, 0.0).abs().clamp(max=1)
        return SteppingState(
            at=trial.where(better, at),
            residual=torch.lerp(gain, state.residual, _MEMORY),
            length=(state.length * torch.where(better, 2.0, 0.25)).clamp(max=_LONGEST),
        )
