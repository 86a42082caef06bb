"""Classification problems whose best predictor is known."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torch_erm import losses
from torch_erm.checks import real_number, whole_number
from torch_erm.data.distributions import as_vector, standard_normal
from torch_erm.data.exact import Predictors, UnknownBestPredictor
from torch_erm.data.integrals import normal_mean
from torch_erm.data.labels import Coding, as_labels
from torch_erm.losses import Loss, LossLike, as_loss
from torch_erm.losses.base import of_margins


def _sign(odds: Tensor) -> Tensor:
    return 2 * (odds > 0).to(odds.dtype) - 1


def _mean_label(odds: Tensor) -> Tensor:
    return (odds / 2).tanh()


_BEST_SCORE: dict[Loss, Callable[[Tensor], Tensor]] = {
    losses.zero_one: lambda odds: odds,
    losses.logistic: lambda odds: odds,
    losses.exponential: lambda odds: odds / 2,
    losses.hinge: _sign,
    losses.ramp: _sign,
    losses.squared_hinge: _mean_label,
    losses.squared: _mean_label,
}
"""The score of least risk where the log-odds are known, for each loss of the margin."""

# Margin losses have kinks at 0 and 1, and the logistic loss bends on a scale of its own.
_BENDS = [0.0, *(sign * 2.0**power for power in range(6) for sign in (-1, 1))]


class _TwoClasses:
    def log_odds(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def best_predictor(self, x: Tensor, loss: LossLike = losses.logistic) -> Tensor:
        """h₀(x). For logistic loss these are the log-odds, whose sign minimises 0-1 risk."""
        if (resolved := as_loss(loss)) is losses.cross_entropy:
            odds = self.log_odds(x)
            return torch.stack([-odds, odds], 1) / 2
        return self._best_score(resolved)(self.log_odds(x))

    def _best_score(self, loss: Loss) -> Callable[[Tensor], Tensor]:
        if loss not in _BEST_SCORE:
            raise UnknownBestPredictor(self, loss)
        return _BEST_SCORE[loss]

    def _least_risk(self, loss: LossLike, mean: Tensor, rate: float) -> float:
        """The Bayes risk of Gaussian classes at `±mean`, with labels flipped at this `rate`."""
        resolved = losses.logistic if as_loss(loss) is losses.cross_entropy else as_loss(loss)
        best, distance = self._best_score(resolved), mean.norm()

        def risk(odds: Tensor) -> Tensor:
            # The classes mirror each other, so one serves, with each label at its probability.
            noisy = _with_flips(odds, rate)
            score = _sign(noisy) if resolved is losses.zero_one else best(noisy)
            plus, minus = of_margins(resolved, score), of_margins(resolved, -score)
            return noisy.sigmoid() * plus + (-noisy).sigmoid() * minus

        return float(normal_mean(risk, 2 * distance**2, 2 * distance, _BENDS))


def _with_flips(odds: Tensor, rate: float) -> Tensor:
    """The log-odds of a label that is flipped at this rate."""
    if not rate:
        return odds
    kept, flipped = math.log1p(-rate), math.log(rate)
    plus, minus = logsigmoid(odds), logsigmoid(-odds)
    return (plus + kept).logaddexp(minus + flipped) - (minus + kept).logaddexp(plus + flipped)


class GaussianClasses(_TwoClasses):
    """Labels -1 and +1, equally likely, and `x ~ N(y · mean, I)`."""

    classes = (-1, 1)

    def __init__(self, mean: Sequence[float] | Tensor) -> None:
        self.mean = as_vector("mean", mean)
        self.in_features = len(self.mean)

    def sample(self, n: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        y = 2 * torch.randint(2, (whole_number("n", n),), generator=generator) - 1
        return y[:, None] * self.mean + standard_normal(generator, n, self.in_features), y

    def log_odds(self, x: Tensor) -> Tensor:
        return 2 * x @ self.mean.to(x)

    def bayes_risk(self, loss: LossLike = losses.zero_one) -> float:
        """The risk of h₀. For 0-1 loss it is `Φ(-‖mean‖)`."""
        return self._least_risk(loss, self.mean, 0.0)

    def exact_risk(self, loss: Loss, h: Predictors) -> Tensor | None:
        if loss not in _BEST_SCORE or (affine := h.affine(self.in_features)) is None:
            return None
        weight, bias = affine
        # In each class the margin is normal.
        centres = weight @ self.mean + torch.stack([-bias, bias])
        spread = weight.norm(dim=1)
        if loss is losses.exponential:
            return (spread.square() / 2 - centres).exp().mean(0)
        risks = normal_mean(lambda m: of_margins(loss, m), centres, spread, _BENDS).mean(0)
        # A constant is right about one class, also where it is 0.
        return risks.masked_fill(spread == 0, 0.5) if loss is losses.zero_one else risks


class LabelNoise(_TwoClasses):
    """`source`, with each label replaced by another at random, with probability `rate`.

    The labels are `classes`: by default the source's own, or else -1 and +1. With two classes,
    `rate=0.5` makes them pure noise. h₀ is known if the source has `log_odds(x)`.
    """

    def __init__(self, source: Any, rate: float, classes: Any = None) -> None:
        if not callable(getattr(source, "sample", None)):
            raise TypeError(f"source needs a method sample(n, generator); got {source!r}")
        self.source, self.rate = source, real_number("rate", rate)
        if self.rate >= 1:
            raise ValueError(f"rate must be below 1; got {self.rate:g}")
        labels = getattr(source, "classes", (-1, 1)) if classes is None else classes
        self.classes = as_labels("classes", labels)
        self._coding = Coding.learn(self.classes, max(len(self.classes), 2), self.classes)

    def sample(self, n: int, generator: torch.Generator | None = None) -> tuple[Any, Any]:
        x, y = self.source.sample(n, generator)
        index, count = self._coding.encode("y", as_labels("y", y)), len(self.classes)
        flips = torch.rand(index.shape, generator=generator) < self.rate
        index = index + flips * torch.randint(1, count, index.shape, generator=generator)
        labels = self.classes[index.numpy() % count]
        return x, torch.from_numpy(labels).to(y) if isinstance(y, Tensor) else labels

    def log_odds(self, x: Tensor) -> Tensor:
        if not hasattr(self.source, "log_odds"):
            raise UnknownBestPredictor(self.source, "any")
        return _with_flips(self.source.log_odds(x), self.rate)

    def bayes_risk(self, loss: LossLike = losses.zero_one) -> float | None:
        """The risk of h₀, or `None` unless the source is `GaussianClasses`."""
        if not isinstance(self.source, GaussianClasses):
            return None
        return self._least_risk(loss, self.source.mean, self.rate)

    def exact_risk(self, loss: Loss, h: Predictors) -> Tensor | None:
        if not isinstance(self.source, GaussianClasses):
            return None
        # A flipped label costs what the opposite prediction would.
        opposite = h._replace(scores=lambda x: -h.scores(x))
        kept, flipped = (self.source.exact_risk(loss, each) for each in (h, opposite))
        return None if kept is None or flipped is None else kept.lerp(flipped, self.rate)
