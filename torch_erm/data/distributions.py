"""Small synthetic distributions whose best predictor is known. Samples are float64."""

import copy
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from torch_erm.checks import real_number, whole_number


def _normal(generator: torch.Generator | None, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64)


class _AdditiveNoise:
    """`y = best_predictor(x) + noise · N(0, 1)`. The least squared risk is `noise²`."""

    def __init__(self, in_features: int, noise: float) -> None:
        self.in_features = whole_number("in_features", in_features)
        self.noise = real_number("noise", noise)

    def best_predictor(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def inputs(self, n: int, generator: torch.Generator | None) -> Tensor:
        return _normal(generator, n, self.in_features)

    def sample(self, n: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        x = self.inputs(whole_number("n", n), generator)
        best = self.best_predictor(x)
        return x, best + self.noise * _normal(generator, *best.shape)


class LinearGaussian(_AdditiveNoise):
    """Standard normal `x`, and `y = weight · x + bias` plus Gaussian noise."""

    def __init__(
        self, weight: Sequence[float] | Tensor, bias: float = 0.0, noise: float = 1.0
    ) -> None:
        self.weight, self.bias = torch.as_tensor(weight, dtype=torch.float64), bias
        super().__init__(len(self.weight), noise)

    def best_predictor(self, x: Tensor) -> Tensor:
        return x @ self.weight.to(x) + self.bias


def _sine(x: Tensor) -> Tensor:
    return torch.sin(2 * math.pi * x)


class NoisyCurve(_AdditiveNoise):
    """Uniform `x` on `[low, high]`, and `y = curve(x)` plus Gaussian noise."""

    def __init__(
        self,
        curve: Callable[[Tensor], Tensor] = _sine,
        noise: float = 0.3,
        low: float = 0.0,
        high: float = 1.0,
    ) -> None:
        super().__init__(1, noise)
        self.curve, self.low = curve, low
        self.width = real_number("high - low", high - low, positive=True)

    def inputs(self, n: int, generator: torch.Generator | None) -> Tensor:
        return self.low + self.width * torch.rand(n, 1, generator=generator, dtype=torch.float64)

    def best_predictor(self, x: Tensor) -> Tensor:
        return self.curve(x.reshape(len(x)))


class Teacher(_AdditiveNoise):
    """Standard normal `x`, and `y = module(x)` plus Gaussian noise. The module is copied."""

    def __init__(self, module: nn.Module, in_features: int, noise: float = 0.0) -> None:
        super().__init__(in_features, noise)
        self.module = copy.deepcopy(module).to("cpu", torch.float64).eval().requires_grad_(False)

    def best_predictor(self, x: Tensor) -> Tensor:
        return self.module(x.to("cpu", torch.float64)).squeeze(-1).to(x)


class GaussianClasses:
    """Labels -1 and +1, equally likely, and `x ~ N(y · mean, I)`."""

    def __init__(self, mean: Sequence[float] | Tensor) -> None:
        self.mean = torch.as_tensor(mean, dtype=torch.float64)
        self.in_features = len(self.mean)

    def best_predictor(self, x: Tensor) -> Tensor:
        """The log-odds, which minimise logistic risk. Their sign minimises 0-1 risk."""
        return 2 * x @ self.mean.to(x)

    def sample(self, n: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        y = 2 * torch.randint(2, (whole_number("n", n),), generator=generator) - 1
        return y[:, None] * self.mean + _normal(generator, n, self.in_features), y
