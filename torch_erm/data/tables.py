"""Tensors, arrays, lists and data frames as checked tensors."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Columns = tuple[Any, ...] | None


def column_names(values: Any) -> Columns:
    return tuple(values.columns) if hasattr(values, "columns") else None


def in_column_order(name: str, values: Any, columns: Columns) -> Any:
    """A data frame with its columns in the training order; anything else as it is."""
    found = column_names(values)
    if found is None or columns is None or found == columns:
        return values
    if missing := [column for column in columns if column not in found]:
        raise ValueError(f"{name} lacks the training columns {missing}")
    return values[list(columns)]


def place(index: tuple[int, ...], columns: Columns = None) -> str:
    """Where an entry is, in words."""
    if len(index) == 1:
        return f"row {index[0]}"
    if len(index) > 2:
        return f"row {index[0]}, position {index[1:]}"
    return f"row {index[0]}, column {index[1]}" + (f" ({columns[index[1]]!r})" if columns else "")


def as_array(name: str, values: Any) -> NDArray[Any]:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        index = tuple(np.argwhere(np.ma.getmaskarray(values))[0].tolist())
        raise ValueError(f"{name} has a masked value in {place(index)}")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} has rows of unequal length") from error
    if array.ndim == 0:
        raise TypeError(
            f"{name} must be a dense tensor, array or data frame with one row per example, "
            f"not {type(values).__name__}"
        )
    return array


def as_numbers(name: str, values: Any, order: Columns = None) -> Tensor:
    """A finite tensor with at least one row. It shares memory with `values` where it can."""
    values = in_column_order(name, values, order)
    columns = column_names(values)
    tensor = values if isinstance(values, Tensor) else _from_array(name, values, columns)
    if tensor.is_complex() or tensor.layout is not torch.strided or tensor.dim() == 0:
        raise TypeError(f"{name} must be a dense real tensor with one row per example")
    if len(tensor) == 0:
        raise ValueError(f"{name} has no rows")
    check_finite(name, tensor, columns)
    # Autograd refuses tensors that were made in inference mode.
    return tensor.clone() if tensor.is_inference() else tensor


def check_finite(name: str, tensor: Tensor, columns: Columns = None) -> None:
    # One sum is several times faster than a mask, and needs no memory.
    if not tensor.is_floating_point() or math.isfinite(tensor.detach().sum()):
        return
    bad = (~tensor.isfinite()).nonzero()
    if len(bad):
        index = tuple(bad[0].tolist())
        what = "NaN" if tensor[index].isnan() else "an infinite value"
        raise ValueError(f"{name} has {what} in {place(index, columns)}")


def _from_array(name: str, values: Any, columns: Columns) -> Tensor:
    array = as_array(name, values)
    if array.dtype.kind in "OUS":
        array = _parse_cells(name, array, columns)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    if array.dtype.kind == "u":
        array = array.astype(np.int64)
    if not array.dtype.isnative or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        # Data are only read, so the read-only arrays that data frames hand out need no copy.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def _parse_cells(name: str, array: NDArray[Any], columns: Columns) -> NDArray[np.float64]:
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError):
        for index, cell in np.ndenumerate(array):
            try:
                float(cell)
            except (TypeError, ValueError):
                shown = cell.item() if isinstance(cell, np.generic) else cell
                raise ValueError(
                    f"{name} must hold numbers, but has {shown!r} in {place(index, columns)}"
                ) from None
        raise


def same_rows(name: str, rows: int, other_name: str, other_rows: int) -> None:
    if rows != other_rows:
        raise ValueError(f"{name} has {rows:,} rows, but {other_name} has {other_rows:,}")


def normalised_weights(name: str, given: Tensor, real: Tensor) -> Tensor:
    """`(B, n)` float64 weights that sum to 1 over the `real` rows of each fit."""
    if given.numel() != real.numel():
        raise ValueError(f"{name} must have one number per row, not shape {tuple(given.shape[1:])}")
    weights = given.double().reshape(real.shape) * real

    def named(fit: int) -> str:
        return f"{name} of fit {fit}" if len(weights) > 1 else name

    if (weights < 0).any():
        fit, row = (weights < 0).nonzero()[0].tolist()
        raise ValueError(
            f"{named(fit)} has a negative value, {weights[fit, row].item():g}, in row {row}"
        )
    largest = weights.detach().amax(1, keepdim=True)
    if not largest.all():
        raise ValueError(f"{named(int(largest.argmin()))} are all zero")
    weights = weights / largest
    return weights / weights.sum(1, keepdim=True)
