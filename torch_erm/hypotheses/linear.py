"""Classes that are linear in their parameters."""

import torch
from torch import Tensor, nn

from torch_erm.checks import whole_number
from torch_erm.hypotheses.inputs import with_feature_axis


class LinearInFeatures(nn.Module):
    """`h(x) = weight @ features(x) + bias`, for a feature map with no trainable part."""

    bias: nn.Parameter | None
    plain = False
    """Whether the features are the inputs themselves."""
    maps_coefficients = False
    """Whether penalties see the weights through `coefficient_matrix`."""

    def __init__(self, in_features: int, width: int, out_features: int, bias: bool) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = whole_number("out_features", out_features)
        self.weight = nn.Parameter(torch.empty(self.out_features, width))
        offset = nn.Parameter(torch.empty(self.out_features)) if bias else None
        self.register_parameter("bias", offset)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = max(self.weight.shape[1], 1) ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def features(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def coefficient_matrix(self) -> Tensor:
        """The upper-triangular map from `(bias, weight)` to the coefficients that penalties see."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        features = self.features(x).to(self.weight.dtype)
        return nn.functional.linear(features, self.weight, self.bias)


class Affine(LinearInFeatures):
    """`h(x) = weight @ x + bias`, with `.weight` and `.bias` as in `nn.Linear`."""

    plain = True

    def __init__(self, in_features: int, out_features: int = 1, bias: bool = True) -> None:
        in_features = whole_number("in_features", in_features)
        super().__init__(in_features, in_features, out_features, bias)

    def features(self, x: Tensor) -> Tensor:
        return with_feature_axis(self, x, self.in_features)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"
