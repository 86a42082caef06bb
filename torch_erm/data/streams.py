"""Data that are read in passes: `Dataset`s, `DataLoader`s, iterables and memory-mapped arrays."""

import contextlib
import itertools
import mmap
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from torch_erm.data.batches import Batch
from torch_erm.data.compound import arrays_of
from torch_erm.data.tables import same_rows

MEMORY_BYTES = 256e6
"""Data up to this size are held in memory, however they come."""

_CHUNK_BYTES = 8e6
_CHUNK_EXAMPLES = 256
_EXAMPLES_PER_BATCH = 64


class Stream:
    """Each pass gives the same rows, though perhaps in another order or newly augmented."""

    name: str
    indexed = True
    """Whether `chunks` has a fixed order, and `minibatches` may choose its own."""
    batch_size: int | None = None
    """The size that a loader was given."""

    def chunks(self, seed: int = 0) -> Iterator[Batch]:
        return self._seeded(self._in_order, seed)

    def minibatches(self, size: int | None, seed: int) -> Iterator[Batch]:
        return self._seeded(lambda: self._shuffled(size), seed)

    def _in_order(self) -> Iterable[Any]:
        raise NotImplementedError

    def _shuffled(self, size: int | None) -> Iterable[Any]:
        raise NotImplementedError

    def _seeded(self, begin: Any, seed: int) -> Iterator[Batch]:
        """Loading draws from generators of its own, so that a pass can be repeated exactly."""
        with _generators_seeded(seed, -1):
            items = iter(begin())
        for number in itertools.count():
            with _generators_seeded(seed, number):
                item = next(items, _END)
            if item is _END:
                return
            name = f"batch {number} of {self.name}"
            yield item if isinstance(item, Batch) else Batch.of(name, item)


_END = object()


@contextlib.contextmanager
def _generators_seeded(seed: int, number: int) -> Iterator[None]:
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    own = hash((seed, number + 2)) % 2**32
    torch.default_generator.manual_seed(own)
    np.random.seed(own)
    random.seed(own)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


@dataclass
class _Mapped(Stream):
    name: str
    whole: Batch

    def _in_order(self) -> Iterable[Batch]:
        size = max(int(_CHUNK_BYTES * self.whole.rows / self.whole.nbytes) // 192, 1) * 192
        starts = range(0, self.whole.rows, size)
        return (self._read(torch.arange(a, min(a + size, self.whole.rows))) for a in starts)

    def _shuffled(self, size: int | None) -> Iterable[Batch]:
        return map(self._read, torch.randperm(self.whole.rows).split(size or self.whole.rows))

    def _read(self, index: Tensor) -> Batch:
        batch = self.whole.at(index)
        for part in arrays_of(self.whole.x) + arrays_of(self.whole.y):
            # Pages that were read count as the process's memory until they are given back. In a
            # copy-on-write map that would lose the user's changes.
            if (pages := _pages(part)) is not None and getattr(part, "mode", "c") != "c":
                pages.madvise(mmap.MADV_DONTNEED)
        return batch


def _pages(array: Any) -> mmap.mmap | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) and hasattr(array, "madvise") else None


@dataclass
class _Examples(Stream):
    """A map-style `Dataset`, with the settings of the loader that it came in."""

    name: str
    dataset: Any
    loader: Any = None

    def __post_init__(self) -> None:
        self.batch_size = self.loader and self.loader.batch_size
        names = ("collate_fn", "num_workers", "worker_init_fn", "pin_memory")
        self.options = {n: getattr(self.loader, n) for n in names} if self.loader else {}

    def _in_order(self) -> Iterable[Any]:
        return torch_data.DataLoader(
            self.dataset, self.batch_size or _CHUNK_EXAMPLES, **self.options
        )

    def _shuffled(self, size: int | None) -> Iterable[Any]:
        size = size or self.batch_size
        drop = bool(self.loader and self.loader.drop_last)
        return torch_data.DataLoader(self.dataset, size, True, drop_last=drop, **self.options)


