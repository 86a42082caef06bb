"""Any module, called with stacked parameters."""

import contextlib
import warnings
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from torch_erm.problem.layout import Layout, Params
from torch_erm.problem.model import Local, Model, take_rows
from torch_erm.problem.modules import activations_per_row, rows_per_pass

_JACOBIAN_ENTRIES = 2**23
_PROBE_ROWS = 5


@dataclass
class FunctionalModel(Model):
    module: nn.Module
    """In eval mode."""
    trainee: nn.Module
    """The same, in the user's training modes."""
    x: Tensor
    """`(B, n, ...)`."""
    layout: Layout
    dtype: torch.dtype
    vectorised: bool = False
    has_curvature: bool = False
    training: bool = False

    def __post_init__(self) -> None:
        self.size, self.normalised = self.layout.size, False
        self.row_cost = activations_per_row(self.module, self.x[0])
        tensors = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        self.own_dtypes = {name: tensors[name].dtype for name in self.layout.shapes}

    def probed(self, point: Tensor, curvature: bool) -> Self:
        """The model with the abilities that work on this module.

        `vmap` refuses data-dependent branches and some operators, and per-row derivatives are
        wrong for a module that mixes rows.
        """
        rows, pair = slice(_PROBE_ROWS), point[:1].repeat(2, 1)
        model = self.replace(x=self.x[:1], vectorised=True)
        with warnings.catch_warnings(), contextlib.suppress(Exception):
            # Where an operator has no batching rule, vmap warns that it loops: so can we.
            warnings.filterwarnings("error", "There is a performance drop")
            local = model.for_training(None).linearise(pair.clone(), rows, False)
            local.pull_back(torch.ones_like(local.outputs))
            together = model.linearise(pair, rows, False).outputs
            vectorised = self.replace(vectorised=True)
            if curvature:
                with contextlib.suppress(Exception):
                    alone = model.linearise(pair, rows, True).outputs
                    same = torch.allclose(alone, together, rtol=1e-4, atol=1e-6, equal_nan=True)
                    vectorised.has_curvature = same
            return vectorised
        return self

    def encode(self, params: Params) -> Tensor:
        return self.layout.flatten(params, self.dtype)

    def decode(self, point: Tensor) -> Params:
        return self.layout.unflatten(point)

    def rows_per_block(self, members: int, curvature: bool) -> int:
        if self.training:
            # Splitting a batch would change BatchNorm's statistics.
            return self.x.shape[1]
        if curvature:
            return max(16, _JACOBIAN_ENTRIES // (members * (self.size + self.row_cost)))
        return rows_per_pass(members * self.row_cost)

    def for_training(self, rows: Tensor | None) -> Self:
        differs = self.trainee is not self.module
        return self.replace(x=take_rows(self.x, rows, 1), training=differs)

    def _call(self, params: Params, x: Tensor) -> Tensor:
        module = self.trainee if self.training else self.module
        return torch.func.functional_call(module, params, (x,)).reshape(len(x), -1)

    def _call_each(self, params: Params, x: Tensor, members: int) -> Tensor:
        """`(B, rows, k)` outputs for `(B, ...)` parameters and `(B or 1, rows, ...)` inputs."""
        if members > 1 and self.vectorised:
            shared = len(x) == 1
            call = torch.vmap(self._call, (0, None if shared else 0), randomness="different")
            return call(params, x[0] if shared else x)
        each = [
            self._call({name: value[b] for name, value in params.items()}, x[b % len(x)])
            for b in range(members)
        ]
        return torch.stack(each)

    def _leaves(self, point: Tensor) -> tuple[Params, list[Tensor]]:
        """The module's tensors at `point`, and those of them that take gradients."""
        params = {
            name: value.to(self.own_dtypes[name], copy=name in self.layout.buffers).detach()
            for name, value in self.layout.unflatten(point).items()
        }
        return params, [params[name].requires_grad_() for name in self.layout.trainable]

    def _gradient(
        self, outputs: Tensor, leaves: list[Tensor], slopes: Tensor, keep: bool
    ) -> Tensor:
        found = torch.autograd.grad(
            outputs, leaves, slopes.to(outputs.dtype), retain_graph=keep, materialize_grads=True
        )
        parts = [part.reshape(len(part), part[0].numel()).to(self.dtype) for part in found]
        fixed = parts[0].new_zeros(len(parts[0]), self.size - self.layout.trainable_size)
        return torch.cat([*parts, fixed], 1)

    @torch.enable_grad()
    def linearise(self, point: Tensor, rows: slice, curvature: bool) -> Local:
        x = self.x[:, rows]
        if curvature:
            return self._with_jacobian(point, x)
        params, leaves = self._leaves(point)
        outputs = self._call_each(params, x, len(point))
        if self.training:
            stored = self.layout.unflatten(point)
            for name in self.layout.buffers:
                # Through .data, or autograd would take the neighbouring weights for changed.
                stored[name].data.copy_(params[name])
        return Local(
            outputs.detach().mT.to(self.dtype),
            lambda slopes: self._gradient(outputs, leaves, slopes.mT, keep=False),
        )

    def _with_jacobian(self, point: Tensor, x: Tensor) -> Local:
        """Give every row its own copy of the parameters: one backward pass per output."""
        members, count = len(point), x.shape[1]
        params, leaves = self._leaves(point.repeat_interleave(count, 0))
        single_rows = x.expand(members, *x.shape[1:]).flatten(0, 1)[:, None]
        outputs = torch.vmap(self._call)(params, single_rows)[:, 0]
        seeds = torch.eye(outputs.shape[1], device=x.device)
        columns = [self._gradient(outputs, leaves, s.expand_as(outputs), keep=True) for s in seeds]
        jacobian = torch.stack(columns).view(-1, members, count, self.size).permute(1, 3, 0, 2)
        values = outputs.detach().view(members, count, -1).mT.to(self.dtype)
        return Local.from_jacobian(values, jacobian)
