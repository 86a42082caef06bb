"""Projected subgradient descent and its stochastic version, as the textbooks state them."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_erm.checks import real_number
from torch_erm.each import Each
from torch_erm.problem.problem import Problem
from torch_erm.solvers.base import needs_rows
from torch_erm.solvers.scheduled import Scheduled, ScheduledState


@dataclass(kw_only=True)
class AveragedState(ScheduledState):
    iterate: Tensor
    mean: Tensor
    rates: Tensor
    count: int


class ProjectedGradient(Scheduled[AveragedState]):
    """`x ← π(x - η g)`, returning the mean of the points at which subgradients were taken.

    Give a constant step `lr`, or `strong_convexity=α` for steps `2 / (α (t + 1))` and a mean
    weighted by `t`. `average=False` returns the last point instead, as suits a smooth loss.
    """

    def __init__(
        self,
        lr: float | Each | None = None,
        steps: int | None = None,
        *,
        average: bool = True,
        strong_convexity: float | None = None,
    ) -> None:
        if (lr is None) == (strong_convexity is None):
            raise ValueError(f"{self.name} needs either lr= or strong_convexity=")
        if strong_convexity is not None:
            strong_convexity = real_number("strong_convexity", strong_convexity, positive=True)
        count = self._count("steps", steps)
        super().__init__(lr, count, average=average, strong_convexity=strong_convexity)
        self.average, self.strong_convexity = average, strong_convexity

    def objection(self, problem: Problem) -> str | None:
        if problem.constraint is not None and not problem.constraint.coefficients.diagonal:
            return "a constraint on the parameters themselves, which a Polynomial's is not"
        return "a model without dropout or BatchNorm" if problem.stochastic else None

    def start(self, problem: Problem, point: Tensor, tol: float) -> AveragedState:
        point = problem.feasible(point)
        fields = self._first_fields(problem, point, tol)
        return AveragedState(
            **fields, iterate=point, mean=point, rates=self.rates.to(point), count=0
        )

    def leap(self, problem: Problem, state: AveragedState, most: int) -> tuple[AveragedState, int]:
        iterate, mean, count, alpha = state.iterate, state.mean, state.count, self.strong_convexity
        for _ in range(most):
            for batch in self._batches(problem, state):
                count += 1
                mean = torch.lerp(mean, iterate, 1 / count if alpha is None else 2 / (count + 1))
                rates = state.rates if alpha is None else 2 / (alpha * (count + 1))
                iterate = problem.feasible(iterate - rates * batch.gradient(iterate))
        state = state.replace(iterate=iterate, mean=mean, count=count)
        return self._judged(problem, state, mean if self.average else iterate), most

    def _batches(self, problem: Problem, state: AveragedState) -> Iterable[Problem]:
        return [problem]


class ProjectedSGD(ProjectedGradient):
    """`ProjectedGradient` on `batch_size` rows drawn independently at each update.

    An epoch is `rows / batch_size` updates, rounded up.
    """

    def __init__(
        self,
        lr: float | Each | None = None,
        epochs: int | None = None,
        batch_size: int = 1,
        *,
        average: bool = True,
        strong_convexity: float | None = None,
    ) -> None:
        epochs = self._count("epochs", epochs)
        super().__init__(lr, epochs, average=average, strong_convexity=strong_convexity)
        self.draws = self.batch_size = self.given["batch_size"] = (
            self._count("batch_size", batch_size) or 1
        )

    def objection(self, problem: Problem) -> str | None:
        return super().objection(problem) or needs_rows(problem)

    def default_steps(self, problem: Problem) -> int:
        return 20

    def _batches(self, problem: Problem, state: AveragedState) -> Iterable[Problem]:
        shape = (-(-problem.rows // self.draws), self.draws)
        draws = [torch.randint(problem.rows, shape, generator=own) for own in state.generators]
        return map(problem.for_training, torch.stack(draws, 1).to(problem.weights.device))
