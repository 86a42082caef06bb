"""Reading a column's cells as numbers, dates or text."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from torch_erm.cli.names import quoted
from torch_erm.cli.tables import numbers
from torch_erm.cli.tables.arrow import matches, pa, pc
from torch_erm.cli.tables.dates import DATE, as_days, parse_dates

Kind = Literal["number", "date", "text"]

_MOST_CATEGORIES_WITH_UNITS = 12
_SAMPLE_CELLS = 5000


@dataclass(frozen=True)
class Numbers:
    cells: Any
    """Arrow's doubles, which stay where they were read until they are copied into the matrix."""
    kind: Kind = "number"
    """Dates count days since 1970."""

    def values(self) -> NDArray[np.float64]:
        """NaN where a cell is empty."""
        if self.cells.null_count or not len(self.cells):
            return self.cells.to_numpy()
        # `to_numpy` would import pandas.
        return np.asarray(np.from_dlpack(self.cells.combine_chunks()), np.float64)


@dataclass(frozen=True)
class Words:
    spellings: list[str]
    codes: NDArray[np.int32]
    """Each cell's index into `spellings`, or -1 where it is empty."""
    kind: Kind = "text"


Column = Numbers | Words


@dataclass(frozen=True)
class Interpreter:
    decimal: str | None
    date_format: str | None
    place: Callable[[int], str]
    """Names a cell of the column, given its index."""

    def read(self, cells: Any, kind: Kind | None) -> Column:
        """`kind=None` decides by what most cells hold."""
        if pa.types.is_duration(cells.type):
            cells = as_days(cells)
        dated = pa.types.is_date(cells.type) or pa.types.is_timestamp(cells.type)
        if kind != "text" and (dated or _is_numeric(cells.type)):
            column = Numbers(as_days(cells), "date") if dated else self._finite(cells)
            if kind not in (None, column.kind) and cells.null_count < len(cells):
                raise ValueError(f"{self.place(0)} has a {column.kind}, not a {kind}")
            return column
        cells = pc.utf8_trim_whitespace(cells.cast(pa.string()))
        if kind in (None, "number") and self.decimal != ",":
            with contextlib.suppress(pa.ArrowInvalid):
                cells = _without(cells, numbers.MISSING).cast(pa.float64())
            if _is_numeric(cells.type):
                return self._finite(cells)
        kind = kind or self._kind(cells)
        if kind == "text":
            return _words(_without(cells, numbers.MISSING))
        cells = _without(cells, numbers.MISSING_NUMBER)
        if kind == "date":
            return Numbers(as_days(parse_dates(cells, self.date_format, self.place)), "date")
        return self._finite(self._parse_numbers(cells))

    def _kind(self, cells: Any) -> Kind:
        present = _without(cells, numbers.MISSING_NUMBER).drop_null()
        # An even sample keeps this quick. It only picks the kind: every cell is checked later.
        stride = len(present) // _SAMPLE_CELLS + 1
        some = _ascii_digits(present.take(np.arange(0, len(present), stride)))

        def mostly(pattern: str) -> bool:
            return 2 * int(matches(some, pattern).sum()) >= len(some) > 0

        if mostly(numbers.ANY_NUMBER):
            return "number"
        if mostly(DATE):
            return "date"
        # A few values, such as "36 months" and "60 months", make good categories.
        varied = len(some.unique()) > min(_MOST_CATEGORIES_WITH_UNITS, max(len(some) // 2, 3))
        return "number" if varied and mostly(numbers.DRESSED_NUMBER) else "text"

    def _parse_numbers(self, cells: Any) -> Any:
        plain = _ascii_digits(cells)
        decimal = self.decimal or _own_decimal_mark(plain)
        valid = matches(plain, numbers.pattern(decimal)) | plain.is_null().to_numpy()
        if not valid.all():
            index = int(valid.argmin())
            raise ValueError(self._complaint(index, cells[index].as_py(), decimal))
        plain = pc.replace_substring_regex(plain, f"[{numbers.thousands_marks(decimal)}]", "")
        return pc.replace_substring(plain, ",", ".").cast(pa.float64())

    def _complaint(self, index: int, cell: str, decimal: str | None) -> str:
        found = f"{self.place(index)} has {quoted(cell)}"
        if not numbers.is_number(cell):
            return (
                f"{found}, which is not a plain number. Correct or empty the cell, or name the "
                "column in --text or --drop"
            )
        if decimal is None:
            return (
                f"{found}, and the decimal mark is unclear; pass --decimal , if the comma marks "
                "decimals, or --decimal . if it marks thousands"
            )
        return (
            f"{found}, but the decimal mark is {decimal!r}. Correct the cell, set --decimal, "
            "or name the column in --text or --drop"
        )

    def _finite(self, cells: Any) -> Numbers:
        cells = cells.cast(pa.float64(), safe=False)
        if pc.any(pc.is_inf(cells)).as_py():
            index = int(np.isinf(cells.to_numpy()).argmax())
            raise ValueError(f"{self.place(index)} is infinite. Correct or empty the cell")
        return Numbers(cells)


def _own_decimal_mark(cells: Any) -> str | None:
    """The mark that a column's commas show, where the file's first rows show none."""
    with_commas = cells.filter(matches(cells, ".*,.*"))
    mark = numbers.decimal_mark(with_commas[:_SAMPLE_CELLS].to_pylist(), None)
    # A workbook's true numbers have points, and 1.234 among them is not 1234.
    return None if mark == "," and matches(cells, r"[^,]*\.[^,]*").any() else mark


def _is_numeric(kind: Any) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind)


def _ascii_digits(cells: Any) -> Any:
    """Full-width digits and the typographic minus, as a keyboard gives them."""
    if pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        return cells
    return pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "−", "-")


def _without(cells: Any, missing: tuple[str, ...]) -> Any:
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(missing)), None, cells)


def _words(cells: Any) -> Words:
    distinct = cells.unique().drop_null()
    return Words(distinct.to_pylist(), pc.index_in(cells, distinct).fill_null(-1).to_numpy())
