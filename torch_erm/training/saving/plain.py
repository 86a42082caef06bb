"""Values as they come back from JSON."""

import json
from typing import Any


def plain(value: Any) -> Any:
    """Only dicts, lists, strings, numbers, booleans and `None`. Arrays and tensors become lists."""
    return json.loads(json.dumps(value, default=_listed))


def _listed(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range | set):
        return list(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
