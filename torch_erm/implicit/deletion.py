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

_PROBES = 32
_LANCZOS_STEPS = 24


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

    def respond(self, forces: Tensor) -> tuple[Tensor, Tensor]:
        """The moves `(n, r)` and own changes `(n, k)` under `(n, r)` forces, without each row."""
        moves = (self.gains * forces)[..., None]
        change = self.jacobian @ moves
        if change.shape[1] == 1:
            change = change / self.remainder
        else:
            change = torch.linalg.solve_ex(self.remainder, change).result
        feedback = (self.jacobian.mT @ (self.curvatures @ change))[..., 0]
        return moves[..., 0] + self.weights[:, None] * self.gains * feedback, change[..., 0]


class Deletions:
    """Without a factorisation, the coordinates are random probes, and so are the results."""

    def __init__(self, expansion: Expansion) -> None:
        self.expansion, system, objective = expansion, expansion.system, expansion.objective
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
        # The factor is refined with the rows' own coordinates, since small errors in a leverage
        # near 1 would be magnified.
        penalty = expansion.penalty_hessian(self.basis) @ self.basis.T
        total = penalty.clone()
        for some, local in expansion.blocks(copies=len(half)):
            weights, rows = objective.weights[some], local.push(self.basis).permute(2, 1, 0)
            curved = expansion.curvatures(local.scores, some) * weights[:, None, None] @ rows
            total += rows.flatten(0, 1).T @ curved.flatten(0, 1)
            slopes = objective.loss.slopes(local.scores, objective.y[:, some]) * weights
            self.slope = self.slope + slopes.T.flatten() @ rows.flatten(0, 1)
        identity = torch.eye(len(half), dtype=half.dtype, device=half.device)
        turn = torch.linalg.solve_triangular(torch.linalg.cholesky(total), identity, upper=False)
        self.shares, axes = torch.linalg.eigh(turn @ penalty @ turn.T)
        turn = axes.T @ turn
        self.basis, self.slope = turn @ self.basis, turn @ self.slope

    def __iter__(self) -> Iterator[tuple[Step, Tensor]]:
        """Each block's steps, with their `(n, r)` moves along `basis`."""
        expansion, objective = self.expansion, self.expansion.objective
        for some, local in expansion.blocks(copies=4 * len(self.basis)):
            weights, rows = objective.weights[some], local.push(self.basis).permute(2, 1, 0)
            scores, curvatures = local.scores, expansion.curvatures(local.scores, some)
            slopes = objective.loss.slopes(scores, objective.y[:, some]).detach()
            gains = 1 / (1 - weights[:, None] * self.shares)
            own = weights[:, None, None] * (rows * gains[:, None]) @ rows.mT @ curvatures
            # Both bound the largest eigenvalue.
            leverage = own.diagonal(dim1=1, dim2=2).sum(1).minimum(own.abs().sum(2).amax(1))
            # A row that alone fixes some direction, or noise in the probes, would divide by zero.
            cap = 0.9 if self.sampled else 1 - 1e-9
            if self.sampled or len(scores) == 1:
                own = own * (cap / leverage.clamp(min=cap))[:, None, None]
            remainder = torch.eye(len(scores)).to(own) * (1 + 1e-15) - own
            step = Step(
                some, scores, slopes, slopes, leverage, rows, curvatures, gains, weights, remainder
            )
            forces = weights[:, None] * ((slopes.T[:, None] @ rows)[:, 0] - self.slope)
            moves, change = step.respond(forces)
            yield step._replace(change=change.T), moves
