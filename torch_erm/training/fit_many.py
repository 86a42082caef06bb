"""Fitting one module many times in one call."""

import functools
import math
import os
import time
import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn

from torch_erm.checks import real_number
from torch_erm.each import Each, count_fits
from torch_erm.losses import LossLike
from torch_erm.problem.team import ALONE, Team
from torch_erm.reporting.progress import ProgressBar
from torch_erm.reporting.tensorboard import log_sweep
from torch_erm.solvers import Solver
from torch_erm.status import ConvergenceWarning, Status
from torch_erm.training import verdict
from torch_erm.training.call import Call
from torch_erm.training.chunks import plan_chunks
from torch_erm.training.environment import Device, isolated, resolve_device
from torch_erm.training.options import Init, Options
from torch_erm.training.results import Results
from torch_erm.training.resuming.entry import join_and_resume
from torch_erm.training.rounds import Rounds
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
    max_seconds: float | None = None,
    patience: int = 20,
    checkpoint: str | os.PathLike[str] | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    device: Device = None,
    seed: int | Each = 0,
    compile: bool | None = None,
    distributed: bool = False,
    memory: float = 512e6,
) -> Results:
    """`fit`, once for each value of the arguments that are wrapped in `Each`. `model` is only read.

    x, y, weights, test data, strengths, radii, bounds, `seed` and a solver's `lr` may differ
    between fits. `seed=Each(...)` makes fresh starts the default. A fit that diverges is marked,
    and spoils no other. Fits are solved in chunks that need about `memory` bytes.
    `distributed=True` splits the fits among the workers. Streams are read into memory.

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
    memory, began = real_number("memory", memory, positive=True), time.monotonic()
    where = resolve_device(device, model, distributed)
    team = Team.joined(where) if distributed else ALONE
    with isolated(options.seeds[0], where), ProgressBar(bool(progress)) as bar:
        task = prepare(model, loss, options, where)
        saved = join_and_resume(
            task, options, team, checkpoint, where, memory=memory, workers=team.size
        )
        rounds = Rounds(
            task, options, where, team, saved, began + (options.max_seconds or math.inf)
        )
        shown = bar if progress is not False and team.leads else None
        chunks = rounds.solve(plan_chunks(task, options, fits, memory), shown)
    results = Results(
        chunks, task.predictor, task.statement.loss.name, functools.partial(Call.of, loss, options)
    )
    if log_dir is not None:
        own = log_sweep(log_dir, results.risks_by_fit(), "fit") if team.leads else None
        results.log_dir = team.from_leader(own)
    _warn(results, options.budget_was_asked)
    return results


def _warn(results: Results, budget_was_asked: bool) -> None:
    for status, advice in verdict.ADVICE.items():
        failed = [fit for fit, own in enumerate(results.status) if own is status]
        if failed and not (status is Status.BUDGET and budget_was_asked):
            listed = ", ".join(map(str, failed[:5])) + ", ..." * (len(failed) > 5)
            message = (
                f"{len(failed):,} of {len(results):,} fits ({listed}) ended {status}: {advice}"
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
