"""A user's own penalty or constraint: any object with `prox` or `project`."""

from typing import Any

import torch
from torch import Tensor

from torch_erm.penalties.base import Constraint, Penalty, Regulariser


class _Own(Regulariser):
    """Calls the user's methods on one `(Q,)` vector at a time, so they need no batching."""

    differentiable = False

    def __init__(self, own: Any) -> None:
        super().__init__(getattr(own, "on", None))
        self.own, self.convex = (own,), bool(getattr(own, "convex", False))

    def _map(self, w: Tensor, step: float) -> Any:
        raise NotImplementedError

    def _mapped(self, w: Tensor, step: float) -> Tensor:
        found = torch.as_tensor(self._map(w.clone(), step)).to(w)
        if found.shape != w.shape:
            raise ValueError(f"{self} mapped shape {tuple(w.shape)} to {tuple(found.shape)}")
        return found

    def nearest(self, w: Tensor, step: Tensor) -> Tensor:
        steps = step[:, 0].expand(len(w)).tolist()
        return torch.stack([self._mapped(row, own) for row, own in zip(w, steps, strict=True)])

    def jacobian(self, w: Tensor, step: Tensor) -> Tensor:
        """By finite differences, since the user's code need not be differentiable."""
        here = self.nearest(w, step)
        width = 1e-8 * w.abs().amax(1, keepdim=True).clamp(min=1e-100)
        axes = torch.eye(w.shape[1], dtype=w.dtype, device=w.device)
        columns = torch.stack([(self.nearest(w + width * a, step) - here) / width for a in axes], 2)
        # A proximal map's derivative is symmetric, with eigenvalues in [0, 1]. Noise is not.
        values, vectors = torch.linalg.eigh(((columns + columns.mT) / 2).nan_to_num(0.0, 0.0, 0.0))
        values = torch.where(values > 1 - 1e-6, 1.0, values.clamp(min=0))
        return vectors * values[:, None] @ vectors.mT

    def __repr__(self) -> str:
        return type(self.own[0]).__name__


class _OwnPenalty(_Own, Penalty):
    strength = torch.ones(1, 1, dtype=torch.float64)

    def _map(self, w: Tensor, step: float) -> Any:
        return self.own[0].prox(w, step)

    def cost(self, w: Tensor) -> Tensor:
        value = getattr(self.own[0], "value", self.own[0])
        return torch.stack([torch.as_tensor(value(row), dtype=w.dtype).sum().to(w) for row in w])


class _OwnConstraint(_Own, Constraint):
    bounded = False

    def _map(self, w: Tensor, step: float) -> Any:
        return self.own[0].project(w)


def as_penalty(penalty: Any) -> Penalty | None:
    if isinstance(penalty, Constraint):
        raise TypeError(f"{penalty} is a constraint; pass it as constraint=")
    if penalty is None or _implements_nearest(penalty):
        return penalty and penalty.frozen()
    has_value = callable(getattr(penalty, "value", penalty))
    if isinstance(penalty, type) or not hasattr(penalty, "prox") or not has_value:
        raise TypeError(
            "penalty must be one such as penalties.L2(0.01), or an object with value(w) and "
            f"prox(w, step), not {penalty!r}"
        )
    return _OwnPenalty(penalty)


def as_constraint(constraint: Any) -> Constraint | None:
    if isinstance(constraint, Penalty):
        raise TypeError(f"{constraint} is a penalty; pass it as penalty=")
    if constraint is None or _implements_nearest(constraint):
        return constraint and constraint.frozen()
    if isinstance(constraint, type) or not hasattr(constraint, "project"):
        raise TypeError(
            "constraint must be one such as penalties.L2Ball(1.0), or an object with project(w), "
            f"not {constraint!r}"
        )
    return _OwnConstraint(constraint)


def _implements_nearest(candidate: Any) -> bool:
    return isinstance(candidate, Regulariser) and type(candidate).nearest is not Regulariser.nearest
