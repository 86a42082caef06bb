"""A solver's answer, refined and verified by Newton's method on the optimality condition."""

import contextlib
import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_erm.checks import fits_in_memory
from torch_erm.implicit.autograd import gradient, leaf, noise, pull_back
from torch_erm.implicit.conditions import Conditions, Forces
from torch_erm.implicit.errors import (
    DEGENERATE,
    INDEFINITE,
    NO_SECOND_DERIVATIVE,
    ON_A_KINK,
    DerivativeError,
)
from torch_erm.implicit.objective import Objective
from torch_erm.implicit.system import Frame, Scaled, System, Whitened
from torch_erm.problem.problem import Problem

_REACHES = (1e-6, 1e-4, 1e-8)
"""How near a kink a solver's answer may be taken to lie on it, in the order of trial."""
_MOST_STEPS = 12
_PROJECTIONS = 500
_MOST_DENSE = 2000
_MOST_FOR_MATRIX = 4e10
"""Multiplications, as is the next."""
_WORTH_FLOAT32 = 1e8
_MOST_ROUGH_INVERSE = 1e4
"""The largest trace of the inverse at which a float32 Hessian still gives a few digits."""


class Residual:
    """The optimality condition at one point, with its graph."""

    def __init__(self, conditions: Conditions, theta: Tensor, multipliers: Tensor) -> None:
        self.at, self.entries = leaf(theta), conditions.objective.entries
        parts = conditions.evaluate(self.at)
        self.scores, self.held = parts.scores.detach(), parts.held
        rest = parts.cost + multipliers @ parts.held if len(multipliers) else parts.cost
        self.of_risk, self.of_rest = (gradient(v, self.at, True) for v in (parts.risk, rest))
        self.slope = self.of_risk + self.of_rest

    def hessian(self, moves: Tensor) -> Tensor:
        return pull_back(self.slope, self.at, moves, self.entries)

    def penalty_hessian(self, moves: Tensor) -> Tensor:
        return pull_back(self.of_rest, self.at, moves, len(self.at))

    def jacobian(self, pins: int) -> Tensor:
        if not (count := len(self.held) - pins):
            return self.at.new_zeros(0, len(self.at))
        fits_in_memory(
            "the kinks and bounds on which the fit lies", count, max(len(self.at), count)
        )
        axes = torch.eye(count, dtype=self.at.dtype, device=self.at.device)
        return pull_back(self.held[pins:], self.at, axes, self.entries)


@dataclass
class Optimum:
    theta: Tensor
    residual: Residual
    system: System


def refine(objective: Objective, theta: Tensor, problem: Problem | None, rough: bool) -> Optimum:
    """The strict local minimiser at `theta`, or a `DerivativeError`.

    A whitened `problem` lends its coordinates, outside whose span nothing moves. `rough`
    allows a float32 Hessian, which pays where there are only a few solves to refine.
    """
    s = objective.statement
    if s.loss.kinked and s.loss.pieces(objective.y[:, :1]) is None:
        raise DerivativeError(
            f"loss {s.loss.name} has no usable derivative at its kinks; use losses.hinge, "
            "losses.absolute, losses.pinball or a smooth loss"
        )
    errors = []
    try:
        newton = _Newton(objective, theta, problem, rough)
        for reach in _REACHES[: None if newton.has_faces else 1]:
            try:
                return newton.run(reach)
            except DerivativeError as error:
                errors.append(error)
    except RuntimeError as error:
        if "derivative" in str(error) or "differentiate" in str(error):
            raise DerivativeError(f"{NO_SECOND_DERIVATIVE} ({error})") from error
        raise
    raise errors[0]


def most_dense(objective: Objective) -> int:
    """The most parameters for which a Hessian is formed from products with it."""
    cost = len(objective.rows) * objective.hypothesis.layout.size
    return min(int(_MOST_FOR_MATRIX / cost), _MOST_DENSE)


