"""Checking everything that a fit was given, before anything is changed."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_erm.data.tables import as_numbers, as_pair, as_weights, check_finite, column_names
from torch_erm.losses import Loss, LossLike, Target
from torch_erm.losses.base import examples_last
from torch_erm.penalties import L2
from torch_erm.problem.build import Statement, layout_of
from torch_erm.problem.coefficients import selected_parameters
from torch_erm.problem.modules import float_dtype, learn_statistics, snapshot
from torch_erm.problem.structure import find_structure
from torch_erm.training.inputs import PROBE_ROWS, data_dtype, find_input_form
from torch_erm.training.predictor import Predictor
from torch_erm.training.targets import TargetForm, target_dtype


class Sample(NamedTuple):
    x: Tensor
    y: Tensor
    weights: Tensor

    def mean(self, loss: Loss, scores: Tensor) -> float:
        """The risk of `(n, k)` scores, computed in float64."""
        y = examples_last(self.y).to(target_dtype(self.y, loss, torch.float64))
        return float(loss.values(scores.T.double(), y) @ self.weights)


@dataclass
class Task:
    """A fit's own copy of the module, and its checked data."""

    statement: Statement
    predictor: Predictor
    train: Sample
    test: Sample | None
    metrics: dict[str, Loss]
    penalty: L2 | None


def check_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        hint = "; pass an instance of it" if isinstance(model, type) else ""
        raise TypeError(f"model must be a torch.nn.Module, not {model!r}{hint}")
    if any(nn.parameter.is_lazy(p) for p in model.parameters()):
        raise ValueError("model has lazy parameters; run it once on a batch to give them shapes")


def prepare(
    model: nn.Module,
    loss: LossLike,
    data: Any,
    *,
    test: Any = None,
    weights: Any = None,
    test_weights: Any = None,
    penalty: L2 | None = None,
    metrics: Iterable[LossLike] | None = None,
    classes: Any = None,
    device: torch.device,
) -> Task:
    if not any(p.requires_grad for p in model.parameters()):
        raise ValueError("model has no trainable parameters")
    if penalty is not None and not isinstance(penalty, L2):
        raise TypeError(f"penalty must be one such as penalties.L2(0.01), not {penalty!r}")
    if test is None and test_weights is not None:
        raise ValueError("test_weights needs test=")
    raw_x, raw_y = as_pair("data", data)
    x = as_numbers("x", raw_x).detach()
    module = snapshot(model)
    if any(t.device != device for t in (*module.parameters(), *module.buffers())):
        module.to(device)
    form, outputs = find_input_form(module, x, column_names(raw_x), device)
    targets = TargetForm.learn(loss, raw_y, outputs, classes)
    _check_minimisable(targets.loss)
    y = targets.read("y", raw_y, "x", len(x)).detach()
    structure = find_structure(module, form.convert("x", x[:PROBE_ROWS], device))

    if structure.linear:
        dtype = float_dtype(module)
        if form.dtype.is_floating_point:
            dtype = torch.promote_types(dtype, data_dtype(x))
        if targets.coding is None and _given_as_floats(raw_y):
            dtype = torch.promote_types(dtype, y.dtype)
        if dtype != float_dtype(module):
            module.to(dtype)
        form = replace(form, dtype=dtype) if form.dtype.is_floating_point else form
    # A bare linear layer's rows are cast a block at a time, which spares a copy of the data.
    cast = structure.chain != [""] or not x.is_floating_point()
    train = _sample(
        form.convert("x", x, device, cast), y, as_weights("weights", weights, "x", len(x))
    )
    held_out = None
    if test is not None:
        raw_x, raw_y = as_pair("test", test)
        x = form.read("test x", raw_x, device).detach()
        y = targets.read("test y", raw_y, "test x", len(x)).detach()
        held_out = _sample(x, y, as_weights("test_weights", test_weights, "test x", len(x)))
    encoded = {"y": train.y} | ({} if held_out is None else {"test y": held_out.y})
    named = _named_metrics(targets, metrics, encoded)

    penalised = [] if penalty is None else selected_parameters(module, penalty.on)
    active = penalty is not None and penalty.strength > 0
    learn_statistics(module, structure.learners, train.x, train.weights)
    trainee = module
    if structure.stochastic:
        trainee = snapshot(module) if module.training else snapshot(module).train()
    module.eval()
    predictor = Predictor(module, form, outputs, targets.coding)
    _try_losses([targets.loss, *named.values()], predictor, train, structure.linear)
    statement = Statement(
        module=module,
        trainee=trainee,
        structure=structure,
        layout=layout_of(module, structure),
        loss=targets.loss,
        outputs=math.prod(outputs),
        x=train.x[None],
        targets=examples_last(train.y)[None],
        weights=train.weights[None],
        strength=train.weights.new_tensor([penalty.strength]) if penalty and active else None,
        penalised=penalised if active else [],
    )
    return Task(statement, predictor, train, held_out, named, penalty)


def _given_as_floats(y: Any) -> bool:
    return (
        y.is_floating_point() if isinstance(y, Tensor) else as_numbers("y", y).is_floating_point()
    )


def _sample(x: Tensor, y: Tensor, weights: Tensor) -> Sample:
    """Rows of weight zero are left out, so that they cannot reach any statistic."""
    y, weights = y.to(x.device), weights.detach().to(x.device)
    if weights.all():
        return Sample(x, y, weights)
    kept = weights > 0
    return Sample(x[kept], y[kept], weights[kept])


def _check_minimisable(loss: Loss) -> None:
    if not loss.minimisable:
        raise ValueError(
            f"{loss.name} has no useful gradient, so it cannot be minimised. Fit a surrogate "
            "(losses.logistic or losses.hinge for two classes, losses.cross_entropy for more) "
            f"and pass metrics=[losses.{loss.name}]."
        )


def _named_metrics(
    targets: TargetForm, metrics: Iterable[LossLike] | None, encoded: dict[str, Tensor]
) -> dict[str, Loss]:
    if metrics is not None and (isinstance(metrics, str) or not isinstance(metrics, Iterable)):
        raise TypeError(f"metrics must be a list such as [losses.zero_one], not {metrics!r}")
    named: dict[str, Loss] = {}
    for given in metrics or ():
        metric = targets.metric(given, encoded)
        name, copies = metric.name, 1
        while (
            name in named
            or name == "risk"
            or (name == targets.loss.name and metric is not targets.loss)
        ):
            copies += 1
            name = f"{metric.name}_{copies}"
        named[name] = metric
    return named


def _try_losses(losses: list[Loss], predictor: Predictor, train: Sample, linear: bool) -> None:
    """Run a user's own functions on a few rows, so that their faults show before training."""
    if not linear:
        for name, parameter in predictor.module.named_parameters():
            check_finite(f"the model's parameter {name!r}", torch.atleast_1d(parameter))
    own = [loss for loss in losses if loss.target is Target.ANY or math.isinf(loss.range[0])]
    if not own:
        return
    few = Sample(*(part[:PROBE_ROWS] for part in train))
    scores = predictor.scores(few.x).double()
    for loss in own:
        few.mean(loss, scores)
    with torch.enable_grad():
        y = examples_last(few.y).to(target_dtype(few.y, losses[0], torch.float64))
        if not losses[0].values(scores.T.requires_grad_(), y).requires_grad:
            raise ValueError(
                f"loss {losses[0].name} is not differentiable in the prediction; write it with "
                "torch operations, or fit a surrogate such as losses.logistic"
            )
