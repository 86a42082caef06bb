"""Any module: called with stacked parameters where `vmap` allows, else one problem at a time."""

import contextlib
import warnings
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from torch_erm.problem.layout import Layout, Params, load, named_tensors
from torch_erm.problem.model import ALL_ROWS, Local, Model, Rows, take_rows
from torch_erm.problem.modules import RowCost, row_cost, rows_per_pass, snapshot

_JACOBIAN_ENTRIES = 2**23
_PROBE_ROWS = 5


class _Private:
    """A copy of the module that only this model writes to."""

    def __init__(self, module: nn.Module) -> None:
        self.module = snapshot(module)
        self.tensors = named_tensors(self.module)
        for part in self.module.modules():
            if isinstance(part, nn.RNNBase) and not part.training:
                # cuDNN differentiates a recurrent layer only in training mode.
                part.train().dropout = 0.0
        self._source: Params | None = None
        self._values: list[Tensor] = []

    def hold(self, params: Params, statistics: Params) -> None:
        """Copy one fit's tensors into the module."""
        if params is not self._source:
            self._source, self._values = params, [value[0] for value in params.values()]
        with torch.no_grad():
            torch._foreach_copy_([self.tensors[name] for name in params], self._values)
        if statistics:
            load(self.tensors, statistics)


