"""Estimates of the inverse curvature, built from steps and the changes of gradient they caused."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from torch_erm.solvers.linear_algebra import diagonal
from torch_erm.stacked import Stacked, dot


def _informative(step: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
    """Each pair's curvature, and whether it is positive beyond rounding."""
    curvature = dot(step, change)
    return curvature, curvature > torch.finfo(step.dtype).eps * dot(step.abs(), change.abs())


@dataclass
class FullMemory(Stacked):
    """BFGS. Remembering every pair is what lets it follow a kink."""

    inverse: Tensor

    def times(self, vector: Tensor) -> Tensor:
        return (vector[:, None] @ self.inverse)[:, 0]

    def update(self, step: Tensor, change: Tensor) -> Self:
        curvature, usable = _informative(step, change)
        rho = torch.where(usable, 1 / curvature, 0.0)[:, None]
        image = self.times(change)
        half = rho * (step * (1 + rho * dot(change, image)[:, None]) / 2 - image)
        left, right = torch.stack([half, step], 2), torch.stack([step, half], 1)
        return self.replace(inverse=torch.baddbmm(self.inverse, left, right))


@dataclass
class LimitedMemory(Stacked):
    """L-BFGS, with the two-loop recursion written as two triangular solves."""

    steps: Tensor
    changes: Tensor
    shape: Tensor
    """`(B, P)`: the diagonal matrix that the pairs correct."""

    @classmethod
    def empty(cls, shape: Tensor, pairs: int) -> "LimitedMemory":
        none = shape.new_zeros(len(shape), pairs, shape.shape[1])
        return cls(none, none, shape)

    def times(self, vector: Tensor) -> Tensor:
        products = (self.steps @ self.changes.mT).triu()
        curvatures = diagonal(products)
        curvatures.masked_fill_(curvatures == 0, 1.0)
        first = torch.linalg.solve_triangular(products, self.steps @ vector[..., None], upper=True)
        middle = self.shape * (vector - (first.mT @ self.changes)[:, 0])
        right = curvatures[..., None] * first - self.changes @ middle[..., None]
        second = torch.linalg.solve_triangular(products.mT, right, upper=False)
        return middle + (second.mT @ self.steps)[:, 0]

    def update(self, step: Tensor, change: Tensor) -> Self:
        curvature, usable = _informative(step, change)
        rescale = torch.where(usable, curvature / dot(change * self.shape, change), 1.0)
        return self.replace(
            steps=torch.cat([self.steps[:, 1:], (step * usable[:, None])[:, None]], 1),
            changes=torch.cat([self.changes[:, 1:], (change * usable[:, None])[:, None]], 1),
            shape=self.shape * rescale[:, None],
        )
