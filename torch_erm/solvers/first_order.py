"""Any `torch.optim` optimizer, on the whole sample or on minibatches."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_erm.each import Each
from torch_erm.problem.problem import Problem
from torch_erm.solvers.optimizers import Apart, Factory, Together, optimizers_for
from torch_erm.solvers.scheduled import Scheduled, ScheduledState


@dataclass(kw_only=True)
class OptimizerState(ScheduledState):
    optimizers: Together | Apart


class FirstOrder(Scheduled[OptimizerState]):
    """Steps of `optimizer(parameters, lr=lr, **options)`, exactly as a plain loop would take them.

    One step of the fit is one epoch. `batch_size=None` uses all rows at once; otherwise rows are
    shuffled each epoch. Without `epochs`, the fit takes up to 1,000 and warns if it has not
    converged by then. A constraint is restored by projection after each update.
    """

    def __init__(
        self,
        optimizer: Factory = torch.optim.Adam,
        lr: float | Each = 1e-2,
        epochs: int | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> None:
        if isinstance(optimizer, torch.optim.Optimizer) or not callable(optimizer):
            raise TypeError(
                "optimizer must be a class such as torch.optim.Adam, not an instance; "
                "pass its settings to FirstOrder"
            )
        if varying := [name for name, value in options.items() if isinstance(value, Each)]:
            raise TypeError(f"of an optimizer's settings only lr may be an Each, not {varying[0]}")
        self.optimizer, self.options = optimizer, options
        self.batch_size = self._count("batch_size", batch_size)
        epochs = self._count("epochs", epochs)
        super().__init__(lr, epochs, epochs=epochs, batch_size=self.batch_size, **options)

    @property
    def name(self) -> str:
        return f"FirstOrder({getattr(self.optimizer, '__name__', 'optimizer')})"

    def start(self, problem: Problem, point: Tensor, tol: float) -> OptimizerState:
        point = problem.feasible(point)
        optimizers = optimizers_for(self.optimizer, self.options, self.rates, problem, point)
        return OptimizerState(**self._first_fields(problem, point, tol), optimizers=optimizers)

    def leap(
        self, problem: Problem, state: OptimizerState, most: int
    ) -> tuple[OptimizerState, int]:
        whole = self.batch_size is None or self.batch_size >= problem.rows
        everything = [problem.for_training()] if whole else []
        for _ in range(most):
            for batch in everything or self._batches(problem, state):
                state.optimizers.update(batch)
        return self._judged(problem, state, state.optimizers.point.clone()), most

    def _batches(self, problem: Problem, state: OptimizerState) -> Iterable[Problem]:
        assert self.batch_size is not None
        orders = torch.stack([torch.randperm(problem.rows, generator=g) for g in state.generators])
        batches = list(orders.to(problem.weights.device).split(self.batch_size, 1))
        if problem.stochastic and self.batch_size > 1 and batches[-1].shape[1] == 1:
            # BatchNorm cannot train on one row.
            batches[-2:] = [torch.cat(batches[-2:], 1)]
        return map(problem.for_training, batches)
