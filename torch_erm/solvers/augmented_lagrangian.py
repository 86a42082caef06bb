"""The method of multipliers with semismooth Newton steps: any convex loss and regularisers.

Each non-smooth part is replaced by its Moreau envelope, shifted by a multiplier. Newton steps
minimise the smooth sum; then the multipliers move and the envelopes tighten.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from torch_erm.losses import Target
from torch_erm.problem.coefficients import Term
from torch_erm.problem.problem import Problem
from torch_erm.solvers.base import (
    Solver,
    State,
    Tolerance,
    needs_curvature,
    needs_linear,
    needs_rows,
    needs_sparse,
)
from torch_erm.solvers.composite import first_order_gap, relative_gap
from torch_erm.solvers.conjugate_gradients import newton_direction, preconditioner_for
from torch_erm.solvers.line_search import zero_of_slope
from torch_erm.solvers.linear_algebra import damped_cholesky, diagonal, solve
from torch_erm.stacked import Stacked, dot, per_member

_TIGHTENING = 5.0
_TIGHTEST = 1e8
_MOST_INNER_STEPS = 40
_PATIENCE = 8


@dataclass
class Envelopes(Stacked):
    """What defines the smooth problem of one round."""

    tightness: Tensor
    curvature: Tensor
    """`(B,)`: the loss's typical curvature, which gives the tightness its units."""
    duals: Tensor | None
    """`(B, k, n)`: the multipliers of a loss with straight arms."""
    multipliers: list[Tensor]
    reaches: list[Tensor]
    """For each term, the squared size of its coefficients per unit of the point."""

    def step(self, index: int) -> Tensor:
        return self.reaches[index] / (self.tightness * self.curvature)[:, None]


class _Forces(NamedTuple):
    """The derivatives of the envelopes, which are also the next multipliers."""

    slopes: Tensor
    pulls: list[Tensor]
    nearest: list[Tensor]


@dataclass(kw_only=True)
class LagrangianState(State):
    point: Tensor
    """The iterate. `at` holds the best feasible point made from one."""
    envelopes: Envelopes
    inner_steps: Tensor
    idle_rounds: Tensor
    round_residual: Tensor


@dataclass(frozen=True)
class AugmentedLagrangian(Solver[LagrangianState]):
    """For linear classes with a constraint, a non-smooth penalty, or both.

    The residual is the duality gap over the objective.
    """

    proximal: ClassVar[bool] = True
    descends: ClassVar[bool] = False
    holds_rows: ClassVar[bool] = True

    def objection(self, problem: Problem) -> str | None:
        if not problem.terms and not _has_arms(problem):
            return "a constraint, a non-smooth penalty, or a loss with straight arms"
        if problem.loss.kinked and not _has_arms(problem):
            return "a convex loss"
        if _matrix_free(problem) and all(term.regulariser.separable for term in problem.terms):
            return None
        return needs_linear(problem) or needs_rows(problem) or needs_curvature(problem)

    def tolerance(self, problem: Problem) -> Tolerance:
        return Tolerance(1e-6, 1e-5) if _matrix_free(problem) else Tolerance(1e-9, 1e-6)

    def default_steps(self, problem: Problem) -> int:
        return 3000

    def start(self, problem: Problem, point: Tensor, tol: float) -> LagrangianState:
        point = problem.sensible_start(point).point
        at = problem.with_penalty(problem.evaluate(problem.feasible(point)))
        ones, duals = torch.ones_like(at.size), None
        curvature = ones * problem.loss.typical_curvature
        if _has_arms(problem):
            duals = point.new_zeros(len(point), problem.outputs, problem.rows)
            if problem.loss.target is Target.REAL:
                curvature = ones * problem.loss.lipschitz**2 / problem.baseline().clamp(min=1e-100)
        multipliers = [torch.zeros_like(term.coefficients.apply(point)) for term in problem.terms]
        tightness = ones
        if duals is None and len(problem.terms) == 1 and problem.terms[0].coefficients.diagonal:
            # At the optimum the multipliers balance the gradient, so a good start gives good ones.
            coefficients = problem.terms[0].coefficients
            factors = coefficients.apply(torch.ones_like(point))
            multipliers, tightness = (
                [-coefficients.apply(at.gradient) / factors.square()],
                100 * ones,
            )
        reaches = [_reach(term, point) for term in problem.terms]
        return LagrangianState(
            at=at,
            residual=ones,
            point=point,
            envelopes=Envelopes(tightness, curvature, duals, multipliers, reaches),
            inner_steps=0 * ones,
            idle_rounds=0 * ones,
            round_residual=ones * torch.inf,
        )

    def step(self, problem: Problem, state: LagrangianState) -> LagrangianState:
        model, envelopes = problem.linear, state.envelopes
        assert model is not None
        point = _newton_step(problem, envelopes, state.point)
        scores = model.scores(point)
        values = [term.coefficients.apply(point) for term in problem.terms]
        forces = _forces(problem, envelopes, scores, values)

        candidate = point
        if problem.penalty is not None:
            candidate = problem.penalty.coefficients.assign(point, forces.nearest[0])
        elif problem.constraint is not None:
            candidate = problem.constraint.coefficients.assign(point, forces.nearest[0])
        if len(problem.terms) > 1:
            candidate = problem.feasible(candidate)
        at = problem.with_penalty(problem.evaluate(candidate))
        outer = (
            at.objective - _lagrangian(problem, envelopes, point, scores, values, forces)
        ).abs()
        inner = first_order_gap(problem, at, _gradient(problem, point, forces))
        residual = relative_gap(problem, at, outer + inner, self.tolerance(problem).target)
        residual = residual.nan_to_num(1.0)

        inner_steps = state.inner_steps + 1
        solved = (inner <= 0.3 * outer) | (inner <= 1e-10 * at.size)
        new_round = solved | (inner_steps >= _MOST_INNER_STEPS) | (point == state.point).all(1)
        tighten = solved & (inner_steps < _MOST_INNER_STEPS / 2)
        tightness = envelopes.tightness * torch.where(tighten, _TIGHTENING, 1.0)
        # Where rounding keeps Newton's method from finishing, a looser envelope has less of it.
        tightness = torch.where(new_round & ~solved, tightness / _TIGHTENING, tightness)
        moved = zip(forces.pulls, envelopes.multipliers, strict=True)
        envelopes = envelopes.replace(
            tightness=tightness.clamp(max=_TIGHTEST),
            duals=None
            if envelopes.duals is None
            else _either(new_round, forces.slopes, envelopes.duals),
            multipliers=[_either(new_round, new, old) for new, old in moved],
        )
        better = (residual < state.residual) | (at.objective < state.at.objective - at.noise)
        residual = torch.where(better, torch.minimum(residual, state.residual), state.residual)
        gained = (residual < 0.7 * state.round_residual) | (residual > 1e-5)
        idle = torch.where(new_round, (state.idle_rounds + 1) * ~gained, state.idle_rounds)
        return LagrangianState(
            at=at.where(better, state.at),
            residual=residual,
            stalled=idle >= _PATIENCE,
            point=point,
            envelopes=envelopes,
            inner_steps=inner_steps * ~new_round,
            idle_rounds=idle,
            round_residual=torch.where(new_round & gained, residual, state.round_residual),
        )


