"""The objective: weighted mean loss plus penalty."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor

from torch_erm.losses import Loss, Target
from torch_erm.problem.coefficients import Ridge, Term
from torch_erm.problem.design import row_blocks
from torch_erm.problem.layout import Params
from torch_erm.problem.linear import LinearModel
from torch_erm.problem.model import ALL_ROWS, Local, Model, Rows, stretch, take_rows
from torch_erm.stacked import Stacked, dot

F = TypeVar("F", bound=Callable[..., Any])

_ROWS_TO_JUDGE_A_START = 4096
_GATHERED_WORK, _MOST_GATHERED = 2**23, 64
MAX_DENSE_SIZE = 3000
"""The most coordinates for which a curvature matrix is ever formed."""


@functools.cache
def _compiled(function: F) -> F:
    """Inductor keeps the kernels on disk, so that a later process only traces the code."""
    return cast(F, torch.compile(function))


@dataclass
class Evaluation(Stacked):
    point: Tensor
    objective: Tensor
    risk: Tensor
    size: Tensor
    """The objective with each loss taken in absolute value: the yardstick for relative errors."""
    noise: Tensor
    """How far rounding may have moved the objective."""
    gradient: Tensor
    curvature: Tensor | None = None
    scores: Tensor | None = None
    """`(B, k, n)`: a linear problem's outputs, if they were given to `evaluate`."""


