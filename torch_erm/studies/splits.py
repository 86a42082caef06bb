"""Dividing a data set's rows into training and test rows."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_erm.checks import whole_number
from torch_erm.data.labels import as_labels
from torch_erm.data.tables import same_rows
from torch_erm.studies.arrays import row_count, row_entries


@dataclass(frozen=True)
class Splits:
    """`splits[i]` is a pair of tensors: the training rows and the test rows."""

    rows: int
    tests: list[Tensor]
    trains: list[Tensor] | None = None
    """`None` means all the other rows, which leave-one-out could not afford to list."""

    def __len__(self) -> int:
        return len(self.tests)

    def __getitem__(self, split: int) -> tuple[Tensor, Tensor]:
        test = self.tests[split]
        if self.trains is not None:
            return self.trains[split], test
        kept = torch.ones(self.rows, dtype=torch.bool).index_fill_(0, test, False)
        return kept.nonzero()[:, 0], test

    @property
    def test_sizes(self) -> Tensor:
        return torch.tensor([test.shape[0] for test in self.tests])

    @property
    def train_sizes(self) -> Tensor:
        if self.trains is None:
            return self.rows - self.test_sizes
        return torch.tensor([train.shape[0] for train in self.trains])

    def counts(self, splits: list[int]) -> Tensor:
        """`(len(splits), rows)`: how often each row is trained on."""
        listed = [(self.trains or self.tests)[split] for split in splits]
        owners = torch.repeat_interleave(torch.tensor([part.shape[0] for part in listed]))
        counts = torch.full((len(splits), self.rows), float(not self.trains), dtype=torch.float64)
        change = counts.new_tensor(1 if self.trains else -1)
        return counts.index_put_((owners, torch.cat(listed)), change, accumulate=True)


@dataclass(frozen=True)
class Kinds:
    """One label for each row, as an index into `names`."""

    index: Tensor
    names: list[Any]

    @classmethod
    def read(cls, name: str, labels: Any, rows: int) -> "Kinds":
        values = as_labels(name, labels)
        same_rows(name, len(values), "x", rows)
        if values.size != rows:
            raise ValueError(f"{name} must have one label per row, not shape {values.shape}")
        names, index = np.unique(values.reshape(rows), return_inverse=True)
        return cls(torch.from_numpy(index), names.tolist())

    def among(self, rows: Tensor) -> "Kinds":
        present, index = self.index[rows].unique(return_inverse=True)
        return Kinds(index, [self.names[kind] for kind in present.tolist()])

    def check_each_has(self, needed: int, purpose: str) -> None:
        count, rarest = self.index.bincount().min(0)
        if count < needed:
            raise ValueError(
                f"class {self.names[rarest]!r} is too rare to stratify: it has {count} "
                f"row{'s' * (int(count) > 1)}, and {purpose} need {needed}. Merge it with another "
                "class, or pass stratify=False."
            )


def read_strata(stratify: Any, y: Any, classifies: bool) -> Kinds | None:
    """By default, the classes of a classifier. Labels of the user's own may be given instead."""
    if stratify is False or (stratify is None and not (classifies and row_entries(y) == 1)):
        return None
    return Kinds.read(
        "stratify", y if stratify is None or stratify is True else stratify, row_count(y)
    )


def shuffled(rows: int, strata: Kinds | None, seed: int) -> Tensor:
    """A random order in which every prefix has all the strata, each close to its share."""
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(rows, generator=generator)
    if strata is None:
        return order
    kinds, within = strata.index[order].sort(stable=True)
    counts = kinds.bincount()
    rank = torch.arange(rows) - (counts.cumsum(0) - counts)[kinds]
    offsets = torch.rand(len(counts), generator=generator, dtype=torch.float64)
    places = ((rank + offsets[kinds]) / counts[kinds]).where(rank > 0, offsets[kinds] - 1)
    return order[within][places.argsort()]


def count_of(name: str, size: Any, rows: int) -> int:
    """A number of rows, given as such or as a fraction of `rows`."""
    size = size.item() if hasattr(size, "item") else size
    if isinstance(size, numbers.Real) and not isinstance(size, numbers.Integral):
        if 0 < float(size) <= 1:
            return max(round(float(size) * rows), 1)
        if not float(size).is_integer():
            raise ValueError(f"{name} must be a number of rows or a fraction up to 1, not {size}")
        size = int(float(size))
    return whole_number(name, size)


def holdout_size(test_size: Any, rows: int) -> int:
    held = count_of("test_size", 0.2 if test_size is None else test_size, rows)
    if held >= rows:
        raise ValueError(f"test_size is {held:,} rows, which leaves none of {rows:,} to train on")
    return held


