"""The coefficients that a penalty sees, as a linear map of the solver's coordinates."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_erm.penalties.base import Regulariser
from torch_erm.problem.layout import Params
from torch_erm.problem.structure import full_name
from torch_erm.stacked import Stacked, dot, times


def selected_parameters(module: nn.Module, on: tuple[str, ...] | None) -> tuple[str, ...]:
    """The trainable parameters that `on` names, itself or by submodule; by default, no biases."""
    names = [name for name, p in module.named_parameters() if p.requires_grad]
    weights = [name for name in names if "bias" not in name.rpartition(".")[2].split("_")]
    if on is None:
        if not weights:
            raise ValueError(f"the model has only biases, {names}; name them with on=")
        return tuple(weights)
    chosen: set[str] = set()
    for wanted in on:
        found = [wanted] if wanted in names else [n for n in weights if n.startswith(f"{wanted}.")]
        if not found:
            raise ValueError(f"on= names {wanted!r}, but the trainable parameters are {names}")
        chosen.update(found)
    return tuple(name for name in names if name in chosen)


@dataclass
class Piece(Stacked):
    """Some coordinates, each multiplied by a factor or, row by row, by a matrix."""

    positions: Tensor
    """`(1, rows, columns)` indices into the point."""
    factor: Tensor | None = None
    """`(B, rows, columns)`, or what broadcasts to it."""
    matrix: Tensor | None = None
    """`(B, coefficients, columns)`."""

    def __post_init__(self) -> None:
        # Most pieces are one stretch of the point, which a view reads far faster than an index.
        flat = self.positions.flatten()
        first, unbroken = int(flat[0]), bool((flat.diff() == 1).all())
        self.stretch = slice(first, first + len(flat)) if unbroken else None

    @functools.cached_property
    def gram(self) -> Tensor:
        assert self.matrix is not None
        return self.matrix.mT @ self.matrix

    def _where(self) -> Tensor | slice:
        return self.stretch or self.positions.flatten()

    def apply(self, point: Tensor) -> Tensor:
        values = point[:, self._where()].unflatten(1, self.positions.shape[1:])
        if self.factor is not None:
            values = values * self.factor.to(point.dtype)
        if self.matrix is not None:
            values = times(values, self.matrix.to(point.dtype).mT)
        return values.flatten(1)

    def adjoint(self, slopes: Tensor) -> Tensor:
        values = slopes.reshape(slopes.shape[0], self.positions.shape[1], -1)
        if self.matrix is not None:
            values = times(values, self.matrix.to(slopes.dtype))
        if self.factor is not None:
            values = values * self.factor.to(slopes.dtype)
        return values.flatten(1)

    def assign(self, point: Tensor, values: Tensor) -> None:
        """Change `point` in place, so that `apply` gives `values`."""
        index, wanted = self.positions[0], values.view(len(values), self.positions.shape[1], -1)
        factor = 1 if self.factor is None else self.factor.to(point.dtype)
        if self.matrix is not None:
            # The leading square of the matrix is triangular; any later columns stay as they are.
            count, now = wanted.shape[2], point[:, index] * factor
            matrix = self.matrix.to(point.dtype)
            rest = wanted - times(now[..., count:], matrix[..., count:].mT)
            head = torch.linalg.solve_triangular(
                matrix[..., :count].mT, rest, upper=False, left=False
            )
            wanted = torch.cat([head, now[..., count:]], 2)
        point[:, self._where()] = (wanted / factor).flatten(1)

    @property
    def size(self) -> int:
        columns = self.positions.shape[2] if self.matrix is None else self.matrix.shape[1]
        return self.positions.shape[1] * columns


@dataclass
class Coefficients(Stacked):
    pieces: list[Piece]
    point_size: int

    def apply(self, point: Tensor) -> Tensor:
        parts = [piece.apply(point) for piece in self.pieces]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def adjoint(self, slopes: Tensor) -> Tensor:
        if self.pieces[0].stretch == slice(0, self.point_size):
            return self.pieces[0].adjoint(slopes)
        gradient = slopes.new_zeros(len(slopes), self.point_size)
        parts = slopes.split([piece.size for piece in self.pieces], 1)
        for piece, part in zip(self.pieces, parts, strict=True):
            gradient.index_add_(1, piece.positions.flatten(), piece.adjoint(part))
        return gradient

    def assign(self, point: Tensor, values: Tensor) -> Tensor:
        point = point.clone()
        parts = values.split([piece.size for piece in self.pieces], 1)
        for piece, part in zip(self.pieces, parts, strict=True):
            piece.assign(point, part.contiguous())
        return point

    def scaled(self, by_feature: Tensor) -> "Coefficients":
        """One weight matrix's coefficients, each times its feature's `(B, features)` factor."""
        (piece,) = self.pieces
        if piece.matrix is not None:
            piece = Piece(piece.positions, piece.factor, by_feature[..., None] * piece.matrix)
        else:
            factor = by_feature.repeat(1, piece.size // by_feature.shape[1])[:, None]
            piece = Piece(piece.positions, factor * (1 if piece.factor is None else piece.factor))
        return Coefficients([piece], self.point_size)

    @property
    def diagonal(self) -> bool:
        return all(piece.matrix is None for piece in self.pieces)

    def dense(self, like: Tensor) -> Tensor:
        """The map as a `(B or 1, Q, P)` matrix."""
        blocks = []
        for piece in self.pieces:
            rows, columns = piece.positions.shape[1:]
            own = torch.eye(columns).to(like)[None] if piece.matrix is None else piece.matrix
            own = own[:, None] * (1 if piece.factor is None else piece.factor[:, :, None])
            own = own.expand(-1, rows, -1, -1)
            index = piece.positions[:, :, None].expand_as(own)
            blocks.append(
                own.new_zeros(*own.shape[:3], self.point_size).scatter(3, index, own).flatten(1, 2)
            )
        members = max(len(block) for block in blocks)
        return torch.cat([block.expand(members, -1, -1) for block in blocks], 1)

    def add_gram(self, curvature: Tensor, strength: Tensor) -> None:
        """Add `strength · KᵀK` to `curvature`, for this map K."""
        for piece in self.pieces:
            index = piece.positions[0]
            factor = 1.0 if piece.factor is None else piece.factor
            if piece.matrix is None:
                diagonal = curvature.diagonal(dim1=1, dim2=2)
                diagonal[:, index] += (strength[:, None, None] * factor**2).to(curvature.dtype)
                continue
            gram = (strength[:, None, None] * piece.gram)[:, None]
            if piece.factor is not None:
                gram = gram * piece.factor[..., None] * piece.factor[..., None, :]
            if index.shape == (1, self.point_size) and piece.factor is None:
                curvature += gram[:, 0]
            else:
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


@dataclass
class Term(Stacked):
    """A non-smooth penalty or a constraint, and the coefficients that it acts on."""

    regulariser: Regulariser
    coefficients: Coefficients

    def value(self, point: Tensor) -> Tensor:
        return self.regulariser.cost(self.coefficients.apply(point))

    def subgradient(self, point: Tensor) -> Tensor:
        with torch.enable_grad():
            values = self.coefficients.apply(point).requires_grad_()
            (slopes,) = torch.autograd.grad(self.regulariser.cost(values).sum(), values)
        return self.coefficients.adjoint(slopes)

    def nearest(self, point: Tensor, step: Tensor) -> Tensor:
        values = self.regulariser.nearest(self.coefficients.apply(point), step)
        return self.coefficients.assign(point, values)


def coefficients_of(
    module: nn.Module,
    names: tuple[str, ...],
    positions: Params,
    factors: Params | None,
    matrices: Callable[[nn.Module], Tensor | None],
    size: int,
) -> Coefficients:
    """The named parameters' coefficients, given where each parameter lies in a point of `size`."""
    pieces, plain = [], list(names)
    for layer_name, layer in module.named_modules():
        own = [n for p in ("bias", "weight") if (n := full_name(layer_name, p)) in positions]
        wanted = [name in plain for name in own]
        if not any(wanted) or (matrix := matrices(layer)) is None:
            continue
        if len(own) == 2 and all(wanted):
            pass
        elif len(own) == 2 and wanted[0]:
            matrix = matrix[:, :1]
        else:
            # The map is triangular, so the constant term affects no other coefficient.
            own = [name for name in own if name in plain]
            if layer.bias is not None:
                matrix = matrix[:, :1, :1] if own[0].endswith("bias") else matrix[:, 1:, 1:]
        scale = None if factors is None else _by_output(factors, own)
        pieces.append(Piece(_by_output(positions, own), scale, matrix))
        plain = [name for name in plain if name not in own]
    if plain:
        scale = None if factors is None else _joined(factors, plain)
        pieces.append(Piece(_joined(positions, plain), scale))
    return Coefficients(pieces, size)


def _side_by_side(parts: list[Tensor]) -> Tensor:
    members = max(len(part) for part in parts)
    return torch.cat([part.expand(members, -1, -1) for part in parts], 2)


def _by_output(values: Params, names: list[str]) -> Tensor:
    return _side_by_side([values[n].reshape(*values[n].shape[:2], -1) for n in names])


def _joined(values: Params, names: list[str]) -> Tensor:
    return _side_by_side([values[n].reshape(len(values[n]), 1, -1) for n in names])
