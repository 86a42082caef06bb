"""Risks at given weights, in eval mode, on rows in memory or on a stream."""

import torch
from torch import Tensor

from torch_erm.losses import Loss
from torch_erm.problem.build import scores_of
from torch_erm.problem.layout import Params, load, named_tensors
from torch_erm.problem.statement import Sample
from torch_erm.problem.streamed import StreamedSample, chunks_of
from torch_erm.training.row_losses import RowLosses
from torch_erm.training.task import Task


def risks(
    task: Task, sample: Sample, losses: dict[str, Loss], kept: list[RowLosses] | None = None
) -> dict[str, float]:
    """The means for the weights that the task's module holds. `kept` gets the first loss's rows."""
    totals = dict.fromkeys(losses, 0.0)
    for chunk in chunks_of(sample):
        scores = task.predictor.scores(chunk.x[0]).T
        for name, loss in losses.items():
            totals[name] += float(chunk.mean(loss, scores[None]))
        if kept is not None:
            first = next(iter(losses.values()))
            kept.append(RowLosses.of(first, scores, chunk.y[0], chunk.weights[0]))
    return totals


def joined(parts: list[RowLosses]) -> RowLosses:
    weights = [part.weights for part in parts if part.weights is not None]
    values = torch.cat([part.values for part in parts])
    return parts[0]._replace(values=values, weights=torch.cat(weights))


def validation_risk(task: Task, params: Params, fits: Tensor) -> Tensor:
    """`(B,)`, for parameters that belong to these fits."""
    own = task.select(fits)
    s, sample = own.statement, own.validation
    assert sample is not None
    params = {name: value.to(s.layout.dtypes[name]) for name, value in params.items()}
    params |= s.statistics
    if len(fits) > 1 and not isinstance(sample, StreamedSample):
        return sample.mean(s.loss, scores_of(s, params, sample.x))
    tensors, found = named_tensors(s.module), []
    for member in range(len(fits)):
        load(tensors, params, member)
        found.append(risks(own, sample, {"": s.loss})[""])
    return sample.weights.new_tensor(found)


def excerpt_of(sample: Sample, rows: int) -> Sample:
    """The same random rows each time, or all if there are few."""
    if isinstance(sample, StreamedSample):
        return sample.excerpt or sample
    if sample.rows <= rows:
        return sample
    index = excerpt_index(sample.rows, rows).to(sample.x.device)
    weights = sample.weights[:, index]
    return Sample(sample.x[:, index], sample.y[..., index], weights / weights.sum(1, keepdim=True))


def excerpt_index(count: int, rows: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:rows]
