"""The supremum over a class of `(1/n) Σ εᵢ f(zᵢ)`, for many rows of signs ε."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_erm.capacity import bounds
from torch_erm.capacity.labellings import enumerated, in_blocks
from torch_erm.capacity.norms import ball_complexity
from torch_erm.capacity.search import Search, infinite
from torch_erm.capacity.subject import Subject
from torch_erm.hypotheses import Polynomial
from torch_erm.hypotheses.enumerable import Enumerable, TooManyBehaviours
from torch_erm.losses import Loss, Target
from torch_erm.penalties import Box, Constraint, L1Ball, L2Ball, Simplex


class Suprema(NamedTuple):
    of: Callable[[Tensor], Tensor]
    """`(m,)` suprema for `(m, n)` signs."""
    exact: bool
    width: int = 1
    """How many numbers each row of signs turns into."""
    ceiling: float = math.inf
    """At least the complexity."""


@dataclass(frozen=True)
class Composition:
    """The functions whose complexity is asked: outputs, or losses against `(k, n)` targets."""

    subject: Subject
    loss: Loss | None = None
    y: Tensor | None = None

    def values(self, scores: Tensor) -> Tensor:
        if self.loss is None or self.y is None:
            return scores[:, 0].double()
        return self.loss.values(scores.double(), self.y)

    @property
    def counts_errors(self) -> bool:
        if self.loss is None or self.y is None:
            return False
        return self.loss.target is Target.LABEL and len(self.y) == 1

    def suprema(self) -> Suprema:
        subject, module = self.subject, self.subject.module
        if isinstance(module, Enumerable):
            return Suprema(
                lambda signs: module.maximise(subject.x, self.values, signs)[0] / subject.rows, True
            )
        linear, constraint = subject.anatomy.structure.linear, subject.constraint
        if linear and self.loss is None and (constraint is None or constraint.bounded):
            return _support_function(subject)
        if linear and self.counts_errors and subject.anatomy.outputs == 1 and _keeps_signs(subject):
            try:
                return self._over_labellings(enumerated(subject).labels)
            except TooManyBehaviours:
                pass  # The search below marks its answer as lower.
        search = Search(subject, self.values, self.loss, self.y)
        return Suprema(search, False, ceiling=self._ceiling())

    def _over_labellings(self, labels: Tensor) -> Suprema:
        def of(signs: Tensor) -> Tensor:
            blocks = in_blocks(labels, max(signs.shape))
            each = [(signs @ self.values(block[:, None]).T).amax(1) for block in blocks]
            return torch.stack(each).amax(0) / self.subject.rows

        return Suprema(of, True)

    def _ceiling(self) -> float:
        subject, anatomy = self.subject, self.subject.anatomy
        if self.counts_errors:
            return min(bounds.massart(anatomy.log_growth(subject.rows), subject.rows), 0.5)
        ceiling, size = math.inf, subject.statement().layout
        radius = _radius(subject.constraint) if set(size.shapes) == {*subject.constrained} else None
        if anatomy.layers and anatomy.outputs == 1 and radius is not None:
            ceiling = ball_complexity(anatomy, subject.x, radius)
        if self.loss is None or self.y is None:
            return ceiling
        low, high = self.loss.range
        return min(self.loss.lipschitz * ceiling if ceiling else 0, len(self.y) * (high - low) / 2)


def _keeps_signs(subject: Subject) -> bool:
    """Whether a multiple of every hypothesis meets the constraint."""
    constraint = subject.constraint
    return constraint is None or (
        isinstance(constraint, L1Ball | L2Ball) and bool(constraint.radius)
    )


def _radius(constraint: Constraint | None) -> float | None:
    """That of a Euclidean ball around the set."""
    if isinstance(constraint, L1Ball | L2Ball):
        return float(constraint.radius)
    if isinstance(constraint, Box) and constraint.bounded:
        return float(torch.maximum(constraint.low.abs(), constraint.high.abs()).norm())
    return float(constraint.total) if isinstance(constraint, Simplex) else None


def _support_function(subject: Subject) -> Suprema:
    constraint, features = subject.constraint, subject.features()
    ((weight, bias),) = subject.statement().layers
    columns = {weight: features} | ({bias: features.new_ones(subject.rows, 1)} if bias else {})
    free = [name for name, own in columns.items() if name not in subject.constrained and own.any()]
    if free:
        raise infinite(subject, free)
    if constraint is None:
        return Suprema(lambda signs: 0 * signs[:, 0], True)
    # A constraint sees a polynomial's constant first.
    order = -1 if isinstance(subject.anatomy.layers[0], Polynomial) else 1
    parts = [columns[name] for name in subject.constrained[::order]]
    design = parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def of(signs: Tensor) -> Tensor:
        pulls = signs @ design / subject.rows
        return (pulls * constraint.vertex(-pulls)).sum(1)

    return Suprema(of, True, design.shape[1])
