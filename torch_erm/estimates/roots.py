"""The zero of an increasing function of one variable."""

import math
from collections.abc import Callable


def increasing_root(function: Callable[[float], float], low: float, high: float) -> float:
    """Where `function` crosses zero, or the end of `[low, high]` that is nearest to doing so.

    This is false position with the Illinois rule, which bisects while a value is infinite.
    """
    below, above, moved = function(low), function(high), 0
    if below >= 0 or above <= 0:
        return low if below >= 0 else high
    while True:
        point = (low * above - high * below) / (above - below)
        if not (math.isfinite(above - below) and low < point < high):
            point = (low + high) / 2
        if not low < point < high or abs(value := function(point)) < 1e-12:
            return point
        if value < 0:
            low, below, above, moved = point, value, above / 2 if moved < 0 else above, -1
        else:
            high, above, below, moved = point, value, below / 2 if moved > 0 else below, 1
