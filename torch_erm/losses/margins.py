"""φ-losses: functions of the margin `m = y · h(x)`, for labels -1 and +1."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torch_erm.losses.base import Loss, Pieces, Pointwise, Target


class _Margin(Pointwise):
    target = Target.SIGN
    convex = True
    range = (0.0, math.inf)

    def phi(self, m: Tensor) -> Tensor:
        raise NotImplementedError

    def value(self, u: Tensor, y: Tensor) -> Tensor:
        return self.phi(y * u)


class _Hinge(_Margin):
    """`max(0, 1 - m)`."""

    name = "hinge"
    kinked = True
    lipschitz = 1.0

    def phi(self, m: Tensor) -> Tensor:
        return (1 - m).relu()

    def slopes(self, u: Tensor, y: Tensor) -> Tensor:
        return -y * (y * u < 1)

    def pieces(self, y: Tensor) -> Pieces:
        return Pieces((-y).clamp(max=0), (-y).clamp(min=0), y)


class _SquaredHinge(_Margin):
    """`max(0, 1 - m)²`."""

    name = "squared_hinge"
    smooth = True
    typical_curvature = 2.0

    def phi(self, m: Tensor) -> Tensor:
        return (1 - m).relu().square()

    def slopes(self, u: Tensor, y: Tensor) -> Tensor:
        return -2 * y * (1 - y * u).relu()

    def second_derivative(self, u: Tensor, y: Tensor) -> Tensor:
        return 2 * (y * u < 1).to(u.dtype)


class _Logistic(_Margin):
    """`log(1 + exp(-m))`, in nats."""

    name = "logistic"
    smooth = True
    lipschitz = 1.0
    attains_minimum = False
    typical_curvature = 0.25

    def phi(self, m: Tensor) -> Tensor:
        if not m.requires_grad:
            return logsigmoid(m).neg_()
        # logsigmoid's second derivative rounds to zero far from 0, and abs() has no slope at 0.
        # So each side of 0 gets its own exact formula, with an exponent that is never positive.
        negative_part = torch.where(m > 0, 0.0, m)
        return (2 * negative_part - m).exp().log1p() - negative_part

    def slopes(self, u: Tensor, y: Tensor) -> Tensor:
        against = -y
        chances = (against * u).sigmoid_()
        return against * chances if chances.requires_grad else chances.mul_(against)

    def second_derivative(self, u: Tensor, y: Tensor) -> Tensor:
        # The smaller probability keeps its digits where the larger rounds to 1.
        smaller = u.abs().neg_().sigmoid_()
        return torch.addcmul(smaller, smaller, smaller, value=-1)


class _Exponential(_Margin):
    """`exp(-m)`."""

    name = "exponential"
    smooth = True
    attains_minimum = False

    def phi(self, m: Tensor) -> Tensor:
        return (-m).exp()

    def slopes(self, u: Tensor, y: Tensor) -> Tensor:
        return -y * self.value(u, y)

    def second_derivative(self, u: Tensor, y: Tensor) -> Tensor:
        return self.value(u, y)


hinge: Loss = _Hinge()
squared_hinge: Loss = _SquaredHinge()
logistic: Loss = _Logistic()
exponential: Loss = _Exponential()


class _Ramp(_Margin):
    """`clip(1 - m, 0, 1)`: bounded, and so not convex."""

    name = "ramp"
    kinked = True
    convex = False
    range = (0.0, 1.0)
    lipschitz = 1.0
    surrogate = hinge

    def phi(self, m: Tensor) -> Tensor:
        return (1 - m).clamp(0, 1)


ramp: Loss = _Ramp()


class _UserMargin(_Margin):
    range = Loss.range
    attains_minimum = False

    def __init__(self, phi: Callable[[Tensor], Tensor], name: str, convex: bool) -> None:
        self.function, self.name, self.convex = phi, name, convex

    def phi(self, m: Tensor) -> Tensor:
        values = self.function(m)
        if not isinstance(values, Tensor) or values.shape != m.shape:
            raise ValueError("phi must return a tensor with one value for each margin")
        return values


def margin(
    phi: Callable[[Tensor], Tensor], *, name: str | None = None, convex: bool = False
) -> Loss:
    """The loss `phi(y · h(x))`. Declare `convex=True` to let a fit report `OPTIMAL`.

    >>> margin(lambda m: (1 - m) ** 2)(torch.tensor([0.5, 0.5]), torch.tensor([1, -1]))
    tensor([0.2500, 2.2500])
    """
    if not callable(phi):
        raise TypeError(f"phi must be a function of the margin, not {phi!r}")
    own_name = getattr(phi, "__name__", "")
    return _UserMargin(phi, name or (own_name if own_name.isidentifier() else "margin"), convex)
