"""Rademacher bounds for a norm, and a margin, that are read from the fitted model.

The classes are fixed beforehand: a ladder of norms, times a ladder of sizes of the last bias. Each
has its own share of δ, and the shares sum to at most 1, so all of their bounds hold together.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor

from torch_erm.capacity.bounds import rademacher_gap
from torch_erm.capacity.norms import NormBound

_RUNGS_PER_DOUBLING = 4
_LEAST_OFFSET = 0.25
_DOUBLINGS_TRIED = 12


def _height(rung: int) -> float:
    return 2 ** (rung / _RUNGS_PER_DOUBLING)


def _rung_above(value: float) -> int:
    return math.ceil(_RUNGS_PER_DOUBLING * math.log2(value))


def _share(rung: int) -> float:
    """These sum to 1 over the rungs from 0 up."""
    return 1 / ((abs(rung) + 1) * (abs(rung) + 2))


@dataclass(frozen=True)
class Rung:
    """One class of the ladder that holds the predictor, once that is divided by `margin`."""

    norm: str
    margin: float
    empirical: float
    complexity: float
    share: float
    rows: int

    def risk(self, delta: float) -> float:
        return self.empirical + rademacher_gap(self.complexity, self.rows, delta * self.share)


@dataclass(frozen=True)
class Ladder:
    norms: list[NormBound]
    offset: float | None
    """The size of the last bias, if there is one."""
    rows: int

    def _rung(self, bound: NormBound, rung: int, margin: float, risk: float, slope: float) -> Rung:
        complexity, share = _height(rung) * bound.rate, _share(rung) / 2 / len(self.norms)
        if self.offset is not None:
            own = _rung_above(max(self.offset / margin / _LEAST_OFFSET, 1))
            complexity += _LEAST_OFFSET * _height(own) / math.sqrt(self.rows)
            share *= _share(own)
        return Rung(bound.name, margin, risk, slope * complexity, share, self.rows)

    def for_loss(self, risk: float, lipschitz: float) -> list[Rung]:
        """For a loss in [0, 1], by contraction."""
        return [
            self._rung(bound, _rung_above(bound.norm) if bound.norm else 0, 1.0, risk, lipschitz)
            for bound in self.norms
        ]

    def for_margins(self, ramp_risk: Callable[[float], Tensor]) -> Iterable[Rung]:
        """For 0-1 loss, which no ramp of any width falls below."""
        for bound in self.norms:
            # A complexity above 1/2 makes the bound vacuous.
            top = _rung_above(0.5 / bound.rate) if bound.rate else 0
            for rung in range(top - _DOUBLINGS_TRIED * _RUNGS_PER_DOUBLING, top + 1):
                margin = (bound.norm or self.offset or 1.0) / _height(rung)
                yield self._rung(bound, rung, margin, float(ramp_risk(margin)), 1.0)
