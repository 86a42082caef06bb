"""Minimising a criterion over log-strengths with few evaluations."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_FIRST_STRIDE = math.log(30)
_FARTHEST = math.log(1e16)
_SPREAD = math.log(1e6)
"""How far one strength may move from the best common one."""
_NEGLIGIBLE = 1e-9
_LEVEL = 1e-4
_CLOSE = 0.1
_MOST_STRIDES = 8
_PATIENCE = 8


def search_line(
    evaluate: Callable[[float], tuple[float, float]], budget: int, rugged: bool
) -> None:
    """Look for the least value on a line, starting at 0.

    `evaluate` gives a value, which is infinite where it failed, and a slope, which may be NaN.
    The search strides outwards until the values rise, and then follows the cubic spline through
    them. If the criterion is `rugged`, with many small dips, the rest of the budget fills gaps.
    """
    seen: dict[float, tuple[float, float]] = {}
    place: float | None = 0.0
    while place is not None and len(seen) < budget:
        seen[place] = evaluate(place)
        first = [own for own in (-_FIRST_STRIDE, _FIRST_STRIDE) if own not in seen]
        place = first[0] if first else _next_place(seen, rugged)


def _next_place(seen: dict[float, tuple[float, float]], rugged: bool) -> float | None:
    places = np.array(sorted(seen))
    values, slopes = np.array([seen[place] for place in places]).T
    good = np.isfinite(values)
    if good.sum() < 2:
        # Stronger penalties make better-posed problems.
        return float(places[-1] + 2 * _FIRST_STRIDE) if places[-1] < _FARTHEST else None
    estimates = np.gradient(values[good], places[good])
    slopes[good] = np.where(np.isnan(slopes[good]), estimates, slopes[good])
    best, widths = values.min(), np.diff(places)
    negligible = _NEGLIGIBLE * abs(best)
    level = np.ptp(values[good]) <= _LEVEL * abs(best)
    for end, outwards in ((0, -1), (-1, 1))[:: 1 if len(seen) % 2 else -1]:
        falling = -outwards * slopes[end] > negligible
        promising = values[end] + outwards * slopes[end] * _FARTHEST < best
        # Both extremes are level: a strong L1 zeros every weight, and a weak one changes nothing.
        flat = math.isclose(values[end], values[end - outwards], rel_tol=_LEVEL)
        open_end = level or (not flat and values[end] < best + _CLOSE * abs(best))
        wanted = (falling and promising) or (open_end and len(seen) < _MOST_STRIDES)
        if good[end] and wanted and abs(places[end]) < _FARTHEST:
            return float(places[end] + outwards * min(1.5 * widths[end], 2 * _FIRST_STRIDE))

    shares = np.linspace(0.04, 0.96, 231)[:, None]
    with np.errstate(invalid="ignore"):
        rise = np.diff(values)
        bend = (1 - shares) * (slopes[:-1] * widths - rise) + shares * (rise - slopes[1:] * widths)
        spline = values[:-1] + shares * rise + shares * (1 - shares) * bend
    spline = np.where(np.isfinite(spline) & (widths > 1e-3), spline, np.inf)
    share, gap = np.unravel_index(spline.argmin(), spline.shape)
    if spline[share, gap] < best - (1e3 if rugged and len(seen) < 14 else 1) * negligible:
        return float(places[gap] + shares[share, 0] * widths[gap])
    excess = np.minimum(values[:-1], values[1:]) - best
    # The spline says little about a wide gap beside the best point, and nothing beside a failure.
    open_gaps = (widths > 0.1) & (
        rugged | (excess == 0) & (widths > 1) & ~(abs(rise) <= negligible)
    )
    appeal = np.where(open_gaps, widths / (excess + 1e-3 * abs(best) + 1e-300), 0.0)
    gap = appeal.argmax()
    return float(places[gap] + widths[gap] / 2) if appeal[gap] > 0 else None


def descend(
    evaluate: Callable[[Tensor], tuple[float, Tensor | None]], start: Tensor, budget: int
) -> None:
    """Rprop: each coordinate follows its gradient's sign, with a stride that adapts.

    Gradients in log-strengths differ by orders of magnitude and vanish at both extremes, so
    their sizes say little.
    """
    point, strides, before = start, torch.full_like(start, 0.3), torch.zeros_like(start)
    best, idle = math.inf, 0
    for _ in range(budget):
        value, slope = evaluate(point)
        idle = 0 if value < best - 1e-6 * abs(value) else idle + 1
        best = min(best, value)
        if slope is None or idle == _PATIENCE:
            return
        turn = slope.sign() * before
        strides = (strides * torch.where(turn < 0, 0.5, 1 + 0.2 * turn)).clamp(max=1)
        before = slope.sign() * (turn >= 0)
        point = (point - strides * slope.sign()).clamp(start - _SPREAD, start + _SPREAD)
