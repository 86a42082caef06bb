"""Small helpers around `torch.autograd`."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from torch_erm.each import Each

ENTRIES = 2**22
"""About how many numbers one block of intermediate results may hold."""


def leaf(values: Tensor) -> Tensor:
    return values.detach().requires_grad_()


def gradient(value: Tensor, at: Tensor, create_graph: bool = False) -> Tensor:
    if not value.requires_grad:
        return torch.zeros_like(at)
    return torch.autograd.grad(
        value, at, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )[0].to_dense()


def pull_back(outputs: Tensor, at: Tensor, seeds: Tensor, entries: int) -> Tensor:
    """The gradient for each of the stacked `seeds`. One backward pass holds `entries` numbers."""

    def backward(seed: Tensor, batched: bool) -> Tensor:
        (found,) = torch.autograd.grad(
            outputs, at, seed, retain_graph=True, allow_unused=True, is_grads_batched=batched
        )
        shape = (len(seed) if batched else 1, *at.shape)
        return at.new_zeros(shape) if found is None else found.reshape(shape)

    def block(some: Tensor) -> Tensor:
        if len(some) > 2:
            try:
                return backward(some, True)
            except RuntimeError:
                pass  # Some backward functions cannot be batched.
        return torch.cat([backward(seed, False) for seed in some])

    if not outputs.requires_grad or not len(seeds):
        return at.new_zeros(len(seeds), *at.shape)
    with torch.no_grad():
        return torch.cat([block(some) for some in seeds.split(max(ENTRIES // entries, 1))])


def carries_derivative(value: Any) -> bool:
    """Whether `value` holds a tensor that either mode of autograd follows."""
    if isinstance(value, Each):
        return carries_derivative(value.values)
    if isinstance(value, list | tuple | Mapping):
        parts = value.values() if isinstance(value, Mapping) else value
        return any(carries_derivative(part) for part in parts if not isinstance(part, float | int))
    return isinstance(value, Tensor) and (
        value.requires_grad or unpack_dual(value).tangent is not None
    )


def other_leaves(value: Tensor, own: Tensor) -> Iterator[Tensor]:
    """The leaves of `value`'s graph, but for `own`."""
    waiting: list[Any] = [value.grad_fn]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            if (found := getattr(node, "variable", own)) is not own:
                yield found
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]


def depends_on_more_than(value: Tensor, own: Tensor) -> bool:
    has_tangent = unpack_dual(value).tangent is not None
    return has_tangent or next(other_leaves(value, own), None) is not None


def sensitivity(value: Tensor, own: Tensor) -> float:
    """The size of a scalar's derivative in all but `own`."""
    parts = [unpack_dual(value).tangent]
    if leaves := list(other_leaves(value, own)):
        parts += torch.autograd.grad(value, leaves, retain_graph=True, allow_unused=True)
    return sum(part.detach().norm().item() for part in parts if part is not None)


def noise(like: Tensor, *shape: int) -> Tensor:
    """Standard normal numbers that are the same at every call."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(like)
