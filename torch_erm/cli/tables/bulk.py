"""Reading a long, regular delimited file on all cores, without a Python object per cell."""

import contextlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from torch_erm.cli.tables import numbers
from torch_erm.cli.tables.arrow import matches, pa, pc
from torch_erm.cli.tables.layout import Layout, Row, filled, usual_width
from torch_erm.cli.tables.reading import Reading, check_size
from torch_erm.cli.tables.rows import table_of
from torch_erm.cli.tables.table import Table
from torch_erm.extras import require

_BLOCK_BYTES = 2**20
_EMPTY = sorted({form(word) for word in numbers.MISSING_NUMBER for form in (str, str.upper)})


def read_in_bulk(
    path: Path,
    reading: Reading,
    delimiter: str,
    decimal: str | None,
    layout: Layout,
    head: list[Row],
) -> Table | None:
    """The table, or `None` if a row is irregular, so that the file must be read row by row."""
    head = [row for row in head if filled(row)]
    width, named = usual_width(head), len(layout.names)
    if width < named:
        return None
    plain = _plain_columns(head, width, layout, reading, decimal)
    while True:
        try:
            found = _parse(path, reading, delimiter, decimal, layout.start, width, plain)
            break
        except pa.ArrowInvalid as error:
            if not plain or "conversion error" not in str(error):
                return None
            plain = set()  # As text, an odd cell can be cleaned or named.
    check_size(found.num_rows, named)
    texts = [cells for cells in found.columns if cells.type == pa.string()]
    # A line break in a cell may come from a stray quote, and rows may be lost inside it.
    if any(pc.any(pc.match_substring(cells, "\n")).as_py() for cells in texts):
        return None
    if not all(_blank(cells).all() for cells in found.columns[named:]):
        return None
    found, kept = _without_empty_rows(found)
    return table_of(layout, found.columns[:named], kept + layout.start + 1)


def _parse(
    path: Path,
    reading: Reading,
    delimiter: str,
    decimal: str | None,
    start: int,
    width: int,
    plain: set[int],
) -> Any:
    csv = require("pyarrow.csv", "tables")
    types = {str(index): pa.float64() if index in plain else pa.string() for index in range(width)}
    return csv.read_csv(
        path,
        csv.ReadOptions(
            column_names=list(types),
            skip_rows_after_names=start,
            block_size=max(_BLOCK_BYTES, 2**12 * width),
            encoding=reading.encoding.removesuffix("-sig"),
        ),
        csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
        csv.ConvertOptions(column_types=types, null_values=_EMPTY, decimal_point=decimal or "."),
    )


def _plain_columns(
    head: list[Row], width: int, layout: Layout, reading: Reading, decimal: str | None
) -> set[int]:
    """The columns that begin with numbers which Arrow can convert as it reads."""
    number = re.compile(numbers.plain_pattern(decimal or "."))
    columns = zip(*(row for row in head if len(row) == width), strict=True)
    plain = set()
    for index, column in zip(range(len(layout.names)), columns, strict=False):
        present = [cell.strip() for cell in column if cell not in _EMPTY]
        if present and all(map(number.fullmatch, present)):
            plain.add(index)
    names = table_of(layout, [], [])
    for name in reading.text:
        with contextlib.suppress(ValueError):
            plain -= set(map(names.names.index, names.find_all([name])))
    return plain


def _blank(cells: Any) -> Any:
    return matches(cells, r"\s*") if cells.type == pa.string() else cells.is_null().to_numpy()


def _without_empty_rows(found: Any) -> tuple[Any, Any]:
    empty = np.ones(found.num_rows, dtype=bool)
    if all(cells.null_count or cells.type == pa.string() for cells in found.columns):
        for cells in found.columns:
            empty &= _blank(cells)
        if empty.any():
            return found.filter(~empty), np.flatnonzero(~empty)
    return found, np.arange(found.num_rows)
