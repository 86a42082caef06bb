"""Any `torch.optim` optimizer, on the whole sample or on minibatches."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from torch_erm.checks import real_number, whole_number
from torch_erm.each import Each
from torch_erm.problem.problem import Problem
from torch_erm.problem.summed import accumulated
from torch_erm.solvers.optimizers import Factory, Optimizers, Recipe, SchedulerFactory
from torch_erm.solvers.scheduled import Scheduled, ScheduledState

# A leap pauses after about this many multiplications, for the clock and the checkpoint.
_WORK_PER_PAUSE = 2e9
_MOST_UPDATES_PER_PAUSE = 256


@dataclass(kw_only=True)
class OptimizerState(ScheduledState):
    optimizers: Optimizers
    orders: Tensor | None = None
    """The order of the epoch under way."""
    updates: int = 0
    """How many of its updates are done."""
    batches: Iterator[Problem] | None = None
    """The rest of them. A resumed fit makes this again from the two fields above."""


class FirstOrder(Scheduled[OptimizerState]):
    """Steps of `optimizer(parameters, lr=lr, **options)`, exactly as a plain loop would take them.

    One step of the fit is one epoch. Without `epochs`, the fit takes up to 1,000 and warns if it
    has not converged by then. A constraint is restored by projection after each update.

    Args:
        batch_size: rows per minibatch, shuffled each epoch. By default a `DataLoader` or a stream
            gives its own batches, and other data are used whole.
        scheduler: a function from the optimizer to an `LRScheduler`. `ReduceLROnPlateau` watches
            the objective.
        scheduler_interval: `"epoch"` or `"update"`. By default `OneCycleLR` and `CyclicLR` step
            after each update, and others after each epoch.
        clip: the largest norm of a gradient.
        precision: `torch.bfloat16` or `torch.float16`, for `torch.autocast` in training passes.
            Risks are still measured in the module's own precision.
        accumulate: how many minibatches make one update.
    """

    def __init__(
        self,
        optimizer: Factory = torch.optim.Adam,
        lr: float | Each = 1e-2,
        epochs: int | None = None,
        batch_size: int | None = None,
        *,
        scheduler: SchedulerFactory | None = None,
        scheduler_interval: Literal["epoch", "update"] | None = None,
        clip: float | None = None,
        precision: torch.dtype | None = None,
        accumulate: int = 1,
        **options: Any,
    ) -> None:
        if isinstance(optimizer, torch.optim.Optimizer) or not callable(optimizer):
            raise TypeError(
                "optimizer must be a class such as torch.optim.Adam, not an instance; "
                "pass its settings to FirstOrder"
            )
        if varying := [name for name, value in options.items() if isinstance(value, Each)]:
            raise TypeError(f"of an optimizer's settings only lr may be an Each, not {varying[0]}")
        if scheduler is not None and not callable(scheduler):
            raise TypeError(
                "scheduler must be a function of the optimizer, such as "
                "lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 10)"
            )
        if scheduler_interval not in (None, "epoch", "update"):
            raise ValueError(
                f"scheduler_interval is 'epoch' or 'update', not {scheduler_interval!r}"
            )
        if precision not in (None, torch.bfloat16, torch.float16):
            raise ValueError(
                f"precision must be torch.bfloat16 or torch.float16, not {precision!r}"
            )
        clip = None if clip is None else real_number("clip", clip, positive=True)
        per_update = None if scheduler_interval is None else scheduler_interval == "update"
        self.recipe = Recipe(optimizer, options, scheduler, per_update, clip, precision)
        self.batch_size, self.precision = self._count("batch_size", batch_size), precision
        self.accumulate = whole_number("accumulate", accumulate)
        epochs = self._count("epochs", epochs)
        super().__init__(
            lr,
            epochs,
            epochs=epochs,
            batch_size=self.batch_size,
            scheduler=scheduler,
            scheduler_interval=scheduler_interval,
            clip=clip,
            precision=precision,
            accumulate=None if accumulate == 1 else accumulate,
            **options,
        )

    @property
    def name(self) -> str:
        return f"FirstOrder({getattr(self.recipe.factory, '__name__', 'optimizer')})"

    def with_batches_of(self, size: int) -> Self:
        """The solver with a loader's batch size, unless it has one of its own."""
        if self.batch_size is not None:
            return self
        own = copy.copy(self)
        own.batch_size, own.given = size, self.given | {"batch_size": size}
        return own

    def start(self, problem: Problem, point: Tensor, tol: float) -> OptimizerState:
        point = problem.feasible(point)
        optimizers = Optimizers.of(self.recipe, self.rates, problem, point)
        return OptimizerState(**self._first_fields(problem, point, tol), optimizers=optimizers)

    def leap(
        self, problem: Problem, state: OptimizerState, most: int
    ) -> tuple[OptimizerState, int]:
        state, epochs, allowed = state.replace(), 0, self._updates_per_pause(problem)
        most = 1 if state.optimizers.watch_objective else most
        whole = None if self._splits(problem) else problem.for_training()
        while epochs < most and allowed > 0:
            if whole is None:
                allowed -= self._continue_epoch(problem, state, allowed)
            else:
                allowed -= 1
                state.optimizers.update(whole)
            if state.orders is None:
                epochs += 1
                if epochs < most:
                    state.optimizers.end_epoch(state.at.objective)
        if epochs < most and state.fault is None:
            return state.replace(midway=True), epochs
        state = self.settle(problem, state)
        if epochs == most:
            state.optimizers.end_epoch(state.at.objective)
        return state, max(epochs, 1)

    def settle(self, problem: Problem, state: OptimizerState) -> OptimizerState:
        return self._judged(problem, state.replace(midway=False), state.optimizers.point)

    def _splits(self, problem: Problem) -> bool:
        return problem.own_batches or (self.batch_size or problem.total_rows) < problem.total_rows

    def _updates_per_pause(self, problem: Problem) -> int:
        rows = min(self.batch_size or problem.rows, problem.rows) * self.accumulate
        work = rows * problem.model.multiplications + 20 * problem.model.size
        return int(min(max(_WORK_PER_PAUSE // work, 1), _MOST_UPDATES_PER_PAUSE))

    def _continue_epoch(self, problem: Problem, state: OptimizerState, allowed: int) -> int:
        """Take up to `allowed` updates, and say how many. At the epoch's end, clear its order."""
        if state.orders is None:
            state.orders = problem.shuffled(state.generators)
        if state.batches is None:
            state.batches = self._updates(problem, state.orders, state.updates)
        checks = [state.optimizers.update(b) for b in itertools.islice(state.batches, allowed)]
        # Looking once per pause, and not per batch, spares a GPU the wait.
        if checks and len(checks[0]) == 1 and len(bad := (~torch.cat(checks).isfinite()).nonzero()):
            number = (state.updates + int(bad[0])) * self.accumulate
            state.fault = f"the gradient on batch {number} is not finite"
            return allowed
        state.updates += len(checks)
        if len(checks) < allowed:
            state.orders, state.updates, state.batches = None, 0, None
        return len(checks)

    def _updates(self, problem: Problem, orders: Tensor, done: int) -> Iterator[Problem]:
        batches = problem.minibatches(self.batch_size, orders, done * self.accumulate)
        while group := list(itertools.islice(batches, self.accumulate)):
            yield accumulated(group)
