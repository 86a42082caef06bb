"""Quantiles of the beta and Student distributions."""

import functools
import itertools
import math

from torch_erm.estimates.roots import increasing_root


def beta_quantile(probability: float, a: float, b: float) -> float:
    """Accurate in the lower tail. For the upper one, swap `a` and `b` and subtract from 1."""
    wanted = math.log(probability)
    return increasing_root(lambda x: _log_beta_cdf(x, a, b) - wanted, 0.0, 1.0)


@functools.lru_cache(256)
def student_radius(delta: float, freedom: float) -> float:
    """The `t` with `P(|T| > t) = delta`."""
    share = beta_quantile(delta, freedom / 2, 0.5)
    return math.sqrt(freedom * (1 - share) / share)


def _log_beta_cdf(x: float, a: float, b: float) -> float:
    if x <= 0 or x >= 1:
        return -math.inf if x <= 0 else 0.0
    front = a * math.log(x) + b * math.log1p(-x)
    front += math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b)
    # The continued fraction converges quickly only below the mean.
    if x < (a + 1) / (a + b + 2):
        return front - math.log(a * _continued_fraction(x, a, b))
    return math.log1p(-math.exp(front) / (b * _continued_fraction(1 - x, b, a)))


def _continued_fraction(x: float, a: float, b: float) -> float:
    """The denominator of the incomplete beta function's expansion, by Lentz's method."""
    value, forward, backward = 1.0, 1.0, 0.0
    for term in itertools.count(1):
        m = term // 2
        top = -(a + m) * (a + b + m) if term % 2 else m * (b - m)
        top *= x / ((a + term - 1) * (a + term))
        forward, backward = 1 + top / forward, 1 / (1 + top * backward)
        value *= forward * backward
        if abs(forward * backward - 1) < 1e-15:
            break
    return value
