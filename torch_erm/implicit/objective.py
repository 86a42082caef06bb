"""One fit's objective in the module's own parameters, with a graph to all that it is made of."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_erm.implicit.autograd import gradient, leaf, noise
from torch_erm.implicit.hypothesis import Hypothesis
from torch_erm.losses import Loss, Pointwise
from torch_erm.penalties.base import Regulariser
from torch_erm.problem.coefficients import Term, coefficients_of
from torch_erm.problem.statement import Statement

_SAMPLE_ROWS = 256
_PROBES = 16

Bound = tuple[Regulariser | None, tuple[str, ...]]
"""A penalty or constraint, and the parameters that it acts on."""


class Scale(NamedTuple):
    """Rough units, which keep every tolerance independent of the user's."""

    stiffness: float
    """The loss's curvature in an output."""
    length: float
    """The size of the solution, in units in which the curvature is 1."""


@dataclass
class Objective:
    statement: Statement
    hypothesis: Hypothesis
    rows: Tensor
    y: Tensor
    """`(k, n)`."""
    weights: Tensor
    terms: list[Term]

    @classmethod
    def of(
        cls,
        s: Statement,
        hypothesis: Hypothesis,
        data: tuple[Tensor, Tensor, Tensor],
        parts: list[Bound],
    ) -> "Objective":
        """`data` holds one fit's inputs, targets and weights."""
        (x, y, weights), layout = data, hypothesis.layout
        places = layout.unflatten(torch.arange(layout.size, device=weights.device)[None])
        coefficients = functools.partial(
            coefficients_of,
            hypothesis.module,
            positions=places,
            factors=None,
            matrices=hypothesis.coefficient_matrix,
            size=layout.size,
        )
        terms = [Term(part, coefficients(names)) for part, names in parts if part is not None]
        targets = s.loss.as_targets(y, torch.float64)
        return cls(s, hypothesis, hypothesis.read(x), targets, weights, terms)

    @property
    def loss(self) -> Loss:
        return self.statement.loss

    @property
    def entries(self) -> int:
        """About how many numbers a pass over all rows holds."""
        return len(self.rows) * self.hypothesis.row_cost + self.hypothesis.layout.size

    def losses(self, theta: Tensor) -> Tensor:
        return self.loss.values(self.hypothesis.outputs(theta, self.rows), self.y)

    @property
    def _sample(self) -> slice:
        return slice(None, None, len(self.rows) // _SAMPLE_ROWS + 1)

    @torch.no_grad()
    def scale(self, theta: Tensor) -> Scale:
        u, y = self.hypothesis.outputs(theta, self.rows[self._sample]), self.y[:, self._sample]
        size, spread = float(self.loss.values(u, y).abs().mean()), float(u.square().mean())
        stiffness = 0.0
        if not self.loss.kinked:
            stiffness = float(self.loss.curvatures(u, y).diagonal().abs().mean())
        if not stiffness > 0:
            stiffness = 1 / (size + u.std(correction=0).item() or 1.0)
        return Scale(stiffness, (size + stiffness * spread) ** 0.5 or 1.0)

    def units(self, theta: Tensor, scale: Scale) -> Tensor:
        """`(P,)`: about one over the root of the curvature in each parameter."""
        if self.hypothesis.linear:
            rows, outputs = self.rows.detach(), self.statement.outputs
            squares = (self.weights.detach() @ rows.square()).repeat(outputs)
            squares = torch.cat([squares, squares.new_ones(len(theta) - len(squares))])
        else:
            local = self.hypothesis.linearise(theta, self.rows[self._sample].detach())
            slopes = noise(theta, _PROBES, *local.scores.shape)
            squares = local.pull(slopes).square().mean(0) / slopes.shape[2]
            # A parameter that the sampled rows do not reach may still matter to others.
            squares = torch.where(squares > 1e-12 * squares.median(), squares, squares.median())
        curvature = scale.stiffness * squares
        for term in self.terms:
            if getattr(term.regulariser, "quadratic", False):
                at = leaf(torch.ones_like(theta))
                curvature = curvature + gradient(term.value(at[None])[0], at).detach().abs()
        return torch.where(curvature > 0, curvature, scale.stiffness).rsqrt()

    @torch.no_grad()
    def idle_shifts(self, theta: Tensor) -> list[str]:
        """The free parameters to whose rows one vector can be added without changing any loss."""
        s, shapes = self.statement, self.hypothesis.layout.shapes
        if s.outputs == 1 or isinstance(self.loss, Pointwise):
            return []
        free = [name for name in shapes if shapes[name][:1] == (s.outputs,) and s.is_free(name)]
        if self.loss.shift_invariant and self.hypothesis.linear:
            return free
        before = self.losses(theta)

        def idle(name: str) -> bool:
            moved = theta.clone()
            self.hypothesis.named(moved)[name].add_(noise(theta, *shapes[name][1:]))
            return bool((self.losses(moved) - before).abs().max() <= 1e-5 * before.abs().mean())

        return list(filter(idle, free))
