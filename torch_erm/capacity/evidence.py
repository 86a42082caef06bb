"""A fitted predictor's losses on its training or test rows, if these can carry a guarantee."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_erm.data.tables import as_numbers, as_pair, normalised_weights, same_rows
from torch_erm.losses import Loss, LossLike, Target
from torch_erm.losses.base import examples_last
from torch_erm.training.inputs import PROBE_ROWS
from torch_erm.training.predictor import Predictor
from torch_erm.training.targets import TargetForm


class Inapplicable(Exception):
    """An assumption of a bound fails. The message says which."""


@dataclass(frozen=True)
class Evidence:
    x: Tensor
    y: Tensor
    """`(k, n)`, coded as `loss` takes them."""
    scores: Tensor
    """`(k, n)`, in float64."""
    loss: Loss
    loss_range: tuple[float, float]
    equal_weights: bool

    @classmethod
    def of(
        cls,
        name: str,
        data: Any,
        weights: Any,
        predictor: Predictor,
        loss: LossLike,
        loss_range: tuple[float, float] | None,
    ) -> "Evidence":
        raw_x, raw_y = as_pair(name, data)
        classes = None if predictor.coding is None else predictor.coding.classes
        targets = TargetForm.learn(loss, raw_y, predictor.outputs, classes, whole=False)
        y = examples_last(targets.read(f"y of {name}", raw_y))
        low, high = targets.loss.range
        loss_range = loss_range or (len(y) * low, len(y) * high)
        if not math.isfinite(loss_range[1] - loss_range[0]):
            raise ValueError(
                f"every bound assumes a bounded loss, and {targets.loss.name} is not known to be "
                "one. Pass a bounded loss=, such as losses.zero_one or your own with loss_range=; "
                "the range must be known in advance, not read from the data."
            )
        x = predictor.read(raw_x).detach()
        same_rows(f"y of {name}", y.shape[1], f"x of {name}", len(x))
        y, equal = targets.loss.as_targets(y.to(x.device), torch.float64), True
        if weights is not None:
            every = torch.ones(1, len(x), dtype=torch.bool)
            shares = normalised_weights(
                "weights", as_numbers("weights", weights)[None].cpu(), every
            )[0]
            equal = bool(shares[shares > 0].min() == shares.max())
            x, y = x[shares > 0], y[:, shares > 0]
        return cls(x, y, predictor.scores(x).T.double(), targets.loss, loss_range, equal)

    @property
    def rows(self) -> int:
        return len(self.x)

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

    def require_independence(self, predictor: Predictor, argument: str) -> None:
        if not self.equal_weights:
            raise Inapplicable(
                f"unequal {argument}= say that the rows are not equal draws from one distribution"
            )
        rows = self.x[:: max(self.rows // PROBE_ROWS, 1)][:PROBE_ROWS]
        together = self.scores.T[:: max(self.rows // PROBE_ROWS, 1)][:PROBE_ROWS]
        alone = torch.cat([predictor.scores(row) for row in rows.split(1)]).double()
        if not (alone - together).abs().max() <= 1e-3 * self.scores.abs().max():
            raise Inapplicable("the model's output for a row is random, or depends on other rows")
