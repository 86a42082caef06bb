"""One-dimensional integrals, accurate to about twelve digits."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

_REACH = 12
"""Standard deviations beyond which a normal distribution has no mass that matters."""


@functools.cache
def _legendre(order: int) -> Tensor:
    return torch.from_numpy(np.stack(np.polynomial.legendre.leggauss(order)))


def piecewise_rule(edges: Tensor, order: int = 12) -> tuple[Tensor, Tensor]:
    """Gauss-Legendre nodes and weights for the pieces between sorted `(..., m)` edges."""
    nodes, weights = _legendre(order).to(edges)
    half = edges.diff()[..., None] / 2
    return (edges[..., :-1, None] + half * (nodes + 1)).flatten(-2), (half * weights).flatten(-2)


def normal_mean(
    function: Callable[[Tensor], Tensor], mean: Tensor, spread: Tensor, kinks: Sequence[float]
) -> Tensor:
    """`E function(mean + spread · Z)` for each entry. It must be smooth between `kinks`."""
    mean, spread = (part[..., None] for part in torch.broadcast_tensors(mean, spread))
    breaks = ((mean.new_tensor(kinks) - mean) / spread).nan_to_num(0.0).clamp(-_REACH, _REACH)
    grid = torch.arange(-_REACH, _REACH + 1).to(mean).expand(*mean.shape[:-1], -1)
    z, weights = piecewise_rule(torch.cat([grid, breaks], -1).sort().values)
    weights = weights * (-z.square() / 2).exp()
    return (function(mean + spread * z) * weights).sum(-1) / weights.sum(-1)
