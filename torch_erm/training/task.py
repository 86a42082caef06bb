"""Checking everything that a call was given, before anything is changed."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torch_erm.data.tables import as_numbers, check_finite, column_names
from torch_erm.each import Each
from torch_erm.hypotheses.enumerable import Enumerable
from torch_erm.losses import Loss, LossLike, Target
from torch_erm.penalties.base import Regulariser
from torch_erm.problem.coefficients import selected_parameters
from torch_erm.problem.layout import Params, named_tensors
from torch_erm.problem.modules import (
    eval_mode,
    float_dtype,
    protect_input,
    snapshot,
    start_training,
)
from torch_erm.problem.statement import Sample, Statement, layout_of
from torch_erm.problem.structure import Structure, find_structure
from torch_erm.stacked import Stacked
from torch_erm.training.inputs import PROBE_ROWS, InputForm, data_dtype, find_input_form
from torch_erm.training.options import Options
from torch_erm.training.predictor import Predictor
from torch_erm.training.rows import (
    Stack,
    all_rows,
    check_lengths,
    first_of,
    read_stack,
    read_weights,
)
from torch_erm.training.targets import TargetForm

R = TypeVar("R", bound=Regulariser)


@dataclass
class Task(Stacked):
    """The call's own copy of the module, and its checked data."""

    statement: Statement
    predictor: Predictor
    test: Sample | None
    metrics: dict[str, Loss]
    current: Params
    """The weights that the module came with."""


