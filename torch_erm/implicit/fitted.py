"""A result, set up again with its training rows."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_erm.checks import whole_number
from torch_erm.data.streams import is_pair
from torch_erm.data.survey import as_pair
from torch_erm.data.tables import as_numbers
from torch_erm.hypotheses import LinearInFeatures
from torch_erm.implicit.autograd import ENTRIES
from torch_erm.implicit.fits import check_supported, solve_in_chunks
from torch_erm.problem.build import scores_of
from torch_erm.problem.statement import Sample
from torch_erm.status import STATUSES, ConvergenceWarning
from torch_erm.training import verdict
from torch_erm.training.environment import isolated, resolve_device
from torch_erm.training.inputs import InputForm
from torch_erm.training.options import Options
from torch_erm.training.result import Result
from torch_erm.training.task import Task, prepare

_REFIT_OPTIONS = ("solver", "restarts", "init", "tol", "max_steps", "seed")
_CHECKED_ROWS = 20
_SAME_RISK = 1e-3


class Fitted:
    def __init__(self, task: Task, options: Options, converged: bool) -> None:
        self.task, self.options, self.converged = task, options, converged
        self.weights = task.statement.train.weights[0]
        if int(self.weights.count_nonzero()) < 2:
            raise ValueError("leaving a row out needs at least two rows of positive weight")

    @property
    def linear(self) -> bool:
        structure = self.task.statement.structure
        return structure.linear or structure.sparse_layer is not None

    @property
    def fragile_statistics(self) -> list[str]:
        """The layers whose statistics, learned anew without a row, would change the fit."""
        s = self.task.statement
        layers = {name: s.module.get_submodule(name) for name in s.structure.learners}
        return [name for name, layer in layers.items() if not isinstance(layer, LinearInFeatures)]

    def rows_to_check(self, check: Any, eligible: Tensor) -> Tensor | None:
        """The rows that `check` lists, or that many random ones among the `eligible`."""
        if check is None or check is False:
            return None
        if check is True or not getattr(check, "ndim", hasattr(check, "__len__")):
            count = _CHECKED_ROWS if check is True else whole_number("check", check)
            pool = (eligible if eligible.any() else self.weights > 0).nonzero()[:, 0]
            generator = torch.Generator().manual_seed(self.options.seeds[0])
            return pool[torch.randperm(len(pool), generator=generator)[:count]].sort().values
        rows = [whole_number("each row in check", row, minimum=0) for row in check]
        if not rows or max(rows) >= len(self.weights):
            raise ValueError(f"check must list some of the rows 0..{len(self.weights) - 1}")
        return torch.tensor(rows, device=self.weights.device)

    def refit_without(self, rows: Tensor, judges: Callable[[Tensor], Sample]) -> Tensor:
        """`(rows, m)`: the losses on `judges(rows)` of the fit without each. -1 is no row."""
        s, risks, failed = self.task.statement, [], []
        for some in rows.split(max(ENTRIES // max(len(self.weights), judges(rows[:1]).rows), 1)):
            everyone = torch.arange(len(self.weights), device=some.device)
            weights = self.weights * (everyone != some[:, None])
            train = s.train.replace(weights=weights / weights.sum(1, keepdim=True))
            task = self.task.replace(statement=s.replace(train=train))
            found = weights.new_empty(len(some), judges(some).rows)
            for members, batch in solve_in_chunks(task, self.options, len(some)):
                with torch.no_grad():
                    solution, sample = batch.solution(), judges(some[members])
                    scores = scores_of(batch.task.statement, solution.params, sample.x)
                    y = s.loss.as_targets(sample.y, torch.float64)
                    found[members] = s.loss.values(scores.double(), y)
                ended = zip(some[members].tolist(), solution.status.tolist(), strict=True)
                if self.converged and not self.options.budget_was_asked:
                    failed += [(row, STATUSES[c]) for row, c in ended if not STATUSES[c].converged]
            risks.append(found)
        if failed:
            row, status = failed[0]
            message = f"{len(failed):,} refits did not converge. Without row {row}, "
            warnings.warn(message + verdict.ADVICE[status], ConvergenceWarning, stacklevel=4)
        return torch.cat(risks)

    def left_out_losses(self, rows: Tensor) -> Tensor:
        train = self.task.statement.train

        def own_row(some: Tensor) -> Sample:
            y = train.y[0].T[some, :, None]
            return Sample(train.x[0, some, None], y, self.weights.new_ones(1, 1))

        return self.refit_without(rows, own_row)[:, 0]


@contextlib.contextmanager
def reopened(
    function: str, result: Result, data: Any, weights: Any, test: Any, refit: dict[str, Any]
) -> Iterator[Fitted]:
    """Within this context autograd is on, and the caller's random state is safe."""
    if not isinstance(result, Result):
        hint = "; pass one of them, such as fits[0]" if hasattr(result, "params") else ""
        raise TypeError(f"{function} needs the Result of a fit, not {type(result).__name__}{hint}")
    if unknown := sorted(set(refit) - set(_REFIT_OPTIONS)):
        raise TypeError(f"{function} got an unexpected keyword argument {unknown[0]!r}")
    call = result.call
    if data is None and call.data is None:
        raise ValueError("a loaded result has no training rows; pass them as data=(x, y)")
    if call.loss is None:
        raise ValueError(f"the result was loaded without its loss, which {function} needs")
    refit.setdefault("restarts", 1)
    options = Options(
        _in_fitted_columns(result, "data", call.data if data is None else data),
        test=_in_fitted_columns(result, "test", test),
        weights=call.weights if weights is None else weights,
        penalty=call.penalty,
        constraint=call.constraint,
        classes=result.classes,
        **refit,
    )
    where = resolve_device(None, result.model)
    with isolated(options.seeds[0], where):
        task = prepare(result.model, call.loss, options, where)
        check_supported(function, task)
        # The fit's own Dataset may augment its rows, which then differ at every reading.
        if data is not None or is_pair(call.data):
            _check_rows(function, task, result.train_risk)
        with torch.enable_grad():
            yield Fitted(task, options, result.converged)


def _in_fitted_columns(result: Result, name: str, data: Any) -> Any:
    """A table's columns are matched by name, as in `predict`."""
    form = result._predictor.form
    if data is None or not isinstance(form, InputForm) or form.columns is None:
        return data
    x, y = as_pair(name, data)
    return as_numbers(f"x of {name}", x, form.columns), y


@torch.no_grad()
def _check_rows(function: str, task: Task, risk: float) -> None:
    """On other rows, Newton steps would quietly move to another fit and answer for that one."""
    train, loss = task.statement.train, task.statement.loss
    scores, y = task.predictor.scores(train.x[0]).T, loss.as_targets(train.y[0], torch.float64)
    # Fits in a batch round differently, and that is all of the risk where they interpolate.
    factors = (1, 1 + math.sqrt(torch.finfo(scores.dtype).eps))
    own, rounded = (loss.values(scores.double() * factor, y) for factor in factors)
    found, rounding = (float(train.weights[0] @ each) for each in (own, (rounded - own).abs()))
    if abs(found - risk) > _SAME_RISK * abs(risk) + rounding:
        raise ValueError(
            f"{function} needs the rows and weights that the result was fitted on. Its train risk "
            f"was {risk:.6g}, and on these it is {found:.6g}: they are other rows, or the rows or "
            "result.model were changed after the fit."
        )
