"""Judging stationarity from gradients alone, on kinks too."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_erm.problem.problem import Evaluation, Problem
from torch_erm.solvers.base import Tolerance, relative_residual
from torch_erm.solvers.hull import shortest_combination
from torch_erm.solvers.linear_algebra import diagonal
from torch_erm.stacked import Stacked, dot

_AFFORDABLE_METRIC = 2e9
_RADIUS_PER_TOL = 10


def first_order_tolerance(problem: Problem) -> Tolerance:
    return Tolerance(1e-6, 1e-4) if problem.model.dtype == torch.float64 else Tolerance(1e-3, 1e-2)


@dataclass
class Yardstick(Stacked):
    """A typical curvature for each coordinate, which takes the units out of a gradient."""

    curvatures: Tensor
    baseline: Tensor

    @classmethod
    def at(cls, problem: Problem, at: Evaluation) -> tuple["Yardstick", Tensor | None]:
        """The yardstick, and the matrix that it is the diagonal of, if one was affordable."""
        tiny = torch.finfo(at.point.dtype).tiny ** 0.5
        baseline = problem.baseline().expand_as(at.size)
        # Without a metric, ask what a relative change of the point would do to the objective.
        relative = (at.size / dot(at.point, at.point).clamp(min=1)).clamp(min=tiny)[:, None]
        if not problem.dense or problem.curvature_cost > _AFFORDABLE_METRIC:
            # Large targets need large changes, which the mean curvature allows for.
            relative = torch.fmin(relative, problem.mean_metric(at).clamp(min=tiny)[:, None])
            return cls(relative.expand_as(at.point), baseline), None
        metric = problem.metric(at)
        own = diagonal(metric)
        if problem.model.normalised:
            own = torch.maximum(own, 1e-3 * own.mean(1, keepdim=True))
        return cls(torch.where(own > tiny, own, relative), baseline), metric

    def relative(
        self, problem: Problem, at: Evaluation, gradient: Tensor, promised: Tensor | None = None
    ) -> Tensor:
        gain = dot(gradient / self.curvatures, gradient) / 2
        if promised is not None:
            gain = torch.maximum(gain, promised)
        return relative_residual(problem, at, gain, first_order_tolerance(problem).target)

    def residual(self, problem: Problem, at: Evaluation, promised: Tensor | None = None) -> Tensor:
        residual = self.relative(problem, at, at.gradient, promised)
        # An objective next to its lower bound is a minimum, whatever its gradient.
        return torch.fmin(residual, (problem.headroom(at.objective) / self.baseline).sqrt())


@dataclass
class Trail(Stacked):
    """The last points at which the gradient was taken, `(B, K, P)`, in a ring."""

    points: Tensor
    gradients: Tensor
    cursor: Tensor

    @classmethod
    def starting(cls, at: Evaluation, length: int) -> "Trail":
        points = at.point.new_full((len(at.point), length, at.point.shape[1]), torch.inf)
        points[:, 0] = at.point
        gradients = at.gradient[:, None].repeat(1, length, 1)
        return cls(points, gradients, torch.zeros_like(at.size, dtype=torch.long))

    def advance(self) -> None:
        """Make room for one more line search."""
        self.cursor = self.cursor + 2

    def add(self, members: Tensor, at: Evaluation, past: Tensor) -> None:
        """Of a search, keep the last trial on each side of the minimum. The rest add nothing."""
        slots = (self.cursor[members] + past) % self.points.shape[1]
        self.points[members, slots], self.gradients[members, slots] = at.point, at.gradient

    def nearby(self, at: Evaluation, yardstick: Yardstick, tol: float) -> Tensor:
        """`(B, K)`: the points so close that, on a parabola, they would all count as converged."""
        cost = dot((self.points - at.point[:, None]).square(), yardstick.curvatures[:, None]) / 2
        close = cost <= (_RADIUS_PER_TOL * tol) ** 2 * at.size[:, None]
        return close & self.gradients.isfinite().all(2)

    def shortest(self, at: Evaluation, yardstick: Yardstick, tol: float) -> Tensor:
        """The shortest convex combination of the gradient at `at` and those nearby."""
        root, nearby = yardstick.curvatures.sqrt(), self.nearby(at, yardstick, tol)
        if nearby.sum(1).max() <= 1:
            return at.gradient
        gradients = torch.cat([at.gradient[:, None], self.gradients], 1) / root[:, None]
        allowed = torch.nn.functional.pad(nearby, (1, 0), value=True)
        return shortest_combination(gradients, allowed) * root
