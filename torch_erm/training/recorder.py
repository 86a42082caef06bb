"""The curves of a fit: risks and metrics along the winner's path."""

from typing import Any

import torch

from torch_erm.problem.layout import Params, load, named_tensors
from torch_erm.problem.problem import Problem
from torch_erm.problem.statement import Sample
from torch_erm.problem.streamed import total_rows
from torch_erm.reporting.progress import ProgressBar
from torch_erm.reporting.record import Record
from torch_erm.reporting.tensorboard import RunLog
from torch_erm.solvers import State
from torch_erm.training.driver import Progress
from torch_erm.training.judge import sparse_stride
from torch_erm.training.measure import excerpt_of, joined, risks
from torch_erm.training.row_losses import RowLosses
from torch_erm.training.task import Task

_MOST_TO_KEEP = 100_000
_FEWEST_EXCERPT_ROWS = 1000


class Recorder:
    """An observer that measures the early steps all, and later ones more and more sparsely.

    One start is measured and logged as it goes. Restarts keep their points, and only the
    winner's are measured, at the end.
    """

    def __init__(self, task: Task, problem: Problem, restarts: int, log: RunLog | None) -> None:
        self.task, self.problem, self.log, self.alone = task, problem, log, restarts == 1
        self.tensors = named_tensors(task.statement.module)
        self.records: list[Record] = []
        self.kept: list[tuple[Progress, list[Record] | None]] = []
        self.latest: Progress | None = None
        # Points per doubling of the step count; fewer where the test set dwarfs the training set.
        rows = total_rows(task.statement.train)
        ratio = 1 if task.test is None else rows / total_rows(task.test)
        self.density = round(min(max(50 * ratio, 4), 16))
        self.samples = task.statement.train, task.test
        if problem.excerpt is not None:
            some = max(rows // 40, _FEWEST_EXCERPT_ROWS)
            self.samples = (
                excerpt_of(task.statement.train, some),
                task.test and excerpt_of(task.test, some),
            )

    def state_dict(self) -> dict[str, Any]:
        def plain(records: list[Record] | None) -> Any:
            return records and [tuple(record) for record in records]

        return {
            "records": plain(self.records),
            "kept": [(tuple(progress), plain(records)) for progress, records in self.kept],
            "latest": self.latest and tuple(self.latest),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for record in state["records"]:
            self.add(Record(*record))
        self.kept = [
            (Progress(*progress), records and [Record(*record) for record in records])
            for progress, records in state["kept"]
        ]
        self.latest = state["latest"] and Progress(*state["latest"])

    def __call__(self, progress: Progress) -> None:
        # A step is recorded one step late, as the last one is measured at the returned weights.
        waiting, self.latest = self.latest, None
        if progress.step % sparse_stride(progress.step, self.density) == 0:
            self.latest = progress._replace(state=_essentials(progress))
        if waiting is None:
            return
        if self.alone:
            self.add(self.record(waiting, 0))
        elif self.problem.model.size <= _MOST_TO_KEEP:
            self.kept.append((waiting, None))
        else:
            records = [self.record(waiting, index) for index in range(len(waiting.members))]
            self.kept.append((waiting._replace(state=None), records))  # type: ignore[arg-type]

    def finish(self, winner: int, last_step: int) -> None:
        """Record what is left of the winner's path before `last_step`."""
        if self.latest is not None:
            self.kept.append((self.latest, None))
        path: list[tuple[Progress, list[Record] | None, int]] = []
        for progress, records in self.kept:
            members = progress.members.tolist()
            if winner in members:
                index = members.index(winner)
                step = int(progress.spent[index]) + progress.step
                if step == 0:
                    path = []  # A later round gave this member a new start.
                if step < last_step:
                    path.append((progress, records, index))
        for progress, records, index in path:
            self.add(records[index] if records else self.record(progress, index))

    def final(
        self, params: Params, step: int, risk: float | None, penalty: float, residual: float
    ) -> RowLosses | None:
        """Record the returned weights, on all rows. Returns the losses of the test rows."""
        task, rows = self.task, list[RowLosses]()
        load(self.tensors, params)
        risk, train, test = self._risks(task.statement.train, task.test, risk, rows)
        validation = None
        if task.validation is not None:
            validation = risks(task, task.validation, {"": task.statement.loss})[""]
        self.add(Record(step, risk + penalty, residual, train, test, validation))
        return joined(rows) if rows else None

    def _risks(
        self, train: Sample, test: Sample | None, risk: float | None, rows: list[RowLosses] | None
    ) -> tuple[float, dict[str, float], dict[str, float] | None]:
        """At the weights that the module holds. A train `risk` that is known saves a pass."""
        task, loss = self.task, self.task.statement.loss
        wanted = ({loss.name: loss} if risk is None else {}) | task.metrics
        found = risks(task, train, wanted) if wanted else {}
        risk = found[loss.name] if risk is None else risk
        held_out = risks(task, test, {loss.name: loss} | task.metrics, rows) if test else None
        return risk, {loss.name: risk} | found, held_out

    def record(self, progress: Progress, index: int) -> Record:
        at, step = progress.state.at, int(progress.spent[index]) + progress.step
        objective, risk, residual = torch.stack(
            [at.objective[index], at.risk[index], progress.state.residual[index]]
        ).tolist()
        known = risk if self.problem.excerpt is None else None
        if self.task.metrics or self.task.test is not None or known is None:
            self.show(progress, index)
        measured, train, test = self._risks(*self.samples, known, None)
        validation = None if progress.validation is None else float(progress.validation[index])
        objective = objective if known is not None else measured + objective - risk
        return Record(step, objective, residual, train, test, validation)

    def show(self, progress: Progress, index: int) -> None:
        """Put a member's weights in the fit's own module."""
        load(self.tensors, self.problem.parameters(progress.state.at.point[index, None]))

    def add(self, record: Record) -> None:
        self.records.append(record)
        if self.log is not None:
            self.log.write(record)


def show_progress(bar: ProgressBar, now: Progress, prefix: str = "") -> None:
    if bar.due():
        best = now.state.at.objective.nan_to_num(torch.inf).argmin()
        objective, residual = float(now.state.at.objective[best]), float(now.state.residual[best])
        step = int(now.spent[best]) + now.step
        bar.show(prefix + now.solver, step, now.budget, objective, residual)


def _essentials(progress: Progress) -> State:
    """The state without the solver's matrices."""
    at = progress.state.at.replace(curvature=None, gradient=None, scores=None)
    return State(at=at, residual=progress.state.residual)
