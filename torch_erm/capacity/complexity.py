"""Rademacher complexity."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from torch_erm.capacity.bounds import failure_chance
from torch_erm.capacity.signs import sign_blocks
from torch_erm.capacity.subject import Subject
from torch_erm.capacity.suprema import Composition, Suprema
from torch_erm.checks import whole_number
from torch_erm.data.survey import as_pair
from torch_erm.data.tables import same_rows
from torch_erm.estimates import Estimate, skewed_student
from torch_erm.losses import LossLike
from torch_erm.losses.base import examples_last
from torch_erm.training.environment import Device, isolated, resolve_device
from torch_erm.training.targets import TargetForm
from torch_erm.training.task import check_module

MAX_DRAWS = 10**8
_ALWAYS_ENUMERATED = 2**12


@dataclass(frozen=True, repr=False)
class Complexity(Estimate):
    suprema: Tensor = field(compare=False)
    """The supremum for each pattern of signs. `value` is their mean."""


def rademacher(
    model: nn.Module,
    x: Any,
    *,
    constraint: Any = None,
    loss: LossLike | None = None,
    draws: int = 1000,
    n: int | None = None,
    samples: int = 32,
    classes: Any = None,
    delta: float = 0.05,
    seed: int = 0,
    device: Device = None,
) -> Complexity:
    """`E sup (1/n) Σ εᵢ h(xᵢ)` over the class, for random signs ε. The module is only read.

    The result is `"exact"` or `"unbiased"` where the suprema are exact, and `"lower"` where they
    are searched for. Then `high` is an upper bound from norms or counting, if one is known.

    Args:
        x: the points; or `(x, y)` with a loss; or a distribution, for the expected complexity.
        constraint: the set of allowed parameters.
        loss: gives the complexity of `loss(h(x), y)` instead.
        draws: how many sign patterns to draw. Up to 12 points, or if `2ⁿ ≤ draws`, all are used.
        n, samples: for a distribution, the size and the number of the samples that share the draws.
        delta: the chance that the interval misses, by a normal approximation.

    >>> import torch_erm as erm
    >>> rademacher(erm.Thresholds(), [1, 2, 3, 4])
    0.296875 (exact)
    """
    check_module(model)
    draws, delta, seed = (
        whole_number("draws", draws),
        failure_chance(delta),
        whole_number("seed", seed, 0),
    )
    if draws > MAX_DRAWS:
        raise ValueError(f"draws must be at most {MAX_DRAWS:,}, not {draws:,}")
    where = resolve_device(device, model)

    def compose(points: Any, y: Any) -> Composition:
        subject = Subject.of(model, points, where, constraint)
        if loss is None:
            subject.require_one_output("; pass loss= for the complexity of its losses")
            return Composition(subject)
        targets = TargetForm.learn(loss, y, subject.shape, classes, whole=False)
        coded = examples_last(targets.read("y", y)).detach().to(where)
        same_rows("y", coded.shape[1], "x", subject.rows)
        return Composition(subject, targets.loss, targets.loss.as_targets(coded, torch.float64))

    with isolated(seed, where):
        # Data frames also have a method called `sample`.
        if not hasattr(x, "sample") or hasattr(x, "iloc") or hasattr(x, "columns"):
            if n is not None:
                raise ValueError("n= is the size of samples from a distribution, and x is not one")
            if loss is None and type(x) is tuple and len(x) == 2 and hasattr(x[0], "shape"):
                raise TypeError("x is a pair (x, y); pass loss= with it, or the points alone")
            points, y = (x, None) if loss is None else as_pair("with a loss, x", x)
            return _empirical(compose(points, y), draws, delta, seed)
        if n is None:
            raise ValueError("the expected complexity under a distribution needs n=")
        n, samples = whole_number("n", n), whole_number("samples", samples, 2)
        generator, each = torch.Generator().manual_seed(seed), -(-draws // samples)
        found = []
        for number in range(samples):
            suprema = compose(*x.sample(n, generator)).suprema()
            patterns = None if each >> min(n, 64) else each
            values = _over_signs(suprema, n, patterns, seed * samples + number, where)
            found.append((values, suprema.exact, suprema.ceiling))
    every, exact, ceilings = zip(*found, strict=True)
    table = torch.stack(every)
    low, high = skewed_student(table.mean(1), delta)
    if not all(exact):
        high = skewed_student(ceilings, delta)[1]
    return _complexity(table.flatten(), low, high, "unbiased" if all(exact) else "lower")


def _over_signs(
    suprema: Suprema, n: int, draws: int | None, seed: int, where: torch.device
) -> Tensor:
    blocks = sign_blocks(n, draws, seed, where, suprema.width)
    return torch.cat([suprema.of(signs) for signs in blocks])


def _empirical(composition: Composition, draws: int, delta: float, seed: int) -> Complexity:
    subject, suprema = composition.subject, composition.suprema()
    all_patterns = max(draws, _ALWAYS_ENUMERATED) >> min(subject.rows, 64) > 0
    values = _over_signs(
        suprema, subject.rows, None if all_patterns else draws, seed, subject.x.device
    )
    low, high = (float(values.mean()),) * 2 if all_patterns else skewed_student(values, delta)
    if not suprema.exact:
        return _complexity(values, low, suprema.ceiling, "lower")
    return _complexity(values, low, high, "exact" if all_patterns else "unbiased")


def _complexity(suprema: Tensor, low: float, high: float, kind: Any) -> Complexity:
    mean = float(suprema.mean())
    return Complexity(mean, min(max(low, 0.0), mean), max(high, mean), kind, suprema)
