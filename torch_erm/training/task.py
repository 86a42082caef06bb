"""Checking everything that a call was given, before anything is changed."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torch_erm.data.sparse import SparseRows
from torch_erm.data.tables import check_finite
from torch_erm.each import Each
from torch_erm.hypotheses.enumerable import Enumerable
from torch_erm.losses import Loss, LossLike, Target
from torch_erm.penalties.base import Constraint, Regulariser
from torch_erm.problem.coefficients import selected_parameters
from torch_erm.problem.layout import Params, named_tensors
from torch_erm.problem.modules import (
    float_dtype,
    snapshot,
    start_training,
    try_cast,
)
from torch_erm.problem.statement import Sample, Statement, layout_of
from torch_erm.problem.structure import Structure, find_structure, on_sparse_rows
from torch_erm.stacked import Stacked
from torch_erm.training.inputs import PROBE_ROWS, Form, InputForm, adapted, data_dtype, read_inputs
from torch_erm.training.lookup import LookupForm
from torch_erm.training.options import Options
from torch_erm.training.predictor import Predictor
from torch_erm.training.rows import (
    Stack,
    paired,
    read_stack,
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
    validation: Sample | None
    targets: TargetForm


def check_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        hint = "; pass an instance of it" if isinstance(model, type) else ""
        raise TypeError(f"model must be a torch.nn.Module, not {model!r}{hint}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("model is a TorchScript module; pass the nn.Module that it was made from")
    if any(nn.parameter.is_lazy(p) for p in model.parameters()):
        raise ValueError("model has lazy parameters; run it once on a batch to give them shapes")


def prepare(
    model: nn.Module, loss: LossLike, options: Options, device: torch.device, labels: Any = None
) -> Task:
    """`labels` are targets to learn the coding from, where `options` holds only some rows."""
    if not any(p.requires_grad for p in model.parameters()):
        raise ValueError("model has no trainable parameters")
    raw_x, raw_y = options.data
    own = snapshot(model)
    if any(t.device != device for t in (*own.parameters(), *own.buffers())):
        own.to(device)
    start_training(own)
    form, x, output = read_inputs(own, raw_x, device)
    probe = x.values[0, :PROBE_ROWS].detach()
    targets = TargetForm.for_output(
        loss, raw_y if labels is None else labels, output, len(probe), options.classes
    )
    module = adapted(own, form, targets.output_tree is not None)
    enumerable = isinstance(module, Enumerable)
    if not enumerable:
        _check_minimisable(targets.loss)
    y = read_stack("y", raw_y, targets.read)

    structure = find_structure(module, form.convert("x", probe, device))
    data = probe
    if isinstance(form, LookupForm):
        first = form.rows_at(probe)[0]
        rows = first.coo(float_dtype(module)) if isinstance(first, SparseRows) else None
        structure = on_sparse_rows(structure, module, probe, rows)
        form = replace(form, compressed=structure.sparse_layer is not None)
        data = first.values if isinstance(first, SparseRows) else first
    if structure.linear or structure.sparse_layer is not None or enumerable:
        wide = float_dtype(module)
        if (
            data.is_floating_point()
            or form.dtype.is_floating_point
            or structure.sparse_layer is not None
        ):
            wide = torch.promote_types(wide, data_dtype(data))
        if targets.floating:
            wide = torch.promote_types(wide, y.values.dtype)
        form = _widen(module, form, wide, probe, device)

    # A bare linear layer's rows are cast a block at a time, which spares a copy of the data.
    cast = structure.chain != [""] or not probe.is_floating_point()
    converted = form.convert("x", x.values.detach().flatten(0, 1), device, cast)
    x = Stack(converted.unflatten(0, x.values.shape[:2]), x.lengths)
    train = _detached(paired("", x, y, options.weights))

    def held_out(name: str, data: Any, weights: Any) -> Sample | None:
        if data is None:
            return None
        x = form.read_stack(f"{name} x", data[0], device)
        y = read_stack(f"{name} y", data[1], targets.read)
        return _detached(paired(f"{name} ", x, y, weights)).without_idle_rows()

    test = held_out("test", options.test, options.test_weights)
    validation = held_out("validation", options.validation, None)
    metrics = _named_metrics(targets, options.metrics, train, test)

    penalty, penalised = bind(options.penalty, module, structure)
    if penalty is not None and penalty.vanishes:
        penalty, penalised = None, ()
    constraint, constrained = bind(_constraint(module, options.constraint), module, structure)
    trainee = snapshot(module) if structure.stochastic else module
    if options.solver is not None and options.solver.precision is not None:
        structure = replace(structure, chain=[])  # Autocast acts on the module's own forward.
    module.eval()
    own.training = False
    predictor = Predictor(own, form, targets.outputs, targets.coding)
    if not enumerable:
        _try_losses([targets.loss, *metrics.values()], predictor, train, structure.linear)
    layout = layout_of(module, structure)
    statement = Statement(
        module=module,
        trainee=trainee,
        structure=structure,
        layout=layout,
        loss=targets.loss,
        outputs=math.prod(targets.outputs),
        train=train,
        seeds=torch.tensor(options.seeds),
        penalty=penalty,
        penalised=penalised,
        constraint=constraint,
        constrained=constrained,
    )
    return Task(
        statement, predictor, test, metrics, _first_weights(statement, options), validation, targets
    )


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
    module: nn.Module, form: Form, dtype: torch.dtype, probe: Tensor, device: torch.device
) -> Form:
    wide = (
        replace(form, dtype=dtype)
        if isinstance(form, InputForm) and form.dtype.is_floating_point
        else form
    )
    if dtype == float_dtype(module) or try_cast(module, dtype, wide.convert("x", probe, device)):
        return wide
    return form


def _detached(sample: Sample) -> Sample:
    return Sample(sample.x, sample.y.detach(), sample.weights.detach())


def _constraint(module: nn.Module, given: Constraint | None) -> Constraint | None:
    """A class such as a convex hull is defined by a constraint of its own."""
    for name, part in module.named_modules():
        own = vars(part).get("own_constraint", getattr(type(part), "own_constraint", None))
        if own is None or type(given) is type(own):
            continue
        if given is not None or name:
            raise ValueError(f"a {type(part).__name__} needs the constraint {own} on its weights")
        return own
    return given


def bind(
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
