"""Where a study's rows come from: a data set, or a distribution."""

import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_erm.checks import whole_number
from torch_erm.data.compound import arrays_of
from torch_erm.data.exact import Predictors, UnknownBestPredictor
from torch_erm.data.labels import Coding
from torch_erm.data.survey import as_pair
from torch_erm.data.tables import as_numbers, normalised_weights, same_rows
from torch_erm.each import Each
from torch_erm.losses import Loss
from torch_erm.studies.arrays import (
    Names,
    indexable,
    names_of,
    row_count,
    row_entries,
    stacked,
    take,
)
from torch_erm.studies.checkpoints import Checkpoints
from torch_erm.training.environment import seeded


class Header(NamedTuple):
    """The column names of the training rows, by which those of other rows are matched."""

    x: Names
    y: Names

    @classmethod
    def of(cls, pair: tuple[Any, Any]) -> "Header":
        return cls(*map(names_of, pair))


_UNNAMED = Header({}, {})
_ROWS_TO_FIND_NAMES = 10


class Rows(NamedTuple):
    """Examples that all fits share or, where a field is an `Each`, that each has its own of."""

    x: Any
    y: Any
    weights: Any = None

    @classmethod
    def read(cls, name: str, data: Any, weights: Any = None, header: Header = _UNNAMED) -> "Rows":
        """A user's `(x, y)`, in a form that can be indexed by rows."""
        x, y = as_pair(name, data)
        prefix = f"{name} " if name in ("test", "validation") else ""
        x = indexable(f"{prefix}x", x, False, header.x)
        y = indexable(f"{prefix}y", y, True, header.y)
        same_rows(f"{prefix}y", row_count(y), f"{prefix}x", row_count(x))
        if weights is not None:
            label = f"{prefix}weights".replace(" ", "_")
            weights = as_numbers(label, weights).detach().double().cpu()
            same_rows(label, len(weights), f"{prefix}x", row_count(x))
            weights = weights.squeeze(1) if weights.dim() == 2 else weights
            normalised_weights(label, weights[None], torch.ones(1, len(weights)))
        return cls(x, y, weights)

    @property
    def size(self) -> int:
        return row_count(self.x)

    @property
    def counted(self) -> Tensor:
        """The numbers of the rows whose weight is not zero."""
        return torch.arange(self.size) if self.weights is None else self.weights.nonzero()[:, 0]

    @property
    def row_bytes(self) -> int:
        return 8 * (row_entries(self.x) + row_entries(self.y) + 1)

    def take(self, index: Tensor) -> "Rows":
        return Rows(*(None if part is None else take(part, index) for part in self))

    def each(self) -> "Rows":
        """With the first axis as that of the fits."""
        return Rows(*(None if part is None else Each(part) for part in self))

    def of_fits(self, fits: Tensor) -> "Rows":
        return Rows(*(Each(take(p.values, fits)) if isinstance(p, Each) else p for p in self))


def seeds_for(seed: int, purpose: str, count: int) -> list[int]:
    """Independent seeds. The first few do not depend on how many are asked for."""
    entropy = [whole_number("seed", seed, 0), *purpose.encode()]
    return np.random.SeedSequence(entropy).generate_state(count).tolist()


def is_distribution(source: Any) -> bool:
    if isinstance(source, type) and hasattr(source, "sample"):
        raise TypeError(f"the source is the class {source.__name__}; pass an instance of it")
    # A data frame has a `sample` too, but of another meaning.
    return callable(getattr(source, "sample", None)) and not hasattr(source, "iloc")


