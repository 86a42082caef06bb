"""How a fit ended."""

from enum import Enum


class Status(Enum):
    """What is known about the returned weights."""

    OPTIMAL = "optimal"
    """A global minimiser of a convex problem, to tolerance."""
    STATIONARY = "stationary"
    """No descent direction, to tolerance, in a problem that is not known to be convex."""
    BUDGET = "budget"
    """The steps ran out first."""
    EARLY_STOPPED = "early stopped"
    """The validation risk chose the weights, or a callback ended the fit."""
    STALLED = "stalled"
    """Rounding stopped the progress before the tolerance was met."""
    NO_MINIMISER = "no minimiser"
    """The objective keeps falling as the weights grow; the returned ones are finite."""
    DIVERGED = "diverged"
    """The objective blew up."""

    @property
    def converged(self) -> bool:
        return self in (Status.OPTIMAL, Status.STATIONARY)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Status.{self.name}"


STATUSES = list(Status)
CODE = {status: code for code, status in enumerate(STATUSES)}
"""A tensor holds a status as its index in `STATUSES`."""


class ConvergenceWarning(UserWarning):
    """A fit returned weights that are not a minimiser."""


class DivergenceError(RuntimeError):
    """The objective blew up. The module holds the best finite weights."""
