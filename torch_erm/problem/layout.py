"""Named tensors as one flat vector."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

Params = dict[str, Tensor]
"""Tensors by name, each with a leading axis of problems."""


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


class Layout:
    """The trainable parameters, followed by the buffers that training changes."""

    def __init__(self, module: nn.Module, trainable: Iterable[str], buffers: Iterable[str]) -> None:
        tensors = named_tensors(module)
        self.trainable, self.buffers = list(trainable), list(buffers)
        self.shapes = {name: tensors[name].shape for name in self.trainable + self.buffers}
        self.dtypes = {name: tensors[name].dtype for name in self.shapes}
        self.sizes = [math.prod(shape) for shape in self.shapes.values()]
        self.size = sum(self.sizes)
        self.trainable_size = sum(self.sizes[: len(self.trainable)])
        self._viewed: tuple[Tensor, Params] | None = None

    def read(self, module: nn.Module) -> Params:
        tensors = named_tensors(module)
        return {name: tensors[name].detach().clone()[None] for name in self.shapes}

    def flatten(self, params: Params, dtype: torch.dtype) -> Tensor:
        parts = zip(self.shapes, self.sizes, strict=True)
        return torch.cat(
            [params[n].reshape(len(params[n]), size).to(dtype) for n, size in parts], 1
        )

    def unflatten(self, flat: Tensor) -> Params:
        """Views of `flat`."""
        parts = zip(self.shapes.items(), flat.split_with_sizes(self.sizes, 1), strict=True)
        return {name: part.view(flat.shape[0], *shape) for (name, shape), part in parts}

    def views(self, flat: Tensor) -> Params:
        """`unflatten`, for reading. An optimizer brings the same tensor at every update."""
        if torch.compiler.is_compiling():
            return self.unflatten(flat)
        if self._viewed is None or self._viewed[0] is not flat:
            self._viewed = flat, self.unflatten(flat)
        return self._viewed[1]


def load(tensors: dict[str, Tensor], params: Params, member: int = 0) -> None:
    """Copy one member's values into a module's `named_tensors`."""
    with torch.no_grad():
        for name, value in params.items():
            tensors[name].copy_(value[member % len(value)])
