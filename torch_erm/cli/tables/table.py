"""A file's columns, by name. Their cells are interpreted only when they are asked for."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_erm.cli.names import folded, position, quoted, tidy, unknown
from torch_erm.cli.tables.arrow import pa
from torch_erm.cli.tables.columns import Column, Interpreter, Kind, Numbers


def default_name(index: int) -> str:
    return f"column{index + 1}"


@dataclass
class Table:
    headings: list[str]
    """As in the file: empty for a column that has none."""
    cells: list[Any]
    """One Arrow array per column."""
    rows: NDArray[np.int64]
    """Each row's number, as a spreadsheet would show it."""
    decimal: str | None = None
    date_format: str | None = None
    sparse: bool = False
    """Whether the first column is the target, and columns that are all zero may be absent."""
    source: str = ""
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.names = [name or default_name(index) for index, name in enumerate(self.headings)]
        self._index = {name: index for index, name in enumerate(self.names)}
        if len(self._index) < len(self.names):
            name, count = Counter(self.names).most_common(1)[0]
            raise ValueError(
                f"{count} columns are named {quoted(name)}. Rename them or, if that row is not "
                "the header, pass --skip or --no-header"
            )
        self._read: dict[str, Column] = {}
        self._alike = defaultdict(list)
        for name in self.names:
            self._alike[folded(name)].append(name)

    def lookup(self, name: str) -> str | None:
        """The column with this name or, failing that, the only one in another letter case."""
        if tidy(name) in self._index:
            return tidy(name)
        alike = self._alike.get(folded(name), [])
        return alike[0] if len(alike) == 1 else None

    def find(self, name: str) -> str:
        """The column that a user means by a name or a number."""
        if (found := self.lookup(name)) is not None:
            return found
        if (index := position(name, len(self.names))) is not None:
            return self.names[index]
        raise self.lacks(name)

    def lacks(self, name: str) -> ValueError:
        if any(self.headings):
            return ValueError(f"{self.source}: {unknown('column', name, self.names)}")
        return ValueError(
            f"{self.source}: no column {quoted(name)}. No header was found, so the columns are "
            f"numbered 1 to {len(self.names)}; if there is one, pass --header, with --skip for "
            "rows above it"
        )

    def find_all(self, names: Iterable[str]) -> list[str]:
        """As `find`, where an entry that is no column's name may list several with commas."""
        parts = ([name] if self.lookup(name) else name.split(",") for name in names)
        return list(dict.fromkeys(self.find(name) for part in parts for name in part))

    def is_flat(self, name: str) -> bool:
        """Whether each cell holds one value, unlike a list or a picture."""
        kind = self.cells[self._index[name]].type
        return not (pa.types.is_nested(kind) or "binary" in str(kind))

    def place(self, name: str, index: int) -> str:
        return f"{self.source}: row {self.rows[index]}, column {quoted(name)}"

    def column(self, name: str, kind: Kind | None = None) -> Column:
        """`kind=None` is the kind as which it was last read, or else that of most cells."""
        found = self.lookup(name)
        if found is None:
            if self.sparse and name.startswith("feature"):
                return Numbers(pa.chunked_array([np.zeros(len(self.rows))]))
            raise self.lacks(name)
        if not self.is_flat(found):
            raise ValueError(f"{self.place(found, 0)} holds more than one value")
        if found not in self._read or kind not in (None, self._read[found].kind):
            reader = Interpreter(self.decimal, self.date_format, lambda i: self.place(found, i))
            self._read[found] = reader.read(self.cells[self._index[found]], kind)
        return self._read[found]

    def numbers(self, name: str) -> NDArray[np.float64]:
        column = self.column(name, "number")
        assert isinstance(column, Numbers)
        return column.values()

    def spelled(self, name: str) -> list[str | None]:
        """The cells as they were written."""
        if not self.is_flat(name):
            raise ValueError(f"{self.place(name, 0)} holds more than one value")
        return self.cells[self._index[name]].cast(pa.string()).to_pylist()
