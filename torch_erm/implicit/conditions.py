"""The optimality condition near a fit, as a smooth Lagrangian with equality constraints.

A kink or a bound on which the fit lies becomes an equation, and the others drop out.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_erm.implicit.autograd import gradient, leaf
from torch_erm.implicit.objective import Gauge, Objective, Scale
from torch_erm.penalties.base import Face, Regulariser
from torch_erm.problem.coefficients import Term

_FLAT = 1e-5
_MARGIN = 1e-7
_INSET = 1e-2


class Forces(NamedTuple):
    """The derivatives of the Lagrangian in the outputs, and in each term's coefficients."""

    rows: Tensor
    terms: list[Tensor]


class Parts(NamedTuple):
    risk: Tensor
    cost: Tensor
    held: Tensor
    """What must be zero: the pinned parameters' distances first, then the equations."""
    scores: Tensor
    coefficients: list[Tensor]


class Conditions:
    """The faces at `theta`.

    Without `forces`, whatever lies within `reach` of a kink counts as on it. With them, the faces
    are those of a short proximal step, so a multiplier out of range releases its constraint.
    """

    def __init__(
        self,
        objective: Objective,
        theta: Tensor,
        scale: Scale,
        units: Callable[[], Tensor],
        reach: float,
        forces: Forces | None,
        gauge: Gauge,
    ) -> None:
        self.objective, self.gauge = objective, gauge
        self.faces: list[Face] = []
        self.pins: list[Tensor] = []
        """For each term, the coefficients that are parameters, and are pinned."""
        self.sides: Tensor | None = None
        """For a kinked loss, which arm each output is on: -1, +1, or 0 on the kink."""
        known, smooth = forces is not None, not objective.statement.proximal
        if forces is None and not smooth:
            forces = _guessed_forces(objective, theta)
        taken, places, starts = torch.zeros_like(theta, dtype=torch.bool), [], []
        for index, term in enumerate(objective.terms):
            w = term.coefficients.apply(theta[None]).detach()
            if smooth or forces is None:
                face, force = Face(w[0, :0], _cost_of(term.regulariser)), w[0]
            else:
                force = forces.terms[index]
                face = _face(term, w, force, units(), reach, None if known else scale.length)
            pins = torch.zeros_like(w[0], dtype=torch.bool)
            if face.pinned is not None and term.coefficients.diagonal:
                place = torch.cat([p.positions.flatten() for p in term.coefficients.pieces])
                pins = face.pinned & ~taken[place]
                taken[place[pins]] = True
                places.append(place[pins])
            elif face.pinned is not None:
                starts.append(force[face.pinned])
            if face.boundary is not None:
                # Only a ball's multiplier adds curvature, and that is the length of the force.
                starts.append(force.norm().expand(len(face.boundary(w[0]))))
            self.faces.append(face)
            self.pins.append(pins)
        if objective.loss.kinked:
            self.sides = _sides(objective, theta, scale, reach, forces if known else None)
            kinks = self.sides == 0
            starts.append(
                forces.rows[kinks] if forces and known else theta.new_zeros(int(kinks.sum()))
            )
            end = len(gauge.dead) + sum(map(len, places + starts))
            self.kinks = slice(end - len(starts[-1]), end)
        named = objective.hypothesis.named(theta)
        starts += [theta.new_zeros(named[name][0].numel()) for name in gauge.shifts]
        self.places = torch.cat([gauge.dead, *places])
        self.multipliers = torch.cat([theta.new_zeros(len(self.places)), *starts])
        """A first estimate."""

    def limits(self) -> tuple[Tensor, Tensor]:
        """Bounds just inside the multipliers' ranges. Only those of a loss's kinks are finite."""
        high = torch.full_like(self.multipliers, torch.inf)
        low, o = -high, self.objective
        if self.sides is not None and (pieces := o.loss.pieces(o.y)) is not None:
            kinks, inset = self.sides == 0, _INSET * (pieces.high - pieces.low)
            for limit, slope in ((low, pieces.low + inset), (high, pieces.high - inset)):
                limit[self.kinks] = (slope * o.weights).detach().expand_as(kinks)[kinks]
        return low, high

    def agrees_with(self, other: "Conditions") -> bool:
        pairs = [(a.pattern, b.pattern) for a, b in zip(self.faces, other.faces, strict=True)]
        if self.sides is not None and other.sides is not None:
            pairs.append((self.sides, other.sides))
        return all(torch.equal(a, b) for a, b in pairs)

    def evaluate(self, theta: Tensor) -> Parts:
        o = self.objective
        dead = theta[self.gauge.dead] if len(self.gauge.dead) else theta.detach()[:0]
        cost, pinned, equations = theta.new_zeros(()), [dead - dead.detach()], []
        coefficients = [term.coefficients.apply(theta[None])[0] for term in o.terms]
        for term, face, pins, w in zip(o.terms, self.faces, self.pins, coefficients, strict=True):
            if face.cost is not None:
                cost = cost + face.cost(w)
            if face.pinned is not None and term.coefficients.diagonal:
                pinned.append((w - face.level)[pins])
            elif face.pinned is not None:
                equations.append((w - face.level)[face.pinned])
            if face.boundary is not None:
                equations.append(face.boundary(w))
        scores = o.hypothesis.outputs(theta, o.rows)
        if self.sides is None:
            risk = o.loss.values(scores, o.y) @ o.weights
        else:
            pieces = o.loss.pieces(o.y)
            assert pieces is not None
            errors = scores - pieces.centre
            slopes = (self.sides > 0).double() * pieces.high + (
                self.sides < 0
            ).double() * pieces.low
            risk = (slopes * errors).sum(0) @ o.weights
            equations.append(errors[self.sides == 0])
        if self.gauge.shifts:
            named = o.hypothesis.named(theta)
            equations += [named[name].sum(0).flatten() for name in self.gauge.shifts]
        return Parts(risk, cost, torch.cat(pinned + equations), scores, coefficients)

    def forces(self, theta: Tensor, multipliers: Tensor) -> Forces:
        parts = self.evaluate(leaf(theta))
        value = parts.risk + parts.cost + multipliers @ parts.held
        rows, *terms = torch.autograd.grad(
            value, [parts.scores, *parts.coefficients], materialize_grads=True
        )
        return Forces(rows.detach(), [force.detach() for force in terms])


