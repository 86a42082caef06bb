"""Layers that learn statistics, not weights, from the training rows."""

import torch
from torch import Tensor, nn

from torch_erm.checks import whole_number
from torch_erm.hypotheses.inputs import floating, with_feature_axis


class LearnsStatistics(nn.Module):
    """A layer whose buffers `fit` sets from its input on the training rows, before it trains."""

    def learn_statistics(self, x: Tensor, weights: Tensor) -> None:
        """Set the buffers from input `x`, given one weight per row. The weights sum to 1."""
        raise NotImplementedError


class Standardize(LearnsStatistics):
    """`(x - mean) / scale`, with the weighted mean and standard deviation of the training rows.

    A constant column gets scale 1. The input is centred in its own precision before it takes
    the layer's, so float64 timestamps can feed a float32 network.
    """

    mean: Tensor
    mean_remainder: Tensor
    scale: Tensor

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.in_features = whole_number("in_features", in_features)
        self.register_buffer("mean", torch.zeros(self.in_features))
        # What `mean` loses by rounding to the layer's dtype.
        self.register_buffer("mean_remainder", torch.zeros(self.in_features))
        self.register_buffer("scale", torch.ones(self.in_features))

    def learn_statistics(self, x: Tensor, weights: Tensor) -> None:
        x = with_feature_axis(self, x, self.in_features).double()
        x = x.reshape(-1, self.in_features)
        positions = len(x) // len(weights)
        weights = weights.repeat_interleave(positions) / positions if positions > 1 else weights
        # Measuring from a real row makes a constant column's deviations exactly zero.
        anchor = x.index_select(0, weights.argmax()[None])[0]
        deviations = x - anchor
        offset = weights @ deviations
        # The root's slope is infinite at zero, where a constant column would give NaN gradients.
        spread = (weights @ (deviations - offset).square()).clamp(min=1e-300).sqrt()
        mean = anchor + offset
        varies = spread > (4 * torch.finfo(torch.float64).eps * mean.abs()).clamp(min=2e-150)
        self.mean.copy_(mean)
        self.mean_remainder.copy_(mean - self.mean)
        self.scale.copy_(torch.where(varies, spread, 1.0))

    def forward(self, x: Tensor) -> Tensor:
        if x.layout is not torch.strided:
            raise ValueError("Standardize takes no sparse rows: centring would make them dense")
        x = floating(with_feature_axis(self, x, self.in_features))
        return (x - self.mean).sub_(self.mean_remainder).div_(self.scale).to(self.scale.dtype)

    def extra_repr(self) -> str:
        return str(self.in_features)
