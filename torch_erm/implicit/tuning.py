"""Choosing a penalty's strengths by descent on a held-out risk."""

import contextlib
import math
import os
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from torch_erm.checks import whole_number
from torch_erm.each import Each
from torch_erm.implicit.autograd import gradient, leaf
from torch_erm.implicit.criteria import Criterion, HeldOut, LeftOut
from torch_erm.implicit.descent import descend, search_line
from torch_erm.implicit.errors import DerivativeError
from torch_erm.implicit.minimiser import check_differentiable
from torch_erm.losses import LossLike
from torch_erm.penalties import ElasticNet, GroupLasso, Penalty
from torch_erm.penalties.settings import read_values
from torch_erm.problem.layout import Params
from torch_erm.problem.modules import snapshot
from torch_erm.reporting.tensorboard import RunLog
from torch_erm.studies.sources import seeds_for
from torch_erm.studies.splits import Kinds, Scheme, Splits, given_splits, read_strata
from torch_erm.training.environment import Device, isolated, resolve_device
from torch_erm.training.fit import fit
from torch_erm.training.options import Options
from torch_erm.training.result import Result
from torch_erm.training.task import Task, check_module, prepare

_STRENGTHS = ("strength", "l1", "l2")
_FOLDS = 5
_STEPS_FOR_ONE = 19
_STEPS_FOR_MANY = 60


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Tuned(Result):
    """The fit at the best strengths found. `call.penalty` is the penalty that holds them."""

    criterion: str
    """Which held-out risk was minimised."""
    strength: Tensor
    """One number, or a vector. For `ElasticNet`, those of `l1` come before those of `l2`."""
    path: dict[str, Tensor]
    """The `strength` and the `criterion` of each step, which is infinite where a fit failed.

    The least criterion was chosen for being low, so it is no estimate of the true risk.
    """

    def __repr__(self) -> str:
        values = self.path["criterion"]
        return (
            f"{super().__repr__()}\n"
            f"Tuned to {self.call.penalty} in {len(values)} steps, on {self.criterion} risk: "
            f"{values[0]:.6g} at the start, {values.min():.6g} at the end (optimistic)"
        )


def tune(
    model: nn.Module,
    loss: LossLike,
    data: Any,
    *,
    penalty: Any,
    validation: Any = None,
    folds: Any = None,
    stratify: Any = None,
    groups: Any = None,
    steps: int | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    device: Device = None,
    **keywords: Any,
) -> Tuned:
    """Choose `penalty`'s strengths, starting from those it has, and fit with them.

    `model` is only read. `keywords` are `fit`'s; `test=` reaches the final fit alone, which
    reports its risk.

    Args:
        penalty: `L2`, `L1`, `ElasticNet` or `GroupLasso`, with one strength or one per feature.
            Strengths of zero stay zero.
        validation: `(x, y)` whose risk to minimise. The final fit does not train on it.
        folds: otherwise, their number (by default 5), `"loo"`, a label for each row, or pairs of
            training and held-out rows.
        stratify, groups: as in `cross_validate`.
        steps: the most evaluations of that risk. By default 19 for one strength, and 60 for more.
    """
    check_module(model)
    if validation is not None and not all(own is None for own in (folds, stratify, groups)):
        raise ValueError("pass validation= or folds=, not both")
    own = {field.name: keywords[field.name] for field in fields(Options) if field.name in keywords}
    if unknown := sorted(set(keywords) - set(own) - {"progress"}):
        raise TypeError(f"tune got an unexpected keyword argument {unknown[0]!r}")
    options = Options(data, penalty=penalty, validation=validation, **own)
    if varying := [n for n, v in options.per_fit_arguments().items() if isinstance(v, Each)]:
        raise TypeError(f"{varying[0]} is an Each, but tune makes one fit; pass one value")
    strengths, where = _Strengths(options.penalty), resolve_device(device, model)
    many = int(strengths.start.count_nonzero()) > 1
    steps = whole_number(
        "steps", (_STEPS_FOR_MANY if many else _STEPS_FOR_ONE) if steps is None else steps
    )
    with contextlib.ExitStack() as stack:
        with isolated(options.seeds[0], where):
            task = prepare(model, loss, options, where).replace(test=None)
            check_differentiable("tune", task)
            if options.init is None and not task.statement.structure.linear:
                options.init = "fresh"  # An earlier fit may have seen the held-out rows.
            if validation is None and isinstance(folds, str) and folds == "loo" and groups is None:
                criterion: Criterion = LeftOut(model, task, options)
            else:
                splits = (
                    None if task.validation else _splits(task, options, folds, stratify, groups)
                )
                criterion = HeldOut(model, task, options, splits)
            log = None
            if log_dir is not None:
                log = stack.enter_context(RunLog(log_dir, options.test is not None))
            path = _Path(criterion, strengths, log)
            with torch.enable_grad():
                path.follow(steps, many)
        keywords |= {"init": path.best_weights, "restarts": 1}
        result = fit(
            snapshot(model),
            loss,
            data,
            penalty=strengths.penalty(path.best),
            device=where,
            **keywords,
        )
        if log is not None:
            log.write_risks(len(path.values) - 1, result.train_metrics, result.test_metrics)
    known = {field.name: getattr(result, field.name) for field in fields(Result)}
    # The validation rows chose the strengths, so `certify` must look for them among the test rows.
    known |= {"log_dir": log and log.directory, "call": replace(result.call, validation=validation)}
    steps_taken = {
        "strength": torch.stack(path.strengths).squeeze(1),
        "criterion": torch.tensor(path.values, dtype=torch.float64),
    }
    return Tuned(**known, criterion=criterion.name, strength=path.best.squeeze(0), path=steps_taken)


