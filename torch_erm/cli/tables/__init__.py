"""Reading tables, in the forms in which people save them."""

import contextlib
import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from torch_erm.cli.tables.arrow import pa, pc
from torch_erm.cli.tables.columns import Column, Kind, Numbers, Words
from torch_erm.cli.tables.delimited import first_lines, read_delimited
from torch_erm.cli.tables.libsvm import is_libsvm, read_libsvm
from torch_erm.cli.tables.parquet import read_parquet
from torch_erm.cli.tables.reading import Reading
from torch_erm.cli.tables.table import Table
from torch_erm.cli.tables.workbook import read_workbook

__all__ = ["Column", "Kind", "Numbers", "Reading", "Table", "Words", "read_table"]

_TOTAL = re.compile(r"\s*((grand )?totals?|sum):?\s*", re.IGNORECASE)


def read_table(path: Path, reading: Reading) -> Table:
    try:
        table = _read(path, reading)
        if not len(table.rows):
            raise ValueError("it has a header, but no rows of data")
    except UnicodeError as error:
        raise ValueError(
            f"{path}: it is binary, or text that is not {reading.encoding.removesuffix('-sig')}. "
            "For text, pass --encoding, such as cp1252 or utf-16"
        ) from error
    except (ValueError, OSError) as error:
        raise ValueError(f"{path}: {error}") from error
    table.source, table.date_format = str(path), reading.date_format
    if _ends_with_totals(table):
        table.notes.append(f"left out row {table.rows[-1]}, a row of totals")
        cells = [cells[:-1] for cells in table.cells]
        return dataclasses.replace(table, cells=cells, rows=table.rows[:-1])
    return table


def _read(path: Path, reading: Reading) -> Table:
    if not path.is_file():
        raise ValueError("it is not a file" if path.exists() else "there is no such file")
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        return read_parquet(path, reading)
    if suffix in (".xlsx", ".xlsm"):
        return read_workbook(path, reading)
    if suffix in (".xls", ".ods", ".numbers", ".zip", ".json", ".jsonl"):
        raise ValueError(f"{suffix} files are not read; save it as CSV, Parquet or xlsx")
    sample = first_lines(path, reading)
    if reading.delimiter is None and is_libsvm(sample):
        return read_libsvm(path)
    return read_delimited(path, sample, reading)


def _ends_with_totals(table: Table) -> bool:
    """A label alone may be a category, so the row must also be incomplete or hold a sum."""
    if len(table.rows) < 2 or not any(map(_labels_totals, table.cells)):
        return False
    if any(cells[-1].as_py() in (None, "") for cells in table.cells):
        return True
    for name in table.names:
        with contextlib.suppress(ValueError):
            values = table.numbers(name)
            if values[-1] and math.isclose(values[-1], np.nansum(values[:-1]), rel_tol=1e-2):
                return True
    return False


def _labels_totals(cells: Any) -> bool:
    last = cells[-1].as_py() if cells.type == pa.string() else None
    return bool(last and _TOTAL.fullmatch(last) and pc.index(cells, last).as_py() == len(cells) - 1)
