"""SciPy and torch sparse matrices as compressed rows, which are never made dense."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_erm.data.tables import place


def is_sparse(values: Any) -> bool:
    if isinstance(values, Tensor):
        return values.layout is not torch.strided
    return hasattr(values, "tocsr")


def _quiet() -> "warnings.catch_warnings[None]":
    """Torch warns, once, that compressed layouts are in beta."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


@dataclass(frozen=True)
class SparseRows:
    """Row i has `values[starts[i]:starts[i + 1]]` in the same stretch of `columns`."""

    starts: Tensor
    columns: Tensor
    values: Tensor
    width: int

    @classmethod
    def read(cls, name: str, matrix: Any) -> "SparseRows":
        if matrix.ndim != 2:
            raise ValueError(f"{name} is sparse, so it must have two axes, not {matrix.ndim}")
        if matrix.shape[0] == 0:
            raise ValueError(f"{name} has no rows")
        if isinstance(matrix, Tensor):
            with _quiet():
                csr = matrix.detach().to_sparse_csr()
            parts = [csr.crow_indices(), csr.col_indices(), csr.values()]
        else:
            csr = matrix.tocsr()
            if not csr.has_canonical_format:
                csr = csr.copy()
                csr.sum_duplicates()
            parts = [
                torch.asarray(part, copy=None if part.flags.writeable else True)
                for part in (csr.indptr, csr.indices, csr.data)
            ]
        # Narrow indices make products faster.
        index = torch.int32 if max(*matrix.shape, len(parts[2])) < 2**31 else torch.int64
        rows = cls(parts[0].to(index), parts[1].to(index), parts[2], matrix.shape[1])
        rows._check(name)
        return rows

    def _check(self, name: str) -> None:
        if self.values.is_complex():
            raise TypeError(f"{name} must hold real numbers, not {self.values.dtype}")
        if not self.values.sum().isfinite() and len(bad := (~self.values.isfinite()).nonzero()):
            where = place((int(self.owners()[bad[0]]), int(self.columns[bad[0]])))
            what = "NaN" if self.values[bad[0]].isnan() else "an infinite value"
            raise ValueError(f"{name} has {what} in {where}")

    @classmethod
    def joined(cls, parts: list["SparseRows"]) -> "SparseRows":
        lengths = torch.cat([parts[0].starts[:1], *(part.starts.diff() for part in parts)])
        columns, values = (torch.cat([getattr(p, n) for p in parts]) for n in ("columns", "values"))
        return cls(lengths.cumsum(0), columns.long(), values, parts[0].width)

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    def to(self, device: torch.device) -> "SparseRows":
        parts = (self.starts.to(device), self.columns.to(device), self.values.to(device))
        return SparseRows(*parts, self.width)

    def owners(self) -> Tensor:
        """The row of each entry."""
        return torch.repeat_interleave(self.starts.diff(), output_size=len(self.values))

    def __getitem__(self, rows: Tensor) -> "SparseRows":
        if len(rows) == len(self) and bool((rows.diff() == 1).all()):
            return self
        first = self.starts[rows].long()
        lengths = self.starts[rows + 1] - first
        starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        entries = (first - starts[:-1]).repeat_interleave(lengths)
        entries += torch.arange(len(entries), device=entries.device)
        return SparseRows(starts, self.columns[entries].long(), self.values[entries], self.width)

    def with_values(self, values: Tensor) -> "SparseRows":
        return SparseRows(self.starts, self.columns, values, self.width)

    def transposed(self) -> "SparseRows":
        order = self.columns.sort(stable=True).indices
        lengths = torch.bincount(self.columns, minlength=self.width)
        starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(self.starts.dtype)
        owners, values = (own.index_select(0, order) for own in (self.owners(), self.values))
        return SparseRows(starts, owners, values, len(self))

    def coo(self, dtype: torch.dtype) -> Tensor:
        """The layout that autograd and `nn.Linear` support best."""
        indices = torch.stack([self.owners().long(), self.columns.long()])
        return torch.sparse_coo_tensor(
            indices, self.values.to(dtype), self.shape, is_coalesced=True, check_invariants=False
        )

    def csr(self) -> Tensor:
        with _quiet():
            return torch.sparse_csr_tensor(
                self.starts, self.columns, self.values, self.shape, check_invariants=False
            )
