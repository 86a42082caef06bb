"""A fitted model's loss on each test row, from which its intervals come."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_erm.data.survey import as_pair
from torch_erm.data.tables import as_numbers
from torch_erm.estimates import Estimate
from torch_erm.losses import Loss
from torch_erm.losses.base import examples_last
from torch_erm.training.call import Call
from torch_erm.training.holdout import holdout_estimate
from torch_erm.training.inputs import PROBE_ROWS, adapted
from torch_erm.training.predictor import Predictor
from torch_erm.training.targets import TargetForm


class RowLosses(NamedTuple):
    loss: Loss
    values: Tensor
    targets: int
    """How many targets one row has."""
    weights: Tensor | None

    @classmethod
    def of(cls, loss: Loss, scores: Tensor, y: Tensor, weights: Tensor | None) -> "RowLosses":
        """For `(k, n)` scores and targets, and `(n,)` weights."""
        values = loss.values(scores.double(), loss.as_targets(y, torch.float64))
        return cls(loss, values.detach(), len(y), weights)

    def estimate(self) -> Estimate:
        return holdout_estimate(self.loss, self.values, self.targets, self.weights)


def measured_again(predictor: Predictor, call: Call, risk: float) -> RowLosses:
    """For a result that kept only its test `risk`, as each of many fits does."""
    assert call.loss is not None
    x, y = as_pair("test", call.test)
    classes = None if predictor.coding is None else predictor.coding.classes
    predictor = replace(predictor, form=predictor.form.emptied())
    rows = predictor.read(x)
    probe = rows[:PROBE_ROWS]
    with torch.no_grad():
        output = adapted(predictor.module, predictor.form, False)(probe)
    labelled = call.data[1] if isinstance(call.data, tuple) else y
    targets = TargetForm.for_output(call.loss, labelled, output, len(probe), classes)
    scores = predictor.scores(rows).T
    y, weights = examples_last(targets.read("test y", y)).to(scores.device), call.test_weights
    weights = None if weights is None else as_numbers("test_weights", weights).flatten()
    found = RowLosses.of(targets.loss, scores, y, weights)
    mean = found.estimate().value
    # Many fits are measured in one batch, which rounds differently.
    rounding = math.sqrt(torch.finfo(scores.dtype).eps)
    if math.isfinite(risk) and not math.isclose(mean, risk, rel_tol=rounding, abs_tol=rounding):
        raise ValueError(
            f"the test risk was {risk:.6g} and is now {mean:.6g}: the test data or result.model "
            "were changed after the fit, so it has no interval"
        )
    return found