def _has_arms(problem: Problem) -> bool:
    return problem.loss.pieces(problem.targets[..., :1]) is not None


def _matrix_free(problem: Problem) -> bool:
    return not needs_sparse(problem) and not problem.dense


def _either(mask: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(per_member(mask, a), a, b)


def _reach(term: Term, point: Tensor) -> Tensor:
    if term.coefficients.diagonal:
        squares = term.coefficients.apply(torch.ones_like(point)).square()
    else:
        squares = term.coefficients.dense(point).square().sum(2)
    return squares if term.regulariser.separable else squares.log().mean(1, keepdim=True).exp()


def _unclamped_duals(
    problem: Problem, envelopes: Envelopes, scores: Tensor
) -> tuple[Tensor, Tensor]:
    """The duals before they are held to their bounds, and their derivative in the scores."""
    pieces = problem.loss.pieces(problem.targets)
    assert pieces is not None
    assert envelopes.duals is not None
    width = 1 / (envelopes.tightness * envelopes.curvature)[:, None, None]
    rate = 1 / (pieces.softness + width)
    return (scores - pieces.centre + width * envelopes.duals) * rate, rate


def _forces(
    problem: Problem, envelopes: Envelopes, scores: Tensor, values: list[Tensor]
) -> _Forces:
    if (pieces := problem.loss.pieces(problem.targets)) is None:
        slopes = problem.loss.slopes(scores, problem.targets)
    else:
        slopes = _unclamped_duals(problem, envelopes, scores)[0].clamp(pieces.low, pieces.high)  # type: ignore[arg-type]
    pulls, nearest = [], []
    for index, (term, own) in enumerate(zip(problem.terms, values, strict=True)):
        step = envelopes.step(index)
        shifted = own + step * envelopes.multipliers[index]
        nearest.append(term.regulariser.nearest(shifted, step))
        pulls.append((shifted - nearest[-1]) / step)
    return _Forces(slopes, pulls, nearest)


def _gradient(problem: Problem, point: Tensor, forces: _Forces) -> Tensor:
    assert problem.linear is not None
    gradient = problem.linear.adjoint(forces.slopes * problem.weights[:, None])
    for term, pull in zip(problem.terms, forces.pulls, strict=True):
        gradient = gradient + term.coefficients.adjoint(pull)
    return (
        gradient if problem.ridge is None else gradient + problem.ridge.value_and_gradient(point)[1]
    )


def _lagrangian(
    problem: Problem,
    envelopes: Envelopes,
    point: Tensor,
    scores: Tensor,
    values: list[Tensor],
    forces: _Forces,
) -> Tensor:
    """The value at `point` of a convex function that lies below the objective everywhere."""
    if (pieces := problem.loss.pieces(problem.targets)) is None:
        each = problem.loss.values(scores, problem.targets)
    else:
        each = (forces.slopes * (scores - pieces.centre - pieces.softness / 2 * forces.slopes)).sum(
            1
        )
    total = dot(each, problem.weights)
    for term, own, pull, nearest in zip(
        problem.terms, values, forces.pulls, forces.nearest, strict=True
    ):
        total = total + term.regulariser.cost(nearest) + dot(pull, own - nearest)
    return total if problem.ridge is None else total + problem.ridge.value_and_gradient(point)[0]


def _arm_curvatures(problem: Problem, envelopes: Envelopes, scores: Tensor) -> Tensor | None:
    """`(B, k, n)`, for a loss with straight arms."""
    if (pieces := problem.loss.pieces(problem.targets)) is None:
        return None
    duals, rate = _unclamped_duals(problem, envelopes, scores)
    return ((duals > pieces.low) & (duals < pieces.high)) * rate * problem.weights[:, None]


def _term_curvatures(
    problem: Problem, envelopes: Envelopes, values: list[Tensor], point: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The envelopes' curvature: a diagonal, and matrices for the terms that couple coordinates."""
    own, matrices = torch.zeros_like(point), []
    for index, (term, value) in enumerate(zip(problem.terms, values, strict=True)):
        step, coefficients = envelopes.step(index), term.coefficients
        kept = term.regulariser.jacobian(value + step * envelopes.multipliers[index], step)
        if kept.dim() == 2 and coefficients.diagonal:
            own += coefficients.adjoint(
                (1 - kept) / step * coefficients.apply(torch.ones_like(point))
            )
            continue
        rows = coefficients.dense(point)
        removed = rows - (kept[..., None] * rows if kept.dim() == 2 else kept @ rows)
        matrices.append(rows.mT @ (removed / step[..., None]))
    return own, matrices


def _direction(
    problem: Problem,
    envelopes: Envelopes,
    point: Tensor,
    scores: Tensor,
    values: list[Tensor],
    gradient: Tensor,
) -> Tensor:
    model, arms = problem.linear, _arm_curvatures(problem, envelopes, scores)
    assert model is not None
    own, matrices = _term_curvatures(problem, envelopes, values, point)
    # Straight arms leave directions without curvature. This keeps steps along them finite.
    distance = point.norm(dim=1).clamp(min=1e-100)
    floor = (1e-2 * gradient.norm(dim=1) / distance).minimum(1e-3 * envelopes.curvature)[:, None]
    if _matrix_free(problem):
        if arms is None:
            full = problem.loss.curvatures(scores, problem.targets) * problem.weights[:, None, None]
        else:
            full = torch.diag_embed(arms.mT, dim1=1, dim2=2)
        extra = own + problem.ridge_diagonal(point)
        extra = torch.where(extra > 0, extra, floor)
        shape = preconditioner_for(model, full.diagonal(dim1=1, dim2=2).mT, extra)
        return newton_direction(model, full, extra, gradient, shape, 0.1)[0]
    if arms is None:
        matrix = problem.curvature_at(scores)
    else:
        matrix = model.uncoupled_curvature(arms)
        if problem.ridge is not None:
            problem.ridge.add_curvature(matrix)
    diagonal(matrix).add_(own)
    matrix = sum(matrices, matrix)
    damping = floor + 1e-14 * diagonal(matrix).abs() + 1e-200
    return -solve(damped_cholesky(matrix, damping), gradient)


def _newton_step(problem: Problem, envelopes: Envelopes, point: Tensor) -> Tensor:
    model = problem.linear
    assert model is not None
    scores, values = model.scores(point), [term.coefficients.apply(point) for term in problem.terms]
    gradient = _gradient(problem, point, _forces(problem, envelopes, scores, values))
    direction = _direction(problem, envelopes, point, scores, values, gradient)
    score_rate = model.scores(direction)
    weighted_rate = score_rate * problem.weights[:, None]
    rates = [term.coefficients.apply(direction) for term in problem.terms]
    ridge_slope = ridge_rate = torch.zeros_like(point[:, 0])
    if problem.ridge is not None:
        ridge_slope = dot(problem.ridge.value_and_gradient(point)[1], direction)
        ridge_rate = 2 * problem.ridge.value_and_gradient(direction)[0]

    def slope(length: Tensor) -> Tensor:
        moved = [own + length[:, None] * rate for own, rate in zip(values, rates, strict=True)]
        forces = _forces(problem, envelopes, scores + length[:, None, None] * score_rate, moved)
        total = (forces.slopes * weighted_rate).sum((1, 2)) + ridge_slope + length * ridge_rate
        return total + sum(dot(pull, rate) for pull, rate in zip(forces.pulls, rates, strict=True))

    return point + zero_of_slope(slope, dot(gradient, direction))[:, None] * direction
