"""Rows that are made of several arrays: a tuple of them, or a dict."""

from collections.abc import Callable, Mapping
from typing import Any

Keys = tuple[str, ...] | int
"""A dict's keys, or the length of a tuple."""


def keys_of(values: Any) -> Keys | None:
    """`None` for a single array, which a tuple of numbers or of lists also is."""
    if isinstance(values, Mapping):
        return tuple(values)
    if isinstance(values, tuple) and values and all(getattr(v, "ndim", 0) for v in values):
        return len(values)
    return None


def parts_of(name: str, values: Any, keys: Keys) -> dict[str, Any]:
    """The arrays in the order of `keys`, under the names that messages use."""
    found = keys_of(values)
    if isinstance(keys, int):
        if found != keys:
            raise ValueError(f"{name} must be a tuple of {keys} arrays, as in training")
        return {f"{name}[{index}]": part for index, part in enumerate(values)}
    if not isinstance(found, tuple) or not set(keys) <= set(found):
        raise ValueError(f"{name} must be a dict with the training keys {list(keys)}")
    return {f"{name}[{key!r}]": values[key] for key in keys}


def assembled(parts: list[Any], keys: Keys) -> Any:
    return tuple(parts) if isinstance(keys, int) else dict(zip(keys, parts, strict=True))


def across(function: Callable[..., Any], *values: Any) -> Any:
    """`function` of the matching arrays of `values`, in the first one's tuple or dict."""
    if (keys := keys_of(values[0])) is None:
        return function(*values)
    columns = zip(*(parts_of("each batch", own, keys).values() for own in values), strict=True)
    return assembled([function(*column) for column in columns], keys)


def arrays_of(values: Any) -> list[Any]:
    keys = keys_of(values)
    return [values] if keys is None else list(parts_of("", values, keys).values())