def _splits(task: Task, options: Options, folds: Any, stratify: Any, groups: Any) -> Splits:
    train = task.statement.train
    if not isinstance(folds, str) and hasattr(folds, "__iter__"):
        return given_splits(folds, train.rows)
    strata = read_strata(stratify, options.data[1], task.predictor.coding is not None)
    kinds = None if groups is None else Kinds.read("groups", groups, train.rows)
    seed = seeds_for(options.seeds[0], "folds", 1)[0]
    return Scheme(train.rows, strata, kinds, False, 0).split(
        _FOLDS if folds is None else folds, seed
    )


class _Strengths:
    """A penalty's strengths as one vector."""

    def __init__(self, penalty: Any) -> None:
        if not isinstance(penalty, ElasticNet | GroupLasso):
            raise TypeError(
                f"tune needs L2, L1, ElasticNet or GroupLasso as its penalty, not {penalty!r}. "
                "For any other, descend on a risk of erm.argmin."
            )
        self.template = penalty
        self.parts = {n: read_values(n, v)[0] for n, v in penalty.settings if n in _STRENGTHS}
        self.start = torch.cat(list(self.parts.values()))
        if not self.start.any():
            raise ValueError("tune moves strengths by factors, so it needs one that is not zero")

    def penalty(self, values: Tensor) -> Penalty:
        parts = values.split([len(part) for part in self.parts.values()])
        given = {name: part.squeeze(0) for name, part in zip(self.parts, parts, strict=True)}
        settings = tuple((name, given.get(name, old)) for name, old in self.template.settings)
        return self.template.replace(settings=settings).current()


class _Path:
    """The evaluations so far, and the best of them."""

    best: Tensor
    best_weights: Params

    def __init__(self, criterion: Criterion, strengths: _Strengths, log: RunLog | None) -> None:
        self.criterion, self.family, self.log = criterion, strengths, log
        self.strengths: list[Tensor] = []
        self.values: list[float] = []
        self.errors: list[DerivativeError] = []

    def follow(self, steps: int, many: bool) -> None:
        """Scale all strengths together, and then let each go its own way."""
        start, s = self.family.start, self.criterion.task.statement
        # The search along a line needs slopes that agree with the values, or none.
        exact = not isinstance(self.criterion, LeftOut)

        def along(shift: float) -> tuple[float, float]:
            value, slope = self._evaluate(start.log() + shift, exact)
            return value, math.nan if slope is None else float(slope.sum())

        rugged = not many and (s.proximal or s.loss.kinked or not exact)
        search_line(along, min(-(-steps // 4), 10) if many else steps, rugged)
        if math.isinf(min(self.values)):
            raise self.errors[-1]
        if many and (left := steps - len(self.values)):
            self.errors.clear()
            descend(lambda logs: self._evaluate(logs, True), self.best.log(), left)
            if self.errors and len(self.values) == steps - left + 1:
                raise self.errors[0]

    def _evaluate(self, logs: Tensor, derivatives: bool) -> tuple[float, Tensor | None]:
        at, value, slope = leaf(logs), math.inf, None
        # A fit that has no derivative may still have a value.
        for wanted in dict.fromkeys((derivatives, False)):
            try:
                risk = self.criterion(self.family.penalty(at.exp()), wanted)
                value, slope = risk.nan_to_num(math.inf, math.inf).item(), None
                slope = gradient(risk, at) if wanted else None
                break
            except DerivativeError as error:
                self.errors.append(error)
        if value < min(self.values, default=math.inf):
            self.best, self.best_weights = logs.exp(), self.criterion.weights_found
        self.strengths.append(logs.exp())
        self.values.append(value)
        if self.log is not None:
            self._write(self.log, logs[logs.isfinite()] / math.log(10))
        return value, slope

    def _write(self, log: RunLog, exponents: Tensor) -> None:
        writer, step = log.writers["train"], len(self.values) - 1
        if math.isfinite(self.values[-1]):
            writer.add_scalar(f"tune/{self.criterion.name}_criterion", self.values[-1], step)
        writer.add_scalar("tune/log10_strength", exponents.median(), step)
        if len(exponents) > 1:
            writer.add_histogram("tune/log10_strengths", exponents, step)
