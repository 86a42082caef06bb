"""A linear layer on sparse rows. Time and memory are linear in the entries."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_erm.data.sparse import SparseRows
from torch_erm.problem.build import build_problem
from torch_erm.problem.design import Design, FeatureBlock
from torch_erm.problem.linear import LinearModel
from torch_erm.problem.problem import Problem
from torch_erm.problem.statement import Statement
from torch_erm.problem.structure import full_name


class _Matrix:
    """The rows and the columns, each compressed: a product with a transposed view is far slower."""

    def __init__(self, rows: SparseRows, columns: SparseRows) -> None:
        self.rows, self.columns = rows, columns
        self.forward, self.backward = rows.csr(), columns.csr()


def _times(matrix: Tensor, vectors: Tensor) -> Tensor:
    """The product with each vector along the last axis."""
    if vectors.shape[:-1].numel() == 1:
        return (matrix @ vectors.flatten()).view(*vectors.shape[:-1], -1)
    return (matrix @ vectors.flatten(0, -2).T.contiguous()).T.reshape(*vectors.shape[:-1], -1)


@dataclass
class _Block(FeatureBlock):
    matrix: _Matrix

    def scores(self, coefficients: Tensor) -> Tensor:
        scores = _times(self.matrix.forward, coefficients[..., self.intercept :])
        return scores.add_(coefficients[..., :1]) if self.intercept else scores

    def adjoint(self, slopes: Tensor) -> Tensor:
        weight = _times(self.matrix.backward, slopes)
        return torch.cat([slopes.sum(-1, keepdim=True), weight], -1) if self.intercept else weight


@dataclass(kw_only=True)
class _SparseDesign(Design):
    """`x` has the rows' number, and no columns."""

    matrix: _Matrix

    @property
    def width(self) -> int:
        return self.matrix.rows.width + self.intercept

    def block_rows(self, copies: int = 1) -> int:
        return self.rows

    def features(self, rows: slice) -> _Block:
        return _Block(self.x, self.intercept, None, self.matrix)

    def sparse_gram(self, weights: Tensor, dtype: torch.dtype) -> Tensor:
        rows, start = self.matrix.rows, int(self.intercept)
        gram, owners = weights.new_empty(len(weights), self.width, self.width), rows.owners()
        for own, out in zip(weights, gram, strict=True):
            weighted = rows.with_values(rows.values * own[owners]).csr()
            out[start:, start:] = torch.zeros_like(out[start:, start:]).add_(
                self.matrix.backward @ weighted
            )
        if self.intercept:
            gram[:, 0] = gram[:, :, 0] = self.features(slice(None)).adjoint(weights)
        return gram

    def gram_diagonal(self, weights: Tensor) -> Tensor:
        columns = self.matrix.columns
        squares = _times(columns.with_values(columns.values.square()).csr(), weights)
        return (
            torch.cat([weights.sum(-1, keepdim=True), squares], -1) if self.intercept else squares
        )


class SparseLinearModel(LinearModel):
    design: _SparseDesign
    sparse = True

    def curvature(
        self, of_rows: Callable[[slice], Tensor], members: int, dtype: torch.dtype = torch.float64
    ) -> Tensor:
        return self._block_curvature(of_rows(slice(None)), slice(None))

    def _block_curvature(self, curvatures: Tensor, rows: slice) -> Tensor:
        gram = self.design.sparse_gram(curvatures.flatten(0, 2), torch.float64)
        return self._congruent(gram.unflatten(0, curvatures.shape[:3]))

    def curvature_diagonal(self, curvatures: Tensor) -> Tensor:
        return self.design.gram_diagonal(curvatures).flatten(1)

    @property
    def suits_float32(self) -> bool:
        return False


def sparse_problem(s: Statement, rows: SparseRows) -> Problem:
    assert s.structure.sparse_layer is not None
    layer = s.structure.sparse_layer
    bias = None if s.module.get_submodule(layer).bias is None else full_name(layer, "bias")
    rows = rows.with_values(rows.values.double())
    weights = s.train.weights.mean(0)
    scales = _scales(rows, weights)
    if not (scales == 1).all():
        rows = rows.with_values(scales.index_select(0, rows.columns).mul_(rows.values))
    if bias:
        scales = torch.nn.functional.pad(scales, (1, 0), value=1.0)
    design = _SparseDesign(
        weights.new_empty(1, len(rows), 0), bool(bias), matrix=_Matrix(rows, rows.transposed())
    )
    names = full_name(layer, "weight"), bias
    model = SparseLinearModel(design, None, None, s.outputs, names, scales=scales[None, None])
    return build_problem(s, False, 1, model)


def _scales(rows: SparseRows, weights: Tensor) -> Tensor:
    """Powers of two that give every column the same mean square."""
    shares = weights.index_select(0, rows.owners()).mul_(rows.values).mul_(rows.values)
    squares = weights.new_zeros(rows.width).index_add_(0, rows.columns, shares)
    return torch.where(squares > 0, squares, 1.0).log2_().div_(-2).round_().exp2_()
