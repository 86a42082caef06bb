"""How much each training row matters to the test risk."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_erm.checks import fits_in_memory, whole_number
from torch_erm.implicit.autograd import ENTRIES, gradient, leaf, pull_back
from torch_erm.implicit.deletion import Deletions
from torch_erm.implicit.doubts import judged, most_doubtful_first, suspects
from torch_erm.implicit.expansion import Expansion, expand
from torch_erm.implicit.fitted import Fitted, reopened
from torch_erm.implicit.hypothesis import Linear, learn_statistics
from torch_erm.implicit.row_values import Agreement, RowValues
from torch_erm.problem.modules import snapshot
from torch_erm.problem.statement import Sample
from torch_erm.training.result import Result
from torch_erm.training.rows import Stack, read_weights

# What each refinement of the first-order answer may cost, in multiplications.
_MOST_FOR_NEWTON_STEPS = 2e10
_MOST_FOR_TEST_LOSSES = 2e9
_MOST_FOR_REFITS = 1e9


def influence(
    result: Result,
    test: Any = None,
    *,
    per_test: bool = False,
    test_weights: Any = None,
    first_order: bool = False,
    max_refits: int | None = None,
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
        first_order: whether to return the classical influence function: the derivative in the
            row's weight, times minus that weight. Large problems always get it. Smaller ones take
            a Newton step for each row, from the same factorisation, which is closer to a refit.
        max_refits: the most rows to refit where that step is unreliable. By default as many as
            are cheap for a linear model, and none otherwise.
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
    if max_refits is not None:
        max_refits = whole_number("max_refits", max_refits, minimum=0)
    with reopened("influence", result, data, weights, test, refit) as fitted:
        sample, eligible = _test_sample(fitted, test_weights), fitted.weights > 0
        if per_test:
            fits_in_memory("the influence on each test row", len(eligible), sample.rows)
        fitted.rows_to_check(check, eligible)
        expansion = expand(fitted, damping)
        target, rows = _Target(expansion, sample, per_test), eligible.nonzero()[:0, 0]
        if first_order or not _affords_newton_steps(expansion):
            values, method = _to_first_order(expansion, target), "first order"
        else:
            (values, rows), method = _by_newton_steps(expansion, target), "a Newton step"
        if fitted.fragile_statistics and expansion.objective.hypothesis.linear:
            values = values + _through_statistics(expansion, target)
        refitted = rows[: _cheap_refits(fitted) if max_refits is None else max_refits]
        if len(refitted):
            values[refitted] = target.summed(target.by_refits(refitted))
        agreement = None
        if (
            some := fitted.rows_to_check(check, eligible.index_fill(0, refitted, False))
        ) is not None:
            predicted = values[some] @ target.weights if per_test else values[some, 0]
            agreement = Agreement(some, predicted, target.by_refits(some) @ target.weights)
    return RowValues.of(
        values if per_test else values[:, 0],
        f"{method} with {expansion.method}",
        expansion.damping,
        refitted=refitted.sort().values,
        unreliable=rows[len(refitted) :].sort().values,
        check=agreement,
    )


def self_influence(
    result: Result, *, damping: float | None = None, data: Any = None, weights: Any = None
) -> RowValues:
    """`(n,)`: the predicted rise in each training row's own loss if it is left out.

    It is large for rows that the other rows do not explain, such as mislabelled ones.
    """
    with reopened("self_influence", result, data, weights, None, {}) as fitted:
        expansion = expand(fitted, damping)
        deletions = Deletions(expansion)
        values = torch.cat([(step.slopes * step.change).sum(0) for step in deletions])
    return RowValues.of(values, deletions.method, expansion.damping)


def _test_sample(fitted: Fitted, weights: Any) -> Sample:
    """With its rows of weight zero, which `prepare` would drop."""
    sample = fitted.task.test
    assert sample is not None
    stack = Stack(sample.x, torch.tensor([sample.rows]))
    shares = read_weights("test_weights", weights, "test x", stack).detach()
    return sample.replace(weights=shares.to(sample.weights))


class _Target:
    """The quantities whose change is wanted: each test row's loss, or their mean alone."""

    def __init__(self, expansion: Expansion, sample: Sample, per_test: bool) -> None:
        self.expansion, self.sample, self.per_test = expansion, sample, per_test
        self.loss, self.weights = expansion.fitted.task.statement.loss, sample.weights[0]
        self.rows = expansion.objective.hypothesis.read(sample.x[0])
        self.y = self.loss.as_targets(sample.y[0], torch.float64)

    def summed(self, losses: Tensor) -> Tensor:
        """The quantities, from a last axis of test rows."""
        return losses if self.per_test else losses @ self.weights[:, None]

    def gradients(self) -> Iterator[Tensor]:
        """Those of the quantities, a few at a time."""
        if not self.per_test:
            yield self._gradient(slice(None), self.weights)
            return
        one, size = torch.ones_like(self.weights[:1]), ENTRIES // len(self.expansion.theta)
        for group in torch.arange(len(self.rows)).split(max(size, 1)):
            yield torch.cat([self._gradient(slice(j, j + 1), one) for j in group.tolist()])

    def _gradient(self, some: slice, weights: Tensor) -> Tensor:
        total, y = torch.zeros_like(self.expansion.theta)[None], self.y[:, some]
        for block, local in self.expansion.blocks(self.rows[some]):
            slopes = self.loss.slopes(local.scores, y[:, block]) * weights[block]
            total += local.pull(slopes[None])
        return total

    def by_refits(self, rows: Tensor) -> Tensor:
        """`(rows, m)`. The fit on all rows is repeated, so that further training is not counted."""
        rows = torch.cat([rows, -torch.ones_like(rows[:1])])
        losses = self.expansion.fitted.refit_without(rows, lambda _: self.sample)
        return losses[:-1] - losses[-1]


