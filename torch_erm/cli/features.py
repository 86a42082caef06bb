"""Whether and how to use a column. Only its role rests on all rows, and no statistic does."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_erm.cli.categories import ABSENT, MOST_CATEGORIES, merged, spellings_by_category
from torch_erm.cli.names import listed, quoted
from torch_erm.cli.recipe import Feature
from torch_erm.cli.tables import Column, Numbers, Table, Words
from torch_erm.cli.terminal import counted

_INDEX = re.compile(r"unnamed: 0(\.\d+)?|__index_level_\d+__", re.IGNORECASE)
_IDENTIFIER = re.compile(
    r"(?i:(.*[\W_])?(id|uuid)|id[\W_].*|index|idx|#|row([\W_]?(names?|number|no))?)|.*[a-z]I[dD]"
)
_MANY_CATEGORIES = 50


class Decision(NamedTuple):
    remark: str
    """How the column is used, or why it is not."""
    feature: Feature | None = None
    needs_encoding: bool = False


def decide(
    table: Table, name: str, train: NDArray[np.intp], as_text: bool, wanted: bool, match_case: bool
) -> Decision:
    """`wanted` and `as_text` override the guess that the column only names its rows."""
    guess = not (wanted or as_text)
    if guess and not table.is_flat(name):
        return Decision("its cells hold lists or bytes")
    try:
        column = table.column(name, "text" if as_text else None)
    except ValueError:
        # Identifiers may mix numbers and words, as in 536379 and C536380.
        column = table.column(name, "text")
        if not (guess and _IDENTIFIER.fullmatch(name) and _names_its_rows(table, name, column)):
            raise
    if guess and (reason := _names_its_rows(table, name, column)):
        return Decision(reason)
    if isinstance(column, Numbers):
        return _as_number(name, column, train)
    groups = spellings_by_category(column, train, match_case)
    if len(groups) > MOST_CATEGORIES:
        raise ValueError(
            f"{table.source}: column {quoted(name)} has {len(groups):,} categories; the limit is "
            f"{MOST_CATEGORIES:,}. Leave it out with --drop"
        )
    return _as_text(name, column, groups)


def _names_its_rows(table: Table, name: str, column: Column) -> str | None:
    unnamed = name == table.names[0] and not table.headings[0] and any(table.headings)
    if _INDEX.fullmatch(name) or (unnamed and _is_discrete(column)):
        return "an unnamed index"
    if isinstance(column, Words):
        distinct, present = len(column.spellings), int((column.codes != ABSENT).sum())
        many = distinct > _MANY_CATEGORIES or _IDENTIFIER.fullmatch(name)
        if distinct > max((0.5 if many else 0.9) * present, 2):
            return f"an identifier or free text: {distinct:,} values in {present:,} rows"
    elif name.lower().endswith("id") or _IDENTIFIER.fullmatch(name):
        values = np.unique(column.values())
        counts = len(values) == len(table.rows) == values[-1] - values[0] + 1
        named = _IDENTIFIER.fullmatch(name) and 2 * len(values) > len(table.rows)
        if _is_discrete(column) and (named or counts):
            return "an identifier"
    return None


def _as_number(name: str, column: Numbers, train: NDArray[np.intp]) -> Decision:
    values = column.values()
    empty, own = int(np.count_nonzero(np.isnan(values))), values.take(train)
    own = own[~np.isnan(own)] if empty else own
    if not len(own) or own.min() == own.max():
        return Decision("constant in the training rows" if len(own) else "empty")
    how = "number" if column.kind == "number" else "date, as days since 1970"
    feature = Feature(name, column.kind, [], float(own.mean()))
    return Decision(how + _imputed(empty, "the training mean"), feature, empty > 0)


def _as_text(name: str, column: Words, groups: list[list[str]]) -> Decision:
    if len(groups) < 2:
        return Decision("constant in the training rows" if groups else "empty")
    categories = [group[0] for group in groups]
    empty = _imputed(int((column.codes == ABSENT).sum()), "the training shares")
    remark = f"text, one-hot: {listed(categories, 4)}{empty}{merged(groups)}"
    return Decision(remark, Feature(name, "text", categories, 0.0), True)


def _imputed(count: int, filler: str) -> str:
    return f"; {counted(count, 'empty cell')} set to {filler}" if count else ""


def _is_discrete(column: Column) -> bool:
    return isinstance(column, Words) or not (column.values() % 1 > 0).any()
