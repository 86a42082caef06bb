"""Classes that are linear in their parameters, in whitened coordinates."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_erm.problem.design import (
    BLOCK_ENTRIES,
    Design,
    accurate_product,
    gram_product,
    row_blocks,
)
from torch_erm.problem.layout import Params
from torch_erm.problem.model import Local, Model
from torch_erm.problem.stacked import times
from torch_erm.problem.whitening import Whitening

_CANCELS = 100
_TOO_ILL_TO_DEFER = 1e5


@dataclass
class LinearModel(Model):
    """A point holds, for each of k outputs, r coordinates along the columns of `basis`."""

    design: Design
    basis: Tensor
    """`(B, width, r)`: from coordinates to weights on the centred features."""
    whitened: bool
    """Whether `design` already holds the product with `basis`."""
    triangular: bool
    shift: Tensor | None
    rank: Tensor
    whitening_error: float
    guess: Tensor | None
    """The least-squares solution, if whitening gave it."""
    outputs: int
    names: tuple[str, str | None]

    def __post_init__(self) -> None:
        self.size, self.dtype = self.outputs * self.basis.shape[2], torch.float64
        self.has_curvature = self.normalised = True

    @classmethod
    def of(
        cls, design: Design, whitening: Whitening, outputs: int, names: tuple[str, str | None]
    ) -> "LinearModel":
        basis, shift = whitening.basis, design.shift
        wide = basis.shape[2] * 2 < design.width
        small = len(basis) * design.rows * basis.shape[2] <= BLOCK_ENTRIES
        multiply = small or wide or whitening.condition > _TOO_ILL_TO_DEFER
        if multiply:
            multiplication = accurate_product if whitening.condition > _CANCELS else torch.matmul
            product = basis.new_empty(len(basis), design.rows, basis.shape[2])
            for rows in row_blocks(design.rows, design.block_rows(len(basis))):
                product[:, rows] = multiplication(design.block(rows, torch.float64), basis)
            design = Design(product)
        guess = None if whitening.guess is None else whitening.guess.flatten(1)
        return cls(
            design,
            basis,
            multiply,
            whitening.triangular,
            shift,
            whitening.rank,
            whitening.error,
            guess,
            outputs,
            names,
        )

    def decode(self, point: Tensor) -> Params:
        weight_name, bias_name = self.names
        both = times(self._per_output(point), self.basis.mT)
        if bias_name is None:
            return {weight_name: both}
        bias, weight = both[..., 0], both[..., 1:]
        if self.shift is not None:
            bias = bias - times(weight, self.shift.double().mT)[..., 0]
        return {weight_name: weight, bias_name: bias}

    def encode(self, params: Params) -> Tensor:
        weight_name, bias_name = self.names
        both = params[weight_name].double()
        if bias_name is not None:
            bias = params[bias_name].double()[..., None]
            if self.shift is not None:
                bias = bias + times(both, self.shift.double().mT)
            both = torch.cat([bias, both.expand(len(bias), -1, -1)], -1)
        if self.triangular:
            point = torch.linalg.solve_triangular(self.basis.mT, both, upper=False, left=False)
        else:
            # Weights outside the span of the basis are moved into it.
            point = times(both, torch.linalg.pinv(self.basis).mT)
        return point.flatten(1)

    def rows_per_block(self, members: int, curvature: bool) -> int:
        copies = members * self.outputs**2 if curvature else len(self.design.x)
        return self.design.block_rows(copies)

    def linearise(self, point: Tensor, rows: slice, curvature: bool) -> Local:
        features = self.design.features(rows)
        return Local(
            features.scores(self._to_design(point)),
            lambda slopes: self._from_design(features.adjoint(slopes)),
            lambda curvatures: self._gram(curvatures, rows),
        )

    def scores(self, point: Tensor) -> Tensor:
        """`(B, k, n)` outputs on all rows."""
        coefficients = self._to_design(point)
        blocks = self._blocks(len(point), False)
        return torch.cat([self.design.features(rows).scores(coefficients) for rows in blocks], -1)

    def adjoint(self, slopes: Tensor) -> Tensor:
        blocks = self._blocks(len(slopes), False)
        parts = [self.design.features(rows).adjoint(slopes[..., rows]) for rows in blocks]
        return self._from_design(sum(parts[1:], parts[0]))

    def gram(self, curvatures: Tensor) -> Tensor:
        """`(B, P, P)` from `(B, k, n)` curvatures that couple no two outputs."""
        members, width = len(curvatures), self.basis.shape[2]
        gram = curvatures.new_zeros(members, self.outputs, width, self.outputs, width)
        for k, own in enumerate(curvatures.unbind(1)):
            gram[:, k, :, k] = self._congruent(self.design.gram(own, torch.float64))
        return gram.view(members, self.size, self.size)

    def without_common_shift(self, point: Tensor) -> Tensor:
        """`point` less the part that moves all outputs alike."""
        each = self._per_output(point)
        return (each - each.mean(1, keepdim=True)).flatten(1)

    def _blocks(self, members: int, curvature: bool) -> list[slice]:
        return list(row_blocks(self.design.rows, self.rows_per_block(members, curvature)))

    def _per_output(self, point: Tensor) -> Tensor:
        return point.view(len(point), self.outputs, -1)

    def _to_design(self, point: Tensor) -> Tensor:
        each = self._per_output(point)
        return each if self.whitened else times(each, self.basis.mT)

    def _from_design(self, gradient: Tensor) -> Tensor:
        return (gradient if self.whitened else times(gradient, self.basis)).flatten(1)

    def _congruent(self, gram: Tensor) -> Tensor:
        return gram if self.whitened else self.basis.mT @ gram @ self.basis

    def _gram(self, curvatures: Tensor, rows: slice) -> Tensor:
        block = self.design.block(rows, torch.float64)
        if self.outputs == 1:
            return self._congruent(gram_product(block * curvatures[:, 0].mT, block))
        if not self.whitened:
            block = block @ self.basis
        members, k, width = len(curvatures), self.outputs, block.shape[2]
        first, second = torch.triu_indices(k, k, device=block.device)
        scaled = curvatures[:, first, second].mT[..., None] * block[:, :, None]
        pairs = gram_product(scaled.flatten(2), block).view(members, -1, width, width)
        gram = block.new_empty(members, k, k, width, width)
        gram[:, first, second] = gram[:, second, first] = pairs
        return gram.transpose(2, 3).reshape(members, self.size, self.size)
