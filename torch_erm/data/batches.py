"""Some rows in the user's own types: tensors, arrays, frames, sparse matrices, or several."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_erm.data.compound import across, arrays_of
from torch_erm.data.sparse import is_sparse
from torch_erm.data.tables import as_array
from torch_erm.extras import require


class Batch(NamedTuple):
    x: Any
    y: Any

    @classmethod
    def of(cls, name: str, item: Any) -> "Batch":
        if not isinstance(item, tuple | list) or len(item) != 2:
            found = f"{len(item)} items" if isinstance(item, tuple | list) else type(item).__name__
            raise TypeError(
                f"{name} must be a pair (x, y), not {found}; put several inputs in a tuple or dict"
            )
        return cls(_arrays(f"x of {name}", item[0]), _arrays(f"y of {name}", item[1]))

    @property
    def rows(self) -> int:
        return arrays_of(self.x)[0].shape[0]

    @property
    def row_shapes(self) -> tuple[Any, ...]:
        return tuple(tuple(part.shape[1:]) for part in arrays_of(self.x) + arrays_of(self.y))

    @property
    def nbytes(self) -> int:
        return sum(map(_bytes, arrays_of(self.x) + arrays_of(self.y)))

    def at(self, index: Tensor) -> "Batch":
        """A copy of these rows."""
        return Batch(*(across(lambda part: rows_at(part, index), own) for own in self))

    @classmethod
    def joined(cls, batches: list["Batch"]) -> "Batch":
        xs, ys = zip(*batches, strict=True)
        return cls(across(_concatenated, *xs), across(_concatenated, *ys))


def _arrays(name: str, values: Any) -> Any:
    """A `DataLoader` collates a tuple of inputs into a list, and text into a tuple."""
    if isinstance(values, list) and values and all(getattr(v, "ndim", 0) for v in values):
        values = tuple(values)
    if is_sparse(values) and not isinstance(values, Tensor):
        return values.tocsr()
    return across(lambda part: part if getattr(part, "ndim", 0) else as_array(name, part), values)


def _bytes(part: Any) -> int:
    if not is_sparse(part):
        return 4 * int(np.prod(part.shape)) if hasattr(part, "iloc") else part.nbytes
    return 16 * (part._nnz() if isinstance(part, Tensor) else part.nnz)


def rows_at(part: Any, index: Tensor) -> Any:
    if isinstance(part, Tensor):
        whole = part.to_sparse_coo() if is_sparse(part) else part
        return whole.index_select(0, index.to(part.device))
    return getattr(part, "iloc", part.tocsr() if is_sparse(part) else part)[index.numpy()]


def _concatenated(*parts: Any) -> Any:
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    if hasattr(parts[0], "iloc"):
        return require("pandas", "plots").concat(parts)
    if is_sparse(parts[0]):
        return require("scipy.sparse", "sklearn").vstack(parts, "csr")
    return np.concatenate(parts)
