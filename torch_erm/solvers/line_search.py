"""A batched line search in which every problem has its own step length."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_erm.problem.problem import Evaluation, Problem
from torch_erm.stacked import dot

_TRIALS = 50
_SUFFICIENT_DECREASE = 1e-4
_FLATTENING = 0.9


def sufficient(
    origin: Evaluation, trial: Evaluation, slope: Tensor, length: Tensor, new_slope: Tensor
) -> Tensor:
    """Armijo's condition or, where rounding hides the change, a slope that has shrunk."""
    change = trial.objective - origin.objective
    hidden = (change <= origin.noise) & (new_slope.abs() <= -_FLATTENING * slope)
    return ((change < _SUFFICIENT_DECREASE * length * slope) | hidden) & new_slope.isfinite()


def line_search(
    problem: Problem,
    at: Evaluation,
    direction: Tensor,
    *,
    wolfe: bool,
    visit: Callable[[Tensor, Evaluation, Tensor], None] | None = None,
) -> tuple[Evaluation, Tensor]:
    """Step along `direction`. Return the new evaluation and which members found a step.

    `wolfe` adds the weak Wolfe condition, which, unlike the strong one, can be met across a kink.
    `visit` is shown each trial's members, its evaluation, and which are past the minimum.
    """
    members = torch.arange(len(direction), device=direction.device)
    slope = dot(at.gradient, direction)
    length, low = torch.ones_like(slope), torch.zeros_like(slope)
    high = torch.full_like(slope, torch.inf)
    origin = best = at.replace(scores=None)
    moved = torch.zeros_like(slope, dtype=torch.bool)
    for attempt in range(_TRIALS):
        trial = problem.evaluate(torch.addcmul(origin.point, length[:, None], direction))
        new_slope = dot(trial.gradient, direction)
        lower = sufficient(origin, trial, slope, length, new_slope)
        if visit is not None:
            visit(members, trial, new_slope > 0)
        done = lower & (new_slope >= _FLATTENING * slope) if wolfe else lower
        if attempt == 0 and done.all():
            return trial, done
        best = best.put(members, trial.where(lower, best.select(members)))
        moved[members] |= lower
        low, high = torch.where(lower, length, low), torch.where(lower, high, length)

        change, promised = trial.objective - origin.objective, length * slope
        parabola = (promised / (2 * (promised - change))).nan_to_num(0.0).clamp(0.1, 0.5)
        inward = torch.where(low > 0, (low + high) / 2, length * parabola)
        length = torch.where(high.isfinite(), inward, 3 * length)
        searching = ~done & ((high - low) * -slope > origin.noise / 4)
        if not searching.all():
            keep = searching.nonzero()[:, 0]
            if not len(keep):
                break
            problem, origin, members = problem.select(keep), origin.select(keep), members[keep]
            direction, slope = direction[keep], slope[keep]
            length, low, high = length[keep], low[keep], high[keep]
    return best, moved


def zero_of_slope(slope: Callable[[Tensor], Tensor], initial: Tensor, flat: float = 0.3) -> Tensor:
    """Lengths near the minimum along a line, from the rising `slope` of a convex function.

    No values are compared, so it works where rounding hides their differences.
    """
    low, low_slope = torch.zeros_like(initial), initial
    high, high_slope = torch.full_like(initial, torch.inf), -initial
    length, done = torch.ones_like(initial), ~(initial < 0)
    for attempt in range(_TRIALS):
        found = slope(length)
        done = done | ((found >= flat * initial) & (found <= -1e-3 * initial))
        if done.all():
            return length * (initial < 0)
        short = found < 0
        low, low_slope = torch.where(short, length, low), torch.where(short, found, low_slope)
        high, high_slope = torch.where(short, high, length), torch.where(short, high_slope, found)
        share = (low_slope / (low_slope - high_slope)).nan_to_num(0.0).clamp(0.02, 0.98)
        # Every third trial bisects, since secants creep where the slope jumps.
        inward = torch.lerp(low, high, share if attempt % 3 < 2 else torch.full_like(share, 0.5))
        length = torch.where(done, length, torch.where(high.isfinite(), inward, 4 * length))
    return torch.where(done, length, low) * (initial < 0)
