"""Deciding which of a fit's data are held in memory, and reading the rest in passes."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from torch_erm.data.batches import Batch
from torch_erm.data.compound import arrays_of
from torch_erm.data.sparse import is_sparse
from torch_erm.data.streams import Batches, Stream, mapped_stream, open_data
from torch_erm.data.survey import Survey
from torch_erm.data.tables import as_numbers, normalised_weights, same_rows
from torch_erm.losses import LossLike
from torch_erm.losses.base import examples_last
from torch_erm.problem.statement import Sample
from torch_erm.problem.streamed import StreamedSample
from torch_erm.solvers import FirstOrder
from torch_erm.training import choice
from torch_erm.training.lookup import LookupForm
from torch_erm.training.options import Options
from torch_erm.training.task import Task, prepare

_WEIGHTS = {"data": "weights", "test": "test_weights"}


@dataclass
class _Surveyed:
    stream: Stream
    survey: Survey
    weights: Tensor | None

    @property
    def has_own_batches(self) -> bool:
        return not self.stream.indexed and self.weights is None

    @functools.cached_property
    def whole(self) -> Batch | None:
        """All rows, if they are few, of one shape, and not drawn anew in each pass."""
        if (whole := self.survey.whole()) is None or not self.stream.indexed:
            return whole
        assert self.survey.batches is not None
        first, again = self.survey.batches[0], next(self.stream.chunks(seed=1))
        pairs = zip(*(arrays_of(b.x) + arrays_of(b.y) for b in (first, again)), strict=True)
        return whole if all(is_sparse(a) or _equal(a, b) for a, b in pairs) else None


def _equal(a: Any, b: Any) -> bool:
    return torch.equal(a, b) if isinstance(a, Tensor) else np.array_equal(a, b)


def prepare_fit(
    model: nn.Module, loss: LossLike, arguments: dict[str, Any], device: torch.device
) -> tuple[Task, Options]:
    """`prepare`, for arguments whose data may be streams."""
    given, streams = dict(arguments), dict[str, _Surveyed]()
    for name in ("data", "test", "validation"):
        if given[name] is None and name != "data":
            continue
        given[name] = opened = open_data(name, given[name])
        stream = opened if isinstance(opened, Stream) else mapped_stream(name, *opened)
        if stream is not None:
            survey = Survey.of(stream)
            streams[name] = _Surveyed(stream, survey, _weights(name, given, stream, survey))

    def attempt(streamed: list[str]) -> tuple[Task, Options]:
        own = dict(given)
        for name, found in streams.items():
            own[name] = found.survey.excerpt[0] if name in streamed else found.whole
            if name in streamed and name in _WEIGHTS:
                own[_WEIGHTS[name]] = None
        options = Options.among(own)
        labels = streams["data"].survey.labels if "data" in streamed else None
        task = prepare(model, loss, options, device, labels)
        return _with_streams(task, options, {name: streams[name] for name in streamed}), options

    streamed = [name for name, found in streams.items() if found.whole is None]
    if "data" in streams and "data" not in streamed and streams["data"].has_own_batches:
        # A minibatch method takes the user's batches as they come; any other wants all rows.
        task, options = attempt([*streamed, "data"])
        if isinstance(options.solver or choice.foregone_solver(task.statement), FirstOrder):
            return task, options
    task, options = attempt(streamed)
    if isinstance(loader := arguments["data"], DataLoader) and loader.batch_size is not None:
        options.batch_size = loader.batch_size
        if isinstance(options.solver, FirstOrder):
            options.solver = options.solver.with_batches_of(loader.batch_size)
    return task, options


def _weights(name: str, given: dict[str, Any], stream: Stream, survey: Survey) -> Tensor | None:
    if name not in _WEIGHTS or (weights := given[_WEIGHTS[name]]) is None:
        return None
    if isinstance(stream, Batches) and not isinstance(stream.source, list):
        raise ValueError(f"{_WEIGHTS[name]}= needs rows in a fixed order, which a stream lacks")
    weights = as_numbers(_WEIGHTS[name], weights).detach().cpu()
    same_rows(_WEIGHTS[name], len(weights), name, survey.rows)
    return normalised_weights(_WEIGHTS[name], weights[None], torch.ones(1, survey.rows))[0]


def _with_streams(task: Task, options: Options, streams: dict[str, _Surveyed]) -> Task:
    reader = _Reader(task, getattr(options.solver, "accumulate", 1))
    for name, found in streams.items():
        if name == "data":
            sample = reader.streamed(task.statement.train, found)
            structure = replace(task.statement.structure, sparse_layer=None)
            task.statement = task.statement.replace(train=sample, structure=structure)
        else:
            setattr(task, name, reader.streamed(getattr(task, name), found))
    return task


@dataclass
class _Reader:
    task: Task
    held: int
    """How many batches may be in use at once."""

    def streamed(self, head: Sample, found: _Surveyed) -> StreamedSample:
        stream, rows, weights = found.stream, found.survey.rows, found.weights
        excerpt, some = None, sum(batch.rows for batch in found.survey.excerpt)
        if 0 < some < rows and weights is None:
            few = Batches(stream.name, found.survey.excerpt)
            excerpt = self.streamed(head, _Surveyed(few, Survey(some), None))

        def chunks() -> Iterator[Sample]:
            seen = 0
            for sample in self._samples(stream.name, stream.chunks(), rows, weights):
                seen += sample.rows
                yield sample
            _check_pass(stream.name, seen, rows)

        def minibatches(size: int | None, seed: int, skip: int) -> Iterator[Sample]:
            if weights is not None:
                raise ValueError("minibatches of data that are read in passes take no weights=")
            seen = 0
            for number, sample in enumerate(
                self._samples(stream.name, stream.minibatches(size, seed), rows, None)
            ):
                seen += sample.rows
                if number >= skip:
                    yield sample
            if not seen:
                _check_pass(stream.name, seen, rows)

        lightest = 1 / rows if weights is None else float(weights[weights > 0].min())
        own_batches = not stream.indexed or stream.batch_size is not None
        return StreamedSample(
            head.x,
            head.y,
            head.weights,
            rows,
            lightest,
            chunks,
            minibatches,
            own_batches,
            excerpt,
            found.survey.largest_batch,
            found.survey.total,
        )

    def _samples(
        self, source: str, batches: Iterable[Batch], rows: int, weights: Tensor | None
    ) -> Iterator[Sample]:
        form, device, start = self.task.predictor.form, self.task.statement.train.x.device, 0
        for number, batch in zip(itertools.count(), batches):
            if not batch.rows:
                continue
            name = f"batch {number} of {source}"
            if isinstance(form, LookupForm):
                x = form.read(f"x of {name}", batch.x, device, number % self.held)
            else:
                x = form.read(f"x of {name}", batch.x, device).detach()
            y = self.task.targets.read(f"y of {name}", batch.y).detach()
            same_rows(f"y of {name}", len(y), "x", len(x))
            if weights is None:
                shares = torch.full((len(x),), 1 / rows, dtype=torch.float64, device=device)
            else:
                shares, start = weights[start : start + len(x)].to(device), start + len(x)
            yield Sample(x[None], examples_last(y).to(device)[None], shares[None])


def _check_pass(name: str, seen: int, rows: int) -> None:
    if seen != rows:
        raise ValueError(
            f"{name} gave {rows:,} rows in its first pass, and {seen:,} in a later one. A fit "
            "needs several passes over the same rows, which a one-shot iterator cannot give."
        )
