"""The shortest vector in a convex hull: the test for stationarity on a kink."""

import torch
from torch import Tensor

from torch_erm.solvers.linear_algebra import damped_cholesky
from torch_erm.stacked import dot

_ITERATIONS = 25


def shortest_combination(vectors: Tensor, allowed: Tensor) -> Tensor:
    """The convex combination of least norm among the `allowed` of `(B, K, P)` vectors.

    An interior-point method solves `min ‖Vᵀa‖² + (Σa - 1)²` over `a ≥ 0`, whose solution is
    proportional to the wanted weights. Stopping early errs on the safe side: any convex
    combination is at least as long as the shortest.
    """
    used = allowed.any(0)
    vectors, allowed = vectors[:, used], allowed[:, used]
    # Repeating an allowed vector leaves the hull as it is.
    some = vectors[torch.arange(len(vectors)), allowed.byte().argmax(1)]
    vectors = torch.where(allowed[..., None], vectors, some[:, None]).double()
    unit = vectors / vectors.norm(dim=2).amax(1).clamp(min=1e-150)[:, None, None]
    gram = unit @ unit.mT + 1
    weights = torch.full_like(gram[:, 0], 1 / gram.shape[1])
    prices = torch.ones_like(weights)
    for _ in range(_ITERATIONS):
        pull = 0.1 * (weights * prices).mean(1, keepdim=True) / weights
        slope = dot(gram, weights[:, None]) - 1
        factor = damped_cholesky(gram, prices / weights + 1e-14)
        move = torch.cholesky_solve((pull - slope)[..., None], factor)[..., 0]
        price_move = pull - prices * (1 + move / weights)
        shrink = torch.minimum(move / weights, price_move / prices).amin(1, keepdim=True)
        length = -0.99 / shrink.clamp(max=-0.99)
        weights, prices = weights + length * move, prices + length * price_move
    weights = weights / weights.sum(1, keepdim=True)
    return (weights[:, None] @ vectors)[:, 0].to(some.dtype)
