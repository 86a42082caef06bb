"""The last word on a fit's status, and the warning that goes with it."""

import torch
from torch import Tensor

from torch_erm.problem.build import build_problem
from torch_erm.problem.layout import Params
from torch_erm.problem.modules import float_dtype
from torch_erm.problem.problem import Problem
from torch_erm.problem.statement import Statement
from torch_erm.solvers import Newton
from torch_erm.status import CODE, Status
from torch_erm.training.driver import Run

_AFFORDABLE_NEWTON = 2e9

ADVICE = {
    Status.NO_MINIMISER: (
        "the risk has no minimiser: it keeps falling as the weights grow, because some or all of "
        "the training rows are separable. The returned weights are finite but arbitrary in size. "
        "Add a penalty, such as penalty=penalties.L2(1e-3)."
    ),
    Status.BUDGET: (
        "the steps ran out before convergence. Raise max_steps=, loosen tol=, or add a penalty. A "
        "large network seldom converges: stop it on validation=, or choose its max_steps=."
    ),
    Status.STALLED: (
        "the solver could get no further. Loosen tol=, use float64, or scale the inputs with "
        "erm.Standardize."
    ),
    Status.DIVERGED: (
        "the objective diverged. Lower the learning rate, scale the inputs with erm.Standardize, "
        "or check that the loss is bounded below."
    ),
}


def lacks_minimiser(s: Statement, params: Params) -> Tensor | None:
    """Ask Newton's method, which can tell, about linear problems that another solver ran on."""
    if not s.structure.linear or s.loss.attains_minimum or not s.loss.convex or s.constraint:
        return None
    if not s.loss.smooth or s.train.rows * s.layout.size**2 > _AFFORDABLE_NEWTON:
        return None
    unpenalised = torch.ones(1, dtype=torch.bool)
    if s.penalty is not None and s.layers[0][0] in s.penalised:
        unpenalised = s.penalty.strength[:, 0] == 0
        if not unpenalised.any():
            return None
    # A penalty on the bias alone cannot stop the weights, unless they need the bias to grow too.
    problem, newton = build_problem(s.replace(penalty=None, penalised=()), False, 1), Newton()
    if newton.objection(problem):
        return None
    run = Run(problem, problem.model.encode(params))
    run.minimise(newton, 200)
    found = run.outcome.status == CODE[Status.NO_MINIMISER]
    return found & unpenalised.to(found.device)


def survives_rounding(s: Statement, problem: Problem, params: Params, risk: float) -> bool:
    """Whether the module, holding `params`, is sure to have the risk that the solver found.

    This spares a pass over the data, which only matters where there is much of it.
    """
    linear = problem.linear
    if linear is None or linear.deferred is None or not problem.loss.smooth:
        return False
    eps, some = (
        torch.finfo(float_dtype(s.module)).eps,
        linear.design.x[:, :: problem.rows // 64 + 1],
    )
    weight, bias = linear.names
    terms = some.abs().double() @ params[weight].abs().double().mT + (
        params[bias].abs() if bias else 0
    )
    return float(terms.max()) * eps < (abs(risk) * eps) ** 0.5


def spoiled_by_rounding(problem: Problem, status: Tensor, found: Tensor, held: Tensor) -> Tensor:
    """Which converged fits' modules `held` a risk clearly above the one that the solver `found`."""
    converged = (status == CODE[Status.OPTIMAL]) | (status == CODE[Status.STATIONARY])
    spoiled = converged & ~(held - found <= 1e-3 * found.abs())
    if not spoiled.any():
        return spoiled
    baseline = problem.baseline()
    return spoiled & ~(held - found <= 1e-7 * torch.where(baseline > 0, baseline, 1.0))
