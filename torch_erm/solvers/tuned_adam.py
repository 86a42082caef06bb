"""The default for large and for stochastic networks: Adam with nothing to tune."""

import dataclasses
import itertools
import math

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from torch_erm.losses import Target
from torch_erm.problem.problem import Problem
from torch_erm.solvers.first_order import FirstOrder, OptimizerState
from torch_erm.solvers.optimizers import Optimizers, Recipe
from torch_erm.stacked import dot

_RATES = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
_UPDATES = 10_000
_WARM_SHARE = 0.03
_LARGE_TARGET = 10


class TunedAdam(FirstOrder):
    """Short trials choose the rate, which then warms up and falls to zero along a cosine."""

    def __init__(self, rows: int, batch_size: int | None, epochs: int | None) -> None:
        size = batch_size or (128 if rows > 4000 else 32)
        usual = min(max(_UPDATES * size // rows, 10), 300)
        super().__init__(torch.optim.Adam, 1.0, epochs or usual, size)
        self.total_updates = (epochs or usual) * math.ceil(rows / size)
        del self.given["lr"]

    def default_steps(self, problem: Problem) -> int:
        return self.steps or 0

    @property
    def chosen_steps(self) -> None:
        """The user did not choose these epochs, so running out of them warns."""
        return None

    def start(self, problem: Problem, point: Tensor, tol: float) -> OptimizerState:
        point = problem.feasible(point)
        plain = dataclasses.replace(self.recipe, factors=_output_factors(problem, point))
        recipe = dataclasses.replace(
            plain,
            scheduler=lambda optimizer: LambdaLR(optimizer, self._share),
            per_update=True,
            proportional=True,
        )
        optimizers = Optimizers.of(recipe, self._best_rates(plain, problem, point), problem, point)
        return OptimizerState(**self._first_fields(problem, point, tol), optimizers=optimizers)

    def _share(self, update: int) -> float:
        done = min((update + 0.5) / self.total_updates, 1.0)
        return min(done / _WARM_SHARE, (1 + math.cos(math.pi * done)) / 2)

    def _best_rates(self, recipe: Recipe, problem: Problem, point: Tensor) -> Tensor:
        """`(B, 1)`: the rate whose trial ends lowest. All trials see the same batches."""
        count = min(max(self.total_updates // 100, 12), 40)
        generators = [torch.Generator().manual_seed(seed) for seed in problem.seeds.tolist()]
        orders, seen = problem.shuffled(generators), problem.excerpt or problem
        best = point.new_full((len(point),), torch.inf)
        chosen, misses = (
            torch.full_like(best, _RATES[0], dtype=torch.float64),
            torch.zeros_like(best),
        )
        for rate in _RATES:
            trial = Optimizers.of(recipe, torch.tensor([[rate]]), problem, point)
            epochs = (self._updates(problem, orders, 0) for _ in range(count))
            for batch in itertools.islice(itertools.chain.from_iterable(epochs), count):
                trial.update(batch)
            objective = seen.with_penalty(seen.evaluate(trial.point)).objective
            better = (objective < best) & (misses < 2)
            best, chosen = torch.where(better, objective, best), chosen.masked_fill(better, rate)
            misses = (misses + (rate > 3e-4)) * ~better
            if (misses >= 2).all():
                break
        return chosen[:, None].cpu()


def _output_factors(problem: Problem, point: Tensor) -> Tensor | None:
    """Adam moves each weight by about its rate, so large targets need a faster last layer."""
    if problem.loss.target is not Target.REAL:
        return None
    y, weights = problem.targets.to(point.dtype), problem.weights[:, None]
    mean = dot(y, weights)
    spread = dot((y - mean[..., None]).square(), weights).sqrt()
    if mean.hypot(spread).max() < _LARGE_TARGET:
        return None
    layout, factors = problem.model.layout, torch.ones_like(point)
    views = layout.unflatten(factors)
    for name in reversed(layout.trainable[-2:]):
        if views[name].shape[1:2] == (problem.outputs,) and views[name].dim() <= 3:
            is_bias = views[name].dim() == 2
            views[name].mul_((mean.hypot(spread) if is_bias else spread[..., None]).clamp(min=1))
            if not is_bias:
                break
    return factors[:, : layout.trainable_size]
