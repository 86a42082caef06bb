"""The empirical risk of a module as it stands."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_erm.data.tables import as_numbers, as_pair, as_weights, column_names
from torch_erm.losses import LossLike
from torch_erm.losses.base import examples_last
from torch_erm.problem.modules import device_of, mode, outputs_of
from torch_erm.training.inputs import find_input_form
from torch_erm.training.targets import TargetForm, target_dtype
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
    y = targets.read("y", raw_y, "x", len(x))
    shares = as_weights("weights", weights, "x", len(x))
    with mode(model, False):
        scores = outputs_of(model, form.convert("x", x, device), form.dtype)
    dtype = torch.promote_types(scores.dtype, torch.float32)
    y = examples_last(y).to(device, target_dtype(y, targets.loss, torch.float64))
    risk = targets.loss.values(scores.T.double(), y) @ shares.to(device)
    return risk.to(dtype)
