"""A primal-dual interior-point method for losses with two straight arms."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from torch_erm.problem.problem import Evaluation, Problem
from torch_erm.solvers.base import (
    Solver,
    State,
    Tolerance,
    needs_curvature,
    needs_linear,
    needs_rows,
)
from torch_erm.solvers.linear_algebra import damped_cholesky, diagonal, solve

_TO_BOUNDARY = 0.995
_NEARLY_DONE = 1e-8
_WELL_INSIDE = 50
_AHEAD = 1e-3


@dataclass(kw_only=True)
class InteriorState(State):
    """`at.gradient` is that of the Lagrangian."""

    slacks: Tensor
    """`(B, 2, k, n)`: each dual variable's distance to its upper and to its lower bound."""
    parts: Tensor
    """`(B, 2, k, n)`: their multipliers, the positive and negative part of each residual."""
    errors: Tensor
    """`(B, k, n)`: scores less the centres of the loss."""


class _Step(NamedTuple):
    point: Tensor
    slacks: Tensor
    parts: Tensor


@dataclass(frozen=True)
class InteriorPoint(Solver[InteriorState]):
    """Mehrotra's predictor-corrector for hinge, absolute, pinball and Huber losses.

    The residual is the duality gap over the objective.
    """

    near: bool = False
    """Whether the start is already close to the optimum."""

    holds_rows: ClassVar[bool] = True

    def objection(self, problem: Problem) -> str | None:
        if problem.loss.pieces(problem.targets[..., :1]) is None:
            return "the hinge, absolute, pinball or Huber loss"
        lack = super().objection(problem) or needs_linear(problem) or needs_rows(problem)
        return lack or needs_curvature(problem)

    def tolerance(self, problem: Problem) -> Tolerance:
        return Tolerance(1e-10, 1e-7)

    def default_steps(self, problem: Problem) -> int:
        return 500

    def start(self, problem: Problem, point: Tensor, tol: float) -> InteriorState:
        model, pieces = problem.linear, problem.loss.pieces(problem.targets)
        assert model is not None
        assert pieces is not None
        weights = problem.weights[:, None]
        if not self.near:
            # In whitened coordinates this is the least-squares fit, which sets the scale.
            point = model.adjoint((weights * pieces.centre).expand(len(point), -1, -1))
        errors = model.scores(point) - pieces.centre
        spread = _WELL_INSIDE * (weights * errors.abs()).sum(2, keepdim=True)
        if self.near:
            spread = errors.abs().median(2, keepdim=True).values
        spread = spread.clamp(min=1e-100)
        parts = torch.stack([errors.relu(), (-errors).relu()], 1) + spread[:, None]
        # Each dual starts where its two products with the multipliers are equal.
        shares = parts.flip(1) / parts.sum(1, keepdim=True)
        slacks = (shares.transpose(0, 1) * (pieces.high - pieces.low)).transpose(0, 1).contiguous()
        return self._state(problem, point, slacks, parts)

    def step(self, problem: Problem, state: InteriorState) -> InteriorState:
        model, pieces = problem.linear, problem.loss.pieces(problem.targets)
        assert model is not None
        assert pieces is not None
        slacks, parts, weights = state.slacks, state.parts, problem.weights[:, None]
        ratios = parts / slacks
        compliance = (ratios.sum(1) + pieces.softness).reciprocal_()
        matrix = model.uncoupled_curvature(weights * compliance)
        if problem.ridge is not None:
            problem.ridge.add_curvature(matrix)
        each = diagonal(matrix).unflatten(1, (problem.outputs, -1))
        damping = (1e-15 * each.amax(2, keepdim=True).clamp(min=1e-100)).expand_as(each).flatten(1)
        factor = damped_cholesky(matrix, damping)
        balance = state.errors - pieces.softness * (pieces.low + slacks[:, 1])

        def newton(pull: Tensor | None) -> _Step:
            """The step towards `parts · slacks = pull · slacks`."""
            wanted = balance if pull is None else balance - pull[:, 0] + pull[:, 1]
            right = state.at.gradient + model.adjoint(weights * compliance * wanted)
            move = -solve(factor, right)
            dual = compliance * (model.scores(move) + wanted)
            slack_move = torch.stack([-dual, dual], 1)
            part_move = -torch.addcmul(parts, ratios, slack_move)
            return _Step(move, slack_move, part_move if pull is None else part_move + pull)

        def longest(step: _Step) -> Tensor:
            """`(B, 1, k, 1)`: no term couples two outputs, so each is a problem of its own."""
            shrink = torch.minimum(step.slacks / slacks, step.parts / parts).amin((1, 3), True)
            return -_TO_BOUNDARY / shrink.clamp(max=-_TO_BOUNDARY)

        def mean(products: Tensor) -> Tensor:
            return (products * weights[:, None]).sum(3, keepdim=True).mean(1, keepdim=True)

        predictor = newton(None)
        length, now = longest(predictor), mean(slacks * parts)
        then = mean(
            slacks.addcmul(length, predictor.slacks) * parts.addcmul(length, predictor.parts)
        )
        centring = now * (then / now) ** 3
        step = newton((centring - predictor.slacks * predictor.parts) / slacks)
        # An output that is far ahead waits, before rounding spoils it.
        length = longest(step) * (now > _AHEAD * now.amax(2, keepdim=True))
        point = state.at.point + (length[:, 0] * step.point.view_as(each)).flatten(1)
        slacks, parts = slacks.addcmul(length, step.slacks), parts.addcmul(length, step.parts)
        new = self._state(problem, point, slacks, parts)
        # Near the end the system is so ill-conditioned that a step can do harm.
        spent = (state.residual < _NEARLY_DONE) & ~(new.residual < 0.95 * state.residual)
        if spent.any():
            new = state.where(spent, new).replace(at=state.at.where(spent, new.at), stalled=spent)
        return new

    def _state(
        self,
        problem: Problem,
        point: Tensor,
        slacks: Tensor,
        parts: Tensor,
    ) -> InteriorState:
        model, pieces = problem.linear, problem.loss.pieces(problem.targets)
        assert model is not None
        assert pieces is not None
        weights, scores = problem.weights[:, None], model.scores(point)
        errors, dual = scores - pieces.centre, pieces.low + slacks[:, 1]
        risk = (problem.loss.values(scores, problem.targets) * problem.weights).sum(1)
        forces = weights * dual
        gap = risk - (forces * (errors - pieces.softness / 2 * dual)).sum((1, 2))
        objective, infeasibility = risk, model.adjoint(forces)
        if problem.ridge is not None:
            penalty, pull = problem.ridge.value_and_gradient(point)
            objective, infeasibility = risk + penalty, infeasibility + pull
        steepest = problem.loss.lipschitz
        # Whitened coordinates move the scores, and so the errors, by about as much as themselves.
        distance = (weights * errors.abs()).sum((1, 2))
        gap = torch.minimum(gap.abs() + infeasibility.norm(dim=1) * distance, objective)
        steepness = distance.clamp(max=steepest) if pieces.softness else steepest
        exposure = (weights * scores.abs()).sum((1, 2)) * steepness
        noise = 4 * torch.finfo(point.dtype).eps * (objective + exposure)
        residual = gap / (objective + noise / self.tolerance(problem).target).clamp(min=1e-300)
        return InteriorState(
            at=Evaluation(point, objective, risk, objective, noise, infeasibility),
            residual=residual,
            stalled=torch.zeros_like(residual, dtype=torch.bool),
            slacks=slacks,
            parts=parts,
            errors=errors,
        )
