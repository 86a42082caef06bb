"""Telling a minimum that is not attained from one that has been reached."""

import torch
from torch import Tensor

from torch_erm.problem.problem import Evaluation, Problem

_NEGLIGIBLE_GAIN = 1e-10
_LONG_STEP = 0.25
_FAR = 1e4
_FADED = 1e-2


def follow_ray(
    problem: Problem,
    at: Evaluation,
    direction: Tensor,
    gain: Tensor,
    residual: Tensor,
    initial_size: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Look far along Newton steps that gain nothing and yet move some score by a lot.

    Near a minimiser, steps shrink with the gain. They stay long only on the tail of a loss, when
    some rows can be pushed to infinite margin. If the objective is level far along the step,
    there is no minimiser. If it is lower, an outlier hid the way, and the step is lengthened.

    Returns the steps, which members have no minimiser, and the residuals: a step that is still
    long has not converged, however little it gains.
    """
    unbounded = torch.zeros_like(gain, dtype=torch.bool)
    suspect = gain <= _NEGLIGIBLE_GAIN * initial_size
    if suspect.any():
        # In whitened coordinates no score moves by much more than this.
        most = (problem.total_rows / problem.loss.typical_curvature) ** 0.5
        suspect &= direction.norm(dim=1) * most >= _LONG_STEP
    members = suspect.nonzero()[:, 0]
    if not len(members):
        return direction, unbounded, residual
    part, here, step = problem.select(members), at.select(members), direction[members]
    reach = part.reach(step)
    leap = step * (_FAR / reach.clamp(min=_LONG_STEP))[:, None]
    there = part.evaluate(here.point + leap)
    change, level = there.objective - here.objective, 1e3 * gain[members] + there.noise
    penalty, far_penalty = here.objective - here.risk, there.objective - there.risk
    long = reach >= _LONG_STEP
    free = far_penalty <= 1.01 * penalty + here.noise
    flat = (change.abs() <= level) & (change <= here.noise + gain[members])
    # Rows deep in the tail may drift back, and spoil the leap. Then the gain fades to nothing.
    faded = (gain[members] <= _FADED * here.noise) & (change >= -level)
    unbounded[members] = long & free & (flat | faded)
    leap = torch.where((long & (change < -level))[:, None], leap, step)
    residual = residual.index_copy(
        0, members, torch.where(long, residual[members].clamp(min=1e-4), residual[members])
    )
    return direction.index_copy(0, members, leap), unbounded, residual
