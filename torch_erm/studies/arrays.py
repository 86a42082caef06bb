"""Picking rows from whatever holds them: an array, a sparse matrix, or a tuple or dict of these."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_erm.data.batches import rows_at
from torch_erm.data.compound import Keys, across, arrays_of, assembled, keys_of, parts_of
from torch_erm.data.sparse import is_sparse
from torch_erm.data.tables import Columns, as_array, as_numbers, column_names, in_column_order

Names = dict[Any, Columns]
"""The column names of each array, by its key or place. A single array has the key `None`."""


def names_of(values: Any) -> Names:
    return dict(zip(places(keys_of(values)), map(column_names, arrays_of(values)), strict=True))


def places(keys: Keys | None) -> Sequence[Any]:
    return [None] if keys is None else range(keys) if isinstance(keys, int) else keys


def indexable(name: str, values: Any, labels: bool, names: Names) -> Any:
    """`values` with its rows ready to be picked. `labels` may be text.

    Frames lose their column names here, so their columns are first put in the order of `names`.
    """
    if (keys := keys_of(values)) is None:
        return _indexable(name, in_column_order(name, values, names.get(None)), labels)
    named = parts_of(name, values, keys).items()
    parts = [
        _indexable(own, in_column_order(own, part, names.get(place)), labels)
        for place, (own, part) in zip(places(keys), named, strict=True)
    ]
    return assembled(parts, keys)


def _indexable(name: str, values: Any, labels: bool) -> Any:
    if is_sparse(values):
        return values.to_sparse_coo().coalesce() if isinstance(values, Tensor) else values.tocsr()
    if labels and not isinstance(values, Tensor):
        return as_array(name, values)
    return values.detach() if labels else as_numbers(name, values).detach()


def row_count(values: Any) -> int:
    shape = arrays_of(values)[0].shape
    return shape[0] if shape else 0


def row_entries(values: Any) -> int:
    def of(part: Any) -> int:
        if not is_sparse(part):
            return math.prod(part.shape[1:])
        return 1 + 3 * (part._nnz() if isinstance(part, Tensor) else part.nnz) // part.shape[0]

    return sum(map(of, arrays_of(values)))


def take(values: Any, index: Tensor) -> Any:
    """The rows at `index`. With two axes of it, the result has one entry for each fit."""
    if isinstance(values, list):
        return [values[fit] for fit in index.tolist()]
    if isinstance(values, np.ndarray):
        return values[index.numpy()]
    if isinstance(values, Tensor) and not is_sparse(values):
        return values.index_select(0, index.flatten().to(values.device)).unflatten(0, index.shape)
    if index.dim() > 1:
        return [take(values, own) for own in index]
    if keys_of(values) is not None:
        return across(lambda part: take(part, index), values)
    return rows_at(values, index)


def stacked(parts: tuple[Any, ...]) -> Any:
    """One array where the parts allow it, and otherwise a list."""
    if isinstance(parts[0], np.ndarray):
        return np.stack(parts)
    dense = isinstance(parts[0], Tensor) and not is_sparse(parts[0])
    return torch.stack(parts).detach() if dense else list(parts)
