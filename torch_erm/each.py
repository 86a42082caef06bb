"""Marking what differs between the fits of one `fit_many` call."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


class Each:
    """One value per fit, along the first axis of `values`.

    >>> len(Each(range(256)))
    256
    """

    values: Any

    def __init__(self, values: Any) -> None:
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise TypeError(f"Each needs a sequence with one value per fit, not {values!r}")
        is_array = hasattr(values, "ndim") and not hasattr(values, "iloc")
        self.values = values if is_array else list(getattr(values, "values", values))
        if getattr(self.values, "ndim", 1) == 0 or len(self) == 0:
            raise ValueError("Each needs at least one value, along a first axis")

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"Each({len(self)} values)"


def read_each(name: str, value: Any, read: Callable[[str, Any], T]) -> list[T]:
    """`read` applied to each fit's value, or to the one that all fits share."""
    if isinstance(value, Each):
        return [read(f"{name} of fit {fit}", own) for fit, own in enumerate(value.values)]
    return [read(name, value)]


def count_fits(arguments: Mapping[str, Any]) -> int | None:
    """The common length of the `Each` arguments, or `None` if there are none."""
    lengths = {name: len(value) for name, value in arguments.items() if isinstance(value, Each)}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise ValueError(f"every Each needs one value per fit, but {listed}")
    return next(iter(lengths.values()), None)
