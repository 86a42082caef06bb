"""What a distribution is shown of some predictors, to work out their risk without sampling."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Predictors(NamedTuple):
    scores: Callable[[Tensor], Tensor]
    """From `(n, d)` inputs to `(B, k, n)` outputs, both float64 and on the CPU."""
    degree: int | None
    """Their degree, if they are known to be polynomials."""

    def affine(self, in_features: int) -> tuple[Tensor, Tensor] | None:
        """`(B, d)` weights and `(B,)` biases, if these are affine functions with one output."""
        if self.degree is None or self.degree > 1:
            return None
        corners = torch.eye(in_features + 1, in_features, dtype=torch.float64)
        scores = self.scores(corners)
        if scores.shape[1] > 1:
            return None
        return scores[:, 0, :-1] - scores[:, 0, -1:], scores[:, 0, -1]


class UnknownBestPredictor(ValueError):
    """The source cannot name the function of least risk under this loss."""

    def __init__(self, source: object, loss: object) -> None:
        super().__init__(
            f"{type(source).__name__} does not know the best predictor h₀ for {loss} loss"
        )
