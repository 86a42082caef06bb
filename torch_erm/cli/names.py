"""Matching names and labels as a person would."""

import difflib
import re
import unicodedata
from collections.abc import Sequence


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def folded(text: str) -> str:
    return tidy(unicodedata.normalize("NFKC", text)).casefold()


def quoted(text: str) -> str:
    """A user's text, short and on one line, for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(names: Sequence[str], most: int = 8) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(quoted, names[:most])) + rest


def position(name: str, count: int) -> int | None:
    """The index that a column's number stands for: 1 is the first, and -1 or `last` the last."""
    name = "-1" if name == "last" else name
    if not re.fullmatch(r"-?[1-9][0-9]{0,8}", name) or abs(int(name)) > count:
        return None
    return int(name) - 1 if int(name) > 0 else count + int(name)


def unknown(what: str, name: str, names: Sequence[str]) -> str:
    spellings = {folded(known): known for known in names}
    nearest = difflib.get_close_matches(folded(name), spellings, 1)
    hint = f"did you mean {quoted(spellings[nearest[0]])}?" if nearest else None
    return f"no {what} {quoted(name)}; {hint or f'there are {listed(names)}'}"
