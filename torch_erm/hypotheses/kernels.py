"""Kernel classes. Their features are orthonormal in the RKHS, so `‖weight‖` is the RKHS norm."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_erm.checks import fits_in_memory, real_number, whole_number
from torch_erm.data.tables import as_numbers
from torch_erm.hypotheses.inputs import with_feature_axis
from torch_erm.hypotheses.linear import LinearInFeatures

MAX_CENTRES = 20_000


class _KernelMachine(LinearInFeatures):
    """The span of `kernel(centre, ·)`, plus a bias.

    With the training rows as centres, `L2` gives the exact kernel solution. Fewer centres give
    Nyström's approximation.
    """

    centres: Tensor
    mixing: Tensor

    def __init__(self, centres: Any, out_features: int, bias: bool) -> None:
        points = as_numbers("centres", centres).detach().double()
        points = points.reshape(len(points), -1).clone()
        if len(points) > MAX_CENTRES:
            raise ValueError(
                f"{len(points):,} centres are more than the limit of {MAX_CENTRES:,}; pass a "
                "subset of them, or use RandomFourierMachine"
            )
        values, vectors = torch.linalg.eigh(self.kernel(points, points))
        # Smaller eigenvalues are rounding, and dividing by them would magnify it.
        kept = values > 1e-14 * values[-1]
        super().__init__(points.shape[1], int(kept.sum()), out_features, bias)
        self.register_buffer("centres", points)
        self.register_buffer("mixing", vectors[:, kept] / values[kept].sqrt())
        self.to(points.device)

    def kernel(self, x: Tensor, centres: Tensor) -> Tensor:
        raise NotImplementedError

    def features(self, x: Tensor) -> Tensor:
        x = with_feature_axis(self, x, self.in_features).to(self.centres.dtype)
        fits_in_memory("the kernel matrix", len(x), len(self.centres))
        return self.kernel(x, self.centres) @ self.mixing

    def dual_coefficients(self) -> Tensor:
        """`(out_features, centres)`: the `α` of `h(x) = Σᵢ αᵢ kernel(centreᵢ, x) + bias`."""
        return self.weight.detach().to(self.mixing.dtype) @ self.mixing.T


class RBFMachine(_KernelMachine):
    """The kernel `exp(-gamma ‖x - x'‖²)` on the rows of `centres`, usually the training rows."""

    def __init__(
        self, centres: Any, gamma: float = 1.0, out_features: int = 1, bias: bool = True
    ) -> None:
        self.gamma = real_number("gamma", gamma, positive=True)
        super().__init__(centres, out_features, bias)

    def kernel(self, x: Tensor, centres: Tensor) -> Tensor:
        # Distances are formed from products, which lose digits far from the origin.
        middle = centres.mean(0)
        x, centres = x - middle, centres - middle
        squares = x.square().sum(-1, keepdim=True) + centres.square().sum(-1) - 2 * x @ centres.T
        return (-self.gamma * squares.clamp(min=0)).exp()

    def extra_repr(self) -> str:
        return f"{len(self.centres)} centres, gamma={self.gamma:g}"


class PolynomialKernelMachine(_KernelMachine):
    """The kernel `(gamma x · x' + offset) ** degree` on the rows of `centres`."""

    def __init__(
        self,
        centres: Any,
        degree: int,
        gamma: float = 1.0,
        offset: float = 1.0,
        out_features: int = 1,
        bias: bool = True,
    ) -> None:
        self.degree = whole_number("degree", degree)
        self.gamma = real_number("gamma", gamma, positive=True)
        self.offset = real_number("offset", offset)
        super().__init__(centres, out_features, bias)

    def kernel(self, x: Tensor, centres: Tensor) -> Tensor:
        return (self.gamma * x @ centres.T + self.offset) ** self.degree

    def extra_repr(self) -> str:
        return f"{len(self.centres)} centres, degree={self.degree}, gamma={self.gamma:g}"


class RandomFourierMachine(LinearInFeatures):
    """`width` random features whose inner product is, on average, `exp(-gamma ‖x - x'‖²)`."""

    frequencies: Tensor
    phases: Tensor

    def __init__(
        self,
        in_features: int,
        width: int,
        gamma: float = 1.0,
        out_features: int = 1,
        bias: bool = True,
        seed: int = 0,
    ) -> None:
        shape = whole_number("in_features", in_features), whole_number("width", width)
        fits_in_memory("the random frequencies", *shape)
        super().__init__(*shape, out_features, bias)
        self.gamma = real_number("gamma", gamma, positive=True)
        options: dict[str, Any] = {
            "generator": torch.Generator().manual_seed(seed),
            "dtype": torch.float64,
        }
        self.register_buffer(
            "frequencies", math.sqrt(2 * self.gamma) * torch.randn(shape, **options)
        )
        self.register_buffer("phases", 2 * math.pi * torch.rand(width, **options))

    def features(self, x: Tensor) -> Tensor:
        x = with_feature_axis(self, x, self.in_features).to(self.phases.dtype)
        fits_in_memory("the random features", len(x), len(self.phases))
        return math.sqrt(2 / len(self.phases)) * (x @ self.frequencies + self.phases).cos()

    def extra_repr(self) -> str:
        return f"{self.in_features}, width={len(self.phases)}, gamma={self.gamma:g}"
