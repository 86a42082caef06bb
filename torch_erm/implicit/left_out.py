"""Each row's loss under the fit without it."""

from typing import Any

import torch
from torch import Tensor

from torch_erm.checks import whole_number
from torch_erm.implicit.deletion import Deletions
from torch_erm.implicit.doubts import judged, most_doubtful_first, suspects
from torch_erm.implicit.expansion import Expansion, expand
from torch_erm.implicit.fitted import Fitted, reopened
from torch_erm.implicit.row_values import Agreement, RowValues
from torch_erm.training.result import Result

_LEAST_REMAINDER = 1e-5
"""Where one less the leverage is smaller, rounding spoils even the formula for ridge."""
_MOST_FOR_ALL_REFITS = 1e9
"""Multiplications in one Hessian for each row."""
_NETWORK_REFITS = 16


def leave_one_out(
    result: Result,
    *,
    max_refits: int | None = None,
    damping: float | None = None,
    check: Any = None,
    data: Any = None,
    weights: Any = None,
    **refit: Any,
) -> RowValues:
    """`(n,)`: the loss on row i of the fit without row i.

    It is exact for ridge regression. Otherwise it comes from one Newton step, and from batched
    refits for the rows where that step is unreliable.

    Args:
        max_refits: the most rows to refit, the most doubtful first. By default any number for a
            linear model, a few for a small converged network, and none otherwise.
        damping, check, data, weights, refit: as in `influence`.

    >>> import torch_erm as erm
    >>> result = erm.fit(erm.Affine(1, bias=False), erm.losses.squared, ([1, 1, 1], [1, 2, 6]))
    >>> erm.leave_one_out(result).round(decimals=6).tolist()
    [9.0, 2.25, 20.25]
    """
    if max_refits is not None:
        max_refits = whole_number("max_refits", max_refits, minimum=0)
    with reopened("leave_one_out", result, data, weights, None, refit) as fitted:
        fitted.rows_to_check(check, fitted.weights > 0)
        found = left_out_losses(fitted, expand(fitted, damping), max_refits)
        approximated = (fitted.weights > 0).index_fill(0, found.refitted, False)
        if (rows := fitted.rows_to_check(check, approximated)) is not None:
            found.check = Agreement(rows, found[rows], fitted.left_out_losses(rows))
    return found


def left_out_losses(fitted: Fitted, expansion: Expansion, max_refits: int | None) -> RowValues:
    s, weights = fitted.task.statement, fitted.weights
    ridge = s.loss.quadratic and expansion.problem is not None
    values = _interpolating(expansion) if ridge else None
    if values is not None:
        method, doubts, suspect = "the formula for ridge", 0 * values, weights < 0
    else:
        deletions = Deletions(expansion)
        parts = [judged(expansion, step) for step in deletions]
        values, doubts, leverage = (torch.cat(part) for part in zip(*parts, strict=True))
        method = "the formula for ridge" if ridge else deletions.method
        if ridge:
            suspect = ~(leverage < 1 - _LEAST_REMAINDER)
        else:
            suspect = suspects(values, doubts, leverage, weights)
    exact = ridge and not fitted.fragile_statistics
    if s.structure.linear and not exact and _defies_newton_steps(fitted, ridge):
        suspect = torch.ones_like(suspect)
    if max_refits is None and not (s.structure.linear and fitted.converged):
        small = fitted.converged and expansion.system.half is not None
        max_refits = _NETWORK_REFITS if small else 0
    rows = most_doubtful_first(expansion, suspect, doubts)
    refitted = rows[:max_refits]
    if len(refitted):
        values[refitted] = fitted.left_out_losses(refitted)
    if len(refitted) == int(weights.count_nonzero()):
        method, exact = "refits", True
    return RowValues.of(
        values,
        method,
        expansion.damping,
        kind="exact" if exact and len(refitted) == len(rows) else "approximate",
        refitted=refitted.sort().values,
        unreliable=rows[len(refitted) :].sort().values,
    )


def _defies_newton_steps(fitted: Fitted, ridge: bool) -> bool:
    """A step cannot see kinks or changed statistics. Only a kinked loss is worth any price."""
    s = fitted.task.statement
    affordable = (s.train.rows * s.layout.size) ** 2 <= _MOST_FOR_ALL_REFITS
    return s.loss.kinked or (affordable and (s.proximal or ridge))


@torch.no_grad()
def _interpolating(expansion: Expansion) -> Tensor | None:
    """Ridge where the features can fit any targets, written so that nothing cancels as λ → 0."""
    problem, objective = expansion.problem, expansion.objective
    assert problem is not None
    linear, used = problem.linear, objective.weights > 0
    assert linear is not None
    assert linear.penalty_root is not None
    rows, weights = used.nonzero()[:, 0], objective.weights[used]
    if linear.rank != len(rows) or not linear.penalty_root.shape[1]:
        return None
    root = (2 * weights).sqrt()
    features = linear.rows_at(rows[None])[0] * root[:, None]
    # The penalty as a quadratic form in the scaled scores.
    penalty = torch.linalg.qr(linear.penalty_root[0], mode="r").R
    norm = torch.linalg.solve(features, penalty, left=False)
    _, values, axes = torch.linalg.svd(norm, full_matrices=False)
    strength = 0.0 if problem.ridge is None else problem.ridge.strength
    shares = axes.T / (values**-2 + strength * (1 - weights)[:, None])
    errors = shares @ (axes @ (objective.y[:, used] * root).T)
    errors = errors / ((shares * axes.T).sum(1) * root)[:, None]
    return objective.losses(expansion.theta).index_copy(0, rows, errors.square().sum(1))
