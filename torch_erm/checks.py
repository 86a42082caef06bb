"""Checks of scalar arguments and sizes, shared by every layer."""

import math
import operator
from typing import Any

MAX_ENTRIES = 2**31


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int of at least `minimum`, or raise."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    if value >= 2**63:
        raise ValueError(f"{name} must be below 2**63, not {value}")
    return operator.index(value)


def real_number(name: str, value: Any, *, positive: bool = False) -> float:
    """Return `value` as a finite float that is not negative, or raise."""
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, not {number}")
    if number < 0 or (positive and number == 0):
        rule = "be positive" if positive else "not be negative"
        raise ValueError(f"{name} must {rule}; got {number:g}")
    return number


def fits_in_memory(what: str, rows: int, columns: int) -> None:
    """Refuse a dense matrix past `MAX_ENTRIES` before anything is allocated."""
    if rows * columns > MAX_ENTRIES:
        raise ValueError(
            f"{what} would need {rows:,} × {columns:,} = {rows * columns:,} numbers in memory; "
            f"the limit is {MAX_ENTRIES:,}"
        )
