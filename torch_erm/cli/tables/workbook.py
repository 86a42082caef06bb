"""Excel workbooks."""

import contextlib
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_erm.cli.names import folded, quoted, unknown
from torch_erm.cli.tables.layout import MOST_TITLE_ROWS, Row, extent
from torch_erm.cli.tables.reading import Reading, check_size
from torch_erm.cli.tables.rows import begin, gather
from torch_erm.cli.tables.table import Table
from torch_erm.extras import require

_MOST_UNPACKED_BYTES = 2**31
_MOST_CELLS = 50_000_000


def read_workbook(path: Path, reading: Reading) -> Table:
    openpyxl = require("openpyxl", "tables")
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles that it cannot keep.
        try:
            with zipfile.ZipFile(file) as archive:
                if sum(part.file_size for part in archive.infolist()) > _MOST_UNPACKED_BYTES:
                    raise ValueError("it unpacks to over 2 GiB, the limit; save it as CSV")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with contextlib.closing(book):
                return _read_sheet(book.worksheets, reading)
        except (zipfile.BadZipFile, KeyError, SyntaxError, OSError) as error:
            raise ValueError(f"it is not a readable xlsx workbook ({error})") from error


def _read_sheet(sheets: list[Any], reading: Reading) -> Table:
    titles = [sheet.title for sheet in sheets]
    if reading.sheet is not None:
        sheets = [sheet for sheet in sheets if folded(sheet.title) == folded(reading.sheet)]
        if not sheets:
            raise ValueError(unknown("sheet", reading.sheet, titles))
    for sheet in sorted(sheets, key=lambda sheet: not _has_names(sheet, reading.expected)):
        if rows := list(_rows(sheet, reading.decimal or ".")):
            break
    else:
        raise ValueError("it is empty")
    width = max(map(len, rows))
    _check_cells(len(rows), width)
    _, layout, data = begin((row + [""] * (width - len(row)) for row in rows), reading)
    table = gather(data, layout)
    table.decimal = reading.decimal
    if len(titles) > 1 and reading.sheet is None:
        table.notes.append(f"read sheet {quoted(sheet.title)}; --sheet picks another")
    return table


def _has_names(sheet: Any, names: tuple[str, ...]) -> bool:
    """Whether its first rows have all these names, unlike a cover sheet."""
    top = itertools.islice(_rows(sheet, "."), MOST_TITLE_ROWS)
    return any(set(map(folded, names)) <= set(map(folded, row)) for row in top if len(row) > 1)


def _check_cells(rows: int, columns: int) -> None:
    check_size(rows, columns)
    if rows * columns > _MOST_CELLS:
        raise ValueError(f"its sheet spans over {_MOST_CELLS:,} cells, the limit; save it as CSV")


def _rows(sheet: Any, decimal: str) -> Iterator[Row]:
    """The rows up to the last that holds anything, as text."""
    sheet.reset_dimensions()  # Some programs record a wrong size, which would hide cells.
    empty = 0
    for values in sheet.iter_rows(values_only=True):
        row = [_text(value, decimal) for value in values]
        if not (row := row[: extent(row)]):
            empty += 1
            continue
        yield from ([] for _ in range(empty))
        empty = 0
        yield row


def _text(value: Any, decimal: str) -> str:
    if value is None:
        return ""
    return str(value).replace(".", decimal) if isinstance(value, float) else str(value)
