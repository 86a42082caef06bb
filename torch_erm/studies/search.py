"""Searching a class for the members whose risk on a sample misleads most."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_erm.each import Each
from torch_erm.hypotheses.enumerable import Enumerable
from torch_erm.losses import Loss, Target
from torch_erm.problem.layout import Params
from torch_erm.solvers import LBFGS
from torch_erm.studies.sources import Rows, seeds_for
from torch_erm.studies.trainer import Trainer
from torch_erm.training.environment import isolated
from torch_erm.training.starts import Redraw

_STEPS = 30
_SHARPNESS = (4.0, 16.0)
"""The slope of a softened 0-1 loss, round by round, per standard deviation of the scores."""


class Signed(Loss):
    """A loss times a sign. Each row's target ends with its sign and a sharpness.

    Weights cannot be negative, so this is how `fit_many` minimises a difference of two risks.
    """

    def __init__(self, loss: Loss, integers: bool, soften: bool) -> None:
        self.loss, self.integers, self.soften, self.name = loss, integers, soften, "signed"
        self.smooth, self.kinked = loss.smooth or soften, loss.kinked

    def check_shapes(self, outputs: tuple[int, ...], targets: tuple[int, ...]) -> None:
        pass

    def values(self, u: Tensor, y: Tensor) -> Tensor:
        target, sign, sharpness = y[..., :-2, :], y[..., -2, :], y[..., -1:, :]
        if not self.soften:
            return sign * self.loss.values(u, target.long() if self.integers else target)
        if u.shape[-2] == target.shape[-2]:
            return sign * (-sharpness * target * u).sigmoid().sum(-2)
        label = target.long().expand(*u.shape[:-2], 1, -1)
        return sign * (1 - (sharpness * u).softmax(-2).gather(-2, label).squeeze(-2))


def extreme_members(
    trainer: Trainer, loss: Loss, x: Tensor, y: Tensor, shares: Tensor, starts: int
) -> Params:
    """Members with a large `|shares · losses|`, as many for each of the `(samples, n)` `shares`.

    These are positive on a sample's rows, and negative on rows that stand for the distribution.
    """
    s = trainer.task.statement
    exhaustive = isinstance(s.module, Enumerable)
    starts = 1 if exhaustive else starts
    soften = loss.target is Target.LABEL and not exhaustive
    signed = Signed(loss, not y.is_floating_point(), soften)
    each = torch.stack([shares, -shares], 1).flatten(0, 1).repeat_interleave(starts, 0).to(y.device)

    def targets(sharpness: Tensor) -> Tensor:
        columns = [y.double().expand(len(each), -1, -1), each.sign()[:, None], sharpness]
        return torch.cat([part.expand(len(each), -1, y.shape[1]) for part in columns], 1).mT

    kept = ("constraint", "device", "memory", "seed", "compile", "progress")
    keywords: dict[str, Any] = {n: v for n, v in trainer.arguments.items() if n in kept}
    keywords |= {"restarts": 1, "max_steps": _STEPS * (1 if soften else 4), "tol": 1e-4}
    if s.constraint is None and not exhaustive and not s.structure.stochastic:
        keywords["solver"] = LBFGS()
    sharpness = each.new_ones(1, 1, 1)
    searcher = Trainer(trainer.model, signed, Rows(x, targets(sharpness)[0]), keywords)
    seeds = seeds_for(trainer.seed, "search", len(each))
    params = None if exhaustive else _scattered(trainer, len(each), starts)
    rounds = []
    for slope in _SHARPNESS if soften else [math.nan]:
        if soften and params is not None:
            spread = searcher.scores(params, x).flatten(1).std(1)
            sharpness = (slope / spread).nan_to_num(1.0, 1.0)[:, None, None]
        rows = Rows(x, Each(targets(sharpness)), Each(each.abs()))
        params = searcher.fit(rows, None, seeds, start=params).params
        rounds.append(params)
    return {name: torch.stack([own[name] for own in rounds], 1).flatten(0, 1) for name in rounds[0]}


def _scattered(trainer: Trainer, count: int, starts: int) -> Params:
    """Fresh weights, from their usual size to far beyond, since extremes lie on the boundary."""
    s = trainer.task.statement
    with isolated(trainer.seed, trainer.device):
        drawn = Redraw(s.module, s.layout, "give the class one")(count)
    scales = torch.logspace(0, 1 if s.constraint else 0, starts).repeat(count // starts)
    for name in s.layout.trainable:
        drawn[name] = (drawn[name].movedim(0, -1) * scales.to(drawn[name])).movedim(-1, 0)
    return drawn
