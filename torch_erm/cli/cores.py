"""Working on several columns at once. Arrow and NumPy release the interpreter while they do."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_THREADS = 8


def on_all_cores(function: Callable[..., T], *arguments: Iterable[Any]) -> list[T]:
    """As `map`. Of several errors, the first in order is raised."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        return list(pool.map(function, *arguments))
