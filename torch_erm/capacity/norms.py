"""Upper bounds on Rademacher complexity that grow in proportion to a norm of the weights."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_erm.capacity.anatomy import Anatomy, KernelMachine
from torch_erm.problem.modules import input_of

_ROWS_PER_BLOCK = 512


class NormBound(NamedTuple):
    """Without its last bias, the class of norm at most B has complexity at most `B · rate`."""

    name: str
    norm: float
    """That of the module's own weights."""
    rate: float


def norm_bounds(anatomy: Anatomy, x: Tensor) -> list[NormBound]:
    """For linear layers with ReLUs between them, and one output."""
    (*hidden, (last, _)), n = anatomy.coefficients(), len(x)
    first = anatomy.layers[0]
    if isinstance(first, KernelMachine):
        # Wherever its centres lie, the class is part of the kernel's whole space.
        blocks = input_of(anatomy.module, first, x).double().reshape(n, -1).split(_ROWS_PER_BLOCK)
        columns, squares = None, sum(float(first.kernel(b, b).trace()) for b in blocks)
    else:
        blocks = x.split(64 * _ROWS_PER_BLOCK)
        columns = torch.stack([anatomy.features(b).square().sum(0) for b in blocks]).sum(0)
        squares = float(columns.sum())
    if not hidden:
        found = [NormBound("ℓ₂ norm", float(last.norm()), math.sqrt(squares) / n)]
        if columns is not None and len(columns) > 1:
            rate = math.sqrt(2 * math.log(2 * len(columns)) * columns.max()) / n
            found.append(NormBound("ℓ₁ norm", float(last.abs().sum()), rate))
        return found
    # A bias is a weight on a constant input, which earlier layers must hand on.
    spread = math.sqrt(squares + n * any(bias is not None for _, bias in hidden)) / n
    matrices = [w if bias is None else torch.column_stack([w, bias]) for w, bias in hidden]
    if len(hidden) == 1:
        return [NormBound("path norm", float(last[0].abs() @ matrices[0].norm(dim=1)), 2 * spread)]
    product = float(last.norm())
    for matrix, carries in zip(matrices, _carries(anatomy), strict=True):
        product *= math.sqrt(matrix.square().sum() + carries)
    # Golowich, Rakhlin and Shamir's bound.
    rate = (math.sqrt(2 * math.log(2) * len(anatomy.layers)) + 1) * spread
    return [NormBound("product of Frobenius norms", product, rate)]


def _carries(anatomy: Anatomy) -> list[bool]:
    """For each hidden layer, whether a later one has a bias."""
    biased = [layer.bias is not None for layer in anatomy.layers[:-1]]
    return [any(biased[depth + 1 :]) for depth in range(len(biased))]


def ball_complexity(anatomy: Anatomy, x: Tensor, radius: float) -> float:
    """At least the complexity of the class whose parameters lie in a Euclidean ball."""
    depth = len(anatomy.layers)
    # A product of norms is largest where they are equal.
    product = ((radius**2 + sum(_carries(anatomy))) / depth) ** (depth / 2)
    offset = radius / math.sqrt(len(x)) if anatomy.layers[-1].bias is not None else 0.0
    return product * norm_bounds(anatomy, x)[0].rate + offset
