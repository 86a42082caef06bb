"""The input convention that the built-in modules share."""

from torch import Tensor, nn


def with_feature_axis(module: nn.Module, x: Tensor, in_features: int) -> Tensor:
    """Check the number of features; for one feature, `(n,)` means `(n, 1)`."""
    if x.dim() == 1 and in_features == 1:
        return x.unsqueeze(-1)
    if x.shape[-1:] != (in_features,):
        found = x.shape[-1] if x.dim() else 0
        raise ValueError(
            f"{type(module).__name__} has in_features={in_features}, but its input has {found}"
        )
    return x


def floating(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()