@dataclass(frozen=True)
class Scheme:
    """What the folds of a cross-validation must respect."""

    rows: int
    strata: Kinds | None
    groups: Kinds | None
    ordered: bool
    gap: int

    def among(self, rows: Tensor) -> "Scheme":
        strata, groups = (kinds and kinds.among(rows) for kinds in (self.strata, self.groups))
        return Scheme(len(rows), strata, groups, self.ordered, self.gap)

    def split(self, folds: Any, seed: int, name: str = "folds") -> Splits:
        units = self.rows if self.groups is None else len(self.groups.names)
        unit = "rows" if self.groups is None else "groups"
        if isinstance(folds, str):
            if folds != "loo" or self.ordered:
                raise ValueError(f"{name} must be a number or, for unordered rows, 'loo'")
            if units < 2:
                raise ValueError(f"leave-one-out needs at least two {unit}")
            return from_labels(torch.arange(units) if self.groups is None else self.groups.index)
        folds = whole_number(name, folds, 2)
        if folds + self.ordered > units:
            first = ", and one more block to start training on" * self.ordered
            raise ValueError(f"{name}={folds:,} needs that many {unit}{first}; there are {units:,}")
        if self.ordered:
            return self._in_time(folds, units)
        if self.groups is not None:
            return from_labels(self._fold_of_group(self.groups, folds, seed)[self.groups.index])
        order = shuffled(self.rows, None, seed)
        if self.strata is not None:
            self.strata.check_each_has(folds, f"{folds} folds")
            order = order[self.strata.index[order].argsort(stable=True)]
        return from_labels(order.argsort() % folds)

    def check(self, splits: Splits) -> None:
        """Folds that the user lists must keep to the groups and the order that they also give."""
        if self.groups is None and not self.ordered:
            return
        units = torch.arange(self.rows) if self.groups is None else self.groups.index
        for fold in range(len(splits)):
            train, test = (units[rows] for rows in splits[fold])
            if self.ordered and train.max() + self.gap >= test.min():
                raise ValueError(
                    f"ordered=True, but fold {fold} trains on rows that do not come "
                    f"{'at least gap= ' * bool(self.gap)}before its test rows"
                )
            if self.groups is not None and len(both := test[torch.isin(test, train)]):
                name = self.groups.names[both[0]]
                raise ValueError(f"fold {fold} has group {name!r} in both training and test")

    def _in_time(self, folds: int, units: int) -> Splits:
        """Each block is tested after training on what came before it. Groups are time stamps."""
        times = torch.arange(units) if self.groups is None else self.groups.index
        size = units // (folds + 1)
        starts = range(units - folds * size, units, size)
        if starts[0] <= self.gap:
            raise ValueError(f"gap={self.gap:,} leaves the first fold no rows to train on")
        tests = [((times >= start) & (times < start + size)).nonzero()[:, 0] for start in starts]
        return Splits(self.rows, tests, [(times < s - self.gap).nonzero()[:, 0] for s in starts])

    def _fold_of_group(self, groups: Kinds, folds: int, seed: int) -> Tensor:
        """Large groups first, each to the fold that has least of its classes so far."""
        kinds = torch.zeros_like(groups.index) if self.strata is None else self.strata.index
        shares = np.zeros((len(groups.names), int(kinds.max()) + 1))
        np.add.at(shares, (groups.index.numpy(), kinds.numpy()), 1)
        order = shuffled(len(shares), None, seed).numpy()
        order = order[np.argsort(-shares.sum(1)[order], kind="stable")]
        shares /= shares.sum(0)
        held, chosen = np.zeros((folds, shares.shape[1])), np.empty(len(shares), dtype=np.int64)
        for place, group in enumerate(order):
            chosen[group] = place if place < folds else (held @ shares[group]).argmin()
            held[chosen[group]] += shares[group]
        return torch.from_numpy(chosen)


def from_labels(fold_of_row: Tensor) -> Splits:
    tests = fold_of_row.argsort(stable=True).split(fold_of_row.bincount().tolist())
    return Splits(len(fold_of_row), list(tests))


def given_splits(folds: Iterable[Any], rows: int) -> Splits:
    """From a label for each row, or from pairs of training and test rows."""
    listed: Any = folds if getattr(folds, "ndim", 0) == 1 else list(folds)
    if len(listed) == 0:
        raise ValueError("folds is empty")
    first = next(iter(listed))
    if not isinstance(first, tuple | list) and getattr(first, "ndim", 0) == 0:
        labels = Kinds.read("folds", listed, rows)
        if len(labels.names) < 2:
            raise ValueError("folds needs at least two different labels")
        return from_labels(labels.index)
    trains, tests = [], []
    for fold, pair in enumerate(listed):
        if len(pair) != 2:
            raise ValueError(f"fold {fold} must be a pair (training rows, test rows)")
        train, test = (_row_numbers(fold, part, rows) for part in pair)
        if (shared := torch.isin(test, train)).any():
            raise ValueError(f"fold {fold} has row {test[shared][0]} in both training and test")
        trains.append(train)
        tests.append(test)
    return Splits(rows, tests, trains)


def _row_numbers(fold: int, given: Any, rows: int) -> Tensor:
    index = given.cpu() if isinstance(given, Tensor) else torch.from_numpy(np.array(given))
    if index.dtype == torch.bool and index.shape == (rows,):
        index = index.nonzero()[:, 0]
    if not index.numel():
        raise ValueError(f"fold {fold} has no training rows or no test rows")
    whole = index.dim() == 1 and not index.is_floating_point() and index.dtype != torch.bool
    if not whole or index.min() < 0 or index.max() >= rows:
        raise ValueError(f"fold {fold} must list row numbers from 0 to {rows - 1}")
    return index.long()
