"""Linear layers with activations between them, for many parameter vectors at once.

Examples lie on the last axis, where narrow layers still fill the vector units.
"""

import itertools
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from torch_erm.problem.activations import Activation
from torch_erm.problem.layout import Layout, Params
from torch_erm.problem.model import Local, Model, Rows, stretch, take_rows
from torch_erm.stacked import Stacked, times

_ENTRIES_PER_BLOCK = 2**21
_FAINT = 0.01
_NARROW = 8


def _product(matrices: Tensor, columns: Tensor, offsets: Tensor | None = None) -> Tensor:
    """`(B, a, b) @ (B or 1, b, rows)`, plus `(B, a, 1)` offsets."""
    (members, _, inner), samples = matrices.shape, columns.shape[0]
    if inner == 1:
        return matrices * columns if offsets is None else torch.addcmul(offsets, matrices, columns)
    if inner <= _NARROW and torch.compiler.is_compiling():
        # A compiler fuses elementwise work, and cannot see into a matrix product.
        terms = [matrices[..., j, None] * columns[:, j, None] for j in range(inner)]
        found = sum(terms[1:], terms[0])
    elif members == samples and offsets is not None:
        return torch.baddbmm(offsets, matrices, columns)
    elif members == samples:
        return torch.bmm(matrices, columns)
    elif samples == 1:
        found = (matrices.flatten(0, 1) @ columns[0]).unflatten(0, matrices.shape[:2])
    else:
        found = torch.bmm(matrices.expand(samples, -1, -1), columns)
    return found if offsets is None else found.add_(offsets)


def _correlation(left: Tensor, right: Tensor) -> Tensor:
    """`(B, a, rows) @ (B or 1, b, rows)ᵀ`."""
    samples, width, _ = right.shape
    if width <= _NARROW and torch.compiler.is_compiling():
        return torch.stack([(left * column[:, None]).sum(2) for column in right.unbind(1)], 2)
    return torch.bmm(left, right.mT) if samples == left.shape[0] else times(left, right.mT)


@dataclass
class Units(Stacked):
    """The shift and scale, each `(B, width, 1)`, that standardise some columns."""

    shift: Tensor
    scale: Tensor

    @classmethod
    def of(cls, columns: Tensor, weights: Tensor, centre: bool) -> "Units":
        # Fits that share their rows share their units, so that the rows are not copied.
        weights = weights.mean(0, keepdim=True) if len(columns) == 1 else weights
        columns, weights = columns.double(), weights[..., None]
        mean = columns @ weights
        shift = mean if centre else torch.zeros_like(mean)
        scale = ((columns - shift).square() @ weights).sqrt()
        varies = scale > 1e-12 * mean.abs()
        return cls(shift, torch.where(varies, scale, mean.abs().clamp(min=1)))


