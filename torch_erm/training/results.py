"""What `fit_many` returns."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torch_erm.problem.layout import load, named_tensors
from torch_erm.problem.modules import snapshot
from torch_erm.reporting.record import Record
from torch_erm.status import STATUSES
from torch_erm.training.batch import Solution
from torch_erm.training.call import Call
from torch_erm.training.predictor import Predictor
from torch_erm.training.result import Result


class Chunk(NamedTuple):
    members: Tensor
    solution: Solution
    train: dict[str, Tensor]
    test: dict[str, Tensor] | None
    solver: str
    starts: Tensor
    ranks: Tensor | None


class _Risks(NamedTuple):
    train_metrics: dict[str, float]
    test_metrics: dict[str, float]


class Results:
    """Many fits. Tensors have the fits on their first axis, and `fits[i]` is one fit's `Result`."""

    def __init__(
        self, chunks: list[Chunk], predictor: Predictor, loss: str, call: Callable[[int], Call]
    ) -> None:
        order = torch.cat([chunk.members for chunk in chunks]).argsort()

        def joined(part: Callable[[Chunk], Tensor]) -> Tensor:
            return torch.cat([part(chunk) for chunk in chunks])[order]

        def by_name(part: Callable[[Chunk], dict[str, Tensor] | None]) -> dict[str, Tensor]:
            parts = [part(chunk) or {} for chunk in chunks]
            return {name: torch.cat([own[name] for own in parts])[order] for name in parts[0]}

        self.params = by_name(lambda chunk: chunk.solution.params)
        """Trainable parameters and learned buffers by name, for `torch.func.functional_call`."""
        self.train_metrics = by_name(lambda chunk: chunk.train)
        self.test_metrics = by_name(lambda chunk: chunk.test)
        self.train_risk, self.test_risk = self.train_metrics[loss], self.test_metrics.get(loss)
        self.gap = None if self.test_risk is None else self.test_risk - self.train_risk
        self.objective = self.train_risk + joined(lambda chunk: chunk.solution.penalty)
        self.residual = joined(lambda chunk: chunk.solution.residual)
        self.steps = joined(lambda chunk: chunk.solution.steps)
        self.status = [STATUSES[code] for code in joined(lambda c: c.solution.status).tolist()]
        self.converged = torch.tensor([s.converged for s in self.status], device=self.steps.device)
        self.loss, self._predictor, self._call = loss, predictor, call
        self.log_dir: Path | None = None
        self._starts = joined(lambda chunk: chunk.starts)
        self._ranks = None
        if all(chunk.ranks is not None for chunk in chunks):
            self._ranks = torch.cat([chunk.ranks for chunk in chunks if chunk.ranks is not None])[
                order
            ]
        names = [chunk.solver for chunk in chunks for _ in range(len(chunk.members))]
        self._solvers = [names[index] for index in order.tolist()]

    def __len__(self) -> int:
        return len(self.status)

    def __iter__(self) -> Iterator[Result]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, fit: int) -> Result:
        """Its history holds only the final point."""
        fit = range(len(self))[operator.index(fit)]
        module = snapshot(self._predictor.module)
        load(named_tensors(module), self.params, fit)
        train, test = self._risks(fit)
        steps, residual = int(self.steps[fit]), float(self.residual[fit])
        return Result(
            status=self.status[fit],
            solver=self._solvers[fit],
            restarts=int(self._starts[fit]),
            rank=None if self._ranks is None else int(self._ranks[fit]),
            loss=self.loss,
            log_dir=self.log_dir,
            call=self._call(fit),
            _records=[Record(steps, float(self.objective[fit]), residual, train, test or None)],
            _predictor=replace(self._predictor, module=module),
        )

    def _risks(self, fit: int) -> _Risks:
        both = (self.train_metrics, self.test_metrics)
        return _Risks(*({name: float(values[fit]) for name, values in own.items()} for own in both))

    def risks_by_fit(self) -> dict[int, _Risks]:
        return {fit: self._risks(fit) for fit in range(len(self))}

    def __repr__(self) -> str:
        counts = ", ".join(f"{n:,} {status}" for status, n in Counter(self.status).most_common())
        lines = [f"{len(self):,} fits of {type(self._predictor.module).__name__}: {counts}"]
        lines.append(f"  solver      {max(self._solvers, key=len)}")
        for label, risks in (("train", self.train_risk), ("test", self.test_risk)):
            if risks is not None:
                low, middle, high = risks.min(), risks.nanmedian(), risks.max()
                lines.append(
                    f"  {label + ' risk':<12}median {middle:.6g}, from {low:.6g} to {high:.6g}"
                )
        return "\n".join(lines)
