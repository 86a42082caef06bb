"""Regression problems whose best predictor is known. Samples are float64."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_erm.checks import real_number, whole_number
from torch_erm.data.exact import Predictors, UnknownBestPredictor
from torch_erm.data.integrals import normal_mean, piecewise_rule
from torch_erm.data.tables import as_numbers
from torch_erm.losses import Loss, LossLike, Pointwise, Target, as_loss, squared


def standard_normal(generator: torch.Generator | None, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def as_vector(name: str, values: Any) -> Tensor:
    vector = as_numbers(name, values).detach().to("cpu", torch.float64, copy=True)
    if vector.dim() != 1:
        raise ValueError(f"{name} needs one number per feature, not shape {tuple(vector.shape)}")
    return vector


def _values_of(curve: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    """`(n,)` values of a user's function, or `(n, k)` for several outputs."""
    values = torch.as_tensor(curve(x)).to(x)
    if values.shape[:1] != (len(x),):
        raise ValueError(
            f"the function must give a value for each of {len(x):,} rows, but returned shape "
            f"{tuple(values.shape)}"
        )
    return values.reshape(len(x), -1).squeeze(1)


def _of_residual(loss: Loss) -> bool:
    """Whether this is a built-in function of `ŷ - y`."""
    arms = loss.target is Target.REAL and loss.pieces(torch.zeros(1)) is not None
    return isinstance(loss, Pointwise) and (loss.quadratic or arms)


def _normal_risk(loss: Loss, offset: Tensor, spread: Tensor) -> Tensor:
    """The mean loss of a normal residual."""
    if loss.quadratic:
        return offset.square() + spread.square()
    assert isinstance(loss, Pointwise)
    kinks = [-loss.lipschitz, 0.0, loss.lipschitz]  # Huber's loss straightens at ±lipschitz.
    return normal_mean(lambda r: loss.value(r, torch.zeros_like(r)), offset, spread, kinks)


