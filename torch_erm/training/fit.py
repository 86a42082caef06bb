"""Fitting one module."""

import contextlib
import math
import os
import time
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from torch_erm.checks import whole_number
from torch_erm.each import Each
from torch_erm.losses import LossLike
from torch_erm.problem.layout import Params, load, named_tensors
from torch_erm.problem.modules import float_dtype
from torch_erm.problem.team import ALONE, Team
from torch_erm.reporting.progress import ProgressBar
from torch_erm.reporting.tensorboard import RunLog
from torch_erm.solvers import Solver
from torch_erm.status import STATUSES, ConvergenceWarning, DivergenceError, Status
from torch_erm.training import verdict
from torch_erm.training.batch import Batch
from torch_erm.training.call import Call
from torch_erm.training.callbacks import Callback, Callbacks, checked_callbacks
from torch_erm.training.environment import Device, isolated, resolve_device
from torch_erm.training.options import Init
from torch_erm.training.recorder import Recorder, show_progress
from torch_erm.training.result import Result
from torch_erm.training.resuming.entry import join_and_resume
from torch_erm.training.streaming import prepare_fit
from torch_erm.training.summary import hyperparameters, picture
from torch_erm.training.task import check_module


def fit(
    model: nn.Module,
    loss: LossLike,
    data: Any,
    *,
    test: Any = None,
    validation: Any = None,
    weights: Any = None,
    test_weights: Any = None,
    penalty: Any = None,
    constraint: Any = None,
    solver: Solver[Any] | None = None,
    restarts: int | None = None,
    init: Init = None,
    metrics: Iterable[LossLike] | None = None,
    classes: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    max_seconds: float | None = None,
    patience: int = 20,
    callbacks: Iterable[Callback] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    device: Device = None,
    seed: int = 0,
    compile: bool | None = None,
    distributed: bool = False,
) -> Result:
    """Minimise the weighted mean of `loss` on `data = (x, y)`, plus `penalty`, over `model`.

    The module is trained in place. Bad input leaves it untouched; a later failure or Ctrl-C
    leaves the best finite weights, and raises.

    Args:
        data: `(x, y)`, a `Dataset`, a `DataLoader`, or an iterable of `(x, y)` batches. x may be
            a tuple or dict of arrays, a sparse matrix or a memory-mapped array.
        test: data on which to report risk. They never influence the fit.
        validation: data for early stopping. The weights of least risk on them are returned.
        patience: how many steps without a better validation risk end the fit.
        weights, test_weights: one number per row, normalised by their sum.
        penalty, constraint: from `penalties`, or your own with `prox` or `project`.
        solver: by default, chosen from the problem's structure.
        restarts: the number of starts. By default many for a small `ReLUNet`, else one.
        init: where the first start is: the module's `"current"` weights, `"fresh"` ones, or
            parameters by name.
        metrics: further losses to report, such as `losses.zero_one`.
        classes: the labels, in the order of the outputs. By default they are sorted.
        tol: the residual at which to stop.
        max_steps: the budget of iterations; for `FirstOrder`, of epochs.
        max_seconds: a budget of time.
        callbacks: functions of a `Moment`, called at each step. Return `True` to end the fit.
        checkpoint: a file for progress. The same call, made again, continues from it.
        log_dir: where to write for TensorBoard. A used folder is never written to again.
        progress: whether to show a bar. By default, after two seconds in a terminal or notebook.
        device: where to compute, and where `result.model` lives. By default, the module's.
        seed: for fresh starts, shuffling and dropout. Global generators are left as they were.
        compile: whether to run the objective through `torch.compile`. By default, no.
        distributed: whether to split the rows among the workers that `torchrun` started.

    >>> import torch_erm as erm
    >>> result = erm.fit(erm.Affine(1), erm.losses.squared, ([0, 1, 2], [1, 3, 5]))
    >>> result.status, result.predict([10]).round().item()
    (Status.OPTIMAL, 21.0)
    """
    arguments, began = dict(locals()), time.monotonic()
    check_module(model)
    _refuse_each(arguments)
    where, callbacks = resolve_device(device, model, distributed), checked_callbacks(callbacks)
    team = Team.joined(where) if distributed else ALONE
    with isolated(whole_number("seed", seed, 0), where), contextlib.ExitStack() as stack:
        task, options = prepare_fit(model, loss, arguments, where)
        _refuse_each(options.per_fit_arguments())
        saved = join_and_resume(task, options, team, checkpoint, where)
        batch, log = Batch(task, options, 1, options.solver, team), None
        run = batch.run
        run.checkpoint, run.deadline = saved, began + (options.max_seconds or math.inf)
        earlier = saved.recall("log") if saved else None
        if log_dir is not None and team.leads:
            log = stack.enter_context(
                RunLog(log_dir, test is not None, validation is not None, earlier)
            )
            log.describe(hyperparameters(batch))
        recorder = Recorder(batch.task, batch.problem, run.restarts, log)
        run.observers.append(recorder)
        if callbacks:
            run.observers.append(Callbacks(callbacks, recorder))
            run.every_step = True
        if progress is not False and team.leads:
            bar = stack.enter_context(ProgressBar(forced=bool(progress)))
            run.observers.append(lambda now: show_progress(bar, now))
        if saved is not None:
            saved.constant("log", log.mark if log else earlier)
            saved.constant("recorder", recorder)
            if not saved.resumed:
                saved.save()  # A path that cannot be written to shows before any training.
        names = ("data", "weights", "test", "test_weights", "validation")
        call = replace(Call.of(loss, options), **{name: arguments[name] for name in names})
        result, complaint = _train(model, batch, recorder, call)
    if log_dir is not None and team.size > 1:
        result = replace(result, log_dir=team.from_leader(result.log_dir))
    if complaint:
        warnings.warn(complaint, ConvergenceWarning, stacklevel=2)
    return result


