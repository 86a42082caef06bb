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
        parts = zip(self.shapes.items(), flat.split(self.sizes, 1), strict=True)
        return {name: part.view(len(flat), *shape) for (name, shape), part in parts}


def load(tensors: dict[str, Tensor], params: Params, member: int = 0) -> None:
    """Copy one member's values into a module's `named_tensors`."""
    with torch.no_grad():
        for name, value in params.items():
            tensors[name].copy_(value[member % len(value)])
