"""What a run's log says about the fit besides its curves."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torch_erm.losses import Target
from torch_erm.problem.streamed import total_rows
from torch_erm.training.batch import Batch
from torch_erm.training.task import Task

_MOST_POINTS = 400


def hyperparameters(batch: Batch) -> dict[str, Any]:
    s, details = batch.task.statement, batch.task.statement.module.extra_repr()
    settings = {
        "model": type(s.module).__name__ + (f"({details})" if details else ""),
        "parameters": s.layout.trainable_size,
        "loss": s.loss.name,
        "penalty": "none" if s.penalty is None else repr(s.penalty),
        "strength": 0.0 if s.penalty is None else float(s.penalty.strength),
        "constraint": "none" if s.constraint is None else repr(s.constraint),
        "solver": batch.solver.name,
        "restarts": batch.run.restarts,
        "rows": total_rows(s.train),
        "seed": int(s.seeds),
    }
    own = batch.solver.settings.items()
    return settings | {
        name: v if isinstance(v, int | float) else getattr(v, "__name__", repr(v))
        for name, v in own
    }


def picture(task: Task) -> NDArray[np.uint8] | None:
    """The fitted curve, surface or decision regions, if the input has one or two dimensions."""
    predictor, x = task.predictor, task.statement.train.x[0]
    dimensions, outputs = math.prod(x.shape[1:]), task.statement.outputs
    one_target = task.statement.train.y.shape[1] == 1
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

    train = points(x, task.statement.train.y[0, 0])
    test = None if task.test is None else points(task.test.x[0], task.test.y[0, 0])
    axes = [str(name) for name in predictor.form.columns or (["x"], ["x1", "x2"])[dimensions - 1]]
    classes = None if predictor.coding is None else [str(c) for c in predictor.coding.classes]
    if classes is None and outputs > 1:
        return None
    return pictures.draw_fit(scores, train, test, axes, classes)