class _AdditiveNoise:
    """`y = signal(x) + noise · N(0, 1)`."""

    def __init__(self, in_features: int, noise: float) -> None:
        self.in_features = whole_number("in_features", in_features)
        self.noise = real_number("noise", noise)

    def signal(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def inputs(self, n: int, generator: torch.Generator | None) -> Tensor:
        return standard_normal(generator, n, self.in_features)

    def sample(self, n: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        x = self.inputs(whole_number("n", n), generator)
        best = self.signal(x)
        return x, best.add(standard_normal(generator, *best.shape), alpha=self.noise)

    def best_predictor(self, x: Tensor, loss: LossLike = squared) -> Tensor:
        """h₀(x): the mean of `y` or, for the pinball loss, its quantile."""
        return self.signal(x) + self._best_offset(as_loss(loss))

    def bayes_risk(self, loss: LossLike = squared) -> float:
        """The risk of h₀. For squared loss it is `noise²` for each output."""
        loss = as_loss(loss)
        offset, spread = torch.tensor([self._best_offset(loss), self.noise], dtype=torch.float64)
        outputs = self.signal(self.inputs(2, torch.Generator()))[0].numel()
        return outputs * float(_normal_risk(loss, offset, spread))

    def _best_offset(self, loss: Loss) -> float:
        if not _of_residual(loss):
            raise UnknownBestPredictor(self, loss)
        if (arms := loss.pieces(torch.zeros(1))) is None:
            return 0.0
        quantile = torch.tensor(-arms.low / (arms.high - arms.low), dtype=torch.float64)
        return self.noise * float(torch.special.ndtri(quantile))

    def _risk_at(self, loss: Loss, h: Predictors, x: Tensor, shares: Tensor) -> Tensor:
        """`(B,)` risks under inputs that take the values `x` with probabilities `shares`."""
        offsets = h.scores(x) - self.signal(x).reshape(len(x), -1).T
        noise = offsets.new_tensor(self.noise)
        # An integral for each entry takes hundreds of times the memory, so those go one by one.
        parts = offsets.split(len(offsets) if loss.quadratic else 1)
        return torch.cat([_normal_risk(loss, part, noise).sum(1) @ shares for part in parts])


class LinearGaussian(_AdditiveNoise):
    """Standard normal `x`, and `y = weight · x + bias` plus Gaussian noise."""

    def __init__(
        self, weight: Sequence[float] | Tensor, bias: float = 0.0, noise: float = 1.0
    ) -> None:
        self.weight, self.bias = as_vector("weight", weight), float(bias)
        if not math.isfinite(self.bias):
            raise ValueError(f"bias must be finite, not {self.bias}")
        super().__init__(len(self.weight), noise)

    def signal(self, x: Tensor) -> Tensor:
        return x @ self.weight.to(x) + self.bias

    def exact_risk(self, loss: Loss, h: Predictors) -> Tensor | None:
        if not _of_residual(loss) or (affine := h.affine(self.in_features)) is None:
            return None
        weight, bias = affine
        variance = (weight - self.weight).square().sum(1) + self.noise**2
        return _normal_risk(loss, bias - self.bias, variance.sqrt())


class FixedDesign(_AdditiveNoise):
    """The same rows `x` in every sample, and `y = curve(x)` plus fresh Gaussian noise.

    A sample of another size goes through the rows in turn. Risk is the mean over all of them.
    """

    def __init__(self, x: Any, curve: Callable[[Tensor], Tensor], noise: float = 1.0) -> None:
        rows = as_numbers("x", x).detach().to("cpu", torch.float64, copy=True)
        self.x, self.curve = rows.reshape(len(rows), -1), curve
        super().__init__(self.x.shape[1], noise)
        self.signal(self.x)

    def inputs(self, n: int, generator: torch.Generator | None) -> Tensor:
        return self.x[torch.arange(n) % len(self.x)]

    def signal(self, x: Tensor) -> Tensor:
        return _values_of(self.curve, x)

    def exact_risk(self, loss: Loss, h: Predictors) -> Tensor | None:
        shares = self.x.new_full((len(self.x),), 1 / len(self.x))
        return self._risk_at(loss, h, self.x, shares) if _of_residual(loss) else None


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
        x = torch.empty(n, 1, dtype=torch.float64)
        return x.uniform_(self.low, self.low + self.width, generator=generator)

    def signal(self, x: Tensor) -> Tensor:
        return _values_of(self.curve, x.reshape(len(x)))

    def exact_risk(self, loss: Loss, h: Predictors) -> Tensor | None:
        """By quadrature, for polynomials under squared loss, if the curve is smooth enough."""
        if not loss.quadratic or h.degree is None:
            return None

        def rule(pieces: int) -> tuple[Tensor, Tensor]:
            edges = torch.linspace(0, 1, pieces + 1, dtype=torch.float64)
            nodes, shares = piecewise_rule(edges, max((h.degree or 0) + 8, 24))
            return self.low + self.width * nodes[:, None], shares

        def moments(x: Tensor, shares: Tensor) -> Tensor:
            return torch.stack([shares @ self.signal(x), shares @ self.signal(x).square()])

        coarse, fine = moments(*rule(4)), moments(*rule(101))
        smooth = torch.allclose(coarse, fine, 1e-11, 1e-11 * float(fine[1].sum()) ** 0.5)
        return self._risk_at(loss, h, *rule(4)) if smooth else None


class Teacher(_AdditiveNoise):
    """Standard normal `x`, and `y = module(x)` plus Gaussian noise. The module is copied."""

    def __init__(self, module: nn.Module, in_features: int, noise: float = 0.0) -> None:
        super().__init__(in_features, noise)
        self.module = copy.deepcopy(module).to("cpu", torch.float64).eval().requires_grad_(False)

    def signal(self, x: Tensor) -> Tensor:
        return _values_of(self.module, x.to("cpu", torch.float64)).to(x)
