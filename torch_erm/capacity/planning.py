"""How many examples guarantee a small gap."""

import bisect
from collections.abc import Callable
from typing import Any

from torch import nn

from torch_erm.capacity import bounds
from torch_erm.capacity.anatomy import Anatomy
from torch_erm.capacity.growth import Growth
from torch_erm.checks import real_number, whole_number
from torch_erm.estimates import Estimate
from torch_erm.hypotheses import FiniteClass

MAX_ROWS = 10**12


def sample_size(
    model: nn.Module | None = None,
    epsilon: float = 0.05,
    delta: float = 0.05,
    *,
    vc: int | None = None,
    hypotheses: int | None = None,
    in_features: int | None = None,
    points: Any = None,
) -> Estimate:
    """Enough i.i.d. examples to keep every hypothesis's gap in 0-1 risk within `epsilon`.

    That holds with probability `1 - delta` under every distribution. Describe the class by a
    `model`, its `vc` dimension, or its number of `hypotheses`; the last covers any loss in [0, 1],
    and `hypotheses=1` sizes a test set.

    >>> sample_size(hypotheses=100, epsilon=0.0617).value
    999
    """
    delta, epsilon = bounds.failure_chance(delta), real_number("epsilon", epsilon, positive=True)
    if sum(given is not None for given in (model, vc, hypotheses)) != 1:
        raise ValueError("describe the class by exactly one of model, vc= and hypotheses=")
    if isinstance(model, FiniteClass):
        hypotheses = model.size
    if hypotheses is not None:
        size = whole_number("hypotheses", hypotheses)
        return _least(lambda n: bounds.finite_class_gap(size, n, delta), epsilon)
    if model is not None:
        anatomy = _fixed(Growth(model, in_features, points).anatomy)
        shifted = anatomy.standardised
        return _least(
            lambda n: bounds.growth_gap(anatomy.log_growth(n, shifted), n, delta), epsilon
        )
    dimension = whole_number("vc", vc, 0)
    return _least(
        lambda n: bounds.growth_gap(bounds.log_sauer_shelah(n, dimension), n, delta), epsilon
    )


def _fixed(anatomy: Anatomy) -> Anatomy:
    if not anatomy.countable:
        raise ValueError(
            "a guarantee needs an upper bound on the VC dimension, and none is known for this "
            "module; pass vc= if you have one"
        )
    if reason := anatomy.dependence(anatomy.harmless_to_counts):
        raise ValueError(reason)
    return anatomy


def _least(gap: Callable[[int], float], epsilon: float) -> Estimate:
    if gap(MAX_ROWS) > epsilon:
        raise ValueError(f"epsilon={epsilon:g} needs more than {MAX_ROWS:,} examples")
    rows = bisect.bisect_left(range(MAX_ROWS), True, lo=1, key=lambda n: gap(n) <= epsilon)
    return Estimate(rows, 1, rows, "upper")
