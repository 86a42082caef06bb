"""The empirical risk of a module as it stands."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_erm.data.survey import as_pair
from torch_erm.losses import LossLike
from torch_erm.problem.modules import device_of, eval_mode, outputs_of
from torch_erm.training.inputs import PROBE_ROWS, adapted, read_inputs
from torch_erm.training.rows import Stack, paired, read_stack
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
    device = device_of(model) or getattr(raw_x, "device", torch.device("cpu"))
    form, x, output = read_inputs(model, raw_x, torch.device(device))
    probed = min(int(x.lengths), PROBE_ROWS)
    targets = TargetForm.for_output(loss, raw_y, output, probed, classes, whole=False)
    rows = form.convert("x", x.values[0], torch.device(device))
    sample = paired("", Stack(rows[None], x.lengths), read_stack("y", raw_y, targets.read), weights)
    with eval_mode(model):
        module = adapted(model, form, targets.output_tree is not None)
        scores = outputs_of(module, rows, form.dtype)
    risk = sample.mean(targets.loss, scores.T[None])[0]
    return risk.to(torch.promote_types(scores.dtype, torch.float32))
