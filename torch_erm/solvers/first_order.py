"""Any `torch.optim` optimizer, on the whole sample or on minibatches."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from torch_erm.checks import real_number, whole_number
from torch_erm.problem.problem import Problem
from torch_erm.solvers.base import Solver, State, Tolerance
from torch_erm.solvers.stationarity import Yardstick, first_order_tolerance

_DEFAULT_EPOCHS = 1000


@dataclass(kw_only=True)
class OptimizerState(State):
    rows: list[Tensor]
    """Each problem's `(1, P)` point, which its optimizer changes in place."""
    optimizers: list[Optimizer]
    yardstick: Yardstick
    tol: float

    def select(self, members: Tensor) -> Self:
        chosen = members.tolist()
        rows, optimizers = [self.rows[b] for b in chosen], [self.optimizers[b] for b in chosen]
        return super().select(members).replace(rows=rows, optimizers=optimizers)


class FirstOrder(Solver[OptimizerState]):
    """Steps of `optimizer(parameters, lr=lr, **options)`, exactly as a plain loop would take them.

    One step of the fit is one epoch. `batch_size=None` uses all rows at once; otherwise rows are
    shuffled each epoch. Without `epochs`, the fit takes up to 1,000 and warns if it has not
    converged by then.
    """

    own_coordinates: ClassVar[bool] = True
    descends: ClassVar[bool] = False

    def __init__(
        self,
        optimizer: Callable[..., Optimizer] = torch.optim.Adam,
        lr: float = 1e-2,
        epochs: int | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> None:
        if isinstance(optimizer, Optimizer) or not callable(optimizer):
            raise TypeError(
                "optimizer must be a class such as torch.optim.Adam, not an instance; "
                "pass its settings to FirstOrder"
            )
        self.optimizer, self.options = optimizer, options
        self.lr = real_number("lr", lr, positive=True)
        self.epochs = None if epochs is None else whole_number("epochs", epochs)
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size)

    @property
    def name(self) -> str:
        return f"FirstOrder({getattr(self.optimizer, '__name__', 'optimizer')})"

    def __repr__(self) -> str:
        settings = {"lr": self.lr, "epochs": self.epochs, "batch_size": self.batch_size}
        listed = ", ".join(f"{key}={value!r}" for key, value in (settings | self.options).items())
        return f"{self.name[:-1]}, {listed})"

    def objection(self, problem: Problem) -> str | None:
        return None

    def tolerance(self, problem: Problem) -> Tolerance:
        # The test is the same in float32, so that a run is not cut short of the epochs asked for.
        return Tolerance(1e-6, first_order_tolerance(problem).target)

    def default_steps(self, problem: Problem) -> int:
        return _DEFAULT_EPOCHS

    @property
    def chosen_steps(self) -> int | None:
        return self.epochs

    def start(self, problem: Problem, point: Tensor, tol: float) -> OptimizerState:
        rows = [row.clone() for row in point.split(1)]
        optimizers = [
            self.optimizer(_parameters(problem, row), lr=self.lr, **self.options) for row in rows
        ]
        at = problem.evaluate(point)
        yardstick = Yardstick.at(problem, at)[0]
        residual = yardstick.residual(problem, at)
        return OptimizerState(
            at=at, residual=residual, rows=rows, optimizers=optimizers, yardstick=yardstick, tol=tol
        )

    def step(self, problem: Problem, state: OptimizerState) -> OptimizerState:
        members = torch.arange(len(state.rows), device=state.residual.device).split(1)
        whole = self.batch_size is None or self.batch_size >= problem.rows
        for member, row, optimizer in zip(members, state.rows, state.optimizers, strict=True):
            own = problem.select(member) if len(members) > 1 else problem
            if whole:
                known = None if problem.stochastic else state.at.gradient[member]
                _update(optimizer, own.for_training(), row, known)
                continue
            for batch in self._batches(problem):
                _update(optimizer, own.for_training(batch), row, None)
        at = problem.evaluate(torch.cat(state.rows))
        yardstick = state.yardstick
        residual = yardstick.residual(problem, at)
        if (residual <= state.tol).any():
            yardstick = Yardstick.at(problem, at)[0]
            residual = yardstick.residual(problem, at)
        return state.replace(at=at, residual=residual, yardstick=yardstick)

    def _batches(self, problem: Problem) -> list[Tensor]:
        assert self.batch_size is not None
        order = torch.randperm(problem.rows).to(problem.weights.device)[None]
        batches = list(order.split(self.batch_size, 1))
        if problem.stochastic and self.batch_size > 1 and batches[-1].shape[1] == 1:
            # BatchNorm cannot train on one row.
            batches[-2:] = [torch.cat(batches[-2:], 1)]
        return batches


def _parameters(problem: Problem, row: Tensor) -> list[Tensor]:
    """Views of a `(1, P)` point in the shapes of the module's trainable parameters."""
    layout = problem.model.layout
    views = layout.unflatten(row)
    return [views[name][0] for name in layout.trainable]


def _update(optimizer: Optimizer, batch: Problem, row: Tensor, gradient: Tensor | None) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]

    def use(gradient: Tensor) -> None:
        for parameter, part in zip(parameters, _parameters(batch, gradient), strict=True):
            parameter.grad = part

    def closure() -> Any:
        with torch.no_grad():
            at = batch.evaluate(row)
        use(at.gradient)
        return at.objective[0]

    if isinstance(optimizer, _NO_CLOSURE):
        use(batch.gradient(row) if gradient is None else gradient)
        optimizer.step()
    else:
        optimizer.step(closure)


_NO_CLOSURE = tuple(
    kind
    for kind in vars(torch.optim).values()
    if inspect.isclass(kind)
    and issubclass(kind, Optimizer)
    and kind not in (Optimizer, torch.optim.LBFGS)
)
