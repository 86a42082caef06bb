"""Records whose tensors all have a leading axis of problems.

That axis has length B, or 1 for something that all problems share.
"""

import copy
from typing import Any, Self

import torch
from torch import Tensor

_MOST_FOR_BATCHED_LU = 64
"""After `torch.set_num_threads`, MKL hangs or fails on a batch of larger matrices."""


def pick(value: Any, members: Tensor) -> Any:
    if isinstance(value, Tensor):
        return value if value.shape[0] == 1 else value.index_select(0, members.to(value.device))
    if isinstance(value, Stacked):
        return value.select(members)
    if isinstance(value, dict):
        return {key: pick(item, members) for key, item in value.items()}
    if type(value) is list:
        return [pick(item, members) for item in value]
    return value


def per_member(mask: Tensor, like: Tensor) -> Tensor:
    """A `(B,)` tensor, shaped to broadcast against `like`."""
    return mask.view(-1, *[1] * (like.dim() - 1))


class Stacked:
    def replace(self, **changes: Any) -> Self:
        new = object.__new__(type(self))
        new.__dict__ = self.__dict__ | changes
        return new

    def select(self, members: Tensor) -> Self:
        """The problems at these indices. What they share is not copied."""
        return self.replace(**pick(self.__dict__, members))

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        names = [name for name, value in parts[0].__dict__.items() if isinstance(value, Tensor)]
        return parts[0].replace(**{n: torch.cat([getattr(p, n) for p in parts]) for n in names})

    def where(self, mask: Tensor, other: Self) -> Self:
        """This record where `mask` holds, and `other` elsewhere."""
        new = copy.copy(self)
        for name, own in self.__dict__.items():
            if isinstance(own, Tensor):
                new.__dict__[name] = torch.where(per_member(mask, own), own, other.__dict__[name])
        return new

    def put(self, members: Tensor, part: Self) -> Self:
        """A copy in which `part` replaces these members."""
        new = copy.copy(self)
        for name, own in self.__dict__.items():
            if isinstance(own, Tensor):
                new.__dict__[name] = own.index_copy(0, members, part.__dict__[name])
        return new


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1)


def inner(a: Tensor, b: Tensor) -> Tensor:
    """`dot` of two `(B, P)` stacks that needs no memory, but rounds more than an objective may."""
    return (a[:, None] @ b[..., None]).flatten()


def times(rows: Tensor, matrix: Tensor) -> Tensor:
    """`(B, k, a) @ (B or 1, a, b)`, as one product where the matrix is shared."""
    return rows @ matrix[0] if matrix.shape[0] == 1 else rows @ matrix


def solved(matrices: Tensor, columns: Tensor) -> Tensor:
    """`(B or 1, a, a)⁻¹ (B, a, k)`, with no error where a matrix is singular."""
    if matrices.is_cpu and len(matrices) > 1 and matrices.shape[1] > _MOST_FOR_BATCHED_LU:
        pairs = zip(matrices, columns, strict=True)
        return torch.stack([torch.linalg.solve_ex(*pair).result for pair in pairs])
    return torch.linalg.solve_ex(matrices, columns).result
