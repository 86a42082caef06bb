"""The interval that suits a loss, for its values on unseen rows."""

from typing import Any

from torch import Tensor

from torch_erm.estimates import Estimate, mean_estimate
from torch_erm.losses import Loss, Target


def holdout_estimate(
    loss: Loss, values: Tensor, targets: int = 1, weights: Any = None, delta: float = 0.05
) -> Estimate:
    """The risk from one loss per row. A row's loss is a sum over its `targets`, as is its range."""
    low, high = loss.range
    binary = loss.target is Target.LABEL and targets == 1
    return mean_estimate(values, (targets * low, targets * high), weights, delta, binary=binary)
