"""A number that says how it relates to the quantity that it stands for."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["exact", "unbiased", "lower", "upper", "approximate"]


@dataclass(frozen=True)
class Estimate:
    """`value`, and an interval `[low, high]` for the true quantity.

    An end is infinite where nothing is known on that side. A supremum that was found by search is
    `"lower"`, and never feeds a guarantee.

    >>> Estimate(0.25, 0.2, 0.3, "unbiased")
    0.25 (unbiased; 0.2 to 0.3)
    """

    value: float
    low: float
    high: float
    kind: Kind

    @classmethod
    def exact(cls, value: float) -> "Estimate":
        return cls(value, value, value, "exact")

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        interval = "" if self.low == self.high else f"; {self.low:.4g} to {self.high:.4g}"
        return f"{self.value:.6g} ({self.kind}{interval})"
