"""The formulas of the guarantees, for losses in [0, 1]. Each fails with chance at most `delta`.

A `log_growth(n)` is at least the logarithm of the number of patterns of errors on any n rows.
"""

import bisect
import math
from collections.abc import Callable
from typing import Any

import torch

from torch_erm.checks import real_number

_GHOSTS_PER_ROW = 8


def failure_chance(delta: Any) -> float:
    if isinstance(delta, bool) or not hasattr(delta, "__float__") or not 0 < float(delta) < 1:
        raise ValueError(f"delta is the chance of failure, and must lie in (0, 1), not {delta!r}")
    return float(delta)


def finite_class_gap(hypotheses: int, n: int, delta: float = 0.05) -> float:
    """Hoeffding's inequality and a union bound: `√(log(hypotheses / δ) / 2n)`.

    >>> round(finite_class_gap(100, 1000), 8)
    0.0616478
    """
    return math.sqrt((math.log(hypotheses) - math.log(failure_chance(delta))) / (2 * n))


def expected_vc_gap(vc: int, n: int) -> float:
    """The textbook bound on the expected uniform deviation: `2 √(2 vc log(n + 1) / n)`.

    >>> round(expected_vc_gap(3, 1000), 8)
    0.40719788
    """
    return 2 * math.sqrt(2 * vc * math.log(n + 1) / n)


def log_sauer_shelah(n: int, vc: int) -> float:
    """The logarithm of `Σ C(n, i)` over `i ≤ vc`, also where that number is too long to form."""
    if vc >= n:
        return n * math.log(2)
    return float(_log_choose(n, torch.arange(vc + 1, dtype=torch.float64)).logsumexp(0))


def massart(log_behaviours: float, n: int) -> float:
    """At least the Rademacher complexity of that many vectors in `[0, 1]ⁿ`."""
    return math.sqrt(log_behaviours / (2 * n))


def growth_gap(log_growth: float, n: int, delta: float = 0.05) -> float:
    """Symmetrisation, Massart's lemma and McDiarmid's inequality, whatever the training risk."""
    return 2 * massart(log_growth, n) + finite_class_gap(1, n, delta)


def rademacher_gap(
    complexity: float, n: int, delta: float = 0.05, draws: float = math.inf
) -> float:
    """`2 Rad + √(2 log(1/δ) / n)`, for the empirical complexity of the loss class.

    One row moves the uniform deviation less `2 Rad` by at most `2 / n`. If `complexity` is a mean
    over `draws` random sign patterns, a row moves it by `3 / n`, and a sign by `4 / (draws n)`.
    """
    squares = 4 if math.isinf(draws) else 9 + 16 / draws
    level = -math.log(failure_chance(delta))
    return 2 * real_number("complexity", complexity) + math.sqrt(squares * level / (2 * n))


def growth_risk(
    errors: int, n: int, log_growth: Callable[[int], float], delta: float = 0.05
) -> float:
    """At least the 0-1 risk of every hypothesis that errs on `errors` of the n training rows.

    Add m ghost rows. A pattern with K errors in all puts as few as `errors` among the training
    rows with a hypergeometric chance, and K* is the least K that makes this chance at most
    `δ / (2 growth(n + m))`. A hypothesis of risk `(K* - errors) / m` or more reaches K* at least
    half of the time, since a binomial's median is at least its mean rounded down.
    """
    m = _GHOSTS_PER_ROW * n
    level = math.log(failure_chance(delta) / 2) - log_growth(n + m)
    seen = torch.arange(errors + 1, dtype=torch.float64)
    seen_ways = _log_choose(n, seen)

    def implausible(ghost_errors: int) -> bool:
        total = errors + ghost_errors
        ways = (seen_ways + _log_choose(m, total - seen)).logsumexp(0)
        return bool(ways - _log_choose(n + m, seen.new_tensor(total)) <= level)

    return bisect.bisect_left(range(m), True, key=implausible) / m


def _log_choose(n: int, k: torch.Tensor) -> torch.Tensor:
    """Minus infinity for `k > n`, where the gamma function has poles."""
    return math.lgamma(n + 1) - (k + 1).lgamma() - (n - k + 1).lgamma()
