"""Proximal gradient steps with Barzilai-Borwein lengths, for a smooth loss and one regulariser."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_erm.problem.problem import Evaluation, Problem
from torch_erm.solvers import face_newton
from torch_erm.solvers.augmented_lagrangian import AugmentedLagrangian
from torch_erm.solvers.base import Solver, State, Tolerance
from torch_erm.solvers.composite import first_order_gap, relative_gap
from torch_erm.solvers.lbfgs import LBFGS
from torch_erm.stacked import dot

_MEMORY = 10


@dataclass(kw_only=True)
class ProximalState(State):
    length: Tensor
    recent: Tensor
    """`(B, _MEMORY)`: the last objectives. A step need only improve on the worst of them."""
    shape: Tensor
    """`(B, P)`: each coordinate's share of the step length."""
    coefficient_shape: Tensor
    """The same for the regulariser's coefficients."""
    tol: float
    steps: int


@dataclass(frozen=True)
class ProximalGradient(Solver[ProximalState]):
    """One gradient and one proximal map per step.

    Where it is slow, it hands a linear problem to `AugmentedLagrangian`, and others to `LBFGS`.
    """

    proximal: ClassVar[bool] = True
    descends: ClassVar[bool] = False

    def objection(self, problem: Problem) -> str | None:
        if len(problem.terms) != 1:
            return "one non-smooth penalty or one constraint"
        if problem.loss.kinked:
            return "a smooth loss"
        if not problem.terms[0].coefficients.diagonal:
            return "a model that is not a Polynomial"
        return super().objection(problem)

    def tolerance(self, problem: Problem) -> Tolerance:
        if problem.model.dtype != torch.float64:
            return Tolerance(1e-3, 1e-2)
        return Tolerance(1e-7, 1e-6) if problem.convex else Tolerance(1e-5, 1e-4)

    def default_steps(self, problem: Problem) -> int:
        return 20_000

    def successor(self, problem: Problem) -> Solver[Any] | None:
        candidates: list[Solver[Any]] = [AugmentedLagrangian()] if problem.linear else [LBFGS()]
        return next((solver for solver in candidates if not solver.objection(problem)), None)

    def start(self, problem: Problem, point: Tensor, tol: float) -> ProximalState:
        if problem.linear is not None:
            point = problem.sensible_start(point).point
        at = problem.with_penalty(problem.evaluate(problem.feasible(point)))
        (term,), ones = problem.terms, torch.ones_like(point)
        squares = term.coefficients.apply(ones).square()
        # A coupled regulariser needs one step length for all of its coefficients.
        wanted = squares if term.regulariser.separable else squares.amin(1, keepdim=True)
        shape = term.coefficients.assign(ones, wanted / squares.sqrt())
        return ProximalState(
            at=at,
            residual=torch.ones_like(at.size),
            length=torch.full_like(at.size, 0.1 / problem.loss.typical_curvature),
            recent=at.objective[:, None].repeat(1, _MEMORY),
            shape=shape,
            coefficient_shape=wanted,
            tol=tol,
            steps=0,
        )

    def step(self, problem: Problem, state: ProximalState) -> ProximalState:
        at, length = state.at, state.length[:, None]
        lengths = length * state.shape
        point = problem.terms[0].nearest(
            at.point - lengths * at.gradient, length * state.coefficient_shape
        )
        trial = problem.with_penalty(problem.evaluate(point))
        move, change = point - at.point, trial.gradient - at.gradient
        pull = move / lengths
        squared, curvature = dot(move, pull), dot(move, change)
        accepted = trial.objective <= state.recent.amax(1) - 1e-4 * squared + at.noise
        # Alternating the long and the short Barzilai-Borwein length is steadier than either.
        ratio = (
            squared / curvature if state.steps % 2 else curvature / dot(change * lengths, change)
        )
        ratio = torch.where(curvature > 0, ratio.clamp(1e-4, 1e4), 2.0)
        # The proximal map's optimality condition makes this a subgradient at the new point.
        gap = first_order_gap(problem, trial, change - pull)
        residual = relative_gap(problem, trial, gap, self.tolerance(problem).target)
        lost_in_rounding = ~move.any(1) & (_resolution(at, lengths) > 1e-9 * at.size)
        residual = torch.where(accepted & ~lost_in_rounding, residual, state.residual)
        at, steps = trial.where(accepted, at), state.steps + 1
        whole = problem.undivided() if steps % _face_interval(problem) == 0 else None
        if whole is not None and face_newton.applies_to(whole):
            term, ones = problem.terms[0], torch.ones_like(point)
            before = term.coefficients.apply(state.at.point - lengths * state.at.gradient)
            kept = term.regulariser.jacobian(before, length * state.coefficient_shape)
            kept = term.coefficients.assign(ones, kept * term.coefficients.apply(ones))
            better = face_newton.face_step(whole, trial, change - pull, kept, lengths)
            improved = (better.objective < at.objective) & (residual > state.tol)
            at = better.where(improved, at)
            state = state.replace(
                recent=torch.where(improved[:, None], at.objective[:, None], state.recent)
            )
        slow = steps == _patience(problem) and self.successor(problem) is not None
        return state.replace(
            at=at,
            residual=residual,
            stalled=lost_in_rounding | slow,
            length=state.length * torch.where(accepted, ratio, 0.25),
            recent=torch.cat([state.recent[:, 1:], at.objective[:, None]], 1),
            steps=steps,
        )


def _face_interval(problem: Problem) -> int:
    """About as many steps as cost the same as one Newton step on a face."""
    return max(min(problem.model.size, problem.rows) // 6, 20)


def _patience(problem: Problem) -> int:
    """The steps that cost about as much as the factorisations of the successor would."""
    size = problem.model.size
    if not problem.linear or problem.linear.sparse:
        return 300
    return min(max(int(4 * size * (1 + size / problem.rows)), 100), 15_000)


def _resolution(at: Evaluation, lengths: Tensor) -> Tensor:
    """The gap that a step of these lengths could hide in the rounding of the point."""
    return dot(at.point / lengths, at.point) * torch.finfo(lengths.dtype).eps
