"""A user's module, copied and checked, on the points at which its capacity is asked."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from torch_erm import losses
from torch_erm.capacity.anatomy import Anatomy
from torch_erm.data.tables import as_numbers, column_names
from torch_erm.each import Each
from torch_erm.hypotheses.enumerable import Enumerable
from torch_erm.losses import Loss
from torch_erm.penalties import Constraint
from torch_erm.penalties.adapters import as_constraint
from torch_erm.problem.coefficients import selected_parameters
from torch_erm.problem.layout import Params, named_tensors
from torch_erm.problem.modules import float_dtype, snapshot, try_cast
from torch_erm.problem.statement import Sample, Statement, layout_of
from torch_erm.training.inputs import PROBE_ROWS, data_dtype, find_input_form


@dataclass(frozen=True)
class Subject:
    """A class that is linear in its parameters is held in float64."""

    anatomy: Anatomy
    x: Tensor
    shape: tuple[int, ...]
    """That of one row's output."""
    dtype: torch.dtype
    """The precision that `fit` would give the module."""
    given_dtype: torch.dtype
    constraint: Constraint | None
    constrained: tuple[str, ...]

    @classmethod
    def of(cls, model: nn.Module, x: Any, device: torch.device, constraint: Any = None) -> Self:
        if not any(p.requires_grad for p in model.parameters()):
            raise ValueError("model has no trainable parameters")
        given, module = as_numbers("x", x).detach(), snapshot(model).to(device).eval()
        form, shape = find_input_form(module, given, column_names(x), device)
        form.attach(module)
        probe = form.convert("x", given[:PROBE_ROWS], device)
        anatomy, dtype = Anatomy.of(module, probe), float_dtype(module)
        if anatomy.structure.linear or isinstance(module, Enumerable):
            wanted = torch.promote_types(dtype, data_dtype(given))
            # The functions of a finite class may hold tensors of the module's own precision.
            if _widened(module, probe, torch.float64 if anatomy.layers else wanted):
                dtype = wanted
                if form.dtype.is_floating_point:
                    form = replace(form, dtype=float_dtype(module))
        rows = form.convert("x", given, device)
        return cls(anatomy, rows, shape, dtype, data_dtype(given), *_bound(constraint, anatomy))

    @property
    def module(self) -> nn.Module:
        return self.anatomy.module

    @property
    def rows(self) -> int:
        return len(self.x)

    def require_one_output(self, remedy: str = "") -> None:
        if self.anatomy.outputs != 1:
            raise ValueError(f"model must have one output, not {self.anatomy.outputs}{remedy}")

    @functools.cached_property
    def _statement(self) -> Statement:
        module, structure = self.module, self.anatomy.structure
        weights = torch.full((1, self.rows), 1 / self.rows, dtype=torch.float64).to(self.x.device)
        return Statement(
            module=module,
            trainee=module,
            structure=structure,
            layout=layout_of(module, structure),
            loss=losses.squared,
            outputs=self.anatomy.outputs,
            train=Sample(self.x[None], torch.zeros_like(weights)[None], weights),
            seeds=torch.zeros(1, dtype=torch.long),
            penalty=None,
            penalised=(),
            constraint=self.constraint,
            constrained=self.constrained,
        ).with_statistics()

    def statement(self, loss: Loss | None = None, targets: Tensor | None = None) -> Statement:
        """One problem for each of the `(B, k, n)` targets. Layers learn their statistics from x."""
        own = self._statement
        if loss is None or targets is None:
            return own
        return own.replace(loss=loss, train=own.train.replace(y=targets))

    def features(self) -> Tensor:
        """What the coefficients of the first layer multiply."""
        return self.anatomy.features(self.statement().train.x[0])

    def with_statistics(self, params: Params) -> Params:
        count, learned = len(next(iter(params.values()))), self.statement().statistics
        return params | {name: s.expand(count, *s.shape[1:]) for name, s in learned.items()}

    def in_float64(self) -> Self:
        module = snapshot(self.module)
        if float_dtype(module) == torch.float64 or not _widened(module, self.x, torch.float64):
            return self
        x = self.x.double() if self.x.is_floating_point() else self.x
        return replace(self, anatomy=replace(self.anatomy, module=module), x=x)

    def plain_scores(self, params: Params) -> Tensor:
        """`(B, n)` outputs, from one ordinary forward pass for each set of parameters."""
        module, scores = snapshot(self.module), []
        tensors = named_tensors(module)
        for values in zip(*params.values(), strict=True):
            for name, value in zip(params, values, strict=True):
                tensors[name].copy_(value)
            scores.append(module(self.x).reshape(self.rows))
        return torch.stack(scores)


def _widened(module: nn.Module, x: Tensor, dtype: torch.dtype) -> bool:
    rows = x[:PROBE_ROWS]
    return try_cast(module, dtype, rows.to(dtype) if rows.is_floating_point() else rows)


def _bound(given: Any, anatomy: Anatomy) -> tuple[Constraint | None, tuple[str, ...]]:
    module = anatomy.module
    constraint = as_constraint(getattr(module, "own_constraint", None) if given is None else given)
    if constraint is None:
        return None, ()
    if isinstance(module, Enumerable):
        raise ValueError(f"{type(module).__name__} takes no constraint")
    if any(isinstance(value, Each) for _, value in constraint.settings):
        raise TypeError("the constraint holds an Each, but this takes one class at a time")
    names = selected_parameters(module, constraint.on)
    chosen = [module.get_parameter(name) for name in names]
    columns = chosen[0].shape[-1] if anatomy.structure.linear and len(chosen) == 1 else None
    size = sum(p.numel() for p in chosen)
    return (constraint.bound_to(size, columns), names) if size else (None, ())
