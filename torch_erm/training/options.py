"""The keywords that `fit` and `fit_many` share, checked."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from torch_erm.checks import real_number, whole_number
from torch_erm.data.survey import as_pair
from torch_erm.each import Each, read_each
from torch_erm.losses import LossLike
from torch_erm.penalties.adapters import as_constraint, as_penalty
from torch_erm.solvers import Solver

Init = Literal["current", "fresh"] | Mapping[str, Any] | None
MAX_RESTARTS = 100_000
_EACH_INSIDE = dict.fromkeys(("data", "test", "validation"), "(Each(xs), Each(ys))") | {
    "penalty": "penalties.L2(Each(strengths))",
    "constraint": "penalties.L2Ball(Each(radii))",
    "solver": "solvers.FirstOrder(lr=Each(rates))",
}


@dataclass
class Options:
    data: Any
    test: Any = None
    validation: Any = None
    weights: Any = None
    test_weights: Any = None
    penalty: Any = None
    constraint: Any = None
    solver: Solver[Any] | None = None
    restarts: int | None = None
    init: Init = None
    metrics: Iterable[LossLike] | None = None
    classes: Any = None
    tol: float | None = None
    max_steps: int | None = None
    seed: int | Each = 0
    compile: bool | None = None
    patience: int = 20
    max_seconds: float | None = None
    batch_size: int | None = None
    """A loader's, which the default minibatch method takes over."""

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> "Options":
        return cls(**{f.name: arguments[f.name] for f in fields(cls) if f.name in arguments})

    def __post_init__(self) -> None:
        for name, form in _EACH_INSIDE.items():
            if isinstance(getattr(self, name), Each):
                raise TypeError(f"{name} cannot be an Each; put it inside, as in {form}")
        self.data = as_pair("data", self.data)
        if self.validation is not None:
            self.validation = as_pair("validation", self.validation)
        if self.test is not None:
            self.test = as_pair("test", self.test)
        elif self.test_weights is not None:
            raise ValueError("test_weights needs test=")
        self.penalty, self.constraint = as_penalty(self.penalty), as_constraint(self.constraint)
        if self.solver is not None and not isinstance(self.solver, Solver):
            raise TypeError(
                "solver must be one such as solvers.LBFGS() or "
                f"solvers.FirstOrder(torch.optim.Adam), not {self.solver!r}"
            )
        if not isinstance(self.init, Mapping) and self.init not in (None, "current", "fresh"):
            raise ValueError(
                f"init must be 'current' or 'fresh', or parameters by name, not {self.init!r}"
            )
        if self.metrics is not None and (
            isinstance(self.metrics, str) or not isinstance(self.metrics, Iterable)
        ):
            raise TypeError(
                f"metrics must be a list such as [losses.zero_one], not {self.metrics!r}"
            )
        for name in ("restarts", "max_steps"):
            if (count := getattr(self, name)) is not None:
                setattr(self, name, whole_number(name, count))
        if (self.restarts or 1) > MAX_RESTARTS:
            raise ValueError(f"restarts must be at most {MAX_RESTARTS:,}, not {self.restarts:,}")
        self.patience = whole_number("patience", self.patience)
        self.tol = None if self.tol is None else real_number("tol", self.tol)
        if self.max_seconds is not None:
            self.max_seconds = real_number("max_seconds", self.max_seconds, positive=True)
        self.seeds = read_each("seed", self.seed, lambda name, seed: whole_number(name, seed, 0))

    @property
    def fresh(self) -> bool:
        return self.init == "fresh" or (self.init is None and isinstance(self.seed, Each))

    @property
    def budget_was_asked(self) -> bool:
        """Whether the user set the steps or the time, so that running out needs no warning."""
        return any((self.max_steps, self.max_seconds, self.solver and self.solver.chosen_steps))

    def per_fit_arguments(self) -> dict[str, Any]:
        """Everything that may be an `Each`, by the name that the user knows it by."""
        named = dict(
            zip(("x", "y", "test x", "test y"), (*self.data, *(self.test or ())), strict=False)
        )
        named |= zip(("validation x", "validation y"), self.validation or (), strict=False)
        named |= {"weights": self.weights, "test_weights": self.test_weights, "seed": self.seed}
        for role in ("penalty", "constraint"):
            if (part := getattr(self, role)) is not None:
                named |= {f"the {role}'s {name}": value for name, value in part.settings}
        if isinstance(self.init, Mapping):
            named |= {f"init[{name!r}]": value for name, value in self.init.items()}
        return named | ({} if self.solver is None else self.solver.settings)
