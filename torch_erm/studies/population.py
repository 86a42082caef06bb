"""The true risk of one predictor."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torch_erm.checks import whole_number
from torch_erm.data.exact import Predictors
from torch_erm.data.labels import as_labels
from torch_erm.estimates import Estimate
from torch_erm.losses import Loss, LossLike, Target
from torch_erm.losses.base import examples_last
from torch_erm.problem.modules import snapshot
from torch_erm.studies.arrays import places
from torch_erm.studies.degrees import polynomial_degree
from torch_erm.studies.sources import Header, Rows, Sampler, opened, seeds_for
from torch_erm.training.environment import Device, isolated, resolve_device
from torch_erm.training.holdout import holdout_estimate
from torch_erm.training.inputs import PROBE_ROWS, read_inputs
from torch_erm.training.lookup import LookupForm
from torch_erm.training.predictor import Predictor
from torch_erm.training.result import Result
from torch_erm.training.targets import TargetForm
from torch_erm.training.task import check_module

_SAMPLE = 100_000
_BLOCK = 10_000


def population_risk(
    model: nn.Module | Result,
    loss: LossLike,
    source: Any,
    *,
    n: int | None = None,
    delta: float = 0.05,
    weights: Any = None,
    classes: Any = None,
    device: Device = None,
    seed: int = 0,
) -> Estimate:
    """The risk of `model` as it stands, with an interval that fails with probability `delta`.

    On a distribution it is exact where there is a closed form, unless `n` is given; otherwise `n`
    rows are drawn, by default 100,000. A data set must hold rows that the model has never seen.
    A `Result` brings its coding of labels; for a module, it comes from `classes` or the source.

    >>> import torch_erm as erm
    >>> source = erm.data.LinearGaussian([3.0], noise=1.0)
    >>> result = erm.fit(erm.Affine(1), erm.losses.squared, ([0, 1], [0, 1]))
    >>> erm.population_risk(result, erm.losses.squared, source)
    5 (exact)
    """
    header, signs = None, None
    if isinstance(model, Result):
        header, coding, model = _header(model), model._predictor.coding, model.model
        if coding is not None and classes is None:
            # A regression loss sees a classifier's labels as a metric does, coded.
            on_values = isinstance(loss, Loss) and loss.target is Target.REAL
            signs, classes = (coding, None) if on_values else (None, coding.classes)
    check_module(model)
    where, sampler = resolve_device(device, model), None
    if isinstance(source := opened(source, weights, header), Sampler):
        sampler, total = source, whole_number("n", _SAMPLE if n is None else n)
        sizes = [min(_BLOCK, total - start) for start in range(0, total, _BLOCK)]
        seeds = seeds_for(seed, "population", len(sizes))
        first = sampler.draw(sizes[0], seeds[0])
    elif n is not None:
        raise ValueError("n= needs a distribution; a data set is used whole")
    else:
        first = Rows.read("source", source, weights, header or Header.of(source))
    with isolated(seed, where):
        module, degree = snapshot(model).to(where), polynomial_degree(model)
        if sampler is not None and degree is not None:
            module.double()
        form, _, output = read_inputs(module, first.x, where)
        probed = min(first.size, PROBE_ROWS)
        y = first.y if signs is None else signs.encode("y", as_labels("y", first.y))
        targets = TargetForm.for_output(loss, y, output, probed, classes, whole=False)
        targets = replace(targets, coding=targets.coding or signs)
        predictor = Predictor(module, form, targets.outputs, targets.coding)

        def scores(x: Any) -> Tensor:
            return predictor.scores(predictor.read(x)).T.double()

        def values(rows: Rows) -> Tensor:
            y = examples_last(targets.read("y", rows.y)).to(where)
            return targets.loss.values(scores(rows.x), targets.loss.as_targets(y, torch.float64))

        each = [values(first)]
        if sampler is not None:
            h = Predictors(lambda x: scores(x)[None].cpu(), degree)
            if (
                n is None
                and (risk := sampler.exact_risk(targets.loss, h, targets.coding)) is not None
            ):
                return Estimate.exact(float(risk))
            each += [values(sampler.draw(*own)) for own in zip(sizes[1:], seeds[1:], strict=True)]
    count = math.prod(targets.row_shape)
    return holdout_estimate(targets.loss, torch.cat(each), count, first.weights, delta)


def _header(result: Result) -> Header:
    form = result._predictor.form
    if isinstance(form, LookupForm):
        return Header(dict(zip(places(form.keys), form.part_columns, strict=True)), {})
    return Header({None: form.columns}, {})
