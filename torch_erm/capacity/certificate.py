"""What `certify` returns."""

import decimal
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch_erm.estimates import Estimate
from torch_erm.reporting.plots import frame


def rounded_up(bound: float | None) -> str:
    if bound is None:
        return "-"
    return f"{decimal.Context(4, decimal.ROUND_CEILING).create_decimal(repr(bound)):g}"


@dataclass(frozen=True)
class Bound:
    """One row of a certificate. Its numbers are `None` if it does not apply."""

    name: str
    note: str
    """How the bound was reached, or why it does not apply."""
    assumptions: str = ""
    value: float | None = None
    """The bound on the risk with all of δ, for a reader who chose this row beforehand."""
    joint: float | None = None
    """The bound with its share of δ. These hold all together."""
    empirical: float | None = None
    """The mean loss on the rows that the bound rests on."""
    rows: int | None = None
    vacuous: bool = False
    """Whether `value` is no lower than the largest possible loss."""

    @property
    def applies(self) -> bool:
        return self.value is not None

    @property
    def status(self) -> str:
        return "vacuous" if self.vacuous else "holds" if self.applies else "does not apply"


@dataclass(frozen=True, repr=False)
class Certificate:
    """Upper bounds on one predictor's risk. Iterate over the rows, or look one up by name."""

    loss: str
    loss_range: tuple[float, float]
    delta: float
    candidates: int
    """The number of fits among which `delta` was divided first."""
    rows: tuple[Bound, ...]

    @property
    def best(self) -> Bound | None:
        """The row with the lowest `joint` bound, if any applies."""
        return min((row for row in self if row.applies), key=lambda r: r.joint or 0, default=None)

    @property
    def value(self) -> float:
        """The risk is at most this, with probability at least `1 - delta`."""
        top = self.loss_range[1]
        return min([top, *(row.joint for row in self if row.joint is not None)])

    @property
    def vacuous(self) -> bool:
        return self.value >= self.loss_range[1]

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.value, self.loss_range[0], self.value, "upper")

    def __float__(self) -> float:
        return self.value

    def __iter__(self) -> Iterator[Bound]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Bound:
        return {row.name.lower(): row for row in self.rows}[name.lower()]

    def to_frame(self) -> Any:
        """One row for each bound."""
        columns = ("name", "status", "value", "joint", "empirical", "rows", "note", "assumptions")
        return frame({column: [getattr(row, column) for row in self] for column in columns})

    @property
    def summary(self) -> str:
        """The guarantee in one sentence."""
        if self.best is None:
            return f"No bound on the {self.loss} risk applies."
        if self.vacuous:
            return f"Every bound on the {self.loss} risk is vacuous."
        chosen = f", for one of {self.candidates:,} fits" * (self.candidates > 1)
        return (
            f"With probability at least {1 - self.delta:.12g}, the {self.loss} risk is at most "
            f"{rounded_up(self.value)} ({self.best.name} bound{chosen})."
        )

    def __repr__(self) -> str:
        lines = [self.summary, f"  {'bound':<14}{'alone':<9}{'joint':<9}"]
        for row in self:
            numbers = f"{rounded_up(row.value):<9}{rounded_up(row.joint):<9}"
            text = row.note if row.status == "holds" else f"{row.status}: {row.note}"
            start = f"  {row.name:<14}{numbers}"
            lines += textwrap.wrap(text, 100, initial_indent=start, subsequent_indent=" " * 34)
        for assumptions in dict.fromkeys(row.assumptions for row in self if row.applies):
            names = ", ".join(row.name for row in self if row.assumptions == assumptions)
            lines += textwrap.wrap(f"Assumed for {names}: {assumptions}.", 100)
        return "\n".join(line.rstrip() for line in lines)
