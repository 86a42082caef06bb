"""What the driver asks of a solver."""

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from torch_erm.problem.problem import MAX_DENSE_SIZE, Evaluation, Problem
from torch_erm.stacked import Stacked


@dataclass(kw_only=True)
class State(Stacked):
    """Where each of B problems stands. Solvers add their own fields."""

    at: Evaluation
    residual: Tensor
    """Distance from optimality, without units. The driver compares it with the tolerance."""
    stalled: Tensor | None = None
    """This method can get no further."""
    midway: bool = False
    """Whether a long leap has paused, so that `at` is out of date."""
    fault: str | None = None
    """Where a lone problem first met a number that is not finite."""
    unbounded: Tensor | None = None
    """The objective falls for ever along some ray."""


class Tolerance(NamedTuple):
    target: float
    acceptable: float
    """Enough for a solver that rounding has stopped short of the target."""


S = TypeVar("S", bound=State)


class Solver(Generic[S]):
    """Frozen settings of an algorithm. A subclass defines `objection`, `start` and `step`."""

    own_coordinates: ClassVar[bool] = False
    """Whether to work on the module's own parameters instead of preconditioned ones."""
    proximal: ClassVar[bool] = False
    """Whether constraints and non-smooth penalties are taken."""
    descends: ClassVar[bool] = True
    """Whether every step lowers the objective, so that hopeless restarts can be dropped."""

    holds_rows: ClassVar[bool] = False
    """Whether the state has numbers for each row, so that the rows cannot be streamed or split."""
    resumable: ClassVar[bool] = True
    """Whether a checkpoint can hold the state. If not, a resumed fit runs this solver again."""
    exact: ClassVar[bool] = False
    """Whether it finds the global minimum even of a problem that is not convex."""

    batch_size: int | None = None
    """Rows per update, for a method that takes minibatches."""
    precision: torch.dtype | None = None
    """The dtype for `torch.autocast`."""

    def objection(self, problem: Problem) -> str | None:
        """What the problem lacks for this solver, if anything."""
        if problem.stochastic:
            return "a model without dropout or BatchNorm"
        if problem.terms and not self.proximal:
            return "a problem with no constraint, and no penalty but L2"
        return None

    def tolerance(self, problem: Problem) -> Tolerance:
        eps = torch.finfo(problem.model.dtype).eps
        return Tolerance(eps ** (1 / 2), eps ** (1 / 3))

    def default_steps(self, problem: Problem) -> int:
        return 5000

    @property
    def chosen_steps(self) -> int | None:
        """A budget that the user set on the solver itself."""
        return None

    def start(self, problem: Problem, point: Tensor, tol: float) -> S:
        raise NotImplementedError

    def step(self, problem: Problem, state: S) -> S:
        raise NotImplementedError

    def leap(self, problem: Problem, state: S, most: int) -> tuple[S, int]:
        """Take up to `most` steps, and say how many. Cheap steps need not all be judged."""
        return self.step(problem, state), 1

    def settle(self, problem: Problem, state: S) -> S:
        """A `midway` state, evaluated where it stands."""
        raise NotImplementedError

    def for_members(self, members: Tensor) -> Self:
        """The solver with the settings of these fits, where they differ between fits."""
        return self

    @property
    def settings(self) -> dict[str, Any]:
        """What to log as hyperparameters, and to search for `Each`."""
        return {}

    def successor(self, problem: Problem) -> "Solver[State] | None":
        """The solver that takes over where this one stalls."""
        return None

    @property
    def name(self) -> str:
        return type(self).__name__


def needs_linear(problem: Problem) -> str | None:
    return None if problem.linear else "a model that is linear in its parameters"


def needs_rows(problem: Problem) -> str | None:
    return "data that fit in memory" if problem.undivided() is None else None


def needs_sparse(problem: Problem) -> str | None:
    return None if problem.linear and problem.linear.sparse else "a linear layer on sparse rows"


def needs_curvature(problem: Problem) -> str | None:
    if problem.model.size > MAX_DENSE_SIZE:
        return f"at most {MAX_DENSE_SIZE:,} parameters, not {problem.model.size:,}"
    return None if problem.dense else "a model that torch.vmap can run one row at a time"


def relative_residual(problem: Problem, at: Evaluation, gain: Tensor, tol: float) -> Tensor:
    """`sqrt(gain / objective)`, for the `gain` that an ideal step is predicted to bring.

    The denominator is padded so that a gain lost in rounding meets the solver's usual `tol`.
    """
    gain = torch.minimum(gain, problem.headroom(at.objective)).clamp(min=0)
    yardstick = (at.size + at.noise / tol**2).clamp(min=torch.finfo(gain.dtype).tiny)
    return (gain / yardstick).sqrt()
