"""The ways in which numbers, and their absence, are written."""

import re
from collections.abc import Iterable

from torch_erm.cli.names import quoted

MISSING = ("", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null")
MISSING_NUMBER = (*MISSING, "none", "missing", "-", "–", ".")
"""In a text column, the further words may be categories."""

SPACES = " \u00a0\u202f'’"
"""Marks between thousands that are never a decimal mark."""


def plain_pattern(decimal: str) -> str:
    return rf"[-+]?(?:[0-9]+[{decimal}]?[0-9]*|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"


def thousands_marks(decimal: str | None) -> str:
    return SPACES + {".": ",", ",": ".", None: ""}[decimal]


def pattern(decimal: str | None) -> str:
    """Numbers with this decimal mark. Where that is unknown, a comma is never accepted."""
    mark = decimal or "."
    grouped = rf"[-+]?[1-9][0-9]{{0,2}}(?:[{thousands_marks(decimal)}][0-9]{{3}})+"
    return rf"(?:{plain_pattern(mark)}|{grouped}(?:[{mark}][0-9]*)?)"


ANY_NUMBER = f"(?:{pattern('.')}|{pattern(',')})"
DRESSED_NUMBER = rf"[-(]?[$€£¥₹]? ?{ANY_NUMBER} ?(?:[-)%$€£¥₹]|[°µ\pL][\pL/²³23]{{0,7}})?"
"""A number with a unit, a currency or an accountant's sign, in Arrow's syntax."""

_POINT, _COMMA, _ANY = re.compile(pattern(".")), re.compile(pattern(",")), re.compile(ANY_NUMBER)


def is_number(cell: str) -> bool:
    return _ANY.fullmatch(cell.strip().replace("−", "-")) is not None


def is_word(cell: str) -> bool:
    return not is_number(cell) and cell.strip().lower() not in MISSING_NUMBER


def decimal_mark(cells: Iterable[str], delimiter: str | None) -> str | None:
    """The mark that the cells show. `1.234` and `1,234` show nothing: they can be read two ways."""
    votes, doubtful = {".": 0, ",": 0}, None
    for cell in map(str.strip, cells):
        point, comma = bool(_POINT.fullmatch(cell)), bool(_COMMA.fullmatch(cell))
        if point != comma:
            votes["." if point else ","] += 1
        elif point and "." in cell:
            doubtful = cell
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    # Semicolons come from the countries that write a point between thousands.
    if doubtful and delimiter == ";":
        raise ValueError(
            f"the point in {quoted(doubtful)} may mark decimals or thousands; "
            "pass --decimal . or --decimal ,"
        )
    return None
