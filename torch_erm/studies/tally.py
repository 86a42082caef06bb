"""The risks of many fits on one test sample, with both sources of error in the interval."""

import math

import torch
from torch import Tensor

from torch_erm.estimates import Estimate
from torch_erm.studies.study import mean_of


class Tally:
    """Sums of a table of losses, with fits down and test rows across, that is never held whole."""

    def __init__(self, weights: Tensor | None = None) -> None:
        self.shares = None if weights is None else weights / weights.sum()
        self.by_fit: list[Tensor] = []
        self.by_row: Tensor | float = 0.0

    def mean(self, values: Tensor) -> Tensor:
        return values.mean(-1) if self.shares is None else values @ self.shares.to(values)

    def add(self, values: Tensor) -> Tensor:
        """Take in some fits' `(B, k, rows)` terms, and return their risks."""
        self.by_row = self.by_row + values.sum((0, 1))
        self.by_fit.append(self.mean(values).sum(1))
        return self.by_fit[-1]

    def estimate(self, offset: float = 0.0) -> Estimate:
        """The mean of the table, plus `offset`."""
        risks = torch.cat(self.by_fit)
        assert isinstance(self.by_row, Tensor)
        both = [mean_of(risks), mean_of(self.by_row / len(risks), weights=self.shares)]
        if len(self.by_row) == 1:
            both.pop()  # One column holds exact risks.
        below = math.hypot(*(own.value - own.low for own in both))
        above = math.hypot(*(own.high - own.value for own in both))
        value = both[0].value + offset
        return Estimate(value, value - below, value + above, "approximate")