@dataclass
class FunctionalModel(Model):
    evaluated: _Private
    trained: _Private
    x: Tensor
    """`(B, n, ...)`."""
    statistics: Params
    layout: Layout
    dtype: torch.dtype
    cost: RowCost
    vectorised: bool = False
    has_curvature: bool = False
    training: bool = False
    precision: torch.dtype | None = None
    """The dtype of `torch.autocast` in training passes."""

    @classmethod
    def of(
        cls,
        module: nn.Module,
        trainee: nn.Module,
        x: Tensor,
        statistics: Params,
        layout: Layout,
        dtype: torch.dtype,
    ) -> "FunctionalModel":
        evaluated = _Private(module)
        trained = evaluated if trainee is module else _Private(trainee)
        return cls(evaluated, trained, x, statistics, layout, dtype, row_cost(module, x[0]))

    def __post_init__(self) -> None:
        self.size, self.normalised = self.layout.size, False

    def probed(self, point: Tensor, curvature: bool) -> Self:
        """The model with the abilities whose results agree with a plain forward and backward pass.

        `vmap` refuses data-dependent branches and some operators, and per-row derivatives are
        wrong for a module that mixes rows.
        """
        module = self.evaluated.module
        if len(list(module.named_modules(remove_duplicate=False))) > len(list(module.modules())):
            return self  # functional_call does not restore a layer that has two names.
        first, pair = torch.zeros(1, dtype=torch.long), point[:1].repeat(2, 1)
        plain = self.select(first).replace(x=self.x[:1, :_PROBE_ROWS])
        stacked, able = plain.replace(vectorised=True), self

        def signature(model: Self, points: Tensor, curvature: bool) -> Tensor:
            local = model.linearise(points.clone(), slice(None), curvature)
            gradient = local.pull_back(local.outputs.cos())
            return torch.cat([local.outputs[0].flatten(), gradient[0]]).nan_to_num(0.0, 0.0, 0.0)

        def agrees(curvature: bool) -> bool:
            error = signature(stacked, pair, curvature) - expected
            return bool(error.norm() <= 1e-3 * expected.norm())

        expected = signature(plain, pair[:1], False)
        with warnings.catch_warnings(), contextlib.suppress(Exception):
            # Where an operator has no batching rule, vmap warns that it loops: so can we.
            warnings.filterwarnings("error", "There is a performance drop")
            signature(stacked.for_training(None), pair, False)
            able = self.replace(vectorised=agrees(False))
            able = able.replace(has_curvature=able.vectorised and curvature and agrees(True))
        return able

    @property
    def multiplications(self) -> int:
        return self.cost.multiplications

    def encode(self, params: Params) -> Tensor:
        return self.layout.flatten(params, self.dtype)

    def decode(self, point: Tensor) -> Params:
        return self.layout.unflatten(point)

    def rows_per_block(self, members: int, curvature: bool) -> int:
        if self.training:
            # Splitting a batch would change BatchNorm's statistics.
            return self.x.shape[1]
        if curvature:
            return max(16, _JACOBIAN_ENTRIES // (members * (self.size + self.cost.activations)))
        return rows_per_pass(members * self.cost.activations)

    def on_rows(self, rows: Rows) -> Self:
        return self.replace(x=take_rows(self.x, rows, 1))

    def split(self, sizes: list[int]) -> list[Self]:
        return [self.replace(x=x) for x in self.x.split_with_sizes(sizes, 1)]

    def on_inputs(self, x: Tensor) -> Self:
        return self.replace(x=x.to(self.x.dtype))

    def for_training(self, rows: Rows) -> Self:
        differs = self.trained is not self.evaluated or self.precision is not None
        return self.replace(x=take_rows(self.x, rows, 1), training=differs)

    @property
    def module(self) -> nn.Module:
        return self.evaluated.module

    @property
    def _private(self) -> _Private:
        return self.trained if self.training else self.evaluated

    def _autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.precision is None or not self.training:
            return contextlib.nullcontext()
        return torch.autocast(self.x.device.type, self.precision, cache_enabled=False)

    def _call(self, params: Params, x: Tensor) -> Tensor:
        return torch.func.functional_call(self._private.module, params, (x,)).reshape(len(x), -1)

    def _stacked_tensors(self, point: Tensor, statistics: Params) -> tuple[Params, list[Tensor]]:
        """The module's tensors at `point`, and those of them that take gradients."""
        own = self._private.tensors
        params = {
            name: value.to(own[name].dtype, copy=name in self.layout.buffers).detach()
            for name, value in self.layout.unflatten(point).items()
        }
        leaves = [params[name].requires_grad_() for name in self.layout.trainable]
        return params | statistics, leaves

    def _gradient(
        self, outputs: Tensor, leaves: list[Tensor], slopes: Tensor, keep: bool
    ) -> Tensor:
        members, spare = outputs.shape[0], self.size - self.layout.trainable_size
        if not outputs.requires_grad:
            return slopes.new_zeros(members, self.size, dtype=self.dtype)
        found = torch.autograd.grad(
            outputs, leaves, slopes.to(outputs.dtype), retain_graph=keep, materialize_grads=True
        )
        parts = [
            (part.to_dense() if part.is_sparse else part).reshape(members, size)
            for part, size in zip(found, self.layout.sizes, strict=False)
        ]
        if spare:
            parts.append(parts[0].new_zeros(members, spare))
        return torch.cat(parts, 1).to(self.dtype)

    @torch.enable_grad()
    def linearise(self, point: Tensor, rows: slice, curvature: bool) -> Local:
        x, members = self.x if rows == ALL_ROWS else self.x[:, rows], point.shape[0]
        statistics = {name: s.expand(members, *s.shape[1:]) for name, s in self.statistics.items()}
        if curvature:
            return self._with_jacobian(point, x, statistics)
        if members == 1:
            params = self._private.tensors
            self._private.hold(self.layout.views(point), statistics)
            leaves = [params[name] for name in self.layout.trainable]
            with self._autocast():
                outputs = self._private.module(x[0]).reshape(1, x.shape[1], -1)
        else:
            params, leaves = self._stacked_tensors(point, statistics)
            call = torch.vmap(self._call, (0, None if len(x) == 1 else 0), randomness="different")
            with self._autocast():
                outputs = call(params, x[0] if len(x) == 1 else x)
        if self.training and self.layout.buffers:
            stored = self.layout.views(point)
            for name in self.layout.buffers:
                # Through .data, or autograd would take the neighbouring weights for changed.
                stored[name].data.copy_(params[name])
        return Local(
            outputs.detach().mT.to(self.dtype),
            lambda slopes: self._gradient(outputs, leaves, slopes.mT, keep=False),
        )

    def _with_jacobian(self, point: Tensor, x: Tensor, statistics: Params) -> Local:
        """Give every row its own copy of the parameters: one backward pass per output."""
        members, count = len(point), x.shape[1]
        statistics = {name: s.repeat_interleave(count, 0) for name, s in statistics.items()}
        params, leaves = self._stacked_tensors(point.repeat_interleave(count, 0), statistics)
        single_rows = x.expand(members, *x.shape[1:]).flatten(0, 1)[:, None]
        outputs = torch.vmap(self._call)(params, single_rows)[:, 0]
        seeds = torch.eye(outputs.shape[1], device=x.device)
        columns = [self._gradient(outputs, leaves, s.expand_as(outputs), keep=True) for s in seeds]
        jacobian = torch.stack(columns).view(-1, members, count, self.size).permute(1, 3, 0, 2)
        values = outputs.detach().view(members, count, -1).mT.to(self.dtype)
        return Local.from_jacobian(values, jacobian)
