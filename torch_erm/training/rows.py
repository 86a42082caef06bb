"""Arguments that hold rows, for one fit or for each, as stacks with a leading axis of fits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torch_erm.data.tables import as_array, as_numbers, normalised_weights, same_rows
from torch_erm.each import Each, read_each
from torch_erm.problem.statement import Sample


class Stack(NamedTuple):
    values: Tensor
    """`(B or 1, n, ...)`. A fit with fewer rows repeats its first."""
    lengths: Tensor


def first_of(argument: Any) -> Any:
    return argument.values[0] if isinstance(argument, Each) else argument


def _is_block(argument: Any) -> bool:
    return isinstance(argument, Each) and getattr(argument.values, "ndim", 0) >= 2


def _flattened(argument: Each) -> Any:
    shape = argument.values.shape
    return argument.values.reshape(shape[0] * shape[1], *shape[2:])


def paired(prefix: str, x: Stack, y: Stack, weights: Any) -> Sample:
    """`prefix` is what messages put before x, y and weights, such as `"test "`."""
    check_lengths(f"{prefix}y", y.lengths, f"{prefix}x", x.lengths)
    shares = read_weights(f"{prefix.replace(' ', '_')}weights", weights, f"{prefix}x", x)
    targets = y.values.reshape(*y.values.shape[:2], -1).mT
    return Sample(x.values, targets.to(x.values.device), shares.to(x.values.device))


def all_rows(name: str, argument: Any) -> Any:
    """Every fit's rows in one array, from which to learn a coding of labels."""
    if _is_block(argument):
        return _flattened(argument)
    if not isinstance(argument, Each):
        return argument
    arrays = read_each(name, argument, as_array)
    return np.concatenate([array.reshape(len(array), *arrays[0].shape[1:]) for array in arrays])


def read_stack(name: str, argument: Any, read: Callable[[str, Any], Tensor]) -> Stack:
    if _is_block(argument):
        try:
            values = read(name, _flattened(argument)).unflatten(0, argument.values.shape[:2])
        except ValueError:
            read_each(name, argument, read)  # Raises with the number of the fit at fault.
            raise
        return Stack(values, torch.full((len(values),), values.shape[1]))
    parts = read_each(name, argument, read)
    lengths = torch.tensor([len(part) for part in parts])
    if len(parts) == 1:
        return Stack(parts[0][None], lengths)
    if any(part[0].numel() != parts[0][0].numel() for part in parts):
        raise ValueError(f"{name} has rows of different shapes in different fits")
    longest, shape = int(lengths.max()), parts[0].shape[1:]
    padded = [
        torch.cat([part, part[:1].expand(longest - len(part), *part.shape[1:])]) for part in parts
    ]
    return Stack(torch.stack([part.reshape(longest, *shape) for part in padded]), lengths)


def check_lengths(name: str, lengths: Tensor, x_name: str, x_lengths: Tensor) -> None:
    if not (lengths == x_lengths).all():
        lengths, x_lengths = torch.broadcast_tensors(lengths, x_lengths)
        fit = int((lengths != x_lengths).nonzero()[0])
        own = f"{name} of fit {fit}" if len(lengths) > 1 else name
        same_rows(own, int(lengths[fit]), x_name, int(x_lengths[fit]))


def read_weights(name: str, argument: Any, x_name: str, x: Stack) -> Tensor:
    """`(B or 1, n)` weights that sum to 1, with zeros for padding."""
    rows = x.values.shape[1]
    if argument is None and (len(x.lengths) == 1 or (x.lengths == rows).all()):
        return torch.full((1, rows), 1 / rows, dtype=torch.float64)
    if argument is None:
        return pad_sequence(
            [torch.ones(n).double() / n for n in x.lengths.tolist()], batch_first=True
        )
    given = read_stack(name, argument, as_numbers)
    check_lengths(name, given.lengths, x_name, x.lengths)
    real = torch.arange(rows) < given.lengths[:, None]
    return normalised_weights(name, given.values, real.to(given.values.device))
