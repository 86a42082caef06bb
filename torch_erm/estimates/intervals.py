"""Confidence intervals for the mean of independent losses.

Each holds with probability at least `1 - delta`, and is returned as `(low, high)`. With
`side="upper"` all of `delta` is spent on `high`, and `low` is trivial; likewise for `"lower"`.
"""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torch_erm.checks import real_number, whole_number
from torch_erm.estimates.estimate import Estimate
from torch_erm.estimates.quantiles import beta_quantile, student_radius
from torch_erm.estimates.roots import increasing_root

Side = Literal["both", "lower", "upper"]
Interval = tuple[float, float]
Array = NDArray[np.float64]

_OUTWARD = 1e-11
_LARGEST_BET = 0.5


def mean_estimate(
    losses: Any,
    loss_range: Interval = (-math.inf, math.inf),
    weights: Any = None,
    delta: float = 0.05,
    *,
    binary: bool = False,
    side: Side = "both",
) -> Estimate:
    """The risk of a predictor, from its losses on rows that it has not seen.

    `loss_range` must be known in advance, and `binary` says that only its ends can occur. The
    interval is Clopper-Pearson for a binary loss and hedged capital for another bounded one. For an
    unbounded loss or unequal weights it has no guarantee, and the estimate is `"approximate"`.

    >>> mean_estimate([1] * 5 + [0] * 95, (0, 1), binary=True)
    0.05 (unbiased; 0.01643 to 0.1128)
    """
    values, (least, most) = _as_vector("losses", losses), loss_range
    shares = None
    if weights is not None:
        shares = _as_weights(weights, len(values))
        values, shares = values[shares > 0], shares[shares > 0]
        shares = None if shares.min() == 1 else shares
    _tail(delta, side)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = float(np.average(values, weights=shares))
    if not math.isfinite(mean):
        return Estimate(mean, least, most, "approximate")
    if math.isinf(most - least):
        low, high = skewed_student(values, delta, side, shares)
        return Estimate(mean, max(low, least), min(high, most), "approximate")
    unit = _in_unit_range((values - least) / (most - least), loss_range)
    if binary and shares is None:
        low, high = clopper_pearson(round(unit.sum()), len(unit), delta, side)
    else:
        # Files are often sorted, and the bets need an order that says nothing of the losses.
        order = np.random.default_rng(0).permutation(len(unit))
        low, high = hedged_capital(
            unit[order], delta, side, None if shares is None else shares[order]
        )
    low, high = least + (most - least) * low, least + (most - least) * high
    kind: Any = "unbiased" if shares is None else "approximate"
    return Estimate(mean, min(low, mean), max(high, mean), kind)


def clopper_pearson(errors: int, n: int, delta: float = 0.05, side: Side = "both") -> Interval:
    """The exact binomial interval for the rate of `errors` in `n` trials.

    >>> round(clopper_pearson(5, 100, side="upper")[1], 8)
    0.10225338
    """
    errors, n, tail = whole_number("errors", errors, 0), whole_number("n", n), _tail(delta, side)
    if errors > n:
        raise ValueError(f"errors must be at most n = {n}, not {errors}")

    def least_rate(count: int) -> float:
        return beta_quantile(tail, count, n - count + 1) if count else 0.0

    return (
        0.0 if side == "upper" else least_rate(errors),
        1.0 if side == "lower" else 1 - least_rate(n - errors),
    )


def empirical_bernstein(losses: Any, delta: float = 0.05, side: Side = "both") -> Interval:
    """Maurer and Pontil's interval, for losses in [0, 1]."""
    values = _in_unit_range(_as_vector("losses", losses))
    n, level = len(values), math.log(2 / _tail(delta, side))
    if n < 2:
        return 0.0, 1.0
    mean = float(values.mean())
    radius = math.sqrt(2 * values.var(ddof=1) * level / n) + 7 * level / (3 * (n - 1))
    return (
        0.0 if side == "upper" else max(mean - radius, 0.0),
        1.0 if side == "lower" else min(mean + radius, 1.0),
    )