@dataclass
class ChainModel(Model):
    x: Tensor
    """`(B, features, n)`, in `inputs` units."""
    layout: Layout
    layers: tuple[tuple[str, str | None], ...]
    """Each layer's weight and bias names. The layout holds them in this order."""
    activations: tuple[Activation, ...]
    inputs: Units | None
    outputs: Units | None

    def __post_init__(self) -> None:
        self.size, self.dtype = self.layout.size, self.x.dtype
        self.has_curvature, self.normalised = True, self.inputs is not None
        self.widths = tuple(self.layout.shapes[weight][0] for weight, _ in self.layers)

    def decode(self, point: Tensor) -> Params:
        params = self.layout.unflatten(point)
        if self.inputs is not None:
            weight, bias = self.layers[0]
            params[weight] = params[weight] / self.inputs.scale.mT
            if bias:
                params[bias] = params[bias] - (params[weight] @ self.inputs.shift)[..., 0]
        if self.outputs is not None:
            weight, bias = self.layers[-1]
            params[weight] = params[weight] * self.outputs.scale
            if bias:
                params[bias] = (
                    params[bias] * self.outputs.scale[..., 0] + self.outputs.shift[..., 0]
                )
        return params

    def encode(self, params: Params) -> Tensor:
        params = {name: value.double() for name, value in params.items()}
        if self.outputs is not None:
            weight, bias = self.layers[-1]
            params[weight] = params[weight] / self.outputs.scale
            if bias:
                centred = params[bias] - self.outputs.shift[..., 0]
                params[bias] = centred / self.outputs.scale[..., 0]
        if self.inputs is not None:
            weight, bias = self.layers[0]
            if bias:
                params[bias] = params[bias] + (params[weight] @ self.inputs.shift)[..., 0]
            params[weight] = params[weight] * self.inputs.scale.mT
        members = max(len(value) for value in params.values())
        params = {name: value.expand(members, *value.shape[1:]) for name, value in params.items()}
        return self.layout.flatten(params, self.dtype)

    def encode_draw(self, params: Params) -> Tensor:
        # Initialisers assume standardised data, which is what these coordinates see. A faint last
        # layer lets the data choose each unit's sign, which avoids many local minima.
        point = self.layout.flatten(params, self.dtype)
        if self.normalised:
            self.layout.unflatten(point)[self.layers[-1][0]].mul_(_FAINT)
        return point

    def vary(self, point: Tensor) -> Tensor:
        """Each point with one hidden unit redrawn and a few reversed.

        At a typical local minimum some units face the wrong way, and another is spent on the
        straight line that makes up for it.
        """
        point = point.clone()
        params, members = self.layout.unflatten(point), torch.arange(len(point))
        hidden = self.x[..., :: self.x.shape[2] // 512 + 1]
        depths = torch.randint(len(self.layers) - 1, members.shape)
        for depth, ((weight, bias), (next_weight, _)) in enumerate(itertools.pairwise(self.layers)):
            incoming, outgoing = params[weight], params[next_weight]
            offset = params[bias] if bias else torch.zeros_like(incoming[..., 0])
            before = incoming @ hidden + offset[..., None]
            hidden, (width, fan_in) = before.relu(), self.layout.shapes[weight]
            bend = torch.minimum(hidden.mean(2), (hidden - before).mean(2)) * outgoing.norm(dim=1)
            anywhere = torch.rand(len(point)) < 1 / 3
            unit = torch.where(anywhere, torch.randint(width, members.shape), bend.argmin(1).cpu())
            reverse = (torch.rand(len(point), width) < 1.5 / width) & (depths == depth)[:, None]
            signs = (1 - 2 * reverse).to(point)
            incoming *= signs[..., None]
            offset *= signs
            place = members[depths == depth], unit[depths == depth]
            fresh = torch.randn(len(place[0]), fan_in + 1).to(point) / fan_in**0.5
            incoming[place], offset[place] = fresh[:, 1:], fresh[:, 0] / 2
            outgoing.mT[place] *= _FAINT
        return point

    def factors(self) -> Params | None:
        if self.inputs is None:
            return None
        members = max(
            len(self.inputs.scale), 1 if self.outputs is None else len(self.outputs.scale)
        )
        return self.decode(self.inputs.scale.new_ones(members, self.size))

    def rows_per_block(self, members: int, curvature: bool) -> int:
        per_row = self.size * self.widths[-1] if curvature else sum(self.widths)
        return max(256, _ENTRIES_PER_BLOCK // (members * per_row))

    def on_rows(self, rows: Rows) -> Self:
        if isinstance(rows, Tensor) and self.x.stride(1) == 1:
            return self.replace(x=take_rows(self.x.mT, rows, 1).mT)
        return self.replace(x=take_rows(self.x, rows, 2))

    def split(self, sizes: list[int]) -> list[Self]:
        return [self.replace(x=x) for x in self.x.split_with_sizes(sizes, 2)]

    def on_inputs(self, x: Tensor) -> Self:
        x = x.mT if self.inputs is None else (x.mT - self.inputs.shift) / self.inputs.scale
        return self.replace(x=x.to(self.dtype))

    def for_minibatches(self) -> Self:
        """Rows are gathered far faster where each one's features lie together."""
        return self.replace(x=self.x.mT.contiguous().mT)

    def linearise(self, point: Tensor, rows: slice, curvature: bool) -> Local:
        params = self.layout.views(point)
        inputs = [stretch(self.x, rows)]
        sums: list[Tensor] = []
        for weight, bias in self.layers:
            if sums:
                inputs.append(self.activations[len(sums) - 1].apply(sums[-1]))
            offsets = params[bias].unsqueeze(2) if bias else None
            sums.append(_product(params[weight], inputs[-1], offsets))
        outputs = sums.pop()
        scale = None if self.outputs is None else self.outputs.scale.to(self.dtype)
        if self.outputs is not None and scale is not None:
            outputs = torch.addcmul(self.outputs.shift.to(self.dtype), outputs, scale)

        def sensitivities(slopes: Tensor) -> list[Tensor]:
            """Backpropagate `(B, k, rows)` slopes to each layer's output."""
            found = [slopes if scale is None else slopes * scale]
            for depth in range(len(sums), 0, -1):
                above = _product(params[self.layers[depth][0]].mT, found[0])
                activation = self.activations[depth - 1]
                found.insert(0, activation.pull_back(above, sums[depth - 1], inputs[depth]))
            return found

        def pull_back(slopes: Tensor) -> Tensor:
            parts = []
            layers = zip(self.layers, inputs, sensitivities(slopes), strict=True)
            for (_, bias), incoming, sensitivity in layers:
                parts.append(_correlation(sensitivity, incoming).flatten(1))
                if bias:
                    parts.append(sensitivity.sum(2))
            return torch.cat(parts, 1)

        if not curvature:
            return Local(outputs, pull_back)
        members, k, count = outputs.shape
        jacobian = point.new_empty(members, self.size, k, count)
        seeds = torch.eye(k, dtype=self.dtype, device=point.device)[..., None]
        for seed, own in zip(seeds, jacobian.unbind(2), strict=True):
            parts = dict(zip(self.layout.shapes, own.split(self.layout.sizes, 1), strict=True))
            layers = zip(self.layers, inputs, sensitivities(seed.expand_as(outputs)), strict=True)
            for (weight, bias), incoming, sensitivity in layers:
                block = parts[weight].unflatten(1, self.layout.shapes[weight])
                torch.mul(sensitivity[:, :, None], incoming[:, None], out=block)
                if bias:
                    parts[bias].copy_(sensitivity)
        return Local.from_jacobian(outputs, jacobian)
