"""Classes whose empirical risk can be minimised by looking at every behaviour."""

import math
from collections.abc import Callable

from torch import Tensor, nn

from torch_erm.losses import Loss

Values = Callable[[Tensor], Tensor]
"""Maps outputs `(hypotheses, k, n)` to one float64 number per row, `(hypotheses, n)`."""

MAX_BEHAVIOURS = 2**21
MAX_LABELS = 2**27


class TooManyBehaviours(ValueError):
    """An enumeration would pass its stated limit."""


def check_enumeration(count: int, points: int, amount: str = "up to") -> None:
    if count > min(MAX_BEHAVIOURS, MAX_LABELS // points):
        shown = f"{count:,}" if count < 10**15 else f"10^{math.log10(count):.1f}"
        raise TooManyBehaviours(
            f"these {points:,} points have {amount} {shown} behaviours; the limits are "
            f"{MAX_BEHAVIOURS:,} behaviours and {MAX_LABELS:,} labels in all. Use fewer points."
        )


def sauer_shelah(n: int, vc: int) -> int:
    """`Σ C(n, i)` over `i ≤ vc`: the most labellings of n points by a class of that VC dimension.

    >>> sauer_shelah(5, 2)
    16
    """
    if vc >= n:
        return 1 << n
    total = term = 1
    for size in range(vc):
        term = term * (n - size) // (size + 1)
        total += term
    return total


class Enumerable(nn.Module):
    """`fit` asks such a class for its minimiser, so it needs no gradients and takes `zero_one`."""

    vc_dimension: int | None = None

    def most_behaviours(self, n: int) -> int:
        """At least the number of labellings that the class gives to any n points."""
        raise NotImplementedError

    def shattering(self, n: int) -> int | None:
        """The largest number of labellings of n points, where that is known."""
        return 1 << n if n <= (self.vc_dimension or 0) else None

    def representatives(self, x: Tensor) -> dict[str, Tensor]:
        """Stacked parameters that give each behaviour on the rows `x` at least once."""
        raise NotImplementedError

    def outputs(self, params: dict[str, Tensor], x: Tensor) -> Tensor:
        """`(hypotheses, k, n)` outputs of stacked parameters."""
        raise NotImplementedError

    def maximise(
        self, x: Tensor, values: Values, coefficients: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The maximum of `values(h(x)) · c` over the class for each row c, and its maximisers."""
        raise NotImplementedError

    def minimiser(self, loss: Loss, x: Tensor, y: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """The best parameters for rows `(n, ...)`, targets `(k, n)` and weights `(n,)`."""
        if not weights.all():
            x, y, weights = x[weights > 0], y[:, weights > 0], weights[weights > 0]
        _, best = self.maximise(x, lambda u: loss.values(u.double(), y), -weights.double()[None])
        return {name: value[0] for name, value in best.items()}