def _affords_newton_steps(expansion: Expansion) -> bool:
    half, objective = expansion.system.half, expansion.objective
    if half is None:
        return False
    cost = len(objective.rows) * objective.statement.outputs * len(half) * len(expansion.theta)
    return cost <= _MOST_FOR_NEWTON_STEPS


def _cheap_refits(fitted: Fitted) -> int:
    s = fitted.task.statement
    if not (s.structure.linear and fitted.converged):
        return 0
    return int(_MOST_FOR_REFITS / (s.train.rows * (s.layout.size + 20) ** 2))


def _by_newton_steps(expansion: Expansion, target: _Target) -> tuple[Tensor, Tensor]:
    """The changes, and the rows that they are unreliable for."""
    deletions, weights = Deletions(expansion), expansion.objective.weights
    basis, entries = deletions.basis, expansion.objective.statement.outputs * len(target.rows)
    affordable = len(weights) * entries * (len(basis) + 50) <= _MOST_FOR_TEST_LOSSES
    if affordable := affordable and entries * len(basis) <= 4 * ENTRIES:
        parts = [(b.scores, b.push(basis)) for _, b in expansion.blocks(target.rows, len(basis))]
        scores, rates = (torch.cat(part, -1) for part in zip(*parts, strict=True))
    else:
        slopes = torch.cat([own @ basis.T for own in target.gradients()]).T

    @torch.no_grad()
    def changes(moves: Tensor) -> Tensor:
        if not affordable:
            return moves @ slopes
        moved = scores + torch.tensordot(moves, rates, 1)
        return target.summed(
            target.loss.values(moved, target.y) - target.loss.values(scores, target.y)
        )

    values: list[Tensor] = []
    verdicts = []
    for step in deletions:
        values += map(changes, step.moves().split(max(ENTRIES // (16 * entries), 1)))
        verdicts.append(judged(expansion, step))
    losses, doubts, leverage = (torch.cat(part) for part in zip(*verdicts, strict=True))
    suspect = suspects(losses, doubts, leverage, weights)
    if expansion.fitted.task.statement.loss.kinked:
        suspect = weights > 0
    return torch.cat(values), most_doubtful_first(expansion, suspect, doubts)


def _to_first_order(expansion: Expansion, target: _Target) -> Tensor:
    objective = expansion.objective

    def changes(slopes: Tensor) -> Tensor:
        moves = expansion.system.inverse(slopes)
        parts = [
            (local.push(moves) * objective.loss.slopes(local.scores, objective.y[:, some])).sum(1)
            for some, local in expansion.blocks(copies=len(moves))
        ]
        each = torch.cat(parts, 1).T.detach()
        # The other rows take up the weight of the one that leaves.
        return objective.weights[:, None] * (each - objective.weights @ each)

    return torch.cat([changes(slopes) for slopes in target.gradients()], 1)


def _through_statistics(expansion: Expansion, target: _Target) -> Tensor:
    """What a row changes, to first order, by its part in statistics such as a column's scale."""
    fitted, objective = expansion.fitted, expansion.objective
    s, dtype, weights = objective.statement, fitted.task.predictor.form.dtype, leaf(fitted.weights)
    module, theta = snapshot(objective.hypothesis.module), leaf(expansion.theta)
    learn_statistics(
        module, fitted.fragile_statistics, s.train.x[0].to(dtype), weights / weights.sum()
    )
    hypothesis = Linear(s, module, dtype)
    train, test = (
        hypothesis.outputs(theta, hypothesis.read(x[0])) for x in (s.train.x, target.sample.x)
    )
    slope = gradient(s.loss.values(train, objective.y) @ fitted.weights, theta, True)
    responses = [expansion.system.inverse(own) @ slope for own in target.gradients()]
    totals = target.summed(target.loss.values(test, target.y)) - torch.cat(responses)
    axes = torch.eye(len(totals), dtype=theta.dtype, device=theta.device)
    return -(pull_back(totals, weights, axes, objective.rows.numel()) * fitted.weights).T
