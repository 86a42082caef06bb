"""Finding the header, and the first row of data, among a table's first rows."""

from collections import Counter
from dataclasses import dataclass
from itertools import takewhile

from torch_erm.cli.names import folded, position, tidy
from torch_erm.cli.tables.numbers import is_number, is_word
from torch_erm.cli.tables.reading import Reading, check_size

Row = list[str]

MOST_TITLE_ROWS = 100


@dataclass(frozen=True)
class Layout:
    names: list[str]
    """Empty for a column that has none."""
    start: int
    """How many rows come before the data."""
    titles: int
    """How many of these are neither empty nor the header."""
    header: bool


def filled(row: Row) -> int:
    return sum(map(bool, map(str.strip, row)))


def extent(row: Row) -> int:
    """The length without the empty cells at the end."""
    return next((i for i in range(len(row), 0, -1) if row[i - 1].strip()), 0)


def usual_width(rows: list[Row]) -> int:
    """The commonest length; of equally common ones the greatest, since titles are short."""
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width))


def find_layout(head: list[Row], reading: Reading) -> Layout:
    numbered = [(i, row) for i, row in enumerate(head) if i >= (reading.skip or 0) and filled(row)]
    if not numbered:
        raise ValueError("it is empty" if not reading.skip else "--skip leaves no rows")
    rows = [row for _, row in numbered]
    width = usual_width(rows)
    body = [row for row in rows if len(row) == width]
    check_size(0, max(map(extent, body)))
    candidates = rows[: 1 if reading.skip is not None else MOST_TITLE_ROWS]
    named = None if reading.header is False else _naming_row(candidates, body, reading.expected)
    first = _first_full_row(candidates, body) if named is None else named
    below = [row for row in rows[first + 1 :] if len(row) == width]
    header = reading.header
    if header is None:
        header = named is not None or _looks_like_names(rows[first], below)
    names = _aligned(rows[first], below) if header else [""] * len(rows[first])
    # Columns at the end that hold nothing come from a separator after the last cell.
    names = names[: max(map(extent, [names, *below, *([] if header else [rows[first]])]))]
    check_size(0, len(names))
    return Layout(names, numbered[first][0] + header, first, header)


def _is_full(row: Row, body: list[Row]) -> bool:
    return 2 * filled(row) > filled(body[len(body) // 2]) or (
        not row[0].strip() and filled(row) == len(body[0]) - 1
    )


def _naming_row(rows: list[Row], body: list[Row], expected: tuple[str, ...]) -> int | None:
    """The fullest row that has one of the expected names, unless it is a row of data."""
    wanted = {folded(name) for name in expected if position(name, len(body[0])) is None}
    found = [i for i, row in enumerate(rows) if wanted.intersection(map(folded, row))]
    if not found:
        return None
    full = [i for i in found if _is_full(rows[i], body)] or found
    # A name that is also a value, such as a year, must not turn the data above it into titles.
    return full[0] if not any(_is_data(row, body) for row in rows[: full[0]]) else None


def _is_data(row: Row, body: list[Row]) -> bool:
    if len(row) != len(body[0]) or not any(map(is_number, row)):
        return False
    typical = body[len(body) // 2]
    alike = all(is_word(a) == is_word(b) for a, b in zip(row, typical, strict=True) if a.strip())
    return alike and (_is_full(row, body) or not any(map(is_word, row)))


def _first_full_row(rows: list[Row], body: list[Row]) -> int:
    if any(map(is_number, body[len(body) // 2])):
        # Above numbers, a row of words of just their width beats a title that is nearly as wide.
        for index, row in enumerate(takewhile(lambda row: not any(map(is_number, row)), rows)):
            if len(row) == len(body[0]) and all(map(is_word, row)):
                return index
    for index, row in enumerate(rows):
        fits = abs(len(row) - len(body[0])) <= 1 or extent(row) == extent(body[0])
        if (fits and _is_full(row, body)) or _is_data(row, body):
            return index
    return 0


def _looks_like_names(row: Row, below: list[Row]) -> bool:
    if not below or len(row) != len(below[0]):
        return any(map(is_word, row))
    cells = [cell.strip() for cell in row]
    counting = [str(number) for number in range(len(cells))]
    if len(cells) > 2 and cells in (counting, ["", *counting[:-1]]):
        return True  # The names that pandas gives by default.
    columns = list(zip(*below[:50], strict=True))
    numeric = [sum(map(is_number, column)) > sum(map(is_word, column)) for column in columns]
    if any(numeric):
        return any(is_word(cell) for cell, number in zip(cells, numeric, strict=True) if number)
    return not any(cell in column for cell, column in zip(row, columns, strict=True))


def _aligned(row: Row, below: list[Row]) -> Row:
    """The header's cells, each above its column."""
    names = [tidy(cell) for cell in row]
    width = len(below[0]) if below else len(names)
    if names[0] == "#" and len(names) == width + 1:
        return names[1:]  # NumPy writes the header as a comment.
    names[0] = names[0].removeprefix("# ")
    if len(names) == width - 1 and any(cells[-1].strip() for cells in below):
        labels = [cells[0].strip() for cells in below]
        counted = labels[0] in ("0", "1") and all(map(str.isdigit, labels))
        if len(set(labels)) == len(labels) > 1 and (counted or all(map(is_word, labels))):
            return ["", *names]  # R and pandas write no name above their row names.
    return names
