"""Fitting one module."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torch_erm.checks import real_number, whole_number
from torch_erm.losses import LossLike
from torch_erm.penalties import L2
from torch_erm.problem.build import build_problem
from torch_erm.problem.chain import ChainModel
from torch_erm.problem.layout import load, named_tensors
from torch_erm.problem.modules import float_dtype
from torch_erm.problem.problem import Problem
from torch_erm.reporting.progress import ProgressBar
from torch_erm.reporting.tensorboard import RunLog
from torch_erm.solvers import Newton, Solver
from torch_erm.status import ConvergenceWarning, DivergenceError, Status
from torch_erm.training import choice, verdict
from torch_erm.training.driver import STATUSES, Progress, Run
from torch_erm.training.environment import Device, resolve_device, seeded
from torch_erm.training.recorder import Recorder
from torch_erm.training.result import Result
from torch_erm.training.starts import Redraw
from torch_erm.training.summary import hyperparameters, picture
from torch_erm.training.task import Task, check_module, prepare


def fit(
    model: nn.Module,
    loss: LossLike,
    data: Any,
    *,
    test: Any = None,
    weights: Any = None,
    test_weights: Any = None,
    penalty: L2 | None = None,
    solver: Solver[Any] | None = None,
    restarts: int | None = None,
    init: Literal["current", "fresh"] | None = None,
    metrics: Iterable[LossLike] | None = None,
    classes: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    device: Device = None,
    seed: int = 0,
) -> Result:
    """Minimise the weighted mean of `loss` on `data = (x, y)`, plus `penalty`, over `model`.

    The module is trained in place. Bad input leaves it untouched; a later failure or Ctrl-C
    leaves the best finite weights, and raises.

    Args:
        test: `(x, y)` on which to report risk. It never influences the fit.
        weights, test_weights: one number per row, normalised by their sum.
        solver: by default, chosen from the problem's structure.
        restarts: the number of starts. By default up to 32 for a small `ReLUNet`, else 1.
        init: where the first start is: the module's `"current"` weights, or `"fresh"` ones.
        metrics: further losses to report, such as `losses.zero_one`.
        classes: the labels, in the order of the outputs. By default they are sorted.
        tol: the residual at which to stop.
        max_steps: the budget of iterations; for `FirstOrder`, of epochs.
        log_dir: where to write for TensorBoard. A used folder is never written to again.
        progress: whether to show a bar. By default, after two seconds in a terminal or notebook.
        device: where to compute, and where `result.model` lives. By default, the module's.
        seed: for fresh starts, shuffling and dropout. Global generators are left as they were.

    >>> import torch_erm as erm
    >>> result = erm.fit(erm.Affine(1), erm.losses.squared, ([0, 1, 2], [1, 3, 5]))
    >>> result.status, result.predict([10]).round().item()
    (Status.OPTIMAL, 21.0)
    """
    check_module(model)
    if solver is not None and not isinstance(solver, Solver):
        raise TypeError(
            f"solver must be one such as solvers.LBFGS() or solvers.FirstOrder(torch.optim.Adam), "
            f"not {solver!r}"
        )
    if init not in (None, "current", "fresh"):
        raise ValueError(f"init must be 'current' or 'fresh', not {init!r}")
    restarts = None if restarts is None else whole_number("restarts", restarts)
    max_steps = None if max_steps is None else whole_number("max_steps", max_steps)
    tol = None if tol is None else real_number("tol", tol)
    seed = whole_number("seed", seed, minimum=0)
    where = resolve_device(device, model)
    with torch.inference_mode(False), torch.no_grad(), seeded(seed, where):
        task = prepare(
            model,
            loss,
            data,
            test=test,
            weights=weights,
            test_weights=test_weights,
            penalty=penalty,
            metrics=metrics,
            classes=classes,
            device=where,
        )
        statement, chosen = task.statement, solver or choice.minibatch_default(task.statement)
        searching = restarts is None
        restarts = restarts or (1 if chosen else choice.default_restarts(statement))
        problem = build_problem(statement, bool(chosen and chosen.own_coordinates), restarts)
        chosen = chosen or choice.choose_solver(problem)
        choice.check_solver(chosen, problem, statement)
        start = _starts(task, problem, restarts, init == "fresh")
        if solver is None:
            start = _after_surrogate(problem, start)
        asked = [steps for steps in (max_steps, chosen.chosen_steps) if steps is not None]
        run = Run(problem, start, restarts, tol)
        if searching and restarts > 1:
            assert isinstance(problem.model, ChainModel)
            run.vary = functools.partial(_vary, task, problem.model)
        with contextlib.ExitStack() as stack:
            log = (
                None
                if log_dir is None
                else stack.enter_context(RunLog(log_dir, task.test is not None))
            )
            if log is not None:
                log.describe(hyperparameters(task, chosen, restarts, seed))
            if progress is not False:
                bar = stack.enter_context(ProgressBar(forced=bool(progress)))
                run.observers.append(lambda now: _show(bar, now))
            result, complaint = _train(model, task, run, chosen, min(asked, default=None), log)
    if complaint:
        warnings.warn(complaint, ConvergenceWarning, stacklevel=2)
    return result


def _starts(task: Task, problem: Problem, restarts: int, fresh: bool) -> Tensor:
    module, layout = task.statement.module, task.statement.layout
    starts = [] if fresh else [problem.model.encode(layout.read(module))]
    if draws := restarts - len(starts):
        remedy = "pass init='current'" + " and leave out restarts=" * (restarts > 1)
        starts.append(problem.model.encode_draw(Redraw(module, layout, remedy)(draws)))
    return torch.cat(starts)


def _vary(task: Task, model: ChainModel, winners: Tensor) -> Tensor:
    """Starts for a further round: half near the winner, and half fresh."""
    starts = model.vary(winners)
    redraw = Redraw(task.statement.module, task.statement.layout, "")
    starts[::2] = model.encode_draw(redraw(len(starts[::2])))
    return starts


def _after_surrogate(problem: Problem, start: Tensor) -> Tensor:
    """A loss that is flat far from the boundary needs the first start to be near a good one."""
    if problem.loss.surrogate is None:
        return start
    easier = problem.replace(loss=problem.loss.surrogate)
    run = Run(easier, start[:1])
    run.minimise(choice.choose_solver(easier), 200)
    rivals = torch.cat([start[:1], run.outcome.point])
    better = problem.evaluate(rivals).objective.nan_to_num(torch.inf).argmin()
    return torch.cat([rivals[better, None], start[1:]])


def _show(bar: ProgressBar, now: Progress) -> None:
    if bar.due():
        best = now.state.at.objective.nan_to_num(torch.inf).argmin()
        objective, residual = float(now.state.at.objective[best]), float(now.state.residual[best])
        bar.show(now.solver, int(now.spent[best]) + now.step, now.budget, objective, residual)


def _train(
    model: nn.Module,
    task: Task,
    run: Run,
    solver: Solver[Any],
    max_steps: int | None,
    log: RunLog | None,
) -> tuple[Result, str | None]:
    """Run the solver, and hand its weights to `model` however it ends."""
    problem, module = run.problem, task.statement.module
    recorder = Recorder(task, problem.model, run.restarts, log)
    run.observers.append(recorder)
    try:
        run.minimise(solver, max_steps or solver.default_steps(problem))
    except BaseException:
        run.salvage()
        _abandon(model, task, run, recorder)
        raise
    winner = run.winners()
    outcome = run.outcome.select(winner)
    status, steps = STATUSES[int(outcome.status)], int(outcome.steps)
    if status is Status.DIVERGED:
        _abandon(model, task, run, recorder)
        if not outcome.objective.isfinite() or not steps:
            raise DivergenceError(
                "the objective or its gradient is not finite at the starting weights; check the "
                "model and the loss, or scale the inputs with erm.Standardize"
            )
        raise DivergenceError(
            f"{solver.name} diverged by step {steps}; the model holds the best finite weights. "
            "Lower the learning rate, or scale the inputs with erm.Standardize."
        )
    params = problem.model.decode(outcome.point)
    load(module, params)
    _hand_over(module, model)

    recorder.finish(int(winner), steps)
    found, penalty = float(outcome.risk), float(outcome.objective - outcome.risk)
    known = found if verdict.survives_rounding(task, problem, params, found) else None
    last = recorder.measure(params, steps, known, penalty, float(outcome.residual))
    recorder.add(last)
    load(module, params)
    names = ", then ".join(run.solvers)
    if not isinstance(solver, Newton) and verdict.lacks_minimiser(task, params):
        status = Status.NO_MINIMISER
    asked = status is Status.BUDGET and max_steps is not None
    complaint = None if asked else verdict.warning_for(status, names, steps, last.residual)
    held = last.train[problem.loss.name]
    if status.converged and verdict.spoiled_by_rounding(problem, found, held):
        status = Status.STALLED
        complaint = (
            f"the solver reached risk {found:.6g}, but the model's {float_dtype(module)} weights "
            f"only hold {held:.6g}. Use float64, or centre the inputs with erm.Standardize."
        )
    if log is not None:
        log.conclude(last, problem.loss.name, status, picture(task))
    rank = int(problem.linear.rank) if problem.linear and problem.ridge is None else None
    directory = None if log is None else log.directory
    result = Result(
        status,
        names,
        run.starts,
        rank,
        problem.loss.name,
        directory,
        recorder.records,
        task.predictor,
    )
    return result, complaint


def _abandon(model: nn.Module, task: Task, run: Run, recorder: Recorder) -> None:
    """Leave the best finite weights in `model`, and the curves so far in the log."""
    winner = run.winners()
    best = run.outcome.select(winner)
    if not best.objective.isfinite():
        return
    load(task.statement.module, run.problem.model.decode(best.point))
    _hand_over(task.statement.module, model)
    if recorder.log is not None:
        # The module may be what failed, and its second error must not hide the first.
        with contextlib.suppress(Exception):
            recorder.finish(int(winner), 2**62)


def _hand_over(source: nn.Module, model: nn.Module) -> None:
    """Copy weights and statistics into the user's module, which stays on its device."""
    fitted = named_tensors(source)
    for name, tensor in named_tensors(model).items():
        value = fitted[name].detach()
        if value.dtype != tensor.dtype:
            tensor.grad = None
            tensor.data = value.to(tensor.device, copy=True)
        elif tensor.requires_grad or not isinstance(tensor, nn.Parameter):
            tensor.copy_(value)
