"""Fitting one module many times in one call."""

import functools
import os
import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from torch_erm.checks import real_number
from torch_erm.each import Each, count_fits
from torch_erm.losses import LossLike
from torch_erm.problem.build import scores_of
from torch_erm.problem.statement import Sample
from torch_erm.reporting.progress import ProgressBar
from torch_erm.reporting.tensorboard import log_sweep
from torch_erm.solvers import Solver
from torch_erm.status import ConvergenceWarning, Status
from torch_erm.training import verdict
from torch_erm.training.batch import Batch
from torch_erm.training.call import Call
from torch_erm.training.chunks import plan_chunks, warm_started
from torch_erm.training.driver import CODE
from torch_erm.training.environment import Device, isolated, resolve_device, seeded
from torch_erm.training.options import Init, Options
from torch_erm.training.recorder import show_progress
from torch_erm.training.results import Chunk, Results
from torch_erm.training.task import check_module, prepare


def fit_many(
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
    log_dir: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    device: Device = None,
    seed: int | Each = 0,
    compile: bool | None = None,
    memory: float = 512e6,
) -> Results:
    """`fit`, once for each value of the arguments that are wrapped in `Each`. `model` is only read.

    x, y, weights, test data, strengths, radii, bounds, `seed` and a solver's `lr` may differ
    between fits. `seed=Each(...)` makes fresh starts the default. A fit that diverges is marked,
    and spoils no other. Fits are solved in chunks that need about `memory` bytes.

    >>> import torch_erm as erm
    >>> ridge = erm.penalties.L2(erm.Each([0.0, 5.0]))
    >>> model = erm.Affine(1, bias=False)
    >>> fits = erm.fit_many(model, erm.losses.squared, ([1, 2], [2, 4]), penalty=ridge)
    >>> fits.params["weight"].flatten().round(decimals=6).tolist()
    [2.0, 1.0]
    """
    options = Options.among(locals())
    check_module(model)
    fits = count_fits(options.per_fit_arguments()) or 1
    memory, where = real_number("memory", memory, positive=True), resolve_device(device, model)
    chunks: list[Chunk] = []
    with isolated(options.seeds[0], where), ProgressBar(bool(progress)) as bar:
        task, done = prepare(model, loss, options, where), 0
        for members in plan_chunks(task, options, fits, memory):
            part = task.select(members)
            if chunks:
                part = warm_started(part, options, chunks[-1].solution)
            with seeded(int(part.statement.seeds[0]), where):
                batch = Batch(part, options, len(members), solver and solver.for_members(members))
                if progress is not False:
                    label = f"{done}/{fits} fits "
                    batch.run.observers.append(functools.partial(show_progress, bar, prefix=label))
                batch.solve()
            chunks.append(_conclude(batch, members))
            done += len(members)
    results = Results(
        chunks, task.predictor, task.statement.loss.name, functools.partial(Call.of, loss, options)
    )
    if log_dir is not None:
        results.log_dir = log_sweep(log_dir, results.risks_by_fit(), "fit")
    _warn(results, batch.budget_was_asked)
    return results


def _conclude(batch: Batch, members: Tensor) -> Chunk:
    """Measure each fit at its returned weights."""
    task, solution = batch.task, batch.solution()
    losses = {task.statement.loss.name: task.statement.loss} | task.metrics

    def risks(sample: Sample) -> dict[str, Tensor]:
        scores = scores_of(task.statement, solution.params, sample.x)
        return {name: sample.mean(loss, scores) for name, loss in losses.items()}

    train = risks(task.statement.train)
    held = train[task.statement.loss.name]
    spoiled = verdict.spoiled_by_rounding(batch.problem, solution.status, solution.risk, held)
    solution.status = solution.status.masked_fill(spoiled, CODE[Status.STALLED])
    test = None if task.test is None else risks(task.test)
    return Chunk(members, solution, train, test, batch.solver_names, batch.run.starts, batch.ranks)


def _warn(results: Results, budget_was_asked: bool) -> None:
    for status, advice in verdict.ADVICE.items():
        failed = [fit for fit, own in enumerate(results.status) if own is status]
        if failed and not (status is Status.BUDGET and budget_was_asked):
            listed = ", ".join(map(str, failed[:5])) + ", ..." * (len(failed) > 5)
            message = (
                f"{len(failed):,} of {len(results):,} fits ({listed}) ended {status}: {advice}"
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
