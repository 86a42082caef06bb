"""A text column's categories, which ignore spacing and, by default, case and a final point."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from torch_erm.cli.names import folded, tidy
from torch_erm.cli.tables import Words

MOST_CATEGORIES = 1000
ABSENT, UNKNOWN = -1, -2

_WHOLE = re.compile(r"(-?[0-9]+)\.0+")
_FINAL_POINT = re.compile(r"(?<=[^\W\d])\.$")


def _key(spelling: str, match_case: bool) -> str:
    key = tidy(spelling) if match_case else _FINAL_POINT.sub("", folded(spelling))
    return whole[1] if (whole := _WHOLE.fullmatch(key)) else key


def spellings_by_category(
    words: Words, rows: NDArray[np.intp], match_case: bool
) -> list[list[str]]:
    """The categories in these rows, sorted. Each lists its spellings, the commonest first."""
    counts = np.bincount(words.codes[rows] + 1, minlength=len(words.spellings) + 1)[1:]
    groups: dict[str, dict[str, None]] = defaultdict(dict)
    for code in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]:
        spelling = words.spellings[code]
        groups[_key(spelling, match_case)][tidy(spelling)] = None
    return [list(groups[key]) for key in sorted(groups)]


def coded(words: Words, categories: Sequence[str], match_case: bool) -> NDArray[np.intp]:
    """Each cell's index among `categories`, or `ABSENT` or `UNKNOWN`."""
    index = {_key(category, match_case): i for i, category in enumerate(categories)}
    found = [index.get(_key(spelling, match_case), UNKNOWN) for spelling in words.spellings]
    return np.array([*found, ABSENT])[words.codes]


def merged(groups: list[list[str]]) -> str:
    """A remark on spellings that count as one, if there are any."""
    group = next((group for group in groups if len(group) > 1), None)
    return "" if group is None else f"; {group[1]!r} counts as {group[0]!r} (see --match-case)"
