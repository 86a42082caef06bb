"""From rows of text, as a delimited file or a worksheet gives them, to a table."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from torch_erm.cli.tables.arrow import pa
from torch_erm.cli.tables.layout import Layout, Row, extent, filled, find_layout
from torch_erm.cli.tables.reading import Reading, check_size
from torch_erm.cli.tables.table import Table

HEAD_CELLS = 20_000
_FEWEST_HEAD_ROWS = 20
_BLOCK_CELLS = 500_000


def head_of(rows: Iterator[Row]) -> list[Row]:
    """Enough rows to show how the table is laid out."""
    head: list[Row] = []
    cells = 0
    for row in rows:
        head.append(row)
        cells += len(row)
        if cells > HEAD_CELLS * (1 if len(head) >= _FEWEST_HEAD_ROWS else 10):
            break
    return head


def transposed(rows: Iterable[Row], skip: int | None) -> Iterator[Row]:
    lines = [row for row in itertools.islice(rows, skip, None) if filled(row)]
    if len(lengths := {len(row) for row in lines}) > 1:
        raise ValueError(f"its rows have from {min(lengths):,} to {max(lengths):,} cells")
    return map(list, zip(*lines, strict=True))


def begin(rows: Iterator[Row], reading: Reading) -> tuple[list[Row], Layout, Iterator[Row]]:
    """The first rows of data, the layout, and all rows of data."""
    if reading.transpose:
        rows = transposed(rows, reading.skip)
        reading = Reading(header=reading.header, expected=reading.expected)
    head = [*itertools.islice(rows, reading.skip or 0), *head_of(rows)]
    layout = find_layout(head, reading)
    return head[layout.start :], layout, itertools.chain(head[layout.start :], rows)


def table_of(layout: Layout, cells: list[Any], numbers: Any) -> Table:
    table = Table(layout.names, cells, np.asarray(numbers, dtype=np.int64))
    if layout.titles:
        table.notes.append(f"skipped {layout.titles} title row{'s' * (layout.titles > 1)}")
    return table


def gather(rows: Iterator[Row], layout: Layout) -> Table:
    width = len(layout.names)
    blocks, numbers = [], list[int]()
    block: list[str] = []
    for number, row in enumerate(rows, layout.start + 1):
        if not any(map(str.strip, row)):
            continue
        if len(row) != width:
            if extent(row) > width or len(row) < width:
                model = "the header has" if layout.header else "the first row has"
                count = len(row) if len(row) < width else extent(row)
                raise ValueError(
                    f"row {number} has {count} cell{'s' * (count != 1)}, but {model} {width}. "
                    "Correct the row, or set --delimiter or --skip"
                )
            row = row[:width]
        numbers.append(number)
        block += row
        if len(block) >= _BLOCK_CELLS:
            check_size(len(numbers), width)
            blocks.append(_by_column(block, width))
            block = []
    blocks.append(_by_column(block, width))
    return table_of(layout, [*map(pa.chunked_array, zip(*blocks, strict=True))], numbers)


def _by_column(cells: list[str], width: int) -> list[Any]:
    return [pa.array(cells[index::width], pa.string()) for index in range(width)]
