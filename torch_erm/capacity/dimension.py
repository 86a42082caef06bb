"""Shattering coefficients and the VC dimension."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from torch_erm.capacity.growth import Growth
from torch_erm.capacity.labellings import Behaviours
from torch_erm.checks import whole_number
from torch_erm.estimates import Estimate
from torch_erm.hypotheses.enumerable import sauer_shelah
from torch_erm.reporting.plots import axes, frame
from torch_erm.training.environment import Device

MAX_SHATTERED = 20
_DEFAULT_SHATTERED = 12
_SIZES_DRAWN = 12


@dataclass(frozen=True, repr=False)
class Count(Estimate):
    """A shattering coefficient or a VC dimension. `value` is a whole number of any length."""

    witness: Behaviours | None = field(compare=False)
    """If a search gave the value: its points, and parameters for each of their labellings."""
    _growth: Growth = field(compare=False)
    _points: int = field(compare=False)

    def __int__(self) -> int:
        return int(self.value)

    def __repr__(self) -> str:
        def shown(count: float) -> str:
            return f"{count:,}" if count < 10**18 else f"10^{math.log10(count):.2f}"

        ceiling = f"; at most {shown(self.high)}" if self.value < self.high < math.inf else ""
        return f"{shown(self.value)} ({self.kind}{ceiling})"

    def to_frame(self) -> Any:
        """The shattering coefficient at several sizes, beside the Sauer-Shelah bound."""
        return frame(self._curve()[0])

    def _curve(self) -> tuple[dict[str, list[Any]], Estimate]:
        growth, last = self._growth, self._points
        sizes = sorted({1 + (last - 1) * step // _SIZES_DRAWN for step in range(_SIZES_DRAWN + 1)})
        counts = [_shattering(growth, n) for n in sizes]
        low, high = growth.vc_bounds
        low = max(low, growth.shattered)
        vc = Estimate(low, low, high, "exact" if low == high else "lower")
        columns: dict[str, list[Any]] = {
            "n": sizes,
            "behaviours": [count.value for count in counts],
            "kind": [count.kind for count in counts],
            "sauer_shelah": [sauer_shelah(n, low) for n in sizes],
        }
        return columns, vc

    def plot(self, ax: Any = None) -> Any:
        """Behaviours against the number of points, beside 2ⁿ and the Sauer-Shelah curve."""
        columns, vc = self._curve()
        ax, sizes = axes(ax, xlabel="points", ylabel="log₂ behaviours"), columns["n"]
        ceiling, found = ([*map(math.log2, columns[c])] for c in ("sauer_shelah", "behaviours"))
        source = "VC dimension" if vc.kind == "exact" else "the largest shattered set found,"
        ax.plot(sizes, sizes, ":", color="grey", label="all labellings")
        ax.plot(sizes, ceiling, label=f"Sauer-Shelah for {source} {vc.value}")
        exact = set(columns["kind"]) == {"exact"}
        ax.plot(sizes, found, "o", label="exact" if exact else "found by search")
        ax.set_ylim(0, 1.3 * max(*ceiling, *found, 1))
        ax.locator_params(axis="x", integer=True)
        ax.legend(loc="lower right")
        return ax


def shattering(
    model: nn.Module,
    n: int,
    *,
    in_features: int | None = None,
    points: Any = None,
    tries: int = 4,
    fits: int = 5000,
    seed: int = 0,
    device: Device = None,
) -> Count:
    """The most labellings that the class gives to any n points. The module is only read.

    Where no formula is known, the result is `"lower"`: the best of `tries` sets of points, each
    searched as by `behaviours`. They are random vectors of `in_features` numbers, or rows chosen
    from `points`.

    >>> import torch_erm as erm
    >>> shattering(erm.Polynomial(1, degree=3), 6)
    52 (exact)
    """
    n = whole_number("n", n)
    return _shattering(_binary(Growth(model, in_features, points, tries, fits, seed, device)), n)


def _binary(growth: Growth) -> Growth:
    if growth.anatomy.outputs != 1:
        raise ValueError(f"model must have one output, not {growth.anatomy.outputs}")
    return growth


def _shattering(growth: Growth, n: int) -> Count:
    if (known := growth.known(n)) is not None:
        return Count(known, known, known, "exact", None, growth, n)
    witness = growth.search(n)
    return _bracketed(len(witness), growth.most(n), witness, growth, n)


def _bracketed(low: int, high: float, witness: Behaviours | None, growth: Growth, n: int) -> Count:
    return Count(low, low, high, "exact" if low == high else "lower", witness, growth, n)


def vc_dimension(
    model: nn.Module,
    *,
    in_features: int | None = None,
    points: Any = None,
    most: int = _DEFAULT_SHATTERED,
    tries: int = 8,
    fits: int = 5000,
    seed: int = 0,
    device: Device = None,
) -> Count:
    """The most points that the class labels in every way. The module is only read.

    Where it is not known, the result is `"lower"`, and `.witness` holds the largest shattered set
    found, of up to `most` points. The other arguments are those of `shattering`.

    >>> import torch_erm as erm
    >>> vc_dimension(erm.Affine(2))
    3 (exact)
    """
    if (most := whole_number("most", most)) > MAX_SHATTERED:
        raise ValueError(
            f"{most} points have 2^{most} labellings to find; most must be at most {MAX_SHATTERED}"
        )
    growth = _binary(Growth(model, in_features, points, tries, fits, seed, device))
    (low, high), witness = growth.vc_bounds, None
    largest = int(min(most, high, math.inf if growth.pool is None else len(growth.pool)))
    for n in range(max(low, 1), largest + 1) if low < high else ():
        found = growth.search(n, None if witness is None else witness.x)
        if not found.shattered:
            break
        low, witness = n, found
    drawn = 2 * low + 4 if growth.known(low + 1) else low + 3
    drawn = drawn if growth.pool is None else min(drawn, len(growth.pool))
    return _bracketed(low, high, witness, growth, drawn)
