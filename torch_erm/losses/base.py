"""What a loss is, and what it declares about itself.

Users call a loss with examples on the first axis. Solvers call its methods with examples on the
last: outputs `u` are `(..., k, n)`, and targets `y` are `(..., k, n)`, or `(..., 1, n)` indices.
"""

import math
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor


class Target(Enum):
    """The targets that a loss accepts."""

    REAL = "real numbers"
    COUNT = "counts, which are not negative"
    SIGN = "labels -1 and +1"
    CLASS = "class indices"
    LABEL = "labels"
    ANY = "anything"


class Pieces(NamedTuple):
    """A loss as the maximum, over `low ≤ α ≤ high`, of `α (u - centre) - softness α² / 2`."""

    low: Tensor | float
    high: Tensor | float
    centre: Tensor
    softness: float = 0.0


class Loss:
    """A loss with declared properties. The defaults promise nothing."""

    name: str
    target = Target.ANY
    convex = False
    smooth = False
    """Whether the first derivative is continuous."""
    kinked = False
    """Whether it is known not to be. A user's function is neither `smooth` nor `kinked`."""
    range = (-math.inf, math.inf)
    lipschitz: float = math.inf
    """In the Euclidean norm, for one output (for `cross_entropy`, one example's scores)."""
    quadratic = False
    """Whether this is `(u - y)²`, which one linear solve minimises."""
    attains_minimum = True
    """False if the loss can keep falling for ever, as the logistic loss does."""
    shift_invariant = False
    """Whether adding one number to all outputs changes nothing."""
    typical_curvature = 1.0
    surrogate: "Loss | None" = None
    """A convex stand-in, whose minimiser is a good start."""
    minimisable = True

    def values(self, u: Tensor, y: Tensor) -> Tensor:
        """`(..., n)`: the loss of each example."""
        raise NotImplementedError

    def slopes(self, u: Tensor, y: Tensor) -> Tensor:
        """`(..., k, n)`: its derivative in each output."""
        with torch.enable_grad():
            u = u.detach().requires_grad_()
            return derivative(self.values(u, y), u)

    def curvatures(self, u: Tensor, y: Tensor) -> Tensor:
        """`(..., k, k, n)`: its second derivatives."""
        with torch.enable_grad():
            u = u.detach().requires_grad_()
            slopes = derivative(self.values(u, y), u, create_graph=True)
            return torch.stack([derivative(slope, u) for slope in slopes.unbind(-2)], -3)

    def pieces(self, y: Tensor) -> Pieces | None:
        """The dual form of a loss that has two straight arms."""
        return None

    def as_targets(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        """`y` in the dtype that goes with outputs of `dtype`."""
        if self.target is Target.CLASS:
            return y.long()
        return y.to(dtype) if y.is_floating_point() else y

    def check_shapes(self, outputs: tuple[int, ...], targets: tuple[int, ...]) -> None:
        """Raise unless one example's output and target, of these shapes, go together."""
        if [size for size in outputs if size != 1] != [size for size in targets if size != 1]:
            hint = ""
            if self.target is Target.SIGN and math.prod(targets) == 1:
                hint = "; for one score per class, use losses.cross_entropy"
            raise ValueError(
                f"{self.name} loss: predictions of shape {batch_shape(outputs)} do not match "
                f"targets of shape {batch_shape(targets)}{hint}"
            )

    def check_targets(self, target: Tensor, outputs: int, argument: str = "target") -> None:
        """Raise unless `target`, with examples first, lies in the loss's domain."""
        if self.target is Target.SIGN:
            self.refuse(target, (target != 1) & (target != -1), argument, Target.SIGN.value)
        elif self.target is Target.COUNT:
            self.refuse(target, target < 0, argument, Target.COUNT.value)
        elif self.target is Target.CLASS:
            outside = (target < 0) | (target >= outputs) | (target != target.long())
            self.refuse(target, outside, argument, f"class indices 0..{outputs - 1}")

    def refuse(self, target: Tensor, bad: Tensor, argument: str, wanted: str) -> None:
        if bad.any():
            place = tuple(bad.nonzero()[0].tolist())
            raise ValueError(
                f"{self.name} loss needs {wanted}, but {argument} has {target[place].item()} "
                f"in row {place[0]}"
            )

    def __call__(self, prediction: Tensor, target: Tensor) -> Tensor:
        prediction, target = as_examples(prediction, target)
        self.check_shapes(prediction.shape[1:], target.shape[1:])
        u = examples_last(prediction if prediction.is_floating_point() else prediction.double())
        self.check_targets(target, len(u))
        y = examples_last(target)
        if self.target is Target.CLASS:
            y = y.long()
        elif self.target is not Target.ANY and not y.is_floating_point():
            y = y.to(u.dtype)
        return self.values(u, y)

    def __repr__(self) -> str:
        return self.name


class Pointwise(Loss):
    """A loss that treats each output alone. Several outputs are summed."""

    def value(self, u: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def second_derivative(self, u: Tensor, y: Tensor) -> Tensor:
        with torch.enable_grad():
            u = u.detach().requires_grad_()
            return derivative(derivative(self.value(u, y), u, create_graph=True), u)

    def values(self, u: Tensor, y: Tensor) -> Tensor:
        each = self.value(u, y)
        return each.squeeze(-2) if each.shape[-2] == 1 else each.sum(-2)

    def curvatures(self, u: Tensor, y: Tensor) -> Tensor:
        diagonal = self.second_derivative(u, y)
        if diagonal.shape[-2] == 1:
            return diagonal.unsqueeze(-2)
        return torch.diag_embed(diagonal.mT, dim1=-3, dim2=-2)


def derivative(values: Tensor, u: Tensor, create_graph: bool = False) -> Tensor:
    """Each example's derivative, from one backward pass: examples do not interact."""
    if not values.requires_grad:
        return torch.zeros_like(u)
    return torch.autograd.grad(
        values.sum(), u, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )[0]


def as_examples(prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    prediction = torch.atleast_1d(torch.as_tensor(prediction))
    target = torch.atleast_1d(torch.as_tensor(target, device=prediction.device))
    if len(prediction) != len(target):
        raise ValueError(
            f"predictions of shape {tuple(prediction.shape)} and targets of shape "
            f"{tuple(target.shape)} differ in their number of rows"
        )
    return prediction, target


def examples_last(rows: Tensor) -> Tensor:
    """`(n, ...)` as `(k, n)`."""
    return rows.reshape(len(rows), math.prod(rows.shape[1:])).T


def batch_shape(example: tuple[int, ...]) -> str:
    return f"(n, {', '.join(map(str, example))})" if example else "(n,)"


def of_margins(loss: Loss, margins: Tensor) -> Tensor:
    """The loss of each score, of any shape, against the label +1."""
    flat = margins.reshape(1, -1)
    return loss.values(flat, torch.ones_like(flat)).reshape(margins.shape)
