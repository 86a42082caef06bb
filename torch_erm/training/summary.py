"""What a run's log says about the fit besides its curves."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torch_erm.losses import Target
from torch_erm.solvers import FirstOrder, Solver
from torch_erm.training.task import Task

_MOST_POINTS = 400


def hyperparameters(task: Task, solver: Solver[Any], restarts: int, seed: int) -> dict[str, Any]:
    module = task.statement.module
    details = module.extra_repr()
    settings = {
        "model": type(module).__name__ + (f"({details})" if details else ""),
        "parameters": task.statement.layout.trainable_size,
        "loss": task.statement.loss.name,
        "penalty": "none" if task.penalty is None else type(task.penalty).__name__,
        "strength": 0.0 if task.penalty is None else task.penalty.strength,
        "solver": solver.name,
        "restarts": restarts,
        "rows": len(task.train.x),
        "seed": seed,
    }
    if isinstance(solver, FirstOrder):
        settings |= {"lr": solver.lr, "batch_size": solver.batch_size or len(task.train.x)}
    return settings


def picture(task: Task) -> NDArray[np.uint8] | None:
    """The fitted curve, surface or decision regions, if the input has one or two dimensions."""
    predictor, x = task.predictor, task.train.x
    dimensions, outputs = math.prod(x.shape[1:]), task.statement.outputs
    one_target = math.prod(task.train.y.shape[1:]) == 1
    if dimensions > 2 or x.dim() > 2 or not x.is_floating_point() or not one_target:
        return None
    # Drawing is imported late, since most fits never draw.
    from torch_erm.reporting import pictures

    def scores(grid: NDArray[np.float64]) -> NDArray[np.float64]:
        rows = torch.from_numpy(grid).reshape(-1, *x.shape[1:]).to(x.device)
        values = predictor.scores(rows).double()
        if task.statement.loss.target is Target.COUNT:
            values = values.exp()
        return values.numpy(force=True)

    def points(x: torch.Tensor, y: torch.Tensor) -> pictures.Points:
        some = torch.linspace(0, len(x) - 1, min(len(x), _MOST_POINTS)).long()
        x, y = x[some].reshape(len(some), -1).double(), y[some].flatten().double()
        return pictures.Points(x.numpy(force=True), y.numpy(force=True))

    train = points(x, task.train.y)
    test = None if task.test is None else points(task.test.x, task.test.y)
    axes = [str(name) for name in predictor.form.columns or (["x"], ["x1", "x2"])[dimensions - 1]]
    classes = None if predictor.coding is None else [str(c) for c in predictor.coding.classes]
    if classes is None and outputs > 1:
        return None
    return pictures.draw_fit(scores, train, test, axes, classes)
