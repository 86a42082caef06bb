"""A torch optimizer, with its scheduler and loss scale, at work on B stacked points."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, optim
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from torch_erm.problem.problem import Problem
from torch_erm.stacked import Stacked, pick

Factory = Callable[..., optim.Optimizer]
SchedulerFactory = Callable[[optim.Optimizer], LRScheduler]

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


@dataclass(frozen=True)
class Recipe:
    factory: Factory
    options: dict[str, Any]
    scheduler: SchedulerFactory | None = None
    per_update: bool | None = None
    """Whether the scheduler steps after each update, and not each epoch."""
    clip: float | None = None
    precision: torch.dtype | None = None
    proportional: bool = False
    """Whether the schedule is known to be proportional to the first learning rate."""
    factors: Tensor | None = None
    """`(B, P)`: each weight's multiple of the learning rate, for one flat optimizer."""


class _Stepper:
    """One optimizer, which changes `point` in place."""

    def __init__(
        self, recipe: Recipe, problem: Problem, point: Tensor, rates: Tensor, flat: bool
    ) -> None:
        self.recipe, self.point, self.flat = recipe, point.clone(), flat
        self.layout, options = problem.model.layout, recipe.options
        self.leaves = self._views(self.point)
        self.shares = None if len(rates) == 1 else (rates / rates[0]).to(point)
        if recipe.factors is not None:
            self.shares = recipe.factors * (1 if self.shares is None else self.shares)
        is_adam = recipe.factory in (optim.Adam, optim.AdamW)
        self.bare_adam = self.stepped = False
        if is_adam and self.leaves[0].is_contiguous() and not {"fused", "foreach"} & {*options}:
            self.bare_adam = {*options} <= {"betas", "eps", "weight_decay"}
            options = options | {"fused": True}  # One kernel instead of ten.
        self.optimizer = recipe.factory(self.leaves, lr=float(rates[0]), **options)
        self.scheduler = recipe.scheduler and recipe.scheduler(self.optimizer)
        if recipe.scheduler and not isinstance(self.scheduler, LRScheduler):
            raise TypeError(f"scheduler must return an LRScheduler, not {self.scheduler!r}")
        cycles = isinstance(self.scheduler, OneCycleLR | CyclicLR)
        self.per_update = cycles if recipe.per_update is None else recipe.per_update
        self.scaler = None
        if recipe.precision is torch.float16:
            self.scaler = torch.amp.GradScaler(point.device.type)

    def _views(self, point: Tensor) -> list[Tensor]:
        """The trainable part: in one piece, or in the shapes of the module's parameters."""
        if self.flat:
            return [point[:, : self.layout.trainable_size] if self.layout.buffers else point]
        views = self.layout.unflatten(point)
        return [views[name][0] for name in self.layout.trainable]

    def update(self, batch: Problem) -> Tensor:
        """Take a step. Returns `(B,)` numbers that are finite where the gradient was."""
        before = None if self.shares is None else self.leaves[0].clone()
        if self.scaler is not None:
            check = self._scaled_step(batch, self.scaler)
        elif self.flat:
            check = self._set_gradient(batch.gradient(self.point))
            self._flat_step()
        else:
            check = self._closure_step(batch)
        if before is not None and self.shares is not None:
            self.leaves[0].sub_(before).mul_(self.shares).add_(before)
        if batch.constraint is not None:
            self.point.copy_(batch.feasible(self.point))
        if self.scheduler is not None and self.per_update:
            self.scheduler.step()
        return check

    def _flat_step(self) -> None:
        """After Adam's first step, call its kernel: on a small net, `step` costs far more."""
        if not (self.bare_adam and self.stepped):
            self.optimizer.step()
            self.stepped = True
            return
        (leaf,), (group,) = self.leaves, self.optimizer.param_groups
        state = self.optimizer.state[leaf]
        assert leaf.grad is not None
        kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        kernel(
            [leaf],
            [leaf.grad],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            [],
            [state["step"].add_(1)],
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )

    def _set_gradient(self, gradient: Tensor) -> Tensor:
        for leaf, part in zip(self.leaves, self._views(gradient), strict=True):
            leaf.grad = part
        if self.recipe.clip is None or self.scaler is not None:
            return gradient.sum(1)
        return self._clip(gradient)

    def _clip(self, gradient: Tensor) -> Tensor:
        """As `clip_grad_norm_` does, but for each problem alone."""
        norms = gradient.norm(dim=1)
        if self.recipe.clip is not None:
            gradient.mul_((self.recipe.clip / (norms + 1e-6)).clamp(max=1)[:, None])
        return norms

    def _closure_step(self, batch: Problem) -> Tensor:
        checks = []

        @torch.no_grad()
        def closure() -> Any:
            at = batch.with_penalty(batch.evaluate(self.point))
            extra = batch.penalty.subgradient(self.point) if batch.penalty else 0
            checks.append(self._set_gradient(at.gradient + extra))
            return at.objective[0]

        self.optimizer.step(closure)
        return checks[0]

    def _scaled_step(self, batch: Problem, scaler: torch.amp.GradScaler) -> Tensor:
        """Float16 gradients underflow unless the loss is scaled up. An overflow skips the step."""
        scale = scaler.scale(self.point.new_ones(()))
        gradient = batch.scaled(scale).risk_gradient(self.point)
        gradient += scale * batch.with_penalty_slopes(self.point, torch.zeros_like(gradient))
        self._set_gradient(gradient)
        scaler.unscale_(self.optimizer)
        self._clip(gradient)
        scaler.step(self.optimizer)
        scaler.update()
        return self.point.sum(1)

    @property
    def watches_objective(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)

    def end_epoch(self, objective: Tensor) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(float(objective))
        elif self.scheduler is not None and not self.per_update:
            self.scheduler.step()

    def keep(self, members: Tensor) -> None:
        """Drop the other problems from a flat point, and from the optimizer's moments."""
        moments = self.optimizer.state.pop(self.leaves[0], {})
        self.point, self.shares = self.point[members], pick(self.shares, members)
        self.optimizer.param_groups[0]["params"] = self.leaves = self._views(self.point)
        self.optimizer.state[self.leaves[0]] = {
            name: value[members] if isinstance(value, Tensor) and value.dim() == 2 else value
            for name, value in moments.items()
        }

    def _stateful(self) -> dict[str, Any]:
        parts = {"optimizer": self.optimizer, "scheduler": self.scheduler, "scaler": self.scaler}
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        return {"point": self.point} | {n: p.state_dict() for n, p in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.point.copy_(state["point"])
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])