@dataclass
class Batches(Stream):
    """Batches as the user makes them. Single examples are collated."""

    name: str
    source: Any
    indexed = False

    def _in_order(self) -> Iterable[Any]:
        items = iter(self.source if isinstance(self.source, Iterable) else self.source())
        if (first := next(items, _END)) is _END:
            return
        items = itertools.chain([first], items)
        if not self._is_example(first):
            yield from items
        while group := list(itertools.islice(items, _EXAMPLES_PER_BATCH)):
            yield torch_data.default_collate(group)

    def _is_example(self, item: Any) -> bool:
        if isinstance(item, Batch) or not isinstance(item, tuple | list) or len(item) != 2:
            return False
        x, y = (np.shape(arrays_of(own)[0]) if not _is_collated(own) else (2, 2) for own in item)
        if isinstance(self.source, torch_data.IterableDataset):
            return not (len(x) > 1 and x[:1] == y[:1] and x[0] > 1)
        return not y

    def _shuffled(self, size: int | None) -> Iterable[Any]:
        for number, item in enumerate(self._in_order()):
            batch = Batch.of(f"batch {number} of {self.name}", item)
            if size is None or batch.rows <= size:
                yield batch
            else:
                yield from map(batch.at, torch.randperm(batch.rows).split(size))


def _is_collated(values: Any) -> bool:
    return isinstance(values, list) and bool(values) and getattr(values[0], "ndim", 0) > 0


def _tensors_of(dataset: Any) -> tuple[Tensor, ...] | None:
    if type(dataset) is torch_data.TensorDataset:
        return dataset.tensors
    if type(dataset) is torch_data.Subset and (tensors := _tensors_of(dataset.dataset)):
        index = torch.as_tensor(dataset.indices, dtype=torch.long)
        return tuple(tensor[index.to(tensor.device)] for tensor in tensors)
    return None


def _reads_each_row_once(loader: Any) -> bool:
    sampler = loader.sampler
    once = type(sampler) is torch_data.SequentialSampler or (
        type(sampler) is torch_data.RandomSampler
        and not sampler.replacement
        and len(sampler) == len(loader.dataset)
    )
    return once and loader.batch_size is not None


def is_pair(data: Any) -> bool:
    """A list of two `(x, y)` tuples is two batches."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    batches = all(type(own) is tuple and len(own) == 2 and np.ndim(own[0]) > 0 for own in data)
    return not (isinstance(data, list) and batches)


def open_data(name: str, data: Any) -> tuple[Any, Any] | Stream:
    """A pair `(x, y)` where the rows are in memory already, and otherwise a stream."""
    if is_pair(data):
        return data[0], data[1]
    if isinstance(data, Iterator):
        raise TypeError(
            f"{name} is a one-shot iterator, but a fit needs several passes; pass a list, a "
            "DataLoader, an object with __iter__, or the function that makes the iterator"
        )
    loader = data if isinstance(data, torch_data.DataLoader) else None
    if loader is not None and not _reads_each_row_once(loader):
        return Batches(name, loader)
    dataset = data if loader is None else loader.dataset
    plain = loader is None or loader.collate_fn is torch_data.default_collate
    if plain and (tensors := _tensors_of(dataset)):
        return Batch.of(f"each item of {name}", tensors)
    is_array = isinstance(data, str | bytes | Mapping) or hasattr(data, "ndim")
    if loader is None and (is_array or not _is_source(data)):
        raise TypeError(
            f"{name} must be a pair (x, y), a Dataset, a DataLoader or an iterable of (x, y) "
            f"batches, not {type(data).__name__}"
        )
    if loader is None and (isinstance(data, Iterable) or callable(data)):
        return Batches(name, data)
    return _Examples(name, dataset, loader)


def _is_source(data: Any) -> bool:
    if isinstance(data, tuple | list):
        return isinstance(data, list) and bool(data) and isinstance(data[0], tuple | list)
    return isinstance(data, Iterable) or callable(data) or hasattr(data, "__getitem__")


def mapped_stream(name: str, x: Any, y: Any) -> Stream | None:
    """A stream over memory-mapped arrays that are too large to be read whole."""
    if sum(part.nbytes for part in arrays_of(x) if isinstance(part, np.memmap)) <= MEMORY_BYTES:
        return None
    whole = Batch.of(name, (x, y))
    same_rows("y", arrays_of(whole.y)[0].shape[0], "x", whole.rows)
    return _Mapped(name, whole)
