"""The first pass over a stream, which checks every row and keeps what a fit needs to know."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_erm.checks import MAX_ENTRIES
from torch_erm.data import streams
from torch_erm.data.batches import Batch
from torch_erm.data.compound import arrays_of, keys_of
from torch_erm.data.labels import as_labels
from torch_erm.data.sparse import SparseRows, is_sparse
from torch_erm.data.streams import Stream, open_data
from torch_erm.data.tables import as_numbers, same_rows

_EXCERPT_ROWS = 2048
_EXCERPT_BYTES = 64e6
_MOST_LABELS = 100_000


@dataclass
class Survey:
    rows: int = 0
    largest_batch: int = 0
    total: float = 0.0
    """The sum of all inputs, which tells data sets apart in whatever order they come."""
    labels: NDArray[Any] | None = None
    """Targets among which every label occurs, unless there are too many to be labels."""
    batches: list[Batch] | None = field(default_factory=list)
    """All of them, if they are small enough to keep."""
    excerpt: list[Batch] = field(default_factory=list)
    """Random rows, in one batch for each shape, the largest first."""

    @classmethod
    def of(cls, stream: Stream, most_bytes: float | None = None) -> "Survey":
        survey, sampler, held = cls(), _Sampler(), 0
        for number, batch in enumerate(stream.chunks()):
            if not batch.rows:
                continue
            survey._check(f"batch {number} of {stream.name}", batch)
            sampler.add(batch)
            held += batch.nbytes
            if held > (most_bytes or streams.MEMORY_BYTES):
                survey.batches = None
            elif survey.batches is not None:
                # A copy, since a stream may fill the same buffer again.
                survey.batches.append(batch.at(torch.arange(batch.rows)))
        if not survey.rows:
            raise ValueError(f"{stream.name} has no rows")
        survey.excerpt = sampler.by_shape()
        return survey

    def _check(self, name: str, batch: Batch) -> None:
        for part in arrays_of(batch.x):
            read = SparseRows.read if is_sparse(part) else as_numbers
            x = read(f"x of {name}", part)
            self.total += float((x if isinstance(x, Tensor) else x.values).detach().sum())
        for part in arrays_of(batch.y):
            y = as_labels(f"y of {name}", part)
            same_rows(f"y of {name}", len(y), "x", batch.rows)
        if keys_of(batch.y) is None:
            self._note_labels(y)
        self.rows, self.largest_batch = self.rows + batch.rows, max(self.largest_batch, batch.rows)

    def _note_labels(self, y: NDArray[Any]) -> None:
        if self.labels is not None:
            if self.labels.size >= _MOST_LABELS or y.shape[1:] != self.labels.shape[1:]:
                return
            y = np.concatenate([self.labels, y])
        first = np.unique(y, return_index=True)[1] // max(y[0].size, 1)
        self.labels = y[np.unique(first)]

    def whole(self) -> Batch | None:
        """All rows as one batch, if they were kept and have one shape."""
        if self.batches is None or len({batch.row_shapes for batch in self.batches}) > 1:
            return None
        return Batch.joined(self.batches)


class _Sampler:
    """Keeps each row with one probability, which halves whenever too many are kept."""

    def __init__(self) -> None:
        self.generator, self.share = torch.Generator().manual_seed(0), 1.0
        self.kept: list[Batch] = []
        self.rows = self.nbytes = 0

    def add(self, batch: Batch) -> None:
        self._keep(batch, self.share)
        while self.rows > _EXCERPT_ROWS or (self.nbytes > _EXCERPT_BYTES and self.rows > 32):
            earlier, self.kept, self.rows, self.nbytes = self.kept, [], 0, 0
            self.share /= 2
            for own in earlier:
                self._keep(own, 0.5)

    def _keep(self, batch: Batch, share: float) -> None:
        index = (torch.rand(batch.rows, generator=self.generator) < share).nonzero()[:, 0]
        if len(index):
            self.kept.append(batch.at(index))
            self.rows, self.nbytes = self.rows + len(index), self.nbytes + self.kept[-1].nbytes

    def by_shape(self) -> list[Batch]:
        ordered = sorted(self.kept, key=lambda batch: batch.row_shapes)
        groups = itertools.groupby(ordered, lambda batch: batch.row_shapes)
        return sorted((Batch.joined(list(g)) for _, g in groups), key=lambda batch: -batch.rows)


def as_pair(name: str, data: Any) -> tuple[Any, Any]:
    """`(x, y)`. A `Dataset`, a loader or a stream is read into memory, in one pass."""
    opened = open_data(name, data)
    if not isinstance(opened, Stream):
        return opened
    if (whole := Survey.of(opened, 4 * MAX_ENTRIES).whole()) is None:
        raise ValueError(
            f"{name} must fit in memory here, as rows of one shape; only erm.fit reads it in passes"
        )
    return whole.x, whole.y
