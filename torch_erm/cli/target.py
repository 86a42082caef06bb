"""The column to predict, and the loss that suits it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_erm.cli.categories import (
    ABSENT,
    MOST_CATEGORIES,
    UNKNOWN,
    coded,
    merged,
    spellings_by_category,
)
from torch_erm.cli.names import listed, quoted
from torch_erm.cli.specs import BINARY_LOSSES, LossSpec
from torch_erm.cli.tables import Column, Kind, Numbers, Table, Words

_MOST_NUMBERED_CLASSES = 30
_FEWEST_ROWS_PER_CLASS = 5


@dataclass(frozen=True)
class Target:
    name: str
    kind: Kind
    loss: str
    labels: list[Any] | None
    """The classes, as text or as numbers; `None` for a quantity."""
    match_case: bool

    @property
    def outputs(self) -> int:
        return len(self.labels or ()) if self.loss == "cross_entropy" else 1

    def read(self, table: Table) -> tuple[NDArray[Any], NDArray[np.intp]]:
        """Every row's value or class index, and the rows that have one."""
        column = table.column(self.name, self.kind)
        if isinstance(column, Words):
            y = coded(column, self.labels or (), self.match_case)
        else:
            values = column.values()
            if self.labels is None:
                if self.loss == "poisson" and (values < 0).any():
                    where = table.place(self.name, int((values < 0).argmax()))
                    raise ValueError(f"{where} is negative, but the poisson loss needs counts")
                return values, np.flatnonzero(~np.isnan(values))
            y = np.searchsorted(self.labels, values).clip(max=len(self.labels) - 1)
            y = np.where(np.array(self.labels)[y] == values, y, UNKNOWN)
            y[np.isnan(values)] = ABSENT
        if (y == UNKNOWN).any():
            where = table.place(self.name, int((y == UNKNOWN).argmax()))
            raise ValueError(f"{where} has a class other than {self.listed_labels()}")
        return y, np.flatnonzero(y != ABSENT)

    def listed_labels(self) -> str:
        return listed([str(label) for label in self.labels or ()], 6)


def choose_target(
    table: Table, name: str, loss: LossSpec | None, as_text: bool, match_case: bool
) -> tuple[Target, str]:
    """The target, and a remark on how it is read."""
    quantity = loss is not None and not loss.classifies
    column = table.column(name, "text" if as_text and not quantity else None)
    if quantity and isinstance(column, Words):
        column = table.column(name, "number")
    labels, remark = _values(column, len(table.rows), match_case)
    where = f"{table.source}: the target {quoted(name)}"
    if len(labels) < 2:
        raise ValueError(f"{where} {'has only one value' if len(labels) else 'is empty'}")
    if loss is None and isinstance(column, Numbers):
        quantity = len(labels) > 2 and not _are_class_numbers(labels, len(table.rows))
        if not quantity and len(labels) > 2:
            remark = "; for a quantity, pass --loss squared"
        elif quantity and len(labels) <= _MOST_NUMBERED_CLASSES and not (labels % 1).any():
            remark = f" with {len(labels)} values; for classes, pass --loss cross_entropy"
    if quantity:
        target = Target(name, column.kind, loss.text if loss else "squared", None, match_case)
        return target, f"a {column.kind}{remark}"
    if len(labels) > MOST_CATEGORIES:
        raise ValueError(f"{where} has {len(labels):,} classes; the limit is {MOST_CATEGORIES:,}")
    if len(labels) > max(0.9 * len(table.rows), 2):
        raise ValueError(f"{where} has another value in almost every row, so it has no classes")
    if loss is not None and loss.name in BINARY_LOSSES and len(labels) > 2:
        raise ValueError(
            f"{where} has {len(labels)} classes, but the {loss.name} loss separates two; "
            "pass --loss cross_entropy"
        )
    chosen = loss.text if loss else "logistic" if len(labels) == 2 else "cross_entropy"
    if isinstance(column, Numbers):
        labels = [int(label) if label.is_integer() else label for label in labels.tolist()]
    target = Target(name, column.kind, chosen, labels, match_case)
    return target, f"{len(labels)} classes: {target.listed_labels()}{remark}"


def _values(column: Column, rows: int, match_case: bool) -> tuple[Any, str]:
    """The distinct values, sorted."""
    if isinstance(column, Words):
        groups = spellings_by_category(column, np.arange(rows), match_case)
        return [group[0] for group in groups], merged(groups)
    values = np.unique(column.values())
    return values[~np.isnan(values)], ""


def _are_class_numbers(values: NDArray[np.float64], rows: int) -> bool:
    """Classes are numbered 0 to k - 1 or 1 to k, and each has several rows."""
    few = len(values) <= min(_MOST_NUMBERED_CLASSES, rows / _FEWEST_ROWS_PER_CLASS)
    return few and values[0] in (0, 1) and bool((np.diff(values) == 1).all())
