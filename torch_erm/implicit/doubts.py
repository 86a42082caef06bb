"""Which rows one Newton step cannot be trusted for."""

import torch
from torch import Tensor

from torch_erm.hypotheses import Standardize
from torch_erm.implicit.deletion import Step
from torch_erm.implicit.expansion import Expansion
from torch_erm.problem.modules import input_of

_MOST_LEVERAGE = 0.5
_MOST_VARIANCE = 0.1
_MEAN_ERROR = 5e-3
"""The share of the mean loss that the doubts about the other rows may sum to."""


@torch.no_grad()
def judged(expansion: Expansion, step: Step) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss after its step, a guess at the error in that, and its leverage."""
    loss, y = expansion.fitted.task.statement.loss, expansion.objective.y[:, step.rows]
    after, before = (loss.values(u, y) for u in (step.scores + step.change, step.scores))
    # The step errs as far as the curvature changes along it, on this row and on those like it.
    moved = expansion.curvatures(step.scores + step.change, step.rows)
    a, b = (each.flatten(1).norm(dim=1) for each in (moved, step.curvatures))
    drift = ((a - b).abs() / (a + b)).nan_to_num(0.0)
    doubts = (after - before).abs() * torch.maximum(drift, step.leverage).clamp(max=1)
    return after, doubts.nan_to_num(torch.inf), step.leverage


def suspects(values: Tensor, doubts: Tensor, leverage: Tensor, weights: Tensor) -> Tensor:
    """Rows of high leverage, and the fewest others that leave the mean in little doubt."""
    suspect = ~(leverage < _MOST_LEVERAGE)
    ordered, order = (weights * doubts).masked_fill(suspect, 0).sort()
    size = weights @ values.abs().masked_fill(suspect | ~values.isfinite(), 0)
    suspect[order] |= ~(ordered.cumsum(0) <= _MEAN_ERROR * size)
    return suspect


def most_doubtful_first(expansion: Expansion, suspect: Tensor, doubts: Tensor) -> Tensor:
    """The `suspect` rows, after those without which `Standardize` would learn another scale."""
    shares = _shares_of_variance(expansion)
    shares = shares * (shares > _MOST_VARIANCE)
    rows = ((suspect | (shares > 0)) & (expansion.objective.weights > 0)).nonzero()[:, 0]
    rows = rows[doubts[rows].argsort(descending=True)]
    return rows[shares[rows].argsort(descending=True, stable=True)]


@torch.no_grad()
def _shares_of_variance(expansion: Expansion) -> Tensor:
    """Each row's largest share in the variance of a standardised column."""
    task, objective = expansion.fitted.task, expansion.objective
    module, farthest = objective.hypothesis.module, torch.zeros_like(objective.weights)
    for layer in map(module.get_submodule, expansion.fitted.fragile_statistics):
        if isinstance(layer, Standardize):
            z = layer(input_of(module, layer, task.statement.train.x[0]))
            squares = z.square().reshape(len(z), -1, layer.in_features).mean(1)
            farthest = farthest.maximum(squares.amax(1))
    return objective.weights * farthest