def _refuse_each(arguments: dict[str, Any]) -> None:
    if varying := [name for name, value in arguments.items() if isinstance(value, Each)]:
        raise TypeError(f"{varying[0]} is an Each, which describes several fits; use fit_many")


def _train(
    model: nn.Module, batch: Batch, recorder: Recorder, call: Call
) -> tuple[Result, str | None]:
    """Run the solver, and hand its weights to `model` however it ends."""
    task, problem, run, log = batch.task, batch.problem, batch.run, recorder.log
    try:
        batch.solve()
        if run.checkpoint is not None:
            run.checkpoint.close()
        solution = batch.solution()
        status, steps = STATUSES[int(solution.status)], int(solution.steps)
        if status is Status.DIVERGED:
            raise DivergenceError(_divergence(batch.solver_names, steps, run.fault))
    except BaseException:
        _abandon(model, batch, recorder)
        raise
    params, found = solution.params, float(solution.risk)
    _hand_over(task.statement.module, params, model)

    recorder.finish(int(run.winners()), steps)
    known = found if verdict.survives_rounding(task.statement, problem, params, found) else None
    holdout = recorder.final(
        params, steps, known, float(solution.penalty), float(solution.residual)
    )
    last = recorder.records[-1]
    complaint, held = None, last.train[problem.loss.name]
    if verdict.spoiled_by_rounding(
        problem, solution.status, solution.risk, solution.risk.new_tensor([held])
    ):
        status = Status.STALLED
        complaint = (
            f"the solver reached risk {found:.6g}, but the model's {float_dtype(model)} weights "
            f"only hold {held:.6g}. Use float64, or centre the inputs with erm.Standardize."
        )
    elif status in verdict.ADVICE and not (
        status is Status.BUDGET and batch.options.budget_was_asked
    ):
        where = f"{batch.solver_names}, {steps:,} steps, residual {last.residual:.1e}"
        complaint = f"{verdict.ADVICE[status]} ({where})"
    if log is not None:
        log.conclude(last, problem.loss.name, status, picture(task))
    result = Result(
        status=status,
        solver=batch.solver_names,
        restarts=int(run.starts),
        rank=None if batch.ranks is None else int(batch.ranks),
        loss=problem.loss.name,
        log_dir=None if log is None else log.directory,
        call=call,
        _records=recorder.records,
        _predictor=task.predictor,
        _holdout=holdout,
    )
    return result, complaint


def _divergence(solver: str, steps: int, fault: str | None) -> str:
    if fault is not None:
        advice = verdict.ADVICE[Status.DIVERGED]
        return f"in epoch {steps} of {solver}, {fault}: {advice} The model holds finite weights."
    if not steps:
        return (
            "the objective or its gradient is not finite at the starting weights; check the "
            "model and the loss, or scale the inputs with erm.Standardize"
        )
    advice = verdict.ADVICE[Status.DIVERGED]
    return f"by step {steps} of {solver}, {advice} The model holds finite weights."


def _abandon(model: nn.Module, batch: Batch, recorder: Recorder) -> None:
    """Leave the best finite weights in `model`, and the curves so far in the log."""
    run = batch.run
    run.salvage()
    params, winner = batch.best_so_far().params, run.winners()
    if run.outcome.objective[winner].isfinite() and all(
        v.isfinite().all() for v in params.values()
    ):
        _hand_over(batch.task.statement.module, params, model)
    if recorder.log is not None:
        # The module may be what failed, and its second error must not hide the first.
        with contextlib.suppress(Exception):
            recorder.finish(int(winner), 2**62)


def _hand_over(source: nn.Module, params: Params, model: nn.Module) -> None:
    """Put `params` in the fit's own module and in the user's, which stays on its device."""
    fitted = named_tensors(source)
    load(fitted, params)
    for name, tensor in named_tensors(model).items():
        value = fitted[name].detach()
        if value.dtype != tensor.dtype:
            tensor.grad = None
        if name in params or value.dtype != tensor.dtype:
            # New memory, since an earlier result may share the old from when it was frozen.
            tensor.data = value.to(tensor.device, copy=True)
