"""A Newton step in the coordinates that a separable regulariser leaves free."""

import torch
from torch import Tensor

from torch_erm.problem.problem import Evaluation, Problem
from torch_erm.solvers.linear_algebra import damped_cholesky, diagonal

_MOST_FREE = 1500
_LENGTHS = (1.0, 0.3, 0.05)


def applies_to(problem: Problem) -> bool:
    dense = problem.linear is not None and not problem.linear.sparse
    return (
        dense and problem.convex and problem.outputs == 1 and problem.terms[0].regulariser.separable
    )


def face_step(
    problem: Problem, at: Evaluation, subgradient: Tensor, kept: Tensor, lengths: Tensor
) -> Evaluation:
    """A better evaluation where there is one. Conditioning does not slow this step.

    `kept` is the derivative of the proximal map that gave `at`, for step `lengths`: zero for a
    coordinate that sits on a kink or a bound.
    """
    model, term = problem.linear, problem.terms[0]
    assert model is not None
    scores = model.scores(at.point)
    curvatures = problem.loss.curvatures(scores, problem.targets)[:, 0, 0] * problem.weights
    extra = (1 / kept - 1) / lengths + problem.ridge_diagonal(at.point)
    penalised = term.coefficients.adjoint(term.coefficients.apply(torch.ones_like(at.point))) != 0
    x, direction = model.design.x, torch.zeros_like(at.point)
    shared = None
    if (
        problem.loss.quadratic
        and len(x) == len(problem.weights) == 1
        and x.shape[2] <= 2 * x.shape[1]
    ):
        shared = model.design.gram(curvatures[:1], torch.float64)[0]
    for member in range(len(direction)):
        free = kept[member].nonzero()[:, 0]
        if not 0 < len(free) <= _MOST_FREE:
            continue
        if shared is None:
            columns = x[member % len(x)][:, free]
            matrix = columns.T @ (columns * curvatures[member, :, None])
        else:
            matrix = shared[free][:, free]
        point, slope = at.point[member, free], subgradient[member, free]
        damping = extra[member, free] + 1e-8 * diagonal(matrix[None]).mean() + 1e-200
        kinked = penalised[member, free] & (problem.penalty is not None)
        direction[member, free] = _within_signs(matrix, damping, point, slope, kinked)

    best = at
    for length in _LENGTHS:
        point = at.point + length * direction
        if problem.penalty is not None:
            point = point.masked_fill(penalised & (point * at.point < 0), 0.0)
        trial = problem.with_penalty(problem.evaluate(problem.feasible(point)))
        best = trial.where(trial.objective < best.objective, best)
    return best


def _within_signs(
    matrix: Tensor, damping: Tensor, point: Tensor, slope: Tensor, kinked: Tensor
) -> Tensor:
    """Newton's step, bent so that each weight it would flip stops at zero and stays there."""
    inverse = torch.cholesky_inverse(damped_cholesky(matrix[None], damping[None]))[0]
    here, rest = point.clone(), -inverse @ slope
    passive, held = ~kinked | (point == 0), []
    corrections = torch.empty_like(inverse)
    for count in range(len(point)):
        fastest = (rest / here).masked_fill_(passive, 0).min(0)
        pace, first = float(fastest.values), int(fastest.indices)
        if not pace < -1:
            break
        # Holding one more coordinate fixed is a rank-one change to the step and to the inverse.
        earlier = corrections[:count]
        column = torch.addmv(inverse[first], earlier.T, earlier[:, first], alpha=-1)
        if not (pivot := float(column[first])) > 0:
            break
        torch.mul(column, pivot**-0.5, out=corrections[count])
        here.sub_(rest, alpha=1 / pace)
        rest.sub_(column, alpha=float(rest[first]) / pivot).mul_(1 + 1 / pace)
        passive[first] = True
        held.append(first)
    here += rest
    here[held] = 0
    return (here - point).nan_to_num(0.0, 0.0, 0.0)
