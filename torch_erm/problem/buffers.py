"""Running a module once for each fit's own buffers, in batches where `vmap` allows."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from torch_erm.problem.layout import Params

_ENTRIES_PER_BATCH = 2**17
"""More than this would leave the cache, and gains nothing on a loop."""


class _Holder(nn.Module):
    """Lets `functional_call` swap a module's buffers while any function runs."""

    def __init__(self, module: nn.Module, compute: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module, self.compute = module, compute

    def forward(self, *rows: Tensor) -> Tensor:
        return self.compute(*rows)


def with_each_buffers(
    module: nn.Module, buffers: Params, compute: Callable[..., Tensor], *stacks: Tensor
) -> Tensor:
    """`compute` of each fit's entry in the `(B or 1, ...)` `stacks`, stacked."""
    fits = max((len(values) for values in buffers.values()), default=1)
    if not buffers:
        return compute(*(stack[0] for stack in stacks))[None]
    holder = _Holder(module, compute)
    named = {f"module.{name}": values for name, values in buffers.items()}

    def call(own: Params, *rows: Tensor) -> Tensor:
        return torch.func.functional_call(holder, own, rows, tie_weights=False)

    def alone(first: int, end: int) -> Tensor:
        own = {name: values[first] for name, values in named.items()}
        return call(own, *(stack[first % len(stack)] for stack in stacks))[None]

    def together(first: int, end: int) -> Tensor:
        own = {name: values[first:end] for name, values in named.items()}
        rows = [stack[0] if len(stack) == 1 else stack[first:end] for stack in stacks]
        axes = (0, *(None if len(stack) == 1 else 0 for stack in stacks))
        return torch.vmap(call, axes)(own, *rows)

    def joined(part: Callable[[int, int], Tensor], size: int) -> Tensor:
        result = part(0, size)
        if size >= fits:
            return result
        whole = result.new_empty(fits, *result.shape[1:])
        whole[:size] = result
        for first in range(size, fits, size):
            whole[first : first + size] = part(first, first + size)
        return whole

    entries = max((stack[0].numel() for stack in stacks), default=1)
    on_cpu = all(values.is_cpu for values in buffers.values())
    size = _ENTRIES_PER_BATCH // max(entries, 1) if on_cpu else fits
    if min(size, fits) >= 4:
        try:
            return joined(together, size)
        except RuntimeError:
            pass  # A user's layer may branch on values, which `vmap` cannot follow.
    return joined(alone, 1)