def check_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        hint = "; pass an instance of it" if isinstance(model, type) else ""
        raise TypeError(f"model must be a torch.nn.Module, not {model!r}{hint}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("model is a TorchScript module; pass the nn.Module that it was made from")
    if any(nn.parameter.is_lazy(p) for p in model.parameters()):
        raise ValueError("model has lazy parameters; run it once on a batch to give them shapes")


def prepare(model: nn.Module, loss: LossLike, options: Options, device: torch.device) -> Task:
    if not any(p.requires_grad for p in model.parameters()):
        raise ValueError("model has no trainable parameters")
    raw_x, raw_y = options.data
    columns = column_names(first_of(raw_x))
    x = read_stack("x", raw_x, lambda name, values: as_numbers(name, values, columns).detach())
    module = snapshot(model)
    if any(t.device != device for t in (*module.parameters(), *module.buffers())):
        module.to(device)
    form, outputs = find_input_form(module, x.values[0], columns, device)
    if form.overwritten:
        protect_input(module)
    targets = TargetForm.learn(loss, all_rows("y", raw_y), outputs, options.classes)
    enumerable = isinstance(module, Enumerable)
    if not enumerable:
        _check_minimisable(targets.loss)
    y = read_stack("y", raw_y, targets.read)
    start_training(module)
    probe = x.values[0, :PROBE_ROWS]
    structure = find_structure(module, form.convert("x", probe, device))
    if structure.linear or enumerable:
        wide = float_dtype(module)
        if form.dtype.is_floating_point:
            wide = torch.promote_types(wide, data_dtype(probe))
        if targets.floating:
            wide = torch.promote_types(wide, y.values.dtype)
        form = _widen(module, form, wide, probe, device)

    # A bare linear layer's rows are cast a block at a time, which spares a copy of the data.
    cast = structure.chain != [""] or not probe.is_floating_point()
    converted = form.convert("x", x.values.flatten(0, 1), device, cast)
    x = Stack(converted.unflatten(0, x.values.shape[:2]), x.lengths)
    train, test = _sample("", x, y, options.weights), None
    if options.test is not None:
        x = read_stack("test x", options.test[0], lambda n, v: form.read(n, v, device).detach())
        y = read_stack("test y", options.test[1], targets.read)
        test = _sample("test ", x, y, options.test_weights).without_idle_rows()
    metrics = _named_metrics(targets, options.metrics, train, test)

    penalty, penalised = _bind(options.penalty, module, structure)
    if penalty is not None and penalty.vanishes:
        penalty, penalised = None, ()
    constraint, constrained = _bind(options.constraint, module, structure)
    trainee = snapshot(module) if structure.stochastic else module
    module.eval()
    predictor = Predictor(module, form, outputs, targets.coding)
    if not enumerable:
        _try_losses([targets.loss, *metrics.values()], predictor, train, structure.linear)
    layout = layout_of(module, structure)
    statement = Statement(
        module=module,
        trainee=trainee,
        structure=structure,
        layout=layout,
        loss=targets.loss,
        outputs=math.prod(outputs),
        train=train,
        seeds=torch.tensor(options.seeds),
        penalty=penalty,
        penalised=penalised,
        constraint=constraint,
        constrained=constrained,
    )
    return Task(statement, predictor, test, metrics, _first_weights(statement, options))


def _first_weights(statement: Statement, options: Options) -> Params:
    params = statement.layout.read(statement.module)
    given = options.init if isinstance(options.init, Mapping) else {}
    for name, value in given.items():
        if name not in params:
            if name in named_tensors(statement.module):
                continue  # Statistics are learned again, and frozen tensors stay.
            raise ValueError(f"init names {name!r}, but the parameters are {list(params)}")
        each = value.values if isinstance(value, Each) else [value]
        stack = each if isinstance(each, Tensor) else torch.stack([*map(torch.as_tensor, each)])
        if stack[0].numel() != params[name].numel():
            shape = tuple(params[name].shape[1:])
            raise ValueError(f"init[{name!r}] must have shape {shape}, or be an Each of such")
        params[name] = stack.detach().reshape(len(stack), *params[name].shape[1:]).to(params[name])
    return params


def _widen(
    module: nn.Module, form: InputForm, dtype: torch.dtype, probe: Tensor, device: torch.device
) -> InputForm:
    own = float_dtype(module)
    wide = replace(form, dtype=dtype) if form.dtype.is_floating_point else form
    if dtype != own:
        module.to(dtype)
        try:
            with eval_mode(module):
                module(wide.convert("x", probe, device))
        except RuntimeError:
            module.to(own)  # Its forward fixes a dtype of its own.
            return form
    return wide


def _sample(prefix: str, x: Stack, y: Stack, weights: Any) -> Sample:
    check_lengths(f"{prefix}y", y.lengths, f"{prefix}x", x.lengths)
    shares = read_weights(f"{prefix.replace(' ', '_')}weights", weights, f"{prefix}x", x)
    targets = y.values.detach().reshape(*y.values.shape[:2], -1).mT
    return Sample(x.values, targets.to(x.values.device), shares.detach().to(x.values.device))


def _bind(
    part: R | None, module: nn.Module, structure: Structure
) -> tuple[R | None, tuple[str, ...]]:
    """The regulariser, checked against the parameters that it names."""
    if part is None:
        return None, ()
    names = selected_parameters(module, part.on)
    chosen = [module.get_parameter(name) for name in names]
    one_matrix = structure.linear and len(chosen) == 1 and chosen[0].dim() == 2
    size = sum(p.numel() for p in chosen)
    if size == 0:
        return None, ()
    return part.bound_to(size, chosen[0].shape[1] if one_matrix else None), names


def _check_minimisable(loss: Loss) -> None:
    if not loss.minimisable:
        raise ValueError(
            f"{loss.name} has no useful gradient, so it cannot be minimised. Fit a surrogate "
            "(losses.logistic or losses.hinge for two classes, losses.cross_entropy for more) "
            f"and pass metrics=[losses.{loss.name}]."
        )


def _named_metrics(
    targets: TargetForm, metrics: Iterable[LossLike] | None, train: Sample, test: Sample | None
) -> dict[str, Loss]:
    named: dict[str, Loss] = {}
    for given in metrics or ():
        samples = {"y": train} | ({} if test is None else {"test y": test})
        metric = targets.metric(given, {name: s.y.mT.flatten(0, 1) for name, s in samples.items()})
        taken = {*named, "risk"} | (set() if metric is targets.loss else {targets.loss.name})
        name, copies = metric.name, 1
        while name in taken:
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
    scores, y = predictor.scores(train.x[0, :PROBE_ROWS]).T.double(), train.y[0, :, :PROBE_ROWS]
    with torch.enable_grad():
        for loss in own:
            values = loss.values(scores.requires_grad_(), loss.as_targets(y, torch.float64))
            if loss is losses[0] and not values.requires_grad:
                raise ValueError(
                    f"loss {loss.name} is not differentiable in the prediction; write it with "
                    "torch operations, or fit a surrogate such as losses.logistic"
                )
