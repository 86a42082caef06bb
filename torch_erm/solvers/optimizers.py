"""A torch optimizer at work on B stacked points."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, optim

from torch_erm.problem.problem import Problem
from torch_erm.stacked import Stacked

Factory = Callable[..., optim.Optimizer]

# These treat each number alone, so one of them can serve all problems in a single tensor.
# Their updates are also proportional to the learning rate, so each problem can scale its own.
_ELEMENTWISE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Adagrad,
    optim.Adadelta,
)


def optimizers_for(
    factory: Factory, options: dict[str, Any], rates: Tensor, problem: Problem, point: Tensor
) -> "Together | Apart":
    if factory in _ELEMENTWISE:
        return Together(factory, options, rates, point, problem.model.layout.trainable_size)
    return Apart(factory, options, rates, problem, point)


class Together(Stacked):
    """One optimizer for all problems. It changes `point` in place."""

    def __init__(
        self, factory: Factory, options: dict[str, Any], rates: Tensor, point: Tensor, size: int
    ) -> None:
        self.point, self.size = point.clone(), size
        self.leaf = self.point[:, :size]
        self.shares = None if len(rates) == 1 else (rates / rates[0]).to(point)
        if factory in (optim.Adam, optim.AdamW) and size == point.shape[1] and not options:
            options = {"fused": True}  # One kernel instead of ten, for a contiguous tensor.
        self.optimizer = factory([self.leaf], lr=float(rates[0]), **options)

    def update(self, batch: Problem) -> None:
        self.leaf.grad = batch.gradient(self.point)[:, : self.size]
        before = None if self.shares is None else self.leaf.clone()
        self.optimizer.step()
        if before is not None and self.shares is not None:
            self.leaf.sub_(before).mul_(self.shares).add_(before)
        if batch.constraint is not None:
            self.point.copy_(batch.feasible(self.point))

    def select(self, members: Tensor) -> Self:
        new = super().select(members)
        new.leaf = new.point[:, : self.size]
        moments = self.optimizer.state.pop(self.leaf, {})
        self.optimizer.param_groups[0]["params"] = [new.leaf]
        self.optimizer.state[new.leaf] = {
            name: value[members] if isinstance(value, Tensor) and value.dim() == 2 else value
            for name, value in moments.items()
        }
        return new


class Apart(Stacked):
    """An optimizer for each problem, which sees parameters in the module's own shapes."""

    def __init__(
        self,
        factory: Factory,
        options: dict[str, Any],
        rates: Tensor,
        problem: Problem,
        point: Tensor,
    ) -> None:
        rows = [row.clone() for row in point.split(1)]
        each = zip(rows, rates[:, 0].expand(len(rows)).tolist(), strict=True)
        self.pairs = tuple(
            (row, factory(_shaped(problem, row), lr=lr, **options)) for row, lr in each
        )

    @property
    def point(self) -> Tensor:
        return torch.cat([row for row, _ in self.pairs])

    def update(self, batch: Problem) -> None:
        for member, (row, optimizer) in enumerate(self.pairs):
            own = batch.select(torch.tensor([member]))

            def closure(own: Problem = own, row: Tensor = row, optimizer: Any = optimizer) -> Any:
                with torch.no_grad():
                    at = own.with_penalty(own.evaluate(row))
                    gradient = at.gradient + (own.penalty.subgradient(row) if own.penalty else 0)
                parameters = (p for group in optimizer.param_groups for p in group["params"])
                for parameter, part in zip(parameters, _shaped(own, gradient), strict=True):
                    parameter.grad = part
                return at.objective[0]

            optimizer.step(closure)
            row.copy_(own.feasible(row))

    def select(self, members: Tensor) -> Self:
        return self.replace(pairs=tuple(self.pairs[member] for member in members.tolist()))


def _shaped(problem: Problem, row: Tensor) -> list[Tensor]:
    """Views of a `(1, P)` point in the shapes of the module's trainable parameters."""
    layout = problem.model.layout
    views = layout.unflatten(row)
    return [views[name][0] for name in layout.trainable]
