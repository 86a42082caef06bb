"""An objective that is a sum over parts: a stream's chunks, workers' shares, or small batches."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_erm.problem.linear import LinearModel
from torch_erm.problem.problem import Evaluation, Problem
from torch_erm.problem.team import ALONE, Team
from torch_erm.stacked import dot


class _Unscored(LinearModel):
    """No worker holds every row's score. Scores are linear in the point, which stands for them."""

    def scores(self, point: Tensor) -> Tensor:
        return point[:, None]


@dataclass(kw_only=True)
class SummedProblem(Problem):
    """The inherited rows are a guide: they set units and starts, but never the objective."""

    held: list[Problem] | None = None
    """The parts, if they are not the guide itself."""
    team: Team = ALONE

    @classmethod
    def guided_by(cls, guide: Problem, **fields: Any) -> Any:
        return cls(**_plain_fields(guide), **fields)

    @property
    def guide(self) -> Problem:
        return Problem(**_plain_fields(self))

    @property
    def linear(self) -> LinearModel | None:
        if not isinstance(self.model, LinearModel):
            return None
        model = object.__new__(_Unscored)
        model.__dict__ = self.model.__dict__
        return model

    def undivided(self) -> Problem | None:
        return self.guide

    def parts(self) -> Iterable[Problem]:
        """Their weights together sum to 1."""
        return self.held or [self.guide]

    def _sum(self, terms: Callable[[Problem], list[Tensor]]) -> list[Tensor]:
        totals: list[Tensor] = []
        for part in self.parts():
            # Every worker takes a part too small to split, and counts it in proportion.
            split = part.rows >= 2 * self.team.size > 2
            own = terms(part.on_rows(self.team.share(part.rows)) if split else part)
            if not split and self.team.size > 1:
                own = [term / self.team.size for term in own]
            totals = [a + b for a, b in zip(totals, own, strict=True)] if totals else own
        return self.team.summed(totals)

    def risk_terms(self, point: Tensor, curvature: bool, scores: Tensor | None) -> list[Tensor]:
        return self._in_step(point, self._sum(lambda part: part.risk_terms(point, curvature, None)))

    def risk_gradient(self, point: Tensor) -> Tensor:
        return self._in_step(point, self._sum(lambda part: [part.risk_gradient(point)]))[0]

    def _in_step(self, point: Tensor, totals: list[Tensor]) -> list[Tensor]:
        """Average the statistics that BatchNorm took from each worker's own rows."""
        if self.team.size > 1 and self.stochastic and self.model.training:
            buffers = point[:, self.model.layout.trainable_size :]
            if buffers.numel():
                buffers.copy_(self.team.summed([buffers])[0] / self.team.size)
        return totals

    def evaluate(
        self, point: Tensor, curvature: bool = False, scores: Tensor | None = None
    ) -> Evaluation:
        return super().evaluate(point, curvature, None if scores is None else point[:, None])

    def risk_curvature(self, scores: Tensor, dtype: torch.dtype) -> Tensor:
        return self._sum(lambda part: [part.risk_curvature(_scores(part, scores), dtype)])[0]

    def relative_curvature(self, scores: Tensor) -> Tensor:
        return super().relative_curvature(_scores(self.guide, scores))

    def slope_along(
        self, at: Evaluation, direction: Tensor, rates: Tensor, length: Tensor
    ) -> Tensor:
        return dot(self.gradient(at.point + length[:, None] * direction), direction)

    def reach(self, step: Tensor) -> Tensor:
        return torch.stack([part.reach(step) for part in self.parts()]).amax(0)

    def scaled(self, factor: Tensor | float) -> Problem:
        return self.replace(held=[part.scaled(factor) for part in self.parts()])

    def minibatches(self, size: int | None, orders: Tensor, skip: int) -> Iterator[Problem]:
        for batch in self.guide.minibatches(size, orders, skip):
            yield among(self.team, batch)


def among(team: Team, problem: Problem) -> Problem:
    """The problem with its rows split among the workers."""
    if team.size == 1:
        return problem
    return SummedProblem.guided_by(problem, team=team)


def accumulated(batches: list[Problem]) -> Problem:
    """The mean over the rows of several minibatches, which are still run one at a time."""
    if len(batches) == 1:
        return batches[0]
    first, total = batches[0], sum(batch.rows for batch in batches)
    guides = [batch.guide if isinstance(batch, SummedProblem) else batch for batch in batches]
    return SummedProblem.guided_by(
        guides[0],
        held=[guide.scaled(guide.rows / total) for guide in guides],
        team=first.team if isinstance(first, SummedProblem) else ALONE,
    )


def _plain_fields(problem: Problem) -> dict[str, Any]:
    return {field.name: getattr(problem, field.name) for field in dataclasses.fields(Problem)}


def _scores(part: Problem, stand_in: Tensor) -> Tensor:
    assert part.linear is not None
    return part.linear.scores(stand_in[:, 0])
