"""Solving the chunks of a `fit_many` call in turn, each split among the workers."""

import functools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_erm.problem.build import scores_of
from torch_erm.problem.statement import Sample
from torch_erm.problem.team import Team
from torch_erm.reporting.progress import ProgressBar
from torch_erm.status import CODE, Status
from torch_erm.training import verdict
from torch_erm.training.batch import Batch
from torch_erm.training.chunks import warm_started
from torch_erm.training.environment import seeded
from torch_erm.training.options import Options
from torch_erm.training.recorder import show_progress
from torch_erm.training.results import Chunk
from torch_erm.training.resuming.checkpoint import Checkpoint
from torch_erm.training.resuming.codec import Frozen, decode
from torch_erm.training.task import Task


@dataclass
class Rounds:
    task: Task
    options: Options
    device: torch.device
    team: Team
    checkpoint: Checkpoint | None
    deadline: float

    def solve(self, plan: Sequence[Tensor], bar: ProgressBar | None) -> list[Chunk]:
        chunks, saved, fits = list[Chunk](), self.checkpoint, sum(map(len, plan))
        if saved is not None:
            chunks = [Chunk(*chunk) for chunk in saved.recall("chunks", [])]
            saved.track("chunks", lambda: [tuple(chunk) for chunk in chunks])
            if not saved.resumed:
                saved.save()  # A path that cannot be written to shows before any training.
        done, begun = sum(len(chunk.members) for chunk in chunks), 0
        for members in plan:
            if begun >= done:
                own, solved = members[self.team.share(len(members))], None
                if len(own):
                    part = self.task.select(own)
                    part = warm_started(part, self.options, chunks[-1].solution) if chunks else part
                    share = len(members) / (fits - begun)
                    solved = self._solve(part, own, share, bar, f"{begun}/{fits} fits ")
                found = self._from_all(solved)
                if saved is not None:
                    if any(cut_short for _, cut_short in found):
                        saved.close(save=False)
                    saved.forget("stages")
                chunks += [chunk for chunk, _ in found]
                if saved is not None:
                    saved.save_if_due()
            begun += len(members)
        if saved is not None:
            saved.close()
        return chunks

    def _solve(
        self, part: Task, members: Tensor, share: float, bar: ProgressBar | None, label: str
    ) -> tuple[Chunk, bool]:
        solver = self.options.solver
        with seeded(int(part.statement.seeds[0]), self.device):
            batch = Batch(part, self.options, len(members), solver and solver.for_members(members))
            run, now = batch.run, time.monotonic()
            run.checkpoint, run.deadline = (
                self.checkpoint if self.team.leads else None,
                self.deadline,
            )
            if self.checkpoint is None and self.deadline < math.inf:
                # No later call will finish the last chunks, so each gets its share of the time.
                run.deadline = now + share * (self.deadline - now)
            if bar is not None:
                run.observers.append(functools.partial(show_progress, bar, prefix=label))
            batch.solve()
        return _conclude(batch, members), run.cut_short

    def _from_all(self, solved: tuple[Chunk, bool] | None) -> list[tuple[Chunk, bool]]:
        if self.team.size == 1:
            return [solved] if solved else []
        frozen = Frozen()
        tree = frozen.encode(solved and (tuple(solved[0]), solved[1]))
        sent = self.team.gathered((tree, {n: t.cpu() for n, t in frozen.tensors.items()}))
        found = [decode(own, None, tensors, self.device) for own, tensors in sent if own]
        return [(Chunk(*chunk), cut_short) for chunk, cut_short in found]


def _conclude(batch: Batch, members: Tensor) -> Chunk:
    """Measure each fit at its returned weights."""
    task, solution = batch.task, batch.solution()
    losses = {task.statement.loss.name: task.statement.loss} | task.metrics

    def risks(sample: Sample) -> dict[str, Tensor]:
        scores = scores_of(task.statement, solution.params, sample.x)
        return {name: sample.mean(loss, scores) for name, loss in losses.items()}

    train = risks(task.statement.train)
    held = train[task.statement.loss.name]
    spoiled = verdict.spoiled_by_rounding(batch.problem, solution.status, solution.risk, held)
    solution.status = solution.status.masked_fill(spoiled, CODE[Status.STALLED])
    test = None if task.test is None else risks(task.test)
    return Chunk(members, solution, train, test, batch.solver_names, batch.run.starts, batch.ranks)
