"""The curves of a fit: risks and metrics along the winner's path."""

import torch

from torch_erm.losses import Loss
from torch_erm.problem.layout import Params, load, named_tensors
from torch_erm.problem.problem import Problem
from torch_erm.problem.statement import Sample
from torch_erm.reporting.progress import ProgressBar
from torch_erm.reporting.record import Record
from torch_erm.reporting.tensorboard import RunLog
from torch_erm.solvers import State
from torch_erm.training.driver import Progress, sparse_stride
from torch_erm.training.task import Task

_MOST_TO_KEEP = 100_000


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
        ratio = 1 if task.test is None else task.statement.train.rows / task.test.rows
        self.density = round(min(max(50 * ratio, 4), 16))

    def __call__(self, progress: Progress) -> None:
        # A step is recorded one step late, as the last one is measured at the returned weights.
        waiting, self.latest = self.latest, None
        if progress.step % sparse_stride(progress.step, self.density) == 0:
            self.latest = progress._replace(state=_essentials(progress))
        if waiting is None:
            return
        if self.alone:
            self.add(self._record(waiting, 0))
        elif self.problem.model.size <= _MOST_TO_KEEP:
            self.kept.append((waiting, None))
        else:
            records = [self._record(waiting, index) for index in range(len(waiting.members))]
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
            self.add(records[index] if records else self._record(progress, index))

    def measure(
        self, params: Params, step: int, risk: float | None, penalty: float, residual: float
    ) -> Record:
        """Both risks and all metrics at `params`. A train `risk` that is known saves a pass."""
        task, loss = self.task, self.task.statement.loss
        train, test = {}, None
        load(self.tensors, params)

        def risks(sample: Sample, losses: dict[str, Loss]) -> dict[str, float]:
            scores = task.predictor.scores(sample.x[0]).T[None]
            return {name: float(sample.mean(own, scores)) for name, own in losses.items()}

        wanted = ({loss.name: loss} if risk is None else {}) | task.metrics
        if wanted:
            train = risks(task.statement.train, wanted)
        risk = train[loss.name] if risk is None else risk
        if task.test is not None:
            test = risks(task.test, {loss.name: loss} | task.metrics)
        return Record(step, risk + penalty, residual, {loss.name: risk} | train, test)

    def _record(self, progress: Progress, index: int) -> Record:
        at, step = progress.state.at, int(progress.spent[index]) + progress.step
        objective, risk, residual = torch.stack(
            [at.objective[index], at.risk[index], progress.state.residual[index]]
        ).tolist()
        measured = self.task.metrics or self.task.test is not None
        params = self.problem.parameters(at.point[index, None]) if measured else {}
        return self.measure(params, step, risk, objective - risk, residual)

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
