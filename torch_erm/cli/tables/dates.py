"""Dates, as the number of days since 1970."""

import contextlib
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from torch_erm.cli.names import quoted
from torch_erm.cli.tables.arrow import pa, pc

DATE = (
    r"(?:[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}"
    r"|[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{4}|[0-9]{1,2}/[0-9]{1,2}/[0-9]{2}"
    r"|[0-9]{1,2}[- ][A-Za-z]{3,9}[- ][0-9]{4}|[A-Za-z]{3,9} [0-9]{1,2}, [0-9]{4})"
    r"(?:[T ][0-9]{1,2}:[0-9].*)?"
)

_DAYS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y"),
    *("%m-%d-%Y", "%d/%m/%y", "%m/%d/%y", "%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y"),
    "%B %d, %Y",
)
_FORMATS = [day + time for day in _DAYS for time in ("", " %H:%M", " %H:%M:%S")]


def as_days(moments: Any) -> Any:
    """Since 1970 or, for durations, in all."""
    kind = pa.duration if pa.types.is_duration(moments.type) else pa.timestamp
    ticks = moments.cast(kind("us"), safe=False).cast(pa.int64())
    return pc.divide(ticks.cast(pa.float64(), safe=False), 86_400e6)


def parse_dates(cells: Any, given: str | None, place: Callable[[int], str]) -> Any:
    """ISO dates, or those in the given format, or in the one usual format that fits them all."""
    distinct = cells.unique().drop_null()
    spellings = distinct.to_pylist()
    readings = {
        form: _parsed(spellings, form) for form in [None, *([given] if given else _FORMATS)]
    }
    complete = {form: found for form, found in readings.items() if len(found) == len(spellings)}

    def cell(index: int) -> str:
        row = pc.index(cells, spellings[index]).as_py()
        return f"{place(row)} has {quoted(spellings[index])}"

    if not complete:
        raise ValueError(
            f"{cell(max(map(len, readings.values())))}, which is not a date like the others. "
            "Correct the cell, set --date-format, or name the column in --text or --drop"
        )
    (form, moments), *others = complete.items()
    for other, found in others:
        if found != moments and not given:
            index = next(i for i, moment in enumerate(moments) if moment != found[i])
            raise ValueError(
                f"{cell(index)}, which can be read two ways; pass --date-format {form!r} or "
                f"--date-format {other!r}"
            )
    moments = complete.get(given, moments)
    return pa.array(moments, pa.timestamp("us")).take(pc.index_in(cells, distinct))


def _parsed(spellings: list[str], form: str | None) -> list[datetime]:
    """The moments in UTC, up to the first spelling that does not fit. `None` is ISO 8601."""
    moments = []
    with contextlib.suppress(ValueError, OverflowError):
        for text in spellings:
            moment = datetime.strptime(text, form) if form else datetime.fromisoformat(text)
            moments.append(moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment)
    return moments
