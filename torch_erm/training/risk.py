"""The empirical risk of a module as it stands."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_erm.data.tables import as_numbers, as_pair, column_names, same_rows
from torch_erm.losses import LossLike
from torch_erm.losses.base import examples_last
from torch_erm.problem.modules import device_of, eval_mode, outputs_of
from torch_erm.problem.statement import Sample
from torch_erm.training.inputs import find_input_form
from torch_erm.training.rows import Stack, read_weights
from torch_erm.training.targets import TargetForm
from torch_erm.training.task import check_module


def empirical_risk(
    model: nn.Module, loss: LossLike, data: Any, *, weights: Any = None, classes: Any = None
) -> Tensor:
    """The weighted mean loss on `data = (x, y)`, in eval mode, as a differentiable scalar.

    Labels are coded from `y` as in `fit`. Where `y` may lack a class, pass `classes=`.
    """
    check_module(model)
    raw_x, raw_y = as_pair("data", data)
    x = as_numbers("x", raw_x)
    device = device_of(model) or x.device
    form, outputs = find_input_form(model, x, column_names(raw_x), device)
    targets = TargetForm.learn(loss, raw_y, outputs, classes, whole=False)
    y = targets.read("y", raw_y)
    same_rows("y", len(y), "x", len(x))
    shares = read_weights("weights", weights, "x", Stack(x[None], torch.tensor([len(x)])))
    x = form.convert("x", x, device)
    with eval_mode(model):
        scores = outputs_of(model, x.clone() if form.overwritten else x, form.dtype)
    sample = Sample(x[None], examples_last(y).to(device)[None], shares.to(device))
    risk = sample.mean(targets.loss, scores.T[None])[0]
    return risk.to(torch.promote_types(scores.dtype, torch.float32))
