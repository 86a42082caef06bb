"""One Newton step from the fit, on the objective without one row, for every row at once.

Without row i of weight w, the objective is `Σ_{j≠i} w_j loss_j + (1 - w) penalty`, up to a factor.
Its Hessian differs from the fit's by a term of low rank and by a share of the penalty's, so in
coordinates that make both Hessians diagonal each step costs no more than a product.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_erm.implicit.autograd import noise
from torch_erm.implicit.expansion import Expansion
from torch_erm.implicit.krylov import inverse_root
from torch_erm.stacked import solved

_PROBES = 32
_LANCZOS_STEPS = 24
_WELL_CONDITIONED = 100
_IN_CACHE = 16


class Step(NamedTuple):
    """The steps for a block of n rows."""

    rows: slice
    scores: Tensor
    """`(k, n)`, as are `slopes` and `change`."""
    slopes: Tensor
    change: Tensor
    """How each row's own scores move when it is left out."""
    leverage: Tensor
    jacobian: Tensor
    """`(n, k, r)`, in the coordinates."""
    curvatures: Tensor
    gains: Tensor
    """`(n or 1, r)`: the inverse Hessian's diagonal, before the row's own curvature is removed."""
    weights: Tensor
    remainder: Tensor
    """`(n, k, k)`: one less the row's share in its own scores."""
    mean_slope: Tensor

    def moves(self) -> Tensor:
        """`(n, r)`: the steps, in the coordinates."""
        slopes = self.slopes.T + (self.curvatures @ self.change.T[..., None])[..., 0]
        return self.weights[:, None] * self.gains * (self._pulled(slopes) - self.mean_slope)

    def responses(self, slopes: Tensor) -> Tensor:
        """`(n, r)`: the inverse Hessian without each row, times the gradient from its `slopes`."""
        moves = self.gains * self._pulled(slopes.T)
        change = _divided(self.jacobian @ moves[..., None], self.remainder)
        feedback = self._pulled((self.curvatures @ change)[..., 0])
        return moves + self.weights[:, None] * self.gains * feedback

    def _pulled(self, slopes: Tensor) -> Tensor:
        return (slopes[..., None] * self.jacobian).sum(1)


def _divided(columns: Tensor, matrices: Tensor) -> Tensor:
    if matrices.shape[1] == 1:
        return columns / matrices
    return solved(matrices, columns)


class Deletions:
    """Without a factorisation, the coordinates are random probes, and so are the results."""

    def __init__(self, expansion: Expansion) -> None:
        self.expansion, system = expansion, expansion.system
        self.sampled = system.half is None
        if system.half is None:
            probes = noise(expansion.theta, _PROBES, system.frame.size) / _PROBES**0.5
            half = system.along(inverse_root(system.product, probes, _LANCZOS_STEPS))
        else:
            half = system.half
        self.basis = system.frame.expand(half)
        self.method = f"a Newton step with {expansion.method}"
        self.method += f", estimated from {_PROBES} random probes" * self.sampled
        self.shares = self.slope = half.new_zeros(len(half))
        if self.sampled or not len(half):
            return
        penalty = expansion.penalty_hessian(self.basis) @ self.basis.T
        turn, problem = torch.eye(len(half)).to(half), expansion.problem
        whitening = problem and problem.linear and problem.linear.whitened
        if expansion.slope is not None and whitening and whitening.condition < _WELL_CONDITIONED:
            slope = self.basis @ expansion.slope
        else:
            # The factor is refined in the rows' own coordinates, since a leverage near 1 would
            # magnify its errors.
            curvature, slope = self._of_rows()
            factor = torch.linalg.cholesky(curvature + penalty)
            turn = torch.linalg.solve_triangular(factor, turn, upper=False)
        self.shares, axes = torch.linalg.eigh(turn @ penalty @ turn.T)
        turn = axes.T @ turn
        self.basis, self.slope = turn @ self.basis, turn @ slope

    def _blocks(self) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
        """Each block's rows, scores, slopes, curvatures and Jacobian."""
        expansion, objective = self.expansion, self.expansion.objective
        copies = len(self.basis) * (_IN_CACHE if objective.hypothesis.linear else 1)
        for some, local in expansion.blocks(copies=copies):
            slopes = objective.loss.slopes(local.scores, objective.y[:, some]).detach()
            curvatures = expansion.curvatures(local.scores, some)
            jacobian = local.push(self.basis).permute(2, 1, 0)
            yield (
                some,
                local.scores,
                slopes,
                curvatures,
                jacobian if len(slopes) == 1 else jacobian.contiguous(),
            )

    def _of_rows(self) -> tuple[Tensor, Tensor]:
        """The Hessian and the gradient of the risk."""
        curvature = slope = self.basis.new_zeros(())
        for some, _, slopes, curvatures, jacobian in self._blocks():
            weights, flat = self.expansion.objective.weights[some], jacobian.flatten(0, 1)
            curvatures = curvatures * weights[:, None, None]
            curved = curvatures * jacobian if len(slopes) == 1 else curvatures @ jacobian
            curvature = curvature + flat.T @ curved.flatten(0, 1)
            slope = slope + (slopes * weights).T.flatten() @ flat
        return curvature, slope

    def __iter__(self) -> Iterator[Step]:
        for some, scores, slopes, curvatures, jacobian in self._blocks():
            weights = self.expansion.objective.weights[some]
            distinct = weights[:1] if (weights == weights[0]).all() else weights
            gains, share = 1 / (1 - distinct[:, None] * self.shares), weights[:, None, None]
            scaled = jacobian * gains[:, None]
            drift = (scaled.flatten(0, 1) @ self.slope).view(len(weights), -1, 1) * share
            if len(scores) == 1:
                reach = scaled.mul_(jacobian).sum(2, keepdim=True) * share
            else:
                reach = scaled @ jacobian.mT * share
            own = reach @ curvatures
            # Both bound the largest eigenvalue.
            leverage = own.diagonal(dim1=1, dim2=2).sum(1).minimum(own.abs().sum(2).amax(1))
            # A row that alone fixes some direction, or noise in the probes, would divide by zero.
            cap = 0.9 if self.sampled else 1 - 1e-9
            if self.sampled or len(scores) == 1:
                own = own * (cap / leverage.clamp(min=cap))[:, None, None]
            remainder = torch.eye(len(scores)).to(own) * (1 + 1e-15) - own
            change = _divided(reach @ slopes.T[..., None] - drift, remainder)[..., 0].T
            yield Step(
                some,
                scores,
                slopes,
                change,
                leverage,
                jacobian,
                curvatures,
                gains,
                weights,
                remainder,
                self.slope,
            )
