"""Which rows `fit` trains on, and which it holds out."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_erm.cli.categories import coded
from torch_erm.cli.names import quoted
from torch_erm.cli.tables import Table, Words

Rows = NDArray[np.intp]

_TRAIN = ("train", "training", "1", "true", "t", "yes")
_TEST = ("test", "testing", "0", "false", "f", "no")


def random_split(
    rows: Rows, classes: NDArray[Any] | None, share: float, seed: int
) -> tuple[Rows, Rows]:
    """Stratified by `classes`, each of which keeps at least one training row."""
    from torch_erm.studies.splits import Kinds, count_of, shuffled  # This imports torch.

    strata = None if classes is None else Kinds.read("classes", classes, len(rows))
    spare = len(rows) - (2 if strata is None else len(strata.names))
    if spare < 1:
        raise ValueError(f"{len(rows)} rows are too few to hold some out; pass --test-size 0")
    count = min(count_of("--test-size", share, len(rows)), spare)
    held = np.zeros(len(rows), dtype=bool)
    held[shuffled(len(rows), strata, seed)[-count:].numpy()] = True
    return rows[~held], rows[held]


def marked_split(table: Table, name: str, rows: Rows) -> tuple[Rows, Rows]:
    column = table.column(name, "text")
    assert isinstance(column, Words)
    marks = coded(column, _TRAIN + _TEST, match_case=False)[rows]
    if (marks < 0).any():
        raise ValueError(
            f"{table.place(name, rows[(marks < 0).argmax()])} must be train or test, 1 or 0, or "
            "true or false"
        )
    training = marks < len(_TRAIN)
    if not training.any():
        raise ValueError(f"{table.source}: column {quoted(name)} marks no row for training")
    return rows[training], rows[~training]