def _within(system: System, multipliers: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Multipliers of the same force within the limits, if alternating projections find any."""
    for _ in range(_PROJECTIONS):
        excess = multipliers - multipliers.clamp(low, high)
        if (excess.abs() <= 1e-3 * (high - low)).all():
            break
        multipliers = multipliers - 1.9 * system.forceless(excess)
    return multipliers


class _Newton:
    def __init__(
        self, objective: Objective, start: Tensor, problem: Problem | None, rough: bool
    ) -> None:
        self.objective, self.start, self.problem, self.rough = objective, start, problem, rough
        self.scale = objective.scale(start)
        self.gauge = objective.gauge(start, self.scale)
        self.units = functools.cache(
            lambda: objective.units(start, self.scale).index_fill(0, self.gauge.dead, 1.0)
        )
        self.has_faces = objective.statement.proximal or objective.loss.kinked
        loss, narrow = objective.loss, objective.hypothesis.dtype != torch.float64
        self.trusted = objective.hypothesis.linear and (loss.smooth or loss.kinked)
        self.tol, self.solve_tol = (1e-4, 1e-5) if narrow else (2e-7, 1e-11)

    def run(self, reach: float) -> Optimum:
        theta, forces, before = self.start, None, torch.inf
        conditions = self._conditions(theta, reach, None)
        for step in range(_MOST_STEPS):
            residual = Residual(conditions, theta, conditions.multipliers)
            if not step and not self.trusted:
                self._check_hessian(conditions, residual)
            system = self._system(conditions, residual)
            right = torch.cat([residual.slope, residual.held]).detach()
            move, change = system.solve(-right, refined=False).split(
                [len(theta), len(residual.held)]
            )
            theta, multipliers = theta + move, conditions.multipliers + change
            if system.redundant:
                multipliers = _within(system, multipliers, *conditions.limits())
            moved = self._length(system, move, right) / self.scale.length
            # Rounding may stop the steps early, and only a kink could mimic that.
            settled = moved <= self.tol or (self.trusted and before / 2 < moved < 1e-4)
            if not moved < torch.inf:
                break
            used, before = conditions, moved
            if self.has_faces:
                # The curvature of a constraint needs a multiplier that an earlier step found.
                settled &= forces is not None
                forces = used.forces(theta, multipliers)
                conditions = self._conditions(theta, reach, forces)
                settled &= conditions.agrees_with(used)
            if settled:
                if len(multipliers):
                    residual = Residual(used, theta, multipliers)
                    if not self._feasible(system, residual.held.detach()):
                        break
                system.probe()
                self._check_dead(residual)
                return Optimum(theta, residual, system)
        raise DerivativeError(DEGENERATE if self.trusted and self.has_faces else ON_A_KINK)

    def _conditions(self, theta: Tensor, reach: float, forces: Forces | None) -> Conditions:
        return Conditions(self.objective, theta, self.scale, self.units, reach, forces, self.gauge)

    def _system(self, conditions: Conditions, residual: Residual) -> System:
        places, problem = conditions.places, self.problem
        jacobian = residual.jacobian(len(places))

        def system(frame: Frame) -> System:
            return System(frame, residual.hessian, places, jacobian, self.solve_tol)

        if problem is None:
            return system(Scaled(self.units(), places, most_dense(self.objective)))
        assert problem.linear is not None
        worthwhile = self.rough and problem.curvature_cost > _WORTH_FLOAT32
        if worthwhile and problem.linear.suits_float32:
            with contextlib.suppress(DerivativeError):
                found = system(self._whitened(problem, residual, torch.float32))
                if found.half is not None and found.half.square().sum() < _MOST_ROUGH_INVERSE:
                    return found
        return system(self._whitened(problem, residual, torch.float64))

    @torch.no_grad()
    def _whitened(self, problem: Problem, residual: Residual, dtype: torch.dtype) -> Whitened:
        linear, layout = problem.linear, self.objective.hypothesis.layout
        assert linear is not None
        scores = residual.scores[None]
        if problem.rows != scores.shape[2]:
            scores = linear.scores(linear.encode(layout.unflatten(residual.at[None])))
        axes = torch.eye(linear.size, dtype=scores.dtype, device=scores.device)
        basis = layout.flatten(linear.decode(axes), torch.float64)
        return Whitened(basis, problem.curvature_at(scores, dtype)[0], dtype == torch.float32)

    def _length(self, system: System, move: Tensor, right: Tensor) -> float:
        if self.problem is None:
            return float((move / self.units()).norm())
        slope = system.frame.reduce(right[None, : len(move)])
        assert system.half is not None
        return float((slope @ system.half.T).norm())

    def _feasible(self, system: System, held: Tensor) -> bool:
        """More equations than parameters may have no common solution."""
        if not self.has_faces:
            return True
        allowed = self.tol * self.scale.length * (system.jacobian * self.units()).norm(dim=1)
        return bool((held[len(system.pinned) :].abs() <= allowed).all())

    def _check_dead(self, residual: Residual) -> None:
        """A parameter that has no effect alone may have one together with another."""
        if len(dead := self.gauge.dead):
            move = torch.zeros_like(self.start).index_copy(0, dead, noise(self.start, len(dead)))
            if (residual.hessian(move[None]) * self.units()).norm() > 1e-4 * self.scale.length:
                raise DerivativeError(INDEFINITE)

    def _check_hessian(self, conditions: Conditions, residual: Residual) -> None:
        """Compare it with a finite difference: autograd silently skips what it cannot follow."""
        units, theta = self.units(), residual.at.detach()
        direction = units * noise(theta, len(theta)) * (self.scale.length / len(theta) ** 0.5)
        expected = residual.hessian(direction[None])[0]
        allowed = 1e-3 * (units * expected).norm() + 1e-7 * self.scale.length
        for width in (1e-5, 1e-7, 1e-3, 1e-9):
            ahead, behind = (
                Residual(conditions, theta + own * direction, conditions.multipliers).slope.detach()
                for own in (width, -width)
            )
            if (units * ((ahead - behind) / (2 * width) - expected)).norm() <= allowed:
                return
        raise DerivativeError(f"{ON_A_KINK} If they are smooth, {NO_SECOND_DERIVATIVE}")
