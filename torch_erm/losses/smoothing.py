"""A kinked loss with its kink rounded off."""

from torch import Tensor

from torch_erm.losses.base import Loss, Pointwise


class Rounded(Pointwise):
    """`loss` with a parabola in place of its kink, as far as `reach` to either side."""

    convex = smooth = True

    def __init__(self, loss: Loss, reach: float) -> None:
        self.loss, self.reach = loss, reach
        self.name, self.target, self.range = loss.name, loss.target, loss.range

    def _shape(self, u: Tensor, y: Tensor) -> tuple[Tensor, Tensor | float, Tensor | float]:
        """The errors, and the mean and half the difference of the two arms' slopes."""
        pieces = self.loss.pieces(y)
        assert pieces is not None
        return u - pieces.centre, (pieces.high + pieces.low) / 2, (pieces.high - pieces.low) / 2

    def value(self, u: Tensor, y: Tensor) -> Tensor:
        errors, mean, half = self._shape(u, y)
        size = errors.abs()
        return mean * errors + half * (
            size + (self.reach - size).relu().square() / (2 * self.reach)
        )

    def slopes(self, u: Tensor, y: Tensor) -> Tensor:
        errors, mean, half = self._shape(u, y)
        return mean + half * (errors / self.reach).clamp(-1, 1)

    def second_derivative(self, u: Tensor, y: Tensor) -> Tensor:
        errors, _, half = self._shape(u, y)
        return (errors.abs() < self.reach).to(u.dtype) * half / self.reach
