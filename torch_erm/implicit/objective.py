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


class Gauge(NamedTuple):
    """The directions that change no loss, which are held fixed."""

    shifts: list[str]
    """Parameters with one row for each output, which sum to zero."""
    dead: Tensor
    """Places in the flat vector."""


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

    def _sensitivities(self, theta: Tensor) -> Tensor:
        """`(P,)`: about the mean square of the outputs' derivative in each parameter."""
        local = self.hypothesis.linearise(theta, self.rows[self._sample].detach())
        slopes = noise(theta, _PROBES, *local.scores.shape)
        return local.pull(slopes).square().mean(0) / slopes.shape[2]

    def units(self, theta: Tensor, scale: Scale) -> Tensor:
        """`(P,)`: about one over the root of the curvature in each parameter."""
        if self.hypothesis.linear:
            rows, outputs = self.rows.detach(), self.statement.outputs
            squares = (self.weights.detach() @ rows.square()).repeat(outputs)
            squares = torch.cat([squares, squares.new_ones(len(theta) - len(squares))])
        else:
            squares = self._sensitivities(theta)
            # A parameter that the sampled rows do not reach may still matter to others.
            squares = torch.where(squares > 1e-12 * squares.median(), squares, squares.median())
        curvature = scale.stiffness * squares
        for term in self.terms:
            if getattr(term.regulariser, "quadratic", False):
                at = leaf(torch.ones_like(theta))
                curvature = curvature + gradient(term.value(at[None])[0], at).detach().abs()
        return torch.where(curvature > 0, curvature, scale.stiffness).rsqrt()

    def gauge(self, theta: Tensor, scale: Scale) -> Gauge:
        return Gauge(self._idle_shifts(theta), self._dead_parameters(theta, scale))

    def _dead_parameters(self, theta: Tensor, scale: Scale) -> Tensor:
        """Where a penalty has cut a unit off, nothing fixes its bias."""
        free = torch.zeros_like(theta, dtype=torch.bool)
        if self.hypothesis.linear or not self.terms:
            return free.nonzero()[:, 0]
        for name, own in self.hypothesis.named(free).items():
            own.fill_(self.statement.is_free(name))
        sizes = 1 + theta.abs()
        effects = (scale.stiffness * self._sensitivities(theta)).sqrt() * sizes
        dead = free & (effects < 1e-6 * scale.length)
        if dead.any() and not self._changes_no_loss(theta, dead * sizes * noise(theta, len(theta))):
            dead.zero_()
        return dead.nonzero()[:, 0]

    @torch.no_grad()
    def _changes_no_loss(self, theta: Tensor, move: Tensor) -> bool:
        before = self.losses(theta)
        return bool((self.losses(theta + move) - before).abs().max() <= 1e-5 * before.abs().mean())

    def _idle_shifts(self, theta: Tensor) -> list[str]:
        """The free parameters to whose rows one vector can be added without changing any loss."""
        s, shapes = self.statement, self.hypothesis.layout.shapes
        if s.outputs == 1 or isinstance(self.loss, Pointwise):
            return []
        free = [name for name in shapes if shapes[name][:1] == (s.outputs,) and s.is_free(name)]
        if self.loss.shift_invariant and self.hypothesis.linear:
            return free

        def idle(name: str) -> bool:
            move = torch.zeros_like(theta)
            self.hypothesis.named(move)[name].add_(noise(theta, *shapes[name][1:]))
            return self._changes_no_loss(theta, move)

        return list(filter(idle, free))
