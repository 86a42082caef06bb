"""Copying and running a user's module without disturbing it."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_erm.hypotheses import LearnsStatistics, Standardize

_ENTRIES_PER_PASS = 2**23
_FEWEST_ROWS = 256
# Unlike `Module.to`, these leave complex tensors as they are.
_CASTS = {
    torch.float64: nn.Module.double,
    torch.float32: nn.Module.float,
    torch.float16: nn.Module.half,
    torch.bfloat16: nn.Module.bfloat16,
}


def snapshot(module: nn.Module) -> nn.Module:
    """A copy that shares the memory of frozen parameters, and holds no gradients."""
    memo: dict[int, object] = {
        id(p): nn.Parameter(p.detach().clone() if p.requires_grad else p.detach(), p.requires_grad)
        for p in module.parameters()
    }
    for part in module.modules():
        # Pruning and weight_norm keep computed tensors as attributes, which deepcopy refuses.
        computed = (v for v in vars(part).values() if isinstance(v, Tensor) and not v.is_leaf)
        memo |= {id(tensor): tensor.detach().clone() for tensor in computed}
    try:
        return copy.deepcopy(module, memo)
    except (RuntimeError, TypeError) as error:
        raise TypeError(f"model must support copy.deepcopy, which failed: {error}") from error


def float_dtype(module: nn.Module) -> torch.dtype:
    tensors = (t for source in (module.parameters(), module.buffers()) for t in source)
    return next((t.dtype for t in tensors if t.is_floating_point()), torch.float64)


def device_of(module: nn.Module) -> torch.device | None:
    return next(
        (t.device for source in (module.parameters(), module.buffers()) for t in source), None
    )


@contextlib.contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    raised = [part for part in module.modules() if part.training]
    if raised:
        module.eval()
    try:
        yield
    finally:
        for part in raised:
            part.training = True


def try_cast(module: nn.Module, dtype: torch.dtype, probe: Tensor) -> bool:
    """Put `module` in `dtype`, unless it then fails on `probe`: its forward may fix a dtype."""
    own = float_dtype(module)
    try:
        with eval_mode(module):
            _CASTS[dtype](module)(probe)
    except RuntimeError:
        _CASTS[own](module)
        return False
    return True


def start_training(module: nn.Module) -> None:
    """Put a module in training mode, but for the parts that the user holds fixed.

    Those are the parts in eval mode or, if all of it is, those with only frozen parameters.
    """
    if module.training:
        return
    module.train()
    for part in module.modules():
        flags = [p.requires_grad for p in part.parameters()]
        if flags and not any(flags):
            part.eval()


def rows_per_pass(entries_per_row: int) -> int:
    """How many rows to run at once, so that activations stay within a few hundred megabytes."""
    return max(_FEWEST_ROWS, _ENTRIES_PER_PASS // max(entries_per_row, 1))


class RowCost(NamedTuple):
    activations: int
    multiplications: int
    shares_weights: bool = False
    """Whether some trainable weight is used at several positions of a sequence or an image."""


def row_cost(module: nn.Module, x: Tensor) -> RowCost:
    """Roughly what a forward pass needs for one row."""
    matrices = [p for p in module.parameters() if p.dim() >= 2]
    if x.dim() <= 2 and x.is_floating_point() and all(p.dim() == 2 for p in matrices):
        widths = math.prod(x.shape[1:]) + sum(max(p.shape) for p in matrices)
        return RowCost(widths, sum(p.numel() for p in matrices))
    rows, totals = x[:2], [0, 0, False]

    def count(layer: nn.Module, args: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if not isinstance(output, Tensor) or output.dim() < 2 or output.is_nested:
            return
        totals[0] += output.numel()
        if args and isinstance(args[0], Tensor) and args[0].layout is not torch.strided:
            totals[1] += args[0]._nnz() * output.shape[-1]
        elif not isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            for weight in layer.parameters(recurse=False):
                positions = output.numel() // output.shape[1 if weight.dim() > 2 else -1]
                totals[1] += weight.numel() * positions
                totals[2] |= weight.requires_grad and weight.dim() > 1 and positions > len(rows)

    with contextlib.ExitStack() as stack, eval_mode(module), torch.no_grad():
        for layer in module.modules():
            stack.enter_context(layer.register_forward_hook(count))
        module(rows.to(float_dtype(module)) if rows.is_floating_point() else rows)
    return RowCost(
        math.prod(x.shape[1:]) + totals[0] // len(rows), totals[1] // len(rows), bool(totals[2])
    )


def activations_per_row(module: nn.Module, x: Tensor) -> int:
    return row_cost(module, x).activations


def blocks_of(module: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
    return (
        (x,) if len(x) <= _FEWEST_ROWS else x.split(rows_per_pass(activations_per_row(module, x)))
    )


def outputs_of(module: nn.Module, x: Tensor, dtype: torch.dtype) -> Tensor:
    """`(n, k)` outputs for inputs cast to `dtype`, a block of rows at a time."""
    blocks = blocks_of(module, x)
    # A module that squeezes its output drops the row axis of a block with one row.
    parts = [module(block.to(dtype)).reshape(len(block), -1) for block in blocks]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _Reached(Exception):
    """Ends a forward pass once it has given what was wanted."""


def input_of(module: nn.Module, layer: nn.Module, x: Tensor) -> Tensor:
    """What `layer` receives when `module` runs on `x`."""
    seen: list[Tensor] = []

    def capture(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        seen.append(args[0])
        raise _Reached

    blocks = blocks_of(module, x)
    with layer.register_forward_pre_hook(capture), torch.no_grad():
        for block in blocks:
            with contextlib.suppress(_Reached):
                module(block)
    if all(found is block for found, block in zip(seen, blocks, strict=False)):
        return x
    return seen[0] if len(seen) == 1 else torch.cat(seen)


def learn_statistics(module: nn.Module, layers: list[str], x: Tensor, weights: Tensor) -> None:
    """Let each of these layers, in the order they run, learn from its input."""
    for name in layers:
        layer = module.get_submodule(name)
        assert isinstance(layer, LearnsStatistics)
        with torch.no_grad():
            layer.learn_statistics(input_of(module, layer, x), weights)


def centres_its_input(module: nn.Module) -> bool:
    return any(isinstance(part, Standardize) for part in module.modules())
