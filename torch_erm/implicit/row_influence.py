"""How much each training row matters to the test risk."""

from typing import Any

import torch
from torch import Tensor

from torch_erm.checks import fits_in_memory
from torch_erm.implicit.autograd import ENTRIES
from torch_erm.implicit.deletion import Deletions
from torch_erm.implicit.expansion import Expansion, expand
from torch_erm.implicit.fitted import Fitted, reopened
from torch_erm.implicit.row_values import Agreement, RowValues
from torch_erm.problem.statement import Sample
from torch_erm.training.result import Result
from torch_erm.training.rows import Stack, read_weights

_MOST_FOR_NEWTON_STEPS = 2e10
"""Multiplications."""


def influence(
    result: Result,
    test: Any = None,
    *,
    per_test: bool = False,
    test_weights: Any = None,
    damping: float | None = None,
    check: Any = None,
    data: Any = None,
    weights: Any = None,
    **refit: Any,
) -> RowValues:
    """`(n,)`: the predicted change in the risk on `test = (x, y)` if training row i is left out.

    A row with a positive value helps, and one with a negative value harms.

    Args:
        test: by default, the fit's own `test=`.
        per_test: whether to return `(n, m)`: the change in each test row's loss.
        damping: added to the Gauss-Newton curvature. By default none at a linear model's
            minimiser, and otherwise a small share of the largest curvature.
        check: `True`, a number of random rows, or a list of rows, to refit without and compare.
        data, weights: the training rows, for a loaded result.
        refit: `solver`, `restarts`, `init`, `tol`, `max_steps` or `seed`, for those refits.
    """
    if test is None and isinstance(result, Result):
        test = result.call.test
        test_weights = result.call.test_weights if test_weights is None else test_weights
        if test is None:
            raise ValueError("influence needs test rows: pass (x_test, y_test), or test= to fit")
    with reopened("influence", result, data, weights, test, refit) as fitted:
        sample = fitted.task.test
        assert sample is not None
        stack = Stack(sample.x, torch.tensor([sample.rows]))
        shares = read_weights("test_weights", test_weights, "test x", stack).detach()
        sample = sample.replace(weights=shares.to(sample.weights))
        if per_test:
            fits_in_memory("the influence on each test row", len(fitted.weights), sample.rows)
        rows, expansion = fitted.rows_to_check(check, fitted.weights > 0), expand(fitted, damping)
        test_rows = _TestRows(expansion, fitted, sample)
        if _affords_newton_steps(expansion):
            values, method = _by_newton_steps(expansion, test_rows, per_test), "a Newton step"
        else:
            values, method = _to_first_order(expansion, test_rows, per_test), "first order"
        agreement = None
        if rows is not None:
            # The fit on all rows is repeated too, so that further training is not counted.
            risks = fitted.refit_without(torch.cat([rows, -torch.ones_like(rows[:1])]), lambda _: sample)
            predicted = values[rows] @ sample.weights[0] if per_test else values[rows]
            agreement = Agreement(rows, predicted, risks[:-1] - risks[-1])
    method = f"{method} with {expansion.method}"
    return RowValues.of(values, method, expansion.damping, check=agreement)


def self_influence(
    result: Result, *, damping: float | None = None, data: Any = None, weights: Any = None
) -> RowValues:
    """`(n,)`: the predicted rise in each training row's own loss if it is left out.

    It is large for rows that the other rows do not explain, such as mislabelled ones.
    """
    with reopened("self_influence", result, data, weights, None, {}) as fitted:
        expansion = expand(fitted, damping)
        deletions = Deletions(expansion)
        values = torch.cat([(step.slopes * step.change).sum(0) for step, _ in deletions])
    return RowValues.of(values, deletions.method, expansion.damping)


class _TestRows:
    def __init__(self, expansion: Expansion, fitted: Fitted, sample: Sample) -> None:
        self.expansion, self.loss = expansion, fitted.task.statement.loss
        self.rows, self.weights = expansion.objective.hypothesis.read(sample.x[0]), sample.weights[0]
        self.y = self.loss.as_targets(sample.y[0], torch.float64)

    def gradient(self, some: slice, weights: Tensor) -> Tensor:
        """`(1, P)`: of these rows' weighted loss."""
        total, y = torch.zeros_like(self.expansion.theta)[None], self.y[:, some]
        for block, local in self.expansion.blocks(self.rows[some]):
            total += local.pull((self.loss.slopes(local.scores, y[:, block]) * weights[block])[None])
        return total

    def slopes_along(self, basis: Tensor) -> Tensor:
        """`(r, m)`: of each row's loss."""
        parts = [
            (local.push(basis) * self.loss.slopes(local.scores, self.y[:, some])).sum(1)
            for some, local in self.expansion.blocks(self.rows, len(basis))
        ]
        return torch.cat(parts, 1)


def _affords_newton_steps(expansion: Expansion) -> bool:
    half, objective = expansion.system.half, expansion.objective
    if half is None:
        return False
    cost = len(objective.rows) * objective.statement.outputs * len(half) * len(expansion.theta)
    return cost <= _MOST_FOR_NEWTON_STEPS


def _by_newton_steps(expansion: Expansion, test: _TestRows, per_test: bool) -> Tensor:
    deletions = Deletions(expansion)
    if per_test:
        slopes = test.slopes_along(deletions.basis)
    else:
        slopes = deletions.basis @ test.gradient(slice(None), test.weights)[0]
    return torch.cat([moves @ slopes for _, moves in deletions])


def _to_first_order(expansion: Expansion, test: _TestRows, per_test: bool) -> Tensor:
    objective = expansion.objective

    def effects(slopes: Tensor) -> Tensor:
        moves = expansion.system.inverse(slopes)
        parts = [
            (local.push(moves) * objective.loss.slopes(local.scores, objective.y[:, some])).sum(1)
            for some, local in expansion.blocks(copies=len(moves))
        ]
        each = torch.cat(parts, 1).T
        # The other rows take up the weight of the one that leaves.
        return objective.weights[:, None] * (each - objective.weights @ each)

    if not per_test:
        return effects(test.gradient(slice(None), test.weights))[:, 0]
    one, groups = torch.ones_like(test.weights[:1]), torch.arange(len(test.rows))
    return torch.cat(
        [
            effects(torch.cat([test.gradient(slice(j, j + 1), one) for j in group.tolist()]))
            for group in groups.split(max(ENTRIES // len(expansion.theta), 1))
        ],
        1,
    )