def hedged_capital(
    losses: Any, delta: float = 0.05, side: Side = "both", weights: Any = None
) -> Interval:
    """Waudby-Smith and Ramdas's betting interval, for losses in [0, 1] in a random order.

    A mean is rejected once a gambler who bets against it has multiplied their capital enough.
    With `weights`, the guarantee needs the largest of them to be the largest possible.
    """
    values = _in_unit_range(_as_vector("losses", losses))
    n, level = len(values), -math.log(_tail(delta, side))
    stakes = np.ones(n) if weights is None else _as_weights(weights, n)
    means = (0.5 + np.cumsum(stakes * values)) / (1 + np.cumsum(stakes))
    squares = 0.25 + np.cumsum(np.square(stakes * (values - means)))
    variances = np.append(0.25, squares[:-1]) / np.arange(1, n + 1)
    bets = np.sqrt(2 * level / (n * variances))

    def least_mean(outcomes: Array) -> float:
        def shortfall(mean: float) -> float:
            allowed = np.minimum(bets, _LARGEST_BET / mean) if mean else bets
            return level - np.log1p(allowed * stakes * (outcomes - mean)).cumsum().max()

        observed = float(np.average(outcomes, weights=stakes))
        return max(increasing_root(shortfall, 0.0, observed) - _OUTWARD, 0.0)

    return (
        0.0 if side == "upper" else least_mean(values),
        1.0 if side == "lower" else 1 - least_mean(1 - values),
    )


def skewed_student(
    values: Any, delta: float = 0.05, side: Side = "both", weights: Any = None
) -> Interval:
    """An approximate interval for any mean: Student's, lengthened towards the longer tail.

    Losses are skewed, and a sample that misses their tail has both a low mean and a low spread.
    """
    values, tail = _as_vector("values", values), _tail(delta, side)
    shares = np.ones(len(values)) if weights is None else _as_weights(weights, len(values))
    shares = shares / shares.sum()
    mean, n = float(shares @ values), 1 / float(shares @ shares)
    if n < 1.5 or not math.isfinite(mean):
        return -math.inf, math.inf
    terms = shares * (values - mean)
    if (scale := float(np.abs(terms).max())) == 0:
        below = above = 0.0
    else:
        terms /= scale
        spread = math.sqrt(terms @ terms)
        t = student_radius(2 * tail, n - 1) if tail < 0.5 else 0.0
        # The first term of the Cornish-Fisher expansion of the studentised mean.
        lean = float((terms**3).sum()) / spread**3 * (2 * t * t + 1) / 6
        error = scale * spread * math.sqrt(n / (n - 1))
        below, above = error * (t + max(-lean, 0)), error * (t + max(lean, 0))
    return (
        -math.inf if side == "upper" else mean - below,
        math.inf if side == "lower" else mean + above,
    )


def _tail(delta: float, side: Side) -> float:
    """The chance of failure that each end may spend."""
    if side not in ("both", "lower", "upper"):
        raise ValueError(f"side must be 'both', 'lower' or 'upper', not {side!r}")
    if real_number("delta", delta, positive=True) >= 1:
        raise ValueError(f"delta is the chance of failure, and must be below 1; got {delta:g}")
    return float(delta) / 2 if side == "both" else float(delta)


def _as_vector(name: str, values: Any) -> Array:
    if isinstance(values, Tensor):
        values = values.detach().cpu().double().numpy()
    vector = np.asarray(values, dtype=np.float64)
    if vector.ndim != 1 or not len(vector):
        raise ValueError(f"{name} must hold one number per row, not shape {vector.shape}")
    return vector


def _as_weights(weights: Any, n: int) -> Array:
    """Scaled so that the largest is 1."""
    vector = _as_vector("weights", weights)
    if len(vector) != n:
        raise ValueError(f"weights has {len(vector):,} rows, but the losses have {n:,}")
    if not (vector.min() >= 0 and 0 < vector.max() < math.inf):
        raise ValueError("weights must be finite, not negative, and not all zero")
    return vector / vector.max()


def _in_unit_range(values: Array, declared: Interval = (0, 1)) -> Array:
    slack = 1e-6  # A loss that was computed in float32 may stray by rounding.
    if not (values.min() >= -slack and values.max() <= 1 + slack):
        raise ValueError(f"this interval needs losses in [{declared[0]:g}, {declared[1]:g}]")
    return values.clip(0, 1)
