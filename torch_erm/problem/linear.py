"""Classes that are linear in their parameters, in whitened or standardised coordinates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from torch_erm.problem.design import BLOCK_ENTRIES, Design, row_blocks
from torch_erm.problem.layout import Params
from torch_erm.problem.model import Local, Model, Rows, take_rows
from torch_erm.problem.products import accurate_product, gram_product, weighted_gram
from torch_erm.problem.whitening import Norm, Whitening
from torch_erm.stacked import solved, times

_CANCELS = 100
_SHORT = 6
_TOO_ILL_TO_DEFER = 1e5


@dataclass
class LinearModel(Model):
    """A point holds the same number of coordinates for each of k outputs.

    They map to weights on the centred features through `whitened.basis` or, in a problem with a
    constraint or a non-smooth penalty, through one scale per feature, which keeps zeros at zero.
    """

    design: Design
    deferred: Tensor | None
    """The basis, if `design` does not yet hold its product with it."""
    shift: Tensor | None
    outputs: int
    names: tuple[str, str | None]
    whitened: Whitening | None = None
    penalty_root: Tensor | None = None
    scales: Tensor | None = None
    """`(B, 1, width)`."""
    sparse: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.rank = self.design.width if self.deferred is None else self.deferred.shape[2]
        self.size, self.dtype = self.outputs * self.rank, torch.float64
        self.has_curvature = self.normalised = True

    @classmethod
    def whitening(
        cls,
        design: Design,
        found: Whitening,
        norm: Norm,
        outputs: int,
        names: tuple[str, str | None],
    ) -> "LinearModel":
        basis, deferred, rows = found.basis, found.basis, design
        wide = basis.shape[2] * 2 < design.width
        small = (
            len(basis) == len(design.x) == 1 and design.rows * design.width <= BLOCK_ENTRIES // 8
        )
        # On so few rows, one product with the basis costs less than two with each Hessian.
        short = len(design.x) > 1 and design.rows <= _SHORT * design.width
        if (
            small
            or short
            or wide
            or found.condition > (_CANCELS if len(design.x) > 1 else _TOO_ILL_TO_DEFER)
        ):
            multiply = accurate_product if found.condition > _CANCELS else torch.matmul
            slices = list(row_blocks(design.rows, design.block_rows(len(basis))))
            product = basis.new_empty(len(basis), design.rows, basis.shape[2])
            for own, block in zip(slices, design.blocks(slices, torch.float64), strict=True):
                product[:, own] = multiply(block, basis)
            rows, deferred = Design(product), None  # type: ignore[assignment]
        return cls(rows, deferred, design.shift, outputs, names, found, norm.of(basis))

    @classmethod
    def standardising(
        cls, design: Design, weights: Tensor, outputs: int, names: tuple[str, str | None]
    ) -> "LinearModel":
        matrix = design.block(slice(None), torch.float64)
        shares = weights.mean(0, keepdim=True) if len(matrix) == 1 else weights
        spread = (shares[:, None] @ matrix.square()).sqrt()
        if design.shift is not None:
            # What is left of a constant column is rounding, which scaling must not blow up.
            offset = torch.nn.functional.pad(design.shift, (1, 0)).abs()
            spread = torch.maximum(spread, 1e-6 * offset)
        # Powers of two scale exactly, so a weight that lies on a bound stays on it.
        scales = torch.where(spread > 0, spread, 1.0).log2().round().neg().exp2()
        return cls(Design(matrix * scales), None, design.shift, outputs, names, scales=scales)

    def _named(self, both: Tensor) -> Params:
        weight, bias = self.names
        return {weight: both} if bias is None else {weight: both[..., 1:], bias: both[..., 0]}

    def positions(self, indices: Tensor) -> Params:
        return self._named(self._per_output(indices))

    def factors(self) -> Params | None:
        return (
            None if self.scales is None else self._named(self.scales.expand(-1, self.outputs, -1))
        )

    def decode(self, point: Tensor) -> Params:
        each, (weight, bias) = self._per_output(point), self.names
        if self.whitened is not None:
            params = self._named(times(each, self.whitened.basis.mT))
        else:
            assert self.scales is not None
            params = self._named(each * self.scales)
        if bias is not None and self.shift is not None:
            params[bias] = params[bias] - times(params[weight], self.shift.double().mT)[..., 0]
        return params

    def encode(self, params: Params) -> Tensor:
        weight_name, bias_name = self.names
        both = params[weight_name].double()
        if bias_name is not None:
            bias = params[bias_name].double()[..., None]
            if self.shift is not None:
                bias = bias + times(both, self.shift.double().mT)
            both = torch.cat([bias, both.expand(len(bias), -1, -1)], -1)
        if self.whitened is None:
            assert self.scales is not None
            return (both / self.scales).flatten(1)
        basis = self.whitened.basis
        if self.whitened.triangular:
            return torch.linalg.solve_triangular(basis.mT, both, upper=False, left=False).flatten(1)
        # Weights outside the span of the basis are moved into it.
        lengths = basis.norm(dim=1, keepdim=True).clamp(min=1e-150)
        unit = basis / lengths
        gram = unit.mT @ unit
        gram.diagonal(dim1=1, dim2=2).add_(1e-14)
        found = solved(gram, times(both, unit).mT).mT
        return (found / lengths).nan_to_num(0.0, 0.0, 0.0).flatten(1)

    def on_rows(self, rows: Rows) -> Self:
        return self.replace(design=self.design.replace(x=take_rows(self.design.x, rows, 1)))

    def on_inputs(self, x: Tensor) -> Self:
        if self.whitened is not None:
            basis = self.whitened.basis
        else:
            assert self.scales is not None
            basis = torch.diag_embed(self.scales[:, 0])
        # Passing the scratch memory on spares each chunk the cost of fresh pages.
        design = Design(x, self.names[1] is not None, self.shift, scratch=self.design.scratch)
        return self.replace(design=design, deferred=basis)

    def rows_per_block(self, members: int, curvature: bool) -> int:
        return self.design.block_rows(
            members * self.outputs**2 if curvature else len(self.design.x)
        )

    def linearise(self, point: Tensor, rows: slice, curvature: bool) -> Local:
        features = self.design.features(rows)
        return Local(
            features.scores(self._to_design(point)),
            lambda slopes: self._from_design(features.adjoint(slopes)),
            lambda h: self._block_curvature(h, rows),
        )

    def _block_curvature(self, curvatures: Tensor, rows: slice) -> Tensor:
        return self._congruent(self._gram(curvatures, self.design.block(rows, torch.float64)))

    def curvature_diagonal(self, curvatures: Tensor) -> Tensor:
        """`(B, P)`: the diagonal of `uncoupled_curvature`."""
        return self.uncoupled_curvature(curvatures).diagonal(dim1=1, dim2=2)

    def scores(self, point: Tensor) -> Tensor:
        """`(B, k, n)` outputs on all rows."""
        coefficients = self._to_design(point)
        parts = [self.design.features(rows).scores(coefficients) for rows in self._blocks(1, False)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def adjoint(self, slopes: Tensor) -> Tensor:
        parts = [self.design.features(r).adjoint(slopes[..., r]) for r in self._blocks(1, False)]
        return self._from_design(sum(parts[1:], parts[0]))

    def curvature(
        self, of_rows: Callable[[slice], Tensor], members: int, dtype: torch.dtype = torch.float64
    ) -> Tensor:
        """`(B, P, P)` from each block's `(B, k, k, rows)` curvatures, multiplied in `dtype`."""
        if members == self.outputs == 1 and self.design.rows > 1000:
            # A loss with straight arms curves on few rows.
            curvatures = of_rows(slice(None))[:, 0, 0]
            return self._congruent(self.design.sparse_gram(curvatures, dtype)[:, None, None])
        slices = self._blocks(members, True)
        blocks = zip(slices, self.design.blocks(slices, dtype), strict=True)
        parts = (self._gram(of_rows(rows).to(dtype), block).double() for rows, block in blocks)
        return self._congruent(sum(parts, next(parts)))

    def uncoupled_curvature(self, curvatures: Tensor) -> Tensor:
        """`(B, P, P)` from `(B, k, n)` curvatures that couple no two outputs."""
        members, k, width = len(curvatures), self.outputs, self.design.width
        gram = curvatures.new_zeros(members, k, k, width, width)
        for output, own in enumerate(curvatures.unbind(1)):
            gram[:, output, output] = self.design.sparse_gram(own, torch.float64)
        return self._congruent(gram)

    def rows_at(self, index: Tensor) -> Tensor:
        """`(B, m, r)`: the features of rows `(B, m)`, in the model's coordinates."""
        rows = self.design.replace(x=take_rows(self.design.x, index, 1)).block(
            slice(None), torch.float64
        )
        return rows if self.deferred is None else rows @ self.deferred

    @property
    def magnification(self) -> float:
        """About how much rounding in the design's rows grows on the way to the coordinates."""
        if self.deferred is None:
            return self.rank**0.5
        return math.inf if self.whitened is None else self.whitened.condition

    @property
    def suits_float32(self) -> bool:
        """Whether products of the design's rows in float32 keep enough digits for a Hessian."""
        return self.magnification < _CANCELS and self.design.x.is_cpu

    def pin_common_shift(self, curvature: Tensor, size: Tensor) -> None:
        """Give curvature `size` to the directions that move all outputs alike."""
        blocks = curvature.view(len(curvature), self.outputs, self.rank, self.outputs, self.rank)
        blocks.diagonal(dim1=2, dim2=4).add_(size[:, None, None, None] / self.outputs)

    def without_common_shift(self, point: Tensor) -> Tensor:
        """`point` less the part that moves all outputs alike."""
        each = self._per_output(point)
        return (each - each.mean(1, keepdim=True)).flatten(1)

    def _blocks(self, members: int, curvature: bool) -> list[slice]:
        return list(row_blocks(self.design.rows, self.rows_per_block(members, curvature)))

    def _per_output(self, point: Tensor) -> Tensor:
        return point.view(point.shape[0], self.outputs, -1)

    def _to_design(self, point: Tensor) -> Tensor:
        each = self._per_output(point)
        return each if self.deferred is None else times(each, self.deferred.mT)

    def _from_design(self, gradient: Tensor) -> Tensor:
        return (gradient if self.deferred is None else times(gradient, self.deferred)).flatten(1)

    def _congruent(self, gram: Tensor) -> Tensor:
        """`(B, k, k, width, width)` blocks as one matrix in the model's coordinates."""
        if self.deferred is not None:
            basis = self.deferred[:, None, None]
            gram = basis.mT @ gram @ basis
        return gram.transpose(2, 3).reshape(len(gram), self.size, self.size)

    def _gram(self, curvatures: Tensor, block: Tensor) -> Tensor:
        members, k, width = len(curvatures), self.outputs, block.shape[2]
        if k == 1:
            return weighted_gram(block, curvatures[:, 0, 0])[:, None, None]
        first, second = torch.triu_indices(k, k, device=block.device)
        scaled = curvatures[:, first, second].mT.contiguous()[..., None] * block[:, :, None]
        pairs = gram_product(scaled.flatten(2), block).view(members, -1, width, width)
        gram = block.new_empty(members, k, k, width, width)
        gram[:, first, second] = gram[:, second, first] = pairs
        return gram
