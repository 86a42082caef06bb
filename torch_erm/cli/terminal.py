"""Text for a terminal, and JSON for a pipe."""

import json
import math
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_OPTIONS = {
    "penalty=penalties.L2(1e-3)": "--l2 1e-3",
    "max_steps=": "--max-steps",
    "tol=": "--tol",
    "folds=": "--folds ",
    "device=": "--device ",
    "log_dir=": "--log-dir ",
}


def printable(text: str) -> str:
    """Control characters as escapes, so that a file's text cannot steer the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def in_options(message: str) -> str:
    """A message of the library, with its keywords as this program spells them."""
    for keyword, option in _OPTIONS.items():
        message = message.replace(keyword, option)
    return message


def complain(level: str, message: str) -> None:
    print(f"torch-erm: {level}: {printable(' '.join(message.splitlines()))}", file=sys.stderr)


def figure(value: float | None, digits: int = 6) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    """Indented lines whose cells form columns."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 40) for column in zip(*cells, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() + "\n" for row in cells]


def as_json(content: Any) -> list[str]:
    return [json.dumps(_finite(content), allow_nan=False) + "\n"]


def _finite(value: Any) -> Any:
    """JSON has no infinity and no NaN, so these become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
