"""What the results of all studies have in common."""

import contextlib
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torch_erm.estimates import Estimate, skewed_student
from torch_erm.losses import Loss
from torch_erm.reporting.plots import frame
from torch_erm.reporting.tensorboard import RunLog
from torch_erm.status import STATUSES, ConvergenceWarning, Status
from torch_erm.studies.outcomes import Outcomes
from torch_erm.training.verdict import ADVICE

LogDir = str | os.PathLike[str] | None


@contextlib.contextmanager
def open_log(log_dir: LogDir) -> Iterator[RunLog | None]:
    """Opened before the fits, so that a bad path costs no work."""
    with contextlib.nullcontext() if log_dir is None else RunLog(log_dir, True) as log:
        yield log


def mean_of(values: Tensor, widening: float = 1.0, weights: Tensor | None = None) -> Estimate:
    """The mean over repeats, with an approximate 95% interval that is `widening` times as long."""
    values = values.double().cpu()
    mean = float(values.mean() if weights is None else values @ weights / weights.sum())
    low, high = skewed_student(values, weights=weights)
    if not math.isfinite(mean):
        return Estimate(mean, low, high, "approximate")
    return Estimate(
        mean, mean - widening * (mean - low), mean + widening * (high - mean), "approximate"
    )


def within(estimate: Estimate, loss: Loss) -> Estimate:
    """An estimate of a risk, whose interval stops at zero if the loss does."""
    return replace(estimate, low=max(estimate.low, 0.0)) if loss.range[0] >= 0 else estimate


def interval_text(estimate: Estimate) -> str:
    return f"{estimate.low:.4g} to {estimate.high:.4g}"


def table(columns: Mapping[str, Sequence[Any]]) -> list[str]:
    """Lines of right-aligned text."""
    cells = [
        [name, *(f"{value:.4g}" if isinstance(value, float) else str(value) for value in values)]
        for name, values in columns.items()
    ]
    aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in cells]
    return ["  ".join(row) for row in zip(*aligned, strict=True)]


class Study:
    """Tensors have one entry for each fit. Every fit counts in a mean, however it ended."""

    def __init__(self, title: str, loss: Loss, outcomes: Outcomes, *auxiliary: Outcomes) -> None:
        """`auxiliary` fits served the study but are not its subject, as inner folds do."""
        self.title, self.loss, self._loss = title, loss.name, loss
        self.train_metrics, self.test_metrics = outcomes.train, outcomes.test
        self.train_risk, self.test_risk = outcomes.train[self.loss], outcomes.test[self.loss]
        self.converged = outcomes.converged
        self.status = np.array(STATUSES, dtype=object)[outcomes.codes.cpu().numpy()].tolist()
        codes = torch.cat([part.codes.flatten().cpu() for part in (outcomes, *auxiliary)])
        self.status_counts = {
            STATUSES[code]: count for code, count in enumerate(codes.bincount().tolist()) if count
        }
        self.log_dir: Path | None = None

    @property
    def gap(self) -> Tensor:
        return self.test_risk - self.train_risk

    @property
    def unconverged(self) -> int:
        """How many fits did not converge."""
        return sum(count for status, count in self.status_counts.items() if not status.converged)

    def plot(self, ax: Any = None) -> Any:
        """Draw on `ax` or on a new figure, and return the axes."""
        raise NotImplementedError

    def to_frame(self) -> Any:
        """A pandas frame with one row for each fit."""
        columns: dict[str, Any] = {}
        shape = tuple(self.converged.shape)
        for axis, (name, labels) in enumerate(self._axes().items()):
            columns[name] = [labels[index] for index in np.indices(shape)[axis].flat]
        for name, train in self.train_metrics.items():
            label = "risk" if name == self.loss else name
            columns[f"train_{label}"] = train.flatten()
            columns[f"test_{label}"] = self.test_metrics[name].flatten()
        columns |= {"gap": self.gap.flatten()} | self._further_columns()
        columns["status"] = [str(status) for status in np.ravel(self.status)]
        return frame(columns | {"converged": self.converged.flatten()})

    def _risks(self, metric: str | None) -> tuple[Tensor, Tensor]:
        """The train and test values of a metric or, by default, of the loss."""
        name = metric or self.loss
        if name not in self.train_metrics:
            raise ValueError(
                f"metric={metric!r} must name the loss or one of metrics=: "
                f"{list(self.train_metrics)}"
            )
        return self.train_metrics[name], self.test_metrics[name]

    def _axes(self) -> dict[str, Sequence[Any]]:
        """The name and the labels of each axis of fits."""
        return {"repeat": range(len(self.converged))}

    def _further_columns(self) -> dict[str, Any]:
        return {}

    def _lines(self) -> list[str]:
        raise NotImplementedError

    def _curve(self) -> tuple[str, Sequence[int]]:
        """The name and the steps that TensorBoard shows the first axis by."""
        return next(iter(self._axes())), range(len(self.converged))

    def _scalars(self) -> dict[str, float]:
        return {}

    def _mean_columns(self) -> dict[str, list[Any]]:
        """Means over the last axis, for a table with one row for each entry of the first."""
        columns: dict[str, list[Any]] = {}
        for name, train in self.train_metrics.items():
            label = "risk" if name == self.loss else name
            columns[f"train {label}"] = self._means(train).tolist()
            columns[f"test {label}"] = self._means(self.test_metrics[name]).tolist()
            if name == self.loss:
                columns["gap"] = self._means(self.gap).tolist()
        if not self.converged.all():
            columns["unconverged"] = (~self.converged).sum(-1).tolist()
        return columns

    def _means(self, values: Tensor) -> Tensor:
        return values.mean(-1)

    def _heading(self) -> str:
        """A plot's title."""
        total = sum(self.status_counts.values())
        failed = f"\n{self.unconverged:,} of {total:,} fits did not converge"
        return self.title + failed * bool(self.unconverged)

    def finish(self, log: RunLog | None, budget_was_asked: bool) -> Self:
        """Write the log, and warn once about each way in which fits failed."""
        if log is not None:
            self._write(log)
        for status, count in self.status_counts.items():
            if status in ADVICE and not (status is Status.BUDGET and budget_was_asked):
                total = sum(self.status_counts.values())
                message = (
                    f"{count:,} of the study's {total:,} fits ended {status}, and count in its "
                    f"means at their returned weights: {ADVICE[status]}"
                )
                warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return self

    def _write(self, log: RunLog) -> None:
        self.log_dir, (axis, steps) = log.directory, self._curve()
        for index, step in sorted(enumerate(steps), key=lambda pair: pair[1]):
            train, test = (
                {
                    name: float(v[index] if v.dim() == 1 else self._means(v)[index])
                    for name, v in own
                }
                for own in (self.train_metrics.items(), self.test_metrics.items())
            )
            log.write_risks(step, train, test, f"_by_{axis}")
            failed = int((~self.converged[index]).sum())
            log.writers["train"].add_scalar(f"unconverged_by_{axis}", failed, step)
        for name, value in self._scalars().items():
            log.writers["test"].add_scalar(f"summary/{name}", value, 0)
        # Indented lines are shown as they are, whatever a user's names hold.
        log.writers["train"].add_text("study", "    " + repr(self).replace("\n", "\n    "))

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {status}" for status, count in self.status_counts.items())
        note = "; all count in the means" * bool(self.unconverged)
        lines = [*self._lines(), f"fits: {counts}{note}"]
        return "\n  ".join([f"{self.title}, {self.loss} loss", *lines])
