"""The last word on a fit's status, and the warning that goes with it."""

import torch

from torch_erm.problem.build import build_problem
from torch_erm.problem.layout import Params
from torch_erm.problem.modules import float_dtype
from torch_erm.problem.problem import Problem
from torch_erm.solvers import Newton
from torch_erm.status import Status
from torch_erm.training.driver import STATUSES, Run
from torch_erm.training.task import Task

_AFFORDABLE_NEWTON = 2e9


def lacks_minimiser(task: Task, params: Params) -> bool:
    """Ask Newton's method, which can tell, about a linear problem that another solver ran on."""
    s = task.statement
    if not s.structure.linear or s.loss.attains_minimum or not s.loss.convex:
        return False
    if s.layout.trainable[0] in s.penalised:
        return False
    if len(task.train.x) * s.layout.size**2 > _AFFORDABLE_NEWTON:
        return False
    problem, newton = build_problem(s, own_coordinates=False, members=1), Newton()
    if newton.objection(problem):
        return False
    run = Run(problem, problem.model.encode(params))
    run.minimise(newton, 200)
    return STATUSES[int(run.outcome.status)] is Status.NO_MINIMISER


def survives_rounding(task: Task, problem: Problem, params: Params, risk: float) -> bool:
    """Whether the module, holding `params`, is sure to have the risk that the solver found."""
    linear, module = problem.linear, task.statement.module
    if linear is None or linear.whitened or not problem.loss.quadratic:
        return False
    eps, some = torch.finfo(float_dtype(module)).eps, linear.design.x[:, :: problem.rows // 64 + 1]
    weight, bias = linear.names
    terms = some.abs().double() @ params[weight].abs().mT + (params[bias].abs() if bias else 0)
    return float(terms.max()) * eps < (risk * eps) ** 0.5


def spoiled_by_rounding(problem: Problem, found: float, held: float) -> bool:
    """Whether the risk that the module `held` is clearly above the one that the solver `found`."""
    if held - found <= 1e-3 * abs(found):
        return False
    return not held - found <= 1e-7 * float(problem.baseline()[0])


def warning_for(status: Status, solver: str, steps: int, residual: float) -> str | None:
    if status is Status.NO_MINIMISER:
        return (
            "the risk has no minimiser: it keeps falling as the weights grow, because some or all "
            "of the training rows are separable. The returned weights are finite but arbitrary in "
            "size. Add a penalty, such as penalty=penalties.L2(1e-3)."
        )
    if status is Status.BUDGET:
        return (
            f"{solver} used its {steps:,} steps without converging (residual {residual:.1e}). "
            "Raise max_steps=, loosen tol=, or add a penalty."
        )
    if status is Status.STALLED:
        return (
            f"{solver} could get no further than residual {residual:.1e}. Loosen tol=, use "
            "float64, or scale the inputs with erm.Standardize."
        )
    return None
