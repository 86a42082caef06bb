"""A fitted predictor's losses on its training or test rows, if these can carry a guarantee."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torch_erm.capacity.leaks import copies_of_each, fingerprints
from torch_erm.data.batches import Batch
from torch_erm.data.streams import Stream, open_data
from torch_erm.data.tables import as_numbers, normalised_weights, same_rows
from torch_erm.losses import Loss, LossLike, Target
from torch_erm.losses.base import examples_last
from torch_erm.training.inputs import PROBE_ROWS, adapted
from torch_erm.training.lookup import LookupForm
from torch_erm.training.predictor import Predictor
from torch_erm.training.targets import TargetForm

_MOST_BYTES = 2**31


class Inapplicable(Exception):
    """An assumption of a bound fails. The message says which."""


def in_memory(name: str, data: Any) -> tuple[Any, Any] | None:
    """The rows as a pair, unless they are too many, or a stream that may repeat some of them."""
    source = None if data is None else open_data(name, data)
    if not isinstance(source, Stream):
        return source
    if not source.indexed:
        return None
    batches, size = [], 0
    for batch in source.chunks():
        batches.append(batch)
        if (size := size + batch.nbytes) > _MOST_BYTES:
            return None
    return Batch.joined(batches)


@dataclass(frozen=True)
class Inputs:
    """Rows as a model takes them, with a predictor of their own that can look them up."""

    predictor: Predictor
    x: Tensor

    @classmethod
    def of(cls, predictor: Predictor, x: Any) -> Self:
        own = replace(predictor, form=predictor.form.emptied())
        return cls(own, own.read(x).detach())

    @property
    def dense(self) -> bool:
        return not isinstance(self.predictor.form, LookupForm)

    @property
    def module(self) -> torch.nn.Module:
        return adapted(self.predictor.module, self.predictor.form, False)

    @functools.cached_property
    def fingerprints(self) -> np.ndarray:
        form = self.predictor.form
        return fingerprints(*(form.rows_at(self.x) if isinstance(form, LookupForm) else [self.x]))


@dataclass(frozen=True)
class Evidence:
    inputs: Inputs
    y: Tensor
    """`(k, n)`, coded as `loss` takes them."""
    loss: Loss
    loss_range: tuple[float, float]
    objection: str | None = None
    """Why the rows may not be equal draws from one distribution."""

    @classmethod
    def of(
        cls,
        name: str,
        data: tuple[Any, Any],
        predictor: Predictor,
        loss: LossLike,
        loss_range: tuple[float, float] | None,
    ) -> Self:
        raw_x, raw_y = data
        inputs = Inputs.of(predictor, raw_x)
        probe = inputs.x[:PROBE_ROWS]
        classes = None if predictor.coding is None else predictor.coding.classes
        output = inputs.module(probe)
        targets = TargetForm.for_output(loss, raw_y, output, len(probe), classes, whole=False)
        y = examples_last(targets.read(f"y of {name}", raw_y)).detach().to(probe.device)
        same_rows(f"y of {name}", y.shape[1], f"x of {name}", len(inputs.x))
        low, high = targets.loss.range
        loss_range = loss_range or (len(y) * low, len(y) * high)
        if not math.isfinite(loss_range[1] - loss_range[0]):
            raise ValueError(
                f"every bound assumes a bounded loss, and {targets.loss.name} is not known to be "
                "one. Pass a bounded loss=, such as losses.zero_one or your own with loss_range=; "
                "the range must be known in advance, not read from the data."
            )
        return cls(inputs, targets.loss.as_targets(y, torch.float64), targets.loss, loss_range)

    def weighted(self, argument: str, weights: Any) -> Self:
        """Without the rows of weight zero. The others must count alike."""
        every = torch.ones(1, self.rows, dtype=torch.bool)
        shares = normalised_weights(argument, as_numbers(argument, weights)[None].cpu(), every)[0]
        kept, objection = shares > 0, None
        if shares[kept].min() < shares.max():
            objection = f"unequal {argument}= say that the rows are not draws from one distribution"
        inputs = replace(self.inputs, x=self.x[kept])
        return replace(self, inputs=inputs, y=self.y[:, kept], objection=objection)

    @property
    def x(self) -> Tensor:
        return self.inputs.x

    @property
    def rows(self) -> int:
        return len(self.x)

    @functools.cached_property
    def scores(self) -> Tensor:
        """`(k, n)`, in float64."""
        return self.inputs.predictor.scores(self.x).T.double()

    @functools.cached_property
    def losses(self) -> Tensor:
        return self.unit_losses(self.scores)

    @property
    def mean(self) -> float:
        return float(self.losses.mean())

    @property
    def binary(self) -> bool:
        """Whether each row's loss is 0 or 1."""
        return self.loss.target is Target.LABEL and len(self.y) == 1 and self.loss_range == (0, 1)

    def unit_losses(self, scores: Tensor) -> Tensor:
        """The loss of each row, rescaled to [0, 1], for `(..., k, n)` scores."""
        low, high = self.loss_range
        values = (self.loss.values(scores, self.y) - low) / (high - low)
        slack = 1e-6  # A loss that was computed in float32 may stray by rounding.
        if not ((values >= -slack) & (values <= 1 + slack)).all():
            raise ValueError(f"{self.loss.name} has values outside its range, {self.loss_range}")
        return values.clamp(0, 1)

    @property
    def repeats(self) -> int:
        """How many rows have the inputs of an earlier one."""
        return self.rows - len(np.unique(self.inputs.fingerprints))

    def require_independence(self) -> None:
        if self.objection:
            raise Inapplicable(self.objection)
        if (copies := copies_of_each(self.inputs.fingerprints + fingerprints(self.y.T))) > 1:
            raise Inapplicable(f"the rows are not independent: they are {copies:,} copies of some")
        if not self.scores.isfinite().all():
            raise Inapplicable("the model's outputs are not all finite")
        some = torch.linspace(0, self.rows - 1, min(self.rows, PROBE_ROWS)).long()
        alone = torch.cat([self.inputs.predictor.scores(self.x[row]) for row in some.split(1)])
        tolerance = max(1e-3, 8 * torch.finfo(alone.dtype).eps) * self.scores.abs().max()
        if not (alone - self.scores.T[some]).abs().max() <= tolerance:
            raise Inapplicable("the model's output for a row is random, or depends on other rows")
