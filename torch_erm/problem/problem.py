"""The objective: weighted mean loss plus penalty."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from torch_erm.losses import Loss, Target
from torch_erm.problem.coefficients import Ridge
from torch_erm.problem.design import row_blocks
from torch_erm.problem.linear import LinearModel
from torch_erm.problem.model import Model, take_rows
from torch_erm.problem.stacked import Stacked, dot

MAX_DENSE_SIZE = 3000
"""The most coordinates for which a curvature matrix is ever formed."""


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


@dataclass
class Problem(Stacked):
    model: Model
    loss: Loss
    targets: Tensor
    """`(B, k, n)`."""
    weights: Tensor
    """`(B, n)`, summing to 1."""
    outputs: int
    ridge: Ridge | None
    convex: bool
    stochastic: bool

    @property
    def rows(self) -> int:
        return self.weights.shape[1]

    @property
    def linear(self) -> LinearModel | None:
        """The model, if it is linear in its parameters and whitened."""
        return self.model if isinstance(self.model, LinearModel) else None

    @property
    def dense(self) -> bool:
        """Whether curvature matrices are available."""
        return self.model.has_curvature and self.model.size <= MAX_DENSE_SIZE

    @property
    def curvature_cost(self) -> float:
        """Multiplications for one curvature matrix."""
        return self.rows * (1 if self.linear else self.outputs) * self.model.size**2

    def _blocks(self, point: Tensor, curvature: bool) -> list[slice]:
        return list(row_blocks(self.rows, self.model.rows_per_block(len(point), curvature)))

    def evaluate(self, point: Tensor, curvature: bool = False) -> Evaluation:
        """The objective, its gradient and, on request, its Gauss-Newton curvature."""
        totals: list[Tensor] = []
        for rows in self._blocks(point, curvature):
            local = self.model.linearise(point, rows, curvature)
            u, y, weights = local.outputs, self.targets[..., rows], self.weights[:, rows]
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
        risk, size, exposure, gradient, *matrix = totals
        objective = risk
        if self.ridge is not None:
            penalty, pull = self.ridge.value_and_gradient(point)
            objective, size, gradient = risk + penalty, size + penalty, gradient + pull
            if curvature:
                self.ridge.add_curvature(matrix[0])
        noise = (size + exposure) * (2 * torch.finfo(point.dtype).eps)
        return Evaluation(point, objective, risk, size, noise, gradient, *matrix)

    def gradient(self, point: Tensor) -> Tensor:
        total = None if self.ridge is None else self.ridge.value_and_gradient(point)[1]
        for rows in self._blocks(point, False):
            local = self.model.linearise(point, rows, False)
            slopes = self.loss.slopes(local.outputs, self.targets[..., rows])
            part = local.pull_back(slopes * self.weights[:, None, rows])
            total = part if total is None else total + part
        assert total is not None
        return total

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

    def for_training(self, rows: Tensor | None = None) -> Self:
        """The problem in training mode. On a minibatch of rows its gradient is unbiased."""
        scale = 1 if rows is None else self.rows / rows.shape[1]
        return self.replace(
            model=self.model.for_training(rows),
            targets=take_rows(self.targets, rows, 2),
            weights=take_rows(self.weights, rows, 1) * scale,
        )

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
        if self.loss.shift_invariant:
            point = self.linear.without_common_shift(point)
        at = self.evaluate(point)
        silent = point.new_zeros(len(self.targets), self.outputs, self.rows)
        worse = ~(at.objective <= dot(self.loss.values(silent, self.targets), self.weights))
        return self.evaluate(point.masked_fill(worse[:, None], 0)) if worse.any() else at

    def separation_level(self) -> Tensor | None:
        """An objective below which every row is classified with confidence.

        Larger weights then lower it further, for ever. `None` if that cannot happen.
        """
        if self.loss.attains_minimum or self.loss.range[0] != 0:
            return None
        level = 1e-3 * torch.where(self.weights > 0, self.weights, 1.0).amin(1)
        return level if self.ridge is None else level * (self.ridge.strength == 0)