@dataclass
class Optimizers(Stacked):
    """One optimizer for all problems where that gives the same steps, else one for each."""

    steppers: tuple[_Stepper, ...]

    @classmethod
    def of(cls, recipe: Recipe, rates: Tensor, problem: Problem, point: Tensor) -> "Optimizers":
        flat = recipe.factory in _ELEMENTWISE
        if flat and recipe.precision is not torch.float16:
            together = _Stepper(recipe, problem, point, rates, flat)
            one_schedule = recipe.scheduler is None or recipe.proportional or len(rates) == 1
            if len(point) == 1 or (one_schedule and not together.watches_objective):
                return cls((together,))
        each = zip(point.split(1), rates.expand(len(point), 1).split(1), strict=True)
        return cls(tuple(_Stepper(recipe, problem, row, rate, flat) for row, rate in each))

    @property
    def point(self) -> Tensor:
        """A copy."""
        return torch.cat([stepper.point for stepper in self.steppers])

    @property
    def watch_objective(self) -> bool:
        return self.steppers[0].watches_objective

    def update(self, batch: Problem) -> Tensor:
        if len(self.steppers) == 1:
            return self.steppers[0].update(batch)
        each = zip(self.steppers, torch.arange(len(self.steppers)).split(1), strict=True)
        return torch.cat([stepper.update(batch.select(member)) for stepper, member in each])

    def end_epoch(self, objective: Tensor) -> None:
        for member, stepper in enumerate(self.steppers):
            stepper.end_epoch(objective[member])

    def select(self, members: Tensor) -> Self:
        if len(self.steppers) > 1:
            return self.replace(steppers=tuple(self.steppers[m] for m in members.tolist()))
        if len(members) < len(self.steppers[0].point):
            self.steppers[0].keep(members)
        return self
