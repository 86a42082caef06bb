"""Levenberg-Marquardt: damped Gauss-Newton steps for small nonlinear models."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_erm.problem.problem import Evaluation, Problem
from torch_erm.solvers.base import Solver, State, Tolerance, needs_curvature, relative_residual
from torch_erm.solvers.lbfgs import LBFGS
from torch_erm.solvers.linear_algebra import damped_cholesky, diagonal, rounding_damping, solve
from torch_erm.stacked import dot

_INITIAL_DAMPING = 0.1
_PATIENCE = 500
_AFTER_FAILURE = 4.0
_AFTER_BEST_SUCCESS = 0.2


@dataclass(kw_only=True)
class DampedState(State):
    damping: Tensor
    scales: Tensor
    """`(B, P)`: the shape of the trust region."""
    gain: Tensor
    steps: int
    pace: Tensor
    """A running mean of the decrease per step."""


@dataclass(frozen=True)
class LevenbergMarquardt(Solver[DampedState]):
    """One trial step per iteration, with each problem's own damping.

    Its quadratic model fails on the kinks of a ReLU net, so there it hands over to `LBFGS`.
    """

    def objection(self, problem: Problem) -> str | None:
        if problem.loss.kinked:
            return "a smooth loss"
        return super().objection(problem) or needs_curvature(problem)

    def tolerance(self, problem: Problem) -> Tolerance:
        usual = super().tolerance(problem)
        # A user's own parameters may be the answer, and they settle later than the objective.
        return usual if problem.model.normalised else usual._replace(target=usual.target / 100)

    def default_steps(self, problem: Problem) -> int:
        return LBFGS().default_steps(problem)

    def start(self, problem: Problem, point: Tensor, tol: float) -> DampedState:
        if problem.linear:
            point = problem.sensible_start(point).point
        at = problem.evaluate(point, curvature=True)
        gain = _full_gain(at)
        return DampedState(
            at=at,
            residual=relative_residual(problem, at, gain, super().tolerance(problem).target),
            damping=torch.full_like(gain, _INITIAL_DAMPING),
            scales=_scales(problem, at),
            gain=gain,
            pace=at.size,
            steps=0,
        )

    def step(self, problem: Problem, state: DampedState) -> DampedState:
        at = state.at
        assert at.curvature is not None
        damping = state.damping[:, None] * state.scales
        move = -solve(damped_cholesky(at.curvature, damping), at.gradient)
        predicted = dot(move, damping * move - at.gradient) / 2
        trial = problem.evaluate(at.point + move, curvature=True)
        gain, decrease = _full_gain(trial), at.objective - trial.objective
        # Where rounding hides the decrease, a smaller gradient still shows progress.
        hidden = (decrease.abs() <= at.noise) & (gain < 0.9 * state.gain)
        accepted = ((decrease > 0) & gain.isfinite()) | hidden
        agreement = torch.where(hidden, 1.0, decrease / predicted)
        factor = torch.where(
            accepted, (1 - (2 * agreement - 1) ** 3).clamp(min=_AFTER_BEST_SUCCESS), _AFTER_FAILURE
        )
        at, gain = trial.where(accepted, at), torch.where(accepted, gain, state.gain)
        pace = torch.lerp(state.pace, torch.where(accepted, decrease, 0.0), 0.5)
        blocked = (predicted <= at.noise) & ~accepted
        crawling = pace < 1e-6 * torch.minimum(at.size, 10 * gain)
        return DampedState(
            at=at,
            residual=relative_residual(problem, at, gain, super().tolerance(problem).target),
            stalled=blocked | (crawling & problem.model.normalised) | (state.steps >= _PATIENCE),
            steps=state.steps + 1,
            damping=(state.damping * factor).clamp(min=1e-30),
            scales=torch.maximum(state.scales, _scales(problem, at)),
            gain=gain,
            pace=pace,
        )

    def successor(self, problem: Problem) -> Solver[Any] | None:
        return LBFGS()


def _full_gain(at: Evaluation) -> Tensor:
    """The decrease that an undamped step predicts."""
    assert at.curvature is not None
    factor = damped_cholesky(at.curvature, rounding_damping(at.curvature))
    return dot(at.gradient, solve(factor, at.gradient)) / 2


def _scales(problem: Problem, at: Evaluation) -> Tensor:
    assert at.curvature is not None
    own = diagonal(at.curvature).abs()
    if problem.model.normalised:
        return (own.mean(1, keepdim=True) + at.size[:, None] * 1e-6).expand_as(own)
    # Curvature alone would let a parameter with little effect run off to where it has none.
    relative = at.size[:, None] / torch.where(at.point == 0, 1.0, at.point).square()
    return torch.maximum(own, relative)
