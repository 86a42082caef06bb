"""Problems whose rows are read in passes, so that memory does not grow with their number."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_erm.hypotheses import Polynomial, Standardize
from torch_erm.problem.build import MAX_WHITENED_SIZE, build_problem
from torch_erm.problem.compression import moment_factor
from torch_erm.problem.design import Design
from torch_erm.problem.linear import LinearModel
from torch_erm.problem.modules import input_of
from torch_erm.problem.problem import Problem
from torch_erm.problem.statement import Sample, Statement
from torch_erm.problem.summed import SummedProblem, among
from torch_erm.problem.team import Team


@dataclass
class StreamedSample(Sample):
    """The inherited fields hold a few random rows."""

    total_rows: int
    lightest: float
    chunks: Callable[[], Iterator[Sample]]
    """One pass. The weights of all chunks together sum to 1."""
    minibatches: Callable[[int | None, int, int], Iterator[Sample]]
    """One epoch, given a batch size, a seed and the number of batches to skip."""
    own_batches: bool
    excerpt: "StreamedSample | None"
    largest_batch: int
    total: float
    """The sum of all inputs."""

    def without_idle_rows(self) -> "StreamedSample":
        return self


def chunks_of(sample: Sample) -> Iterable[Sample]:
    return sample.chunks() if isinstance(sample, StreamedSample) else [sample]


def total_rows(sample: Sample) -> int:
    return sample.total_rows if isinstance(sample, StreamedSample) else sample.rows


class _Held:
    """Keeps `select` from looking into a statement, which all restarts share."""

    def __init__(self, statement: Statement, sample: StreamedSample) -> None:
        self.statement, self.sample = statement, sample


@dataclass(kw_only=True)
class StreamedProblem(SummedProblem):
    source: _Held

    @property
    def total_rows(self) -> int:
        return self.source.sample.total_rows

    @property
    def lightest(self) -> Tensor:
        return self.weights.new_full((1,), self.source.sample.lightest)

    @property
    def own_batches(self) -> bool:
        return self.source.sample.own_batches

    def undivided(self) -> None:
        return None

    def parts(self) -> Iterable[Problem]:
        guide = self.guide
        return (_on(guide, self.source.statement, chunk) for chunk in self.source.sample.chunks())

    def scaled(self, factor: Tensor | float) -> Problem:
        raise ValueError("float16 precision on a stream needs minibatches; pass batch_size=")

    def shuffled(self, generators: Sequence[torch.Generator]) -> Tensor:
        return torch.randint(2**62, (1, 1), generator=generators[0])

    def minibatches(self, size: int | None, orders: Tensor, skip: int) -> Iterator[Problem]:
        guide = self.guide
        for batch in self.source.sample.minibatches(size, int(orders), skip):
            # BatchNorm cannot train on one row.
            if batch.rows > 1 or size == 1 or not self.model.layout.buffers:
                own = _on(guide, self.source.statement, batch).scaled(self.total_rows / batch.rows)
                yield among(self.team, own.for_training())


def _on(problem: Problem, s: Statement, sample: Sample) -> Problem:
    dtype = problem.model.dtype
    x = s.features(sample.x, dtype) if s.structure.chain else sample.x
    return problem.replace(
        model=problem.model.on_inputs(x),
        targets=s.loss.as_targets(sample.y, dtype),
        weights=sample.weights.to(dtype),
        excerpt=None,
    )


def streamed_problem(s: Statement, own_coordinates: bool, members: int, team: Team) -> Problem:
    sample = s.train
    assert isinstance(sample, StreamedSample)
    head = Sample(sample.x, sample.y, sample.weights)
    narrow = s.structure.linear and s.layout.shapes[s.layers[0][0]][1] <= MAX_WHITENED_SIZE
    if narrow and not own_coordinates:
        guide = _on(build_problem(_Sketch.of(s, team), False, members), s, head)
        if isinstance(guide.model, LinearModel) and guide.model.whitened is not None:
            guide.model.whitened = guide.model.whitened.replace(guess=None, error=1.0)
    else:
        guide = build_problem(s.replace(train=head), own_coordinates or s.structure.linear, members)
    return StreamedProblem.guided_by(guide, team=team, source=_Held(s, sample))


def on_excerpt(problem: StreamedProblem) -> Problem | None:
    if (excerpt := problem.source.sample.excerpt) is None:
        return None
    return problem.replace(source=_Held(problem.source.statement, excerpt))


class _Sketch(Statement):
    """A few rows of features with the stream's mean and covariance, which set the coordinates."""

    @classmethod
    def of(cls, s: Statement, team: Team) -> "_Sketch":
        head = s.features(s.train.x, torch.float64)
        centred = Design.centred(head, s.train.weights)
        assert centred.shift is not None
        factor = head.new_zeros(1, 0, centred.width, dtype=torch.float64)
        for number, chunk in enumerate(chunks_of(s.train)):
            if number % team.size == team.rank:
                design = Design(s.features(chunk.x, torch.float64), True, centred.shift)
                factor = _folded(factor, moment_factor(design, chunk.weights))
        factor = _folded(*(own.to(head.device) for own in team.gathered(factor.cpu())))
        factor = factor / factor[:, :1, :1]
        spread = factor[:, 1:, 1:] * (factor.shape[1] - 1) ** 0.5
        mean = centred.shift + factor[:, :1, 1:]
        x = mean + torch.cat([spread, -spread], 1) if spread.numel() else mean
        rows = x.shape[1]
        y = s.train.y[..., :1].expand(-1, -1, rows)
        sketch = object.__new__(cls)
        sketch.__dict__ = vars(s) | {"train": Sample(x, y, x.new_full((1, rows), 1 / rows))}
        return sketch

    def features(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x


def _folded(*factors: Tensor) -> Tensor:
    return torch.linalg.qr(torch.cat(factors, 1), mode="r").R


def with_streamed_statistics(s: Statement) -> Statement:
    """Let each layer learn from two rows with the stream's mean and variance, or its range."""
    statistics: dict[str, Tensor] = {}
    for name in s.structure.learners:
        layer = s.module.get_submodule(name)
        if not isinstance(layer, Standardize | Polynomial):
            raise ValueError(f"a {type(layer).__name__} needs data that fit in memory")
        anchor = input_of(s.module, layer, s.train.x[0]).reshape(-1, layer.in_features)[0].double()
        first = second = low = high = torch.zeros_like(anchor)
        for chunk in chunks_of(s.train):
            kept = chunk.without_idle_rows()
            if kept.rows:
                x = (
                    input_of(s.module, layer, kept.x[0]).reshape(kept.rows, -1, len(anchor))
                    - anchor
                )
                first = first + kept.weights[0] @ x.mean(1)
                second = second + kept.weights[0] @ x.square().mean(1)
                low, high = low.minimum(x.amin((0, 1))), high.maximum(x.amax((0, 1)))
        spread = (second - first.square()).clamp(min=0).sqrt()
        ends = [first - spread, first + spread] if isinstance(layer, Standardize) else [low, high]
        layer.learn_statistics(anchor + torch.stack(ends), anchor.new_full((2,), 0.5))
        own = layer.named_buffers(prefix=name, recurse=False)
        statistics |= {full: buffer.clone()[None] for full, buffer in own}
    return s.replace(statistics=statistics)
