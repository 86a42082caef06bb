"""CSV, TSV and whitespace-separated text."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from torch_erm.cli.tables.arrow import pa
from torch_erm.cli.tables.bulk import read_in_bulk
from torch_erm.cli.tables.layout import Row, filled, usual_width
from torch_erm.cli.tables.numbers import decimal_mark, is_number
from torch_erm.cli.tables.reading import Reading
from torch_erm.cli.tables.rows import HEAD_CELLS, begin, gather
from torch_erm.cli.tables.table import Table

_DELIMITERS = "\t;|, "
"""In order of precedence, since the later ones also occur inside cells."""
_LONGEST_LINE = 2**24
_SAMPLE_CHARACTERS = 100_000
_END = "\0"


def open_text(path: Path, encoding: str) -> TextIO:
    """The text of a file, which may be compressed."""
    return io.TextIOWrapper(io.BufferedReader(pa.input_stream(path)), encoding)


def lines_of(file: TextIO) -> Iterator[str]:
    for number in itertools.count(1):
        if not (line := file.readline(_LONGEST_LINE)):
            return
        if "\0" in line:
            raise ValueError(
                f"it is binary, not a table: line {number} has a NUL character. For UTF-16 text, "
                "pass --encoding utf-16"
            )
        if len(line) == _LONGEST_LINE:
            raise ValueError(f"line {number} is past the limit of {_LONGEST_LINE:,} characters")
        yield line


def first_lines(path: Path, reading: Reading) -> list[str]:
    sample: list[str] = []
    size = 0
    with open_text(path, reading.encoding) as file:
        for line in itertools.islice(lines_of(file), reading.skip, None):
            sample.append(line)
            if (size := size + len(line)) > _SAMPLE_CHARACTERS and len(sample) >= 3:
                break
    return sample


def read_delimited(path: Path, sample: list[str], reading: Reading) -> Table:
    delimiter = reading.delimiter or _find_delimiter(sample)
    with open_text(path, reading.encoding) as file:
        head, layout, rows = begin(_rows(lines_of(file), delimiter), reading)
        decimal = reading.decimal or decimal_mark(itertools.chain(*head), delimiter)
        table = None
        # Arrow reads a quote after a space as part of the cell.
        padded = delimiter == " " or any(f'{delimiter} "' in line for line in sample)
        if sum(map(len, head)) > HEAD_CELLS // 2 and not padded and not reading.transpose:
            table = read_in_bulk(path, reading, delimiter, decimal, layout, head)
        table = table or gather(rows, layout)
    table.decimal = decimal
    return table


def _split(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    if delimiter == " ":
        lines = (" ".join(line.split()) + "\n" for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _rows(lines: Iterator[str], delimiter: str) -> Iterator[Row]:
    # An open quote takes in the rest of the file, and with it this last line.
    number = 1
    try:
        for row in _split(itertools.chain(lines, [_END]), delimiter):
            if row == [_END]:
                return
            if row and _END in row[-1]:
                break
            yield row
            number += 1
    except csv.Error:
        pass
    raise ValueError(
        f"row {number} has a quote that is never closed, or a cell past the limit of "
        f"{csv.field_size_limit():,} characters"
    )


def _find_delimiter(sample: list[str]) -> str:
    if sample and (declared := re.fullmatch(r'"?sep=(.)"?\n', sample[0])):
        return declared[1]
    lines = [line for line in sample[:300] if line.strip()]
    if len(lines) > 1 and "," not in lines[0] and all(map(is_number, lines[1:])):
        return ";"  # One column, perhaps with decimal commas.
    found = {}
    for delimiter in _DELIMITERS:
        with contextlib.suppress(csv.Error):
            rows = [row for row in _split(lines, delimiter) if filled(row)]
            wide = [row for row in rows if len(row) > 1]
            if wide and 2 * len(wide) >= min(len(rows), 8):
                width = usual_width(wide)
                regular = [row for row in rows if len(row) == width]
                numbers = sum(is_number(cell) for row in regular for cell in row[:200])
                if delimiter != " " or numbers or len(regular) == len(rows):
                    found[delimiter] = numbers, len(regular)
    most = max((regular for _, regular in found.values()), default=0)
    likely = [delimiter for delimiter, (_, regular) in found.items() if regular >= 0.6 * most]
    # A wrong delimiter cuts numbers apart, or leaves them joined.
    return max(likely, key=found.__getitem__, default=",")