@dataclass
class Problem(Stacked):
    model: Model
    loss: Loss
    targets: Tensor
    """`(B, k, n)`."""
    weights: Tensor
    """`(B, n)`, summing to 1."""
    outputs: int
    seeds: Tensor
    ridge: Ridge | None
    penalty: Term | None
    """The penalty, unless it is quadratic. `evaluate` leaves it to `with_penalty`."""
    constraint: Term | None
    convex: bool
    stochastic: bool
    compiled: bool = False
    excerpt: "Problem | None" = None
    """The problem on a few rows, where a look at all of them would cost as much as an epoch."""

    @property
    def rows(self) -> int:
        return self.weights.shape[1]

    @property
    def total_rows(self) -> int:
        return self.rows

    @property
    def lightest(self) -> Tensor:
        """`(B,)`: the least weight that is not zero."""
        return torch.where(self.weights > 0, self.weights, 1.0).amin(1)

    @property
    def own_batches(self) -> bool:
        """Whether the data come in minibatches that the user chose."""
        return False

    def undivided(self) -> "Problem | None":
        """The problem with all of its rows at hand, which a stream's never are."""
        return self

    @property
    def linear(self) -> LinearModel | None:
        """The model, if it is linear in its parameters and not in the module's coordinates."""
        return self.model if isinstance(self.model, LinearModel) else None

    @property
    def terms(self) -> list[Term]:
        return [term for term in (self.penalty, self.constraint) if term is not None]

    @property
    def dense(self) -> bool:
        """Whether curvature matrices are available."""
        return self.model.has_curvature and self.model.size <= MAX_DENSE_SIZE

    @property
    def curvature_cost(self) -> float:
        """Multiplications for one curvature matrix."""
        return self.total_rows * (1 if self.linear else self.outputs) * self.model.size**2

    def _blocks(self, point: Tensor, curvature: bool) -> list[slice]:
        size, rows = self.model.rows_per_block(point.shape[0], curvature), self.rows
        return [ALL_ROWS] if rows <= size else list(row_blocks(rows, size))

    def _one_by_one(self, point: Tensor) -> Iterator[tuple[Self, Tensor]]:
        return zip(map(self.select, torch.arange(len(point)).split(1)), point.split(1), strict=True)

    def evaluate(
        self, point: Tensor, curvature: bool = False, scores: Tensor | None = None
    ) -> Evaluation:
        """The objective, its gradient and, on request, its Gauss-Newton curvature.

        Known `scores` of a linear problem spare a pass over the features.
        """
        if not self.model.vectorised and len(point) > 1:
            parts = [own.evaluate(row, curvature) for own, row in self._one_by_one(point)]
            return Evaluation.joined(parts)
        risk, size, exposure, gradient, *matrix = self.risk_terms(point, curvature, scores)
        objective = risk
        if self.ridge is not None:
            penalty, pull = self.ridge.value_and_gradient(point)
            objective, size, gradient = risk + penalty, size + penalty, gradient + pull
            if curvature:
                self.ridge.add_curvature(matrix[0])
        noise = (size + exposure) * (2 * torch.finfo(point.dtype).eps)
        return Evaluation(
            point, objective, risk, size, noise, gradient, matrix[0] if matrix else None, scores
        )

    def risk_terms(self, point: Tensor, curvature: bool, scores: Tensor | None) -> list[Tensor]:
        """Sums over rows: the risk, its size, its exposure to rounding, and its derivatives."""
        function = _compiled(Problem._risk_terms) if self.compiled else Problem._risk_terms
        return function(self, point, curvature, scores)

    def _risk_terms(self, point: Tensor, curvature: bool, scores: Tensor | None) -> list[Tensor]:
        totals: list[Tensor] = []
        for rows in self._blocks(point, curvature) if scores is None else [slice(None)]:
            if scores is None:
                local = self.model.linearise(point, rows, curvature)
            else:
                assert self.linear is not None
                local = Local(scores, self.linear.adjoint)
            u, y, weights = local.outputs, stretch(self.targets, rows), stretch(self.weights, rows)
            values, slopes = self.loss.values(u, y), self.loss.slopes(u, y) * weights[:, None]
            risk = dot(values, weights)
            size = risk if self.loss.range[0] >= 0 else dot(values.abs(), weights)
            parts = [risk, size, (slopes * u).abs_().sum((1, 2)), local.pull_back(slopes)]
            if curvature:
                assert local.gauss_newton is not None
                parts.append(
                    local.gauss_newton(self.loss.curvatures(u, y) * weights[:, None, None])
                )
            totals = [a + b for a, b in zip(totals, parts, strict=True)] if totals else parts
        return totals

    def absorbed(self) -> "Problem":
        """The same minimum without `terms`, for solvers that cope with kinks."""
        if not self.terms:
            return self
        whole = object.__new__(_Absorbed)
        whole.__dict__ = self.__dict__ | {"penalty": None, "constraint": None, "original": self}
        return whole

    def with_penalty(self, at: Evaluation) -> Evaluation:
        """`at` with the non-smooth penalty in its objective, but not in its gradient."""
        if self.penalty is None:
            return at
        value = self.penalty.value(at.point)
        return at.replace(objective=at.objective + value, size=at.size + value.abs())

    def parameters(self, point: Tensor) -> Params:
        return self.model.decode(self.feasible(point))

    def feasible(self, point: Tensor) -> Tensor:
        return point if self.constraint is None else self.constraint.nearest(point, point[:1, :1])

    def gradient(self, point: Tensor) -> Tensor:
        """A subgradient of the whole objective."""
        if not self.model.vectorised and len(point) > 1:
            return torch.cat([own.gradient(row) for own, row in self._one_by_one(point)])
        return self.with_penalty_slopes(point, self.risk_gradient(point))

    def with_penalty_slopes(self, point: Tensor, gradient: Tensor) -> Tensor:
        if self.ridge is not None:
            gradient = gradient + self.ridge.value_and_gradient(point)[1]
        return gradient if self.penalty is None else gradient + self.penalty.subgradient(point)

    def risk_gradient(self, point: Tensor) -> Tensor:
        function = _compiled(Problem._risk_gradient) if self.compiled else Problem._risk_gradient
        return function(self, point)

    def _risk_gradient(self, point: Tensor) -> Tensor:
        total = None
        for rows in self._blocks(point, False):
            local = self.model.linearise(point, rows, False)
            slopes = self.loss.slopes(local.outputs, stretch(self.targets, rows))
            part = local.pull_back(slopes * stretch(self.weights, rows).unsqueeze(1))
            total = part if total is None else total + part
        assert total is not None
        return total

    def curvature_at(self, scores: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """A linear problem's Hessian where its outputs are `scores`, multiplied in `dtype`."""
        matrix = self.risk_curvature(scores, dtype)
        if self.ridge is not None:
            self.ridge.add_curvature(matrix)
        return matrix

    def risk_curvature(self, scores: Tensor, dtype: torch.dtype) -> Tensor:
        assert self.linear is not None
        members = len(scores)
        if self.loss.quadratic and len(self.weights) == len(self.linear.design.x) == 1:
            scores = scores[:1]  # Shared rows then have the same curvature in every problem.

        def of_rows(rows: slice) -> Tensor:
            own = self.loss.curvatures(scores[..., rows], self.targets[: len(scores), :, rows])
            return own * self.weights[:, None, None, rows]

        matrix = self.linear.curvature(of_rows, len(scores), dtype)
        return matrix.expand(members, -1, -1).contiguous()

    def ridge_diagonal(self, like: Tensor) -> Tensor:
        """The Hessian of a ridge whose coefficients are scaled coordinates."""
        ones = torch.ones_like(like)
        return 0 * ones if self.ridge is None else self.ridge.value_and_gradient(ones)[1]

    def reach(self, step: Tensor) -> Tensor:
        """`(B,)`: the most that a step moves any score of a linear problem."""
        assert self.linear is not None
        return (self.linear.scores(step).abs() * (self.weights > 0)[:, None]).amax((1, 2))

    def mean_metric(self, at: Evaluation) -> Tensor:
        """`(B,)`: an estimate of the mean diagonal of `metric`, from one backward pass."""
        if not self.model.vectorised and len(at.point) > 1:
            members = torch.arange(len(at.point)).split(1)
            return torch.cat([self.select(b).mean_metric(at.select(b)) for b in members])
        rows = self._blocks(at.point, False)[0]
        local, weights = self.model.linearise(at.point, rows, False), self.weights[:, None, rows]
        weights = weights / weights.sum(2, keepdim=True)
        slopes = self.loss.slopes(local.outputs, self.targets[..., rows])
        signs = (
            2 * torch.randint(2, slopes.shape[1:], generator=torch.Generator().manual_seed(0)) - 1
        )
        sensitivity = local.pull_back((signs.to(slopes) * weights.sqrt()).expand_as(slopes))
        return (
            sensitivity.square().mean(1) * (slopes.square() * weights).sum((1, 2)) / (2 * at.size)
        )

    def metric(self, at: Evaluation) -> Tensor:
        """A stand-in for curvature that needs none from the loss, so it also serves at kinks.

        It is `JᵀWJ`, scaled so that it is exact for squared loss.
        """
        identity = torch.eye(self.outputs, dtype=at.point.dtype, device=at.point.device)[..., None]
        matrix, steepness = at.point.new_zeros(()), at.point.new_zeros(())
        for rows in self._blocks(at.point, True):
            local, weights = self.model.linearise(at.point, rows, True), self.weights[:, rows]
            assert local.gauss_newton is not None
            slopes = self.loss.slopes(local.outputs, self.targets[..., rows])
            steepness = steepness + dot(slopes.square().sum(1), weights)
            each = (identity * weights[:, None, None]).expand(len(at.point), -1, -1, -1)
            matrix = matrix + local.gauss_newton(each)
        loss_size = at.size - (at.objective - at.risk)
        matrix = matrix * (steepness / (2 * loss_size)).nan_to_num(0.0, 0.0, 0.0)[:, None, None]
        if self.ridge is not None:
            self.ridge.add_curvature(matrix)
        return matrix

    def on_rows(self, rows: Rows, training: bool = False) -> "Problem":
        """These rows' part of the objective, or their mean in training mode."""
        weights = take_rows(self.weights, rows, 1)
        return self.replace(
            model=self.model.for_training(rows) if training else self.model.on_rows(rows),
            targets=take_rows(self.targets, rows, 2),
            weights=weights * (self.rows / weights.shape[1]) if training else weights,
            excerpt=None,
        )

    def for_training(self, rows: Rows = None) -> "Problem":
        """The problem in training mode. On a minibatch of rows its gradient is unbiased."""
        return self.on_rows(rows, training=True)

    def scaled(self, factor: Tensor | float) -> "Problem":
        """The problem with its risk multiplied by `factor`."""
        return self.replace(weights=self.weights * factor)

    def shuffled(self, generators: Sequence[torch.Generator]) -> Tensor:
        """What fixes the order of one epoch, for each generator."""
        orders = [torch.randperm(self.rows, generator=generator) for generator in generators]
        return torch.stack(orders).to(self.weights.device)

    def minibatches(self, size: int | None, orders: Tensor, skip: int) -> Iterator["Problem"]:
        """One epoch in training mode, less its first `skip` batches."""
        assert size is not None
        sizes = [size] * (self.rows // size) + [self.rows % size] * (self.rows % size > 0)
        if self.stochastic and size > 1 and sizes[-1] == 1:
            # BatchNorm cannot train on one row.
            sizes[-2:] = [sum(sizes[-2:])]
        # Gathering several batches at once spreads the cost of the calls.
        work = len(orders) * size * max(self.model.multiplications, 1)
        together = min(max(_GATHERED_WORK // work, 1), _MOST_GATHERED)
        for first in range(skip, len(sizes), together):
            some = sizes[first : first + together]
            yield from self.for_training(orders[:, first * size :][:, : sum(some)])._split(some)

    def _split(self, sizes: list[int]) -> Iterator["Problem"]:
        """Unbiased estimates from successive rows. Only the last size may differ."""
        weights = (self.weights * (self.rows / sizes[0])).split_with_sizes(sizes, 1)
        last = self.weights[:, -sizes[-1] :] * (self.rows / sizes[-1])
        targets = self.targets.split_with_sizes(sizes, 2)
        for model, y, own in zip(
            self.model.split(sizes), targets, [*weights[:-1], last], strict=True
        ):
            yield self.replace(model=model, targets=y, weights=own)

    def value(self, point: Tensor, scores: Tensor | None = None) -> Evaluation:
        """A linear problem's objective alone. The gradient's place holds zeros."""
        assert self.linear is not None
        scores = self.linear.scores(point) if scores is None else scores
        risk = objective = dot(self.loss.values(scores, self.targets), self.weights)
        if self.ridge is not None:
            objective = risk + self.ridge.value_and_gradient(point)[0]
        noise = 8 * torch.finfo(point.dtype).eps * objective.abs()
        return Evaluation(point, objective, risk, objective.abs(), noise, torch.zeros_like(point))

    def moved(self, at: Evaluation, point: Tensor, objective: Tensor) -> Evaluation:
        """`at`, moved to a point whose objective is known without an evaluation."""
        penalty = 0 if self.ridge is None else self.ridge.value_and_gradient(point)[0]
        risk = (objective - penalty).clamp(min=self.loss.range[0])
        return at.replace(point=point, objective=objective, risk=risk)

    def slope_along(
        self, at: Evaluation, direction: Tensor, rates: Tensor, length: Tensor
    ) -> Tensor:
        """A linear problem's derivative along `direction`, which moves its scores at `rates`."""
        assert at.scores is not None
        slopes = self.loss.slopes(
            torch.addcmul(at.scores, length[:, None, None], rates), self.targets
        )
        slope = dot((slopes * rates).sum(1), self.weights)
        if self.ridge is None:
            return slope
        pull = self.ridge.value_and_gradient(at.point + length[:, None] * direction)[1]
        return slope + dot(pull, direction)

    def headroom(self, objective: Tensor) -> Tensor:
        """The most by which the objective can still fall."""
        floor = self.loss.range[0]
        return objective - (floor if math.isinf(floor) else floor * self.targets.shape[1])

    def baseline(self) -> Tensor:
        """`(B,)`: the risk of a constant prediction, which sets the scale of "nearly zero"."""
        members = max(len(self.targets), len(self.weights))
        constant = self.weights.new_zeros(members, self.outputs, 1)
        if self.loss.target is Target.REAL:
            constant = dot(self.targets, self.weights[:, None])[..., None]
        values = self.loss.values(constant.expand(-1, -1, self.rows), self.targets)
        return dot(values.abs(), self.weights)

    def sensible_start(self, point: Tensor) -> Evaluation:
        """The evaluation at `point` or, in a linear problem, at zero if that is better.

        Random weights on unscaled features can start astronomically far from the optimum.
        """
        if self.linear is None:
            return self.evaluate(point)
        if self.loss.shift_invariant and not self.terms:
            point = self.linear.without_common_shift(point)
        some = slice(None if self.linear.sparse else _ROWS_TO_JUDGE_A_START)
        scores, y = self.linear.linearise(point, some, False).outputs, self.targets[..., some]
        change = self.loss.values(scores, y) - self.loss.values(
            torch.zeros_like(scores[: len(y)]), y
        )
        change = dot(change, self.weights[:, some]) / self.weights[:, some].sum(1)
        if self.ridge is not None:
            change = change + self.ridge.value_and_gradient(point)[0]
        if (better := change <= 0).any():
            point = torch.where(better[:, None], point, 0.0)
            at = self.evaluate(point, scores=self.linear.scores(point))
            if at.objective.isfinite().all():
                return at
            point = torch.where(at.objective.isfinite()[:, None], point, 0.0)
            return self.evaluate(point, scores=self.linear.scores(point))
        silent = point.new_zeros(len(point), self.outputs, self.rows)
        return self.evaluate(torch.zeros_like(point), scores=silent)

    def relative_curvature(self, scores: Tensor) -> Tensor:
        """`(B,)`: the loss's mean curvature on some rows, as a share of its typical one."""
        some = slice(None, None, self.rows // _ROWS_TO_JUDGE_A_START + 1)
        curvatures = self.loss.curvatures(scores[..., some], self.targets[..., some])
        mean = dot(curvatures.diagonal(dim1=1, dim2=2).mean(2), self.weights[:, some])
        return mean / self.weights[:, some].sum(1) / self.loss.typical_curvature

    def separation_level(self) -> Tensor | None:
        """An objective below which every row is classified with confidence.

        Larger weights then lower it further, for ever. `None` if that cannot happen.
        """
        if self.terms or self.loss.attains_minimum or self.loss.range[0] != 0:
            return None
        level = 1e-3 * self.lightest
        return level if self.ridge is None else level * (self.ridge.strength == 0)


class _Absorbed(Problem):
    """The whole objective at the nearest feasible point, plus a charge for the distance to it."""

    original: Problem

    def evaluate(
        self, point: Tensor, curvature: bool = False, scores: Tensor | None = None
    ) -> Evaluation:
        problem = self.original
        with torch.enable_grad():
            leaf = point.detach().requires_grad_()
            nearest = problem.feasible(leaf)
            charge = (leaf - nearest).norm(dim=1) * problem.baseline()
        at = problem.with_penalty(problem.evaluate(nearest.detach()))
        gradient = at.gradient
        if problem.penalty is not None:
            gradient = gradient + problem.penalty.subgradient(at.point)
        (gradient,) = torch.autograd.grad(
            [nearest, charge], leaf, [gradient, torch.ones_like(charge)]
        )
        return at.replace(point=point, objective=at.objective + charge.detach(), gradient=gradient)

    def sensible_start(self, point: Tensor) -> Evaluation:
        return self.evaluate(point)

    def separation_level(self) -> None:
        return None