def _cost_of(regulariser: Regulariser) -> Callable[[Tensor], Tensor]:
    return lambda w: regulariser.cost(w[None])[0]


def _guessed_forces(objective: Objective, theta: Tensor) -> Forces:
    """Each term's force if it alone balanced the risk."""
    at = leaf(theta)
    slope = -gradient(objective.losses(at) @ objective.weights, at).detach()

    def balance(term: Term) -> Tensor:
        if term.coefficients.diagonal:
            return term.coefficients.apply(slope[None])[0]
        return torch.linalg.pinv(term.coefficients.dense(theta)[0].detach().T) @ slope

    return Forces(slope[:0], [balance(term) for term in objective.terms])


def _face(
    term: Term, w: Tensor, force: Tensor, units: Tensor, reach: float, length: float | None
) -> Face:
    """`length` is given where `force` is only a guess."""
    regulariser, coefficients = term.regulariser, term.coefficients
    if coefficients.diagonal:
        units = coefficients.apply(units[None])
    else:
        units = (coefficients.dense(w).detach() * units).norm(dim=2)
    step = units.square()
    if not regulariser.separable:
        step = step.log().mean(1, keepdim=True).exp()
    if length is None:
        # The margin keeps a coefficient that one term has released to another from returning.
        pushed = w + (1 + _MARGIN) * reach * step * force
        face = regulariser.face(pushed, reach * step, torch.zeros_like(w))
    else:
        face = regulariser.face(w, 0 * step, reach * length * units)
    # A subclass that changes the proximal map must not inherit the faces of the old one.
    owner = next(kind for kind in type(regulariser).__mro__ if {"face", "nearest"} & {*vars(kind)})
    if face is not None and "face" in vars(owner):
        return face
    return _linearised_face(regulariser, w + step * force, step)


def _linearised_face(regulariser: Regulariser, v: Tensor, step: Tensor) -> Face:
    """Any regulariser's face to first order, from the fixed point `w = nearest(w + step force)`."""
    nearest = regulariser.nearest(v, step)[0]
    here, kept = nearest.detach(), regulariser.jacobian(v, step)[0].detach()
    force = (v[0] - here) / step[0]
    values, axes = (
        torch.linalg.eigh(kept) if kept.dim() == 2 else (kept, torch.eye(len(kept)).to(v))
    )
    flat = values < _FLAT
    stiffness = torch.where(flat, 0.0, 1 / (step[0] * values))

    def cost(w: Tensor) -> Tensor:
        offset, drift = (w - here) @ axes, (nearest - here) @ axes
        return force @ w + (stiffness * ((1 - values) * offset / 2 - drift)) @ offset

    return Face(flat.sum(), cost, boundary=lambda w: (w - nearest) @ axes[:, flat])


@torch.no_grad()
def _sides(
    objective: Objective, theta: Tensor, scale: Scale, reach: float, forces: Forces | None
) -> Tensor:
    pieces, weights = objective.loss.pieces(objective.y), objective.weights
    assert pieces is not None
    errors = objective.hypothesis.outputs(theta, objective.rows) - pieces.centre
    if forces is None:
        sides = errors.sign() * (errors.abs() > reach * scale.length / scale.stiffness**0.5)
    else:
        slopes = forces.rows / weights + errors * (scale.stiffness / reach)
        margin = _MARGIN * (pieces.high - pieces.low)
        sides = (slopes > pieces.high - margin).double() - (slopes < pieces.low + margin).double()
    # A row of no weight cannot hold the fit on its kink.
    return torch.where(weights > 0, sides, 2.0 * (errors > 0) - 1)
