"""Several outputs, or several targets, laid side by side as the columns of one tensor."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from torch_erm.data.compound import Keys, assembled, keys_of, parts_of
from torch_erm.data.tables import as_numbers, same_rows
from torch_erm.losses import Loss, LossLike


def _side_by_side(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.reshape(len(part), -1) for part in parts], 1)


def _apart(table: Tensor, shapes: tuple[tuple[int, ...], ...]) -> list[Tensor]:
    """One number per row is `(n,)`, in outputs and targets alike, so that they never broadcast."""
    sizes = [math.prod(shape) for shape in shapes]
    parts = table.reshape(len(table), -1).split(sizes, 1)
    return [
        part.reshape(len(table), *(shape if size > 1 else ()))
        for part, shape, size in zip(parts, shapes, sizes, strict=True)
    ]


def join_outputs(_: nn.Module | None, args: Any, output: Any) -> Tensor:
    """A forward hook."""
    if isinstance(output, Tensor):
        return output
    parts = tree_leaves(output)
    if not parts or not all(isinstance(part, Tensor) and part.dim() for part in parts):
        raise TypeError(
            f"model must return a tensor, or a tuple or dict of them, not {type(output).__name__}"
        )
    if len({len(part) for part in parts}) > 1:
        shapes = [tuple(part.shape) for part in parts]
        raise ValueError(
            f"each output must have one row per example, but they have shapes {shapes}"
        )
    return parts[0] if len(parts) == 1 else _side_by_side(parts)


@dataclass(frozen=True)
class OutputTree:
    spec: TreeSpec
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, output: Any) -> Self | None:
        if isinstance(output, Tensor):
            return None
        parts, spec = tree_flatten(output)
        return cls(spec, tuple(tuple(part.shape[1:]) for part in parts))

    def split(self, table: Tensor) -> Any:
        return tree_unflatten(_apart(table, self.shapes), self.spec)


@dataclass(frozen=True)
class TargetTree:
    keys: Keys
    shapes: tuple[tuple[int, ...], ...]
    integer: tuple[bool, ...]

    @classmethod
    def of(cls, y: Any) -> Self | None:
        if (keys := keys_of(y)) is None:
            return None
        parts = [as_numbers(name, part) for name, part in parts_of("y", y, keys).items()]
        shapes = tuple(tuple(part.shape[1:]) for part in parts)
        return cls(keys, shapes, tuple(not part.is_floating_point() for part in parts))

    def join(self, name: str, y: Any) -> Tensor:
        named = {
            n: as_numbers(n, part).double() for n, part in parts_of(name, y, self.keys).items()
        }
        for own, part in named.items():
            same_rows(own, len(part), *next((n, len(first)) for n, first in named.items()))
        return _side_by_side(list(named.values()))

    def split(self, table: Tensor) -> Any:
        parts = zip(_apart(table, self.shapes), self.integer, strict=True)
        return assembled([part.long() if whole else part for part, whole in parts], self.keys)


def on_columns(loss: LossLike, outputs: OutputTree | None, targets: TargetTree | None) -> LossLike:
    """`loss` for joined outputs and targets. A user's function sees them as it gave them."""
    if outputs is None and targets is None:
        return loss
    own_module = type(loss).__module__ if isinstance(loss, nn.Module) else ""
    if isinstance(loss, Loss) or own_module.startswith("torch.nn."):
        if outputs is not None and len(outputs.shapes) > 1 and targets is None:
            raise ValueError(
                f"the model returns {len(outputs.shapes)} tensors, but {loss} takes one; write a "
                "loss (outputs, target) that picks among them, and returns one value per example"
            )
        return loss

    def split(prediction: Tensor, target: Tensor) -> Tensor:
        return loss(
            prediction if outputs is None else outputs.split(prediction),
            target if targets is None else targets.split(target),
        )

    split.__name__ = getattr(loss, "__name__", type(loss).__name__)
    return split