class Sampler:
    """A user's distribution, whose answers are checked."""

    def __init__(self, distribution: Any, header: Header | None = None) -> None:
        self.distribution, self._header = distribution, header
        self.name = f"{type(distribution).__name__}.sample"
        self._shapes: list[tuple[int, ...]] = []

    @property
    def header(self) -> Header:
        if self._header is None:
            self.draw(_ROWS_TO_FIND_NAMES, 0)
        return self._header or _UNNAMED

    def draw(self, n: int, seed: int) -> Rows:
        only = self.draws(n, [seed])
        return Rows(only.x.values[0], only.y.values[0])

    def draws(self, n: int, seeds: Iterable[int]) -> Rows:
        """One sample of `n` rows for each seed."""
        samples = []
        # It is handed the global generator, so a sampler that ignores it is seeded all the same.
        with seeded(0, torch.device("cpu")) as reseed:
            for seed in seeds:
                reseed(seed)
                samples.append(
                    self._checked(n, self.distribution.sample(n, torch.default_generator))
                )
        xs, ys = zip(*samples, strict=True)
        return Rows(stacked(xs), stacked(ys)).each()

    def _checked(self, n: int, sample: Any) -> tuple[Any, Any]:
        x, y = as_pair(f"the result of {self.name}", sample)
        header = self._header = self._header or Header.of((x, y))
        if type(x) is Tensor and type(y) is Tensor:
            parts = [x, y]
        else:
            x = indexable(f"x from {self.name}", x, False, header.x)
            y = indexable(f"y from {self.name}", y, True, header.y)
            parts = arrays_of(x) + arrays_of(y)
        shapes = [tuple(part.shape) for part in parts]
        self._shapes = self._shapes or [shape[1:] for shape in shapes]
        if shapes != (wanted := [(n, *shape) for shape in self._shapes]):
            found, needed = (" and ".join(map(str, own)) for own in (shapes, wanted))
            raise ValueError(
                f"{self.name}({n}) returned x and y of shapes {found}; with one row per example, "
                f"they should be {needed}"
            )
        return x, y

    def best_scores(self, x: Any, loss: Loss, outputs: int) -> Tensor | None:
        """`(k, n)` values of h₀, if the distribution knows them."""
        try:
            best = self._ask("best_predictor", loss, x)
        except UnknownBestPredictor:
            return None
        if best is None:
            return None
        best = torch.as_tensor(best).detach().double()
        rows = row_count(x)
        if best.shape[:1] != (rows,) or best.numel() != rows * outputs:
            raise ValueError(
                f"best_predictor returned shape {tuple(best.shape)}, but the model has "
                f"{outputs} output{'s' * (outputs > 1)} for each of {rows:,} rows"
            )
        return best.reshape(rows, outputs).T

    def bayes_risk(self, loss: Loss) -> float | None:
        risk = self._ask("bayes_risk", loss)
        return None if risk is None else float(risk)

    def exact_risk(self, loss: Loss, h: Predictors, coding: Coding | None) -> Tensor | None:
        """`(B,)` risks, where the distribution has a closed form for this loss and class."""
        if self.is_recoded(coding) or not hasattr(self.distribution, "exact_risk"):
            return None
        return self.distribution.exact_risk(loss, h)

    def is_recoded(self, coding: Coding | None) -> bool:
        """Whether scores stand for other labels than they do in the distribution's answers."""
        own = getattr(self.distribution, "classes", None)
        if coding is None or own is None:
            return False
        return not np.array_equal(coding.classes, np.sort(own))

    def _ask(self, name: str, loss: Loss, *arguments: Any) -> Any:
        """An optional method's answer. One that takes no `loss` is trusted to suit this one."""
        method = getattr(self.distribution, name, None)
        if not callable(method):
            return method
        takes_loss = "loss" in inspect.signature(method).parameters
        return method(*arguments, **({"loss": loss} if takes_loss else {}))


def read_source(source: Any, keywords: dict[str, Any]) -> tuple[Rows | Sampler, Rows | None]:
    """The source and any `test=` rows.

    The keywords that describe them are taken out, and those that serve several calls are prepared.
    """
    weights, test, test_weights = (
        keywords.pop(k, None) for k in ("weights", "test", "test_weights")
    )
    if test is None and test_weights is not None:
        raise ValueError("test_weights needs test=")
    if keywords.get("checkpoint") is not None:
        keywords["checkpoint"] = Checkpoints(keywords["checkpoint"])
    source = opened(source, weights)
    read_validation(source, keywords)
    rows = source if isinstance(source, Sampler) else Rows.read("data", source, weights)
    return rows, None if test is None else Rows.read("test", test, test_weights, _header(source))


def opened(source: Any, weights: Any = None, header: Header | None = None) -> Any:
    """A `Sampler`, or a pair `(x, y)` in the user's own types. A stream is read, once."""
    if not isinstance(source, Sampler) and not is_distribution(source):
        return as_pair("data", source)
    if weights is not None:
        raise ValueError("weights= needs a data set; a distribution has no fixed rows to weight")
    return source if isinstance(source, Sampler) else Sampler(source, header)


def read_validation(source: Any, keywords: dict[str, Any]) -> None:
    """Put `validation=` in the column order of the `opened` source."""
    if (given := keywords.get("validation")) is not None:
        keywords["validation"] = Rows.read("validation", given, None, _header(source))[:2]


def _header(source: Any) -> Header:
    return source.header if isinstance(source, Sampler) else Header.of(source)


def read_distribution(study: str, source: Any, keywords: dict[str, Any], more: str = "") -> Sampler:
    if not is_distribution(source):
        raise TypeError(
            f"{study} needs a distribution{more}: something with sample(n, generator), not "
            f"{type(source).__name__}. On a data set, use learning_curve or cross_validate."
        )
    sampler, test = read_source(source, keywords)
    if test is not None:
        raise TypeError(f"{study} takes no test=: it measures risk on the distribution")
    assert isinstance(sampler, Sampler)
    return sampler
