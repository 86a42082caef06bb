"""What a fit returns."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from torch_erm.estimates import Estimate
from torch_erm.reporting.record import Record
from torch_erm.status import Status
from torch_erm.training.call import Call
from torch_erm.training.predictor import Predictor
from torch_erm.training.row_losses import RowLosses, measured_again


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """A snapshot of one fit. Risks never include the penalty."""

    status: Status
    solver: str
    """The solver that ran, or the solvers in turn."""
    restarts: int
    rank: int | None
    """The rank of an unpenalised linear problem's features, the intercept included."""
    loss: str
    log_dir: Path | None
    call: Call
    """The loss, data, penalty and constraint that the fit was given."""
    _records: list[Record]
    _predictor: Predictor
    extra: Any = None
    """The JSON that was saved with this result, if it was loaded."""
    _holdout: RowLosses | Estimate | None = None
    """The losses on the test rows or, once loaded, their summary."""

    @property
    def model(self) -> nn.Module:
        """The result's own copy of the fitted module, in eval mode."""
        return self._predictor.module

    @property
    def train_risk(self) -> float:
        return self._last.train[self.loss]

    @property
    def test_risk(self) -> float | None:
        """`None` without `test=`."""
        return None if self._last.test is None else self._last.test[self.loss]

    @property
    def validation_risk(self) -> float | None:
        """`None` without `validation=`. These rows chose the weights, so it is optimistic."""
        return self._last.row(self.loss).get("validation_risk")

    @property
    def gap(self) -> float | None:
        """`test_risk - train_risk`."""
        return None if self.test_risk is None else self.test_risk - self.train_risk

    @cached_property
    def test_interval(self) -> Estimate | None:
        """The population risk of `model`, with a 95% interval from the test rows.

        It holds if these rows are independent draws that had no part in choosing the model. For
        an unbounded loss or unequal weights it is `"approximate"`. `None` without `test=`.
        """
        risk, found = self.test_risk, self._holdout
        if risk is None or (found is None and self.call.test is None):
            return None
        found = found or measured_again(self._predictor, self.call, risk)
        own = found if isinstance(found, Estimate) else found.estimate()
        return Estimate(risk, min(own.low, risk), max(own.high, risk), own.kind)

    @property
    def gap_interval(self) -> Estimate | None:
        """Population risk less `train_risk`: `test_interval`, shifted by that known number."""
        if (test := self.test_interval) is None:
            return None
        train = self.train_risk
        return Estimate(test.value - train, test.low - train, test.high - train, test.kind)

    @property
    def objective(self) -> float:
        """Train risk plus penalty."""
        return self._last.objective

    @property
    def penalty(self) -> float:
        return self.objective - self.train_risk

    @property
    def train_metrics(self) -> dict[str, float]:
        """The mean of the loss and of each metric, by name."""
        return dict(self._last.train)

    @property
    def test_metrics(self) -> dict[str, float]:
        return dict(self._last.test or {})

    @property
    def residual(self) -> float:
        """The distance from optimality that the status rests on. It has no units."""
        return self._last.residual

    @property
    def steps(self) -> int:
        return self._last.step

    @property
    def converged(self) -> bool:
        return self.status.converged

    @property
    def classes(self) -> list[Any] | None:
        """The labels in the order of the outputs or, for one score, the -1 and the +1 class."""
        coding = self._predictor.coding
        return None if coding is None else coding.classes.tolist()

    @property
    def history(self) -> dict[str, list[float]]:
        """The curves, as columns of equal length that end at the returned weights."""
        rows = [record.row(self.loss) for record in self._records]
        return {key: [row[key] for row in rows] for key in rows[0]}

    @property
    def _last(self) -> Record:
        return self._records[-1]

    def scores(self, x: Any) -> Any:
        """The model's outputs, before they are turned into labels. `(n,)` for one output."""
        return replace(self._predictor, coding=None)(x)

    def _interval_if_known(self) -> Estimate | None:
        """Test data that were changed since must not keep a result from being shown or saved."""
        try:
            return self.test_interval
        except ValueError:
            return None

    def predict(self, x: Any) -> Any:
        """Values, or labels in the user's own coding: a tensor, or an array of strings."""
        return self._predictor(x)

    def save(self, path: str | os.PathLike[str], extra: Any = None) -> None:
        """Write one safetensors file for `erm.load`, atomically. It never holds the data.

        `extra` is any JSON, and comes back as `result.extra`. By default the present one is kept.
        """
        from torch_erm.training.saving import save  # That package builds on this module.

        save(self, path, self.extra if extra is None else extra)

    def __repr__(self) -> str:
        starts = f", best of {self.restarts} starts" if self.restarts > 1 else ""
        rows = [
            ("status", f"{self.status} (residual {self.residual:.1e})"),
            ("solver", f"{self.solver}, {self.steps} step{'s' * (self.steps != 1)}{starts}"),
        ]
        for name, train in self._last.train.items():
            figures = f"train {train:.6g}"
            if self._last.test is not None:
                test = self._last.test[name]
                figures += f"   test {test:.6g}   gap {test - train:.6g}"
            rows.append((f"{name} risk", figures))
        if (risk := self._interval_if_known()) and (gap := self.gap_interval):
            ends = f"test {risk.low:.4g} to {risk.high:.4g}   gap {gap.low:.4g} to {gap.high:.4g}"
            rows.insert(3, ("95% interval", ends + " (approximate)" * (risk.kind == "approximate")))
        if self.validation_risk is not None:
            rows.append(("validation", f"risk {self.validation_risk:.6g}"))
        if self.penalty:
            rows.append(("objective", f"{self.objective:.6g} (penalty {self.penalty:.6g})"))
        if self.rank is not None:
            rows.append(("rank", str(self.rank)))
        if self.log_dir is not None:
            rows.append(("log_dir", str(self.log_dir)))
        width = max(len(label) for label, _ in rows)
        lines = (f"  {label:<{width}}  {text}" for label, text in rows)
        return "\n".join([f"Result of {type(self.model).__name__}", *lines])
