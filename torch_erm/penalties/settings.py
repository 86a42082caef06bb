"""Strengths, radii and bounds as `(B or 1, ...)` float64 tensors that keep their graph."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_erm.checks import real_number
from torch_erm.each import Each, read_each


def read_values(name: str, value: Any) -> Tensor:
    """`(B or 1, m)`: one or several numbers for each fit."""
    if isinstance(value, Each) and isinstance(value.values, Tensor):
        return _flat(name, value.values).view(len(value), -1)
    parts = read_each(name, value, _flat)
    if len({len(part) for part in parts} - {1}) > 1:
        raise ValueError(f"{name} differs in length between fits")
    return torch.stack(torch.broadcast_tensors(*parts))


def read_strengths(name: str, value: Any) -> Tensor:
    """`read_values`, for numbers that must be finite and not negative."""
    values = read_values(name, value)
    bad = ~((values >= 0) & (values < torch.inf))
    if bad.any():
        fit, index = bad.nonzero()[0].tolist()
        place = f" of fit {fit}" * isinstance(value, Each) + f" at {index}" * (values.shape[1] > 1)
        real_number(name + place, values[fit, index].item())
    return values


def read_number(name: str, value: Any) -> Tensor:
    """`(B or 1, 1)`."""
    values = read_strengths(name, value)
    if values.shape[1] > 1:
        raise TypeError(f"{name} must be a number; for one per fit, wrap them in erm.Each")
    return values


def per_coefficient(what: str, values: Tensor, size: int, columns: int | None) -> Tensor:
    """`(B, size)`, from one value for all, for each of `columns` features, or each coefficient."""
    if values.shape[1] not in (1, size, columns):
        raise ValueError(
            f"{what} for {values.shape[1]} coefficients, but there are {size}; for one per fit, "
            "wrap them in erm.Each"
        )
    return values.repeat(1, size // values.shape[1])


def detached(value: Any) -> Any:
    """`value` itself if it holds no tensor, else a copy with no graph."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, Each):
        own = detached(value.values)
        return value if own is value.values else Each(own)
    if isinstance(value, list | tuple):
        parts = [detached(part) for part in value]
        return value if all(a is b for a, b in zip(parts, value, strict=True)) else parts
    return value


def _flat(name: str, value: Any) -> Tensor:
    if isinstance(value, list | tuple) and any(isinstance(part, Tensor) for part in value):
        return torch.cat([_flat(name, part) for part in value])
    if not isinstance(value, Tensor):
        array = np.array(value)
        if array.dtype.kind not in "iuf":
            raise TypeError(f"{name} must be a number, not {value!r}")
        value = torch.from_numpy(array)
    if not value.numel():
        raise ValueError(f"{name} is empty")
    return value.to("cpu", torch.float64, copy=True).flatten()
