"""What one fit was asked to do, kept so that its result can be questioned later."""

from dataclasses import dataclass
from typing import Any

from torch_erm.each import Each, count_fits
from torch_erm.losses import LossLike
from torch_erm.penalties import Constraint, Penalty
from torch_erm.training.options import Options


@dataclass(frozen=True, repr=False, eq=False)
class Call:
    """The data are the user's own objects, not copies. A loaded result has none."""

    loss: LossLike | None
    data: Any = None
    weights: Any = None
    test: Any = None
    test_weights: Any = None
    validation: Any = None
    penalty: Penalty | None = None
    constraint: Constraint | None = None
    among: int = 1
    """How many fits the call made, any of which the user may have picked by its test risk."""

    @classmethod
    def of(cls, loss: LossLike, options: Options, fit: int = 0) -> "Call":
        """The call that would make one of the fits of `options` alone."""

        def own(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(own, value))
            return value.values[fit] if isinstance(value, Each) else value

        given = ("data", "weights", "test", "test_weights", "validation")
        return cls(
            loss,
            among=count_fits(options.per_fit_arguments()) or 1,
            penalty=options.penalty and options.penalty.of_fit(fit),
            constraint=options.constraint and options.constraint.of_fit(fit),
            **{name: own(getattr(options, name)) for name in given},
        )
