"""The coefficients that a penalty sees, as a linear map of the solver's coordinates."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_erm.problem.stacked import Stacked, dot, times


def selected_parameters(module: nn.Module, on: tuple[str, ...] | None) -> list[str]:
    """The trainable parameters that `on` names, itself or by submodule; by default, no biases."""
    names = [name for name, p in module.named_parameters() if p.requires_grad]
    weights = [name for name in names if "bias" not in name.rpartition(".")[2].split("_")]
    if on is None:
        if not weights:
            raise ValueError(f"the model has only biases, {names}; name them with on=")
        return weights
    chosen: set[str] = set()
    for wanted in on:
        found = [wanted] if wanted in names else [n for n in weights if n.startswith(f"{wanted}.")]
        if not found:
            raise ValueError(f"on= names {wanted!r}, but the trainable parameters are {names}")
        chosen.update(found)
    return [name for name in names if name in chosen]


@dataclass
class Piece(Stacked):
    """Some coordinates, each multiplied by a factor or, row by row, by a matrix."""

    positions: Tensor
    """`(1, rows, columns)` indices into the point."""
    factor: Tensor | None = None
    """`(B, rows, columns)`, or what broadcasts to it."""
    matrix: Tensor | None = None
    """`(B, coefficients, columns)`."""

    def apply(self, point: Tensor) -> Tensor:
        values = point[:, self.positions[0]]
        if self.factor is not None:
            values = values * self.factor.to(point.dtype)
        if self.matrix is not None:
            values = times(values, self.matrix.to(point.dtype).mT)
        return values.flatten(1)

    def adjoint(self, slopes: Tensor) -> Tensor:
        values = slopes.view(len(slopes), self.positions.shape[1], -1)
        if self.matrix is not None:
            values = times(values, self.matrix.to(slopes.dtype))
        if self.factor is not None:
            values = values * self.factor.to(slopes.dtype)
        return values.flatten(1)

    @property
    def size(self) -> int:
        columns = self.positions.shape[2] if self.matrix is None else self.matrix.shape[1]
        return self.positions.shape[1] * columns


@dataclass
class Coefficients(Stacked):
    pieces: list[Piece]
    point_size: int

    def apply(self, point: Tensor) -> Tensor:
        return torch.cat([piece.apply(point) for piece in self.pieces], 1)

    def adjoint(self, slopes: Tensor) -> Tensor:
        gradient = slopes.new_zeros(len(slopes), self.point_size)
        parts = slopes.split([piece.size for piece in self.pieces], 1)
        for piece, part in zip(self.pieces, parts, strict=True):
            gradient.index_add_(1, piece.positions.flatten(), piece.adjoint(part))
        return gradient

    def add_gram(self, curvature: Tensor, strength: Tensor) -> None:
        """Add `strength · KᵀK` to `curvature`, for this map K."""
        for piece in self.pieces:
            index = piece.positions[0]
            factor = 1.0 if piece.factor is None else piece.factor
            if piece.matrix is None:
                diagonal = curvature.diagonal(dim1=1, dim2=2)
                diagonal[:, index] += (strength[:, None, None] * factor**2).to(curvature.dtype)
                continue
            gram = (strength[:, None, None] * (piece.matrix.mT @ piece.matrix))[:, None]
            if piece.factor is not None:
                gram = gram * piece.factor[..., None] * piece.factor[..., None, :]
            curvature[:, index[:, :, None], index[:, None, :]] += gram.to(curvature.dtype)


@dataclass
class Ridge(Stacked):
    """`strength / 2 · ‖coefficients‖²`."""

    strength: Tensor
    coefficients: Coefficients

    def value_and_gradient(self, point: Tensor) -> tuple[Tensor, Tensor]:
        values = self.coefficients.apply(point)
        slopes = self.strength.to(point.dtype)[:, None] * values
        return dot(slopes, values) / 2, self.coefficients.adjoint(slopes)

    def add_curvature(self, curvature: Tensor) -> None:
        self.coefficients.add_gram(curvature, self.strength)
