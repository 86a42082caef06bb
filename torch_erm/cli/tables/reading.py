"""What the user said about a file, and the limits on what is read."""

from dataclasses import dataclass

MOST_COLUMNS = 10_000
MOST_CELLS = 2**30


@dataclass(frozen=True)
class Reading:
    """Whatever is `None` is worked out from the file."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    skip: int | None = None
    header: bool | None = None
    sheet: str | None = None
    date_format: str | None = None
    transpose: bool = False
    expected: tuple[str, ...] = ()
    """Columns that will be asked for. They tell the header from the rows above it."""
    text: tuple[str, ...] = ()
    """Columns whose cells must keep their spelling, even if they look like numbers."""


def check_size(rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise ValueError(f"it has {columns:,} columns; the limit is {MOST_COLUMNS:,}")
    if rows * columns > MOST_CELLS:
        raise ValueError(
            f"it has {rows:,} rows of {columns:,} columns; the limit is {MOST_CELLS:,} cells"
        )
