"""Values as they come back from JSON."""

import json
from typing import Any


def plain(value: Any, name: str = "a value") -> Any:
    """Only dicts, lists, strings, numbers, booleans and `None`. Arrays and tensors become lists."""
    try:
        return json.loads(json.dumps(value, default=_listed))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be JSON to be saved: {error}") from error


def _listed(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range | set):
        return list(value)
    raise TypeError(f"it holds an object of type {type(value).__name__}")
