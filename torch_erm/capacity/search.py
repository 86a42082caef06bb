"""Lower values for suprema, by one batched optimisation over all rows of signs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_erm import losses
from torch_erm.capacity.ascent import AdaptiveSteps
from torch_erm.capacity.sampling import batch_size, off_the_boundary, random_points, scores_at
from torch_erm.capacity.subject import Subject
from torch_erm.hypotheses.enumerable import Values
from torch_erm.losses import Loss, Target
from torch_erm.problem.build import build_problem
from torch_erm.problem.problem import Problem
from torch_erm.training.driver import Run

_POOL = 1024
_ROUNDS = 2
_STEPS = 40
_SCOUTS = 64
_RESTARTS = 8
_WORTHWHILE = 2e-3


def infinite(subject: Subject, free: Sequence[str]) -> ValueError:
    everything = list(subject.statement().layout.shapes)
    remedy = f"pass a bounded constraint, such as penalties.L2Ball(1.0, on={everything})"
    if subject.constraint is not None and subject.constraint.bounded:
        remedy = f"constraints exempt biases by default, so use bias=False or on={everything}"
    return ValueError(
        f"the Rademacher complexity is infinite, because the class is unbounded in {list(free)}; "
        f"{remedy}"
    )


class _Signed(Loss):
    """`-ε f`, for targets whose last row holds the signs ε."""

    name = "signed"

    def __init__(self, loss: Loss | None) -> None:
        self.loss = loss

    def values(self, u: Tensor, y: Tensor) -> Tensor:
        y, signs = y[..., :-1, :], y[..., -1, :]
        if self.loss is None:
            return -signs * u[..., 0, :]
        if self.loss.target is not Target.LABEL:
            return -signs * self.loss.values(u, self.loss.as_targets(y, u.dtype))
        # Errors have no gradient, so smooth losses stand in for them.
        if u.shape[-2] == y.shape[-2]:
            return losses.logistic.values(u, -signs.unsqueeze(-2) * y)
        return signs * (-losses.cross_entropy.values(u, y.long())).exp()

    def slopes(self, u: Tensor, y: Tensor) -> Tensor:
        return -y[..., -1:, :].expand_as(u) if self.loss is None else super().slopes(u, y)


class Search:
    """Each row of signs starts from the best hypothesis that any row has found so far."""

    def __init__(self, subject: Subject, values: Values, loss: Loss | None, y: Tensor | None):
        self.subject, self.values, self.loss = subject, values, _Signed(loss)
        self.wide, self.size = subject.in_float64(), batch_size(subject, _POOL)
        nothing = subject.x.new_zeros(0, subject.rows, dtype=torch.float64)
        self.y, self.anywhere = (
            nothing if y is None else y.double(),
            nothing.new_ones(1, subject.rows),
        )
        self.feasible = self._problem(subject, self.anywhere).feasible
        self.precisely_feasible = self._problem(self.wide, self.anywhere).feasible
        self.pool = self.feasible(random_points(subject, self.size))
        self._refuse_if_unbounded()
        self.table = self._table(self.pool)

    def _problem(self, subject: Subject, signs: Tensor) -> Problem:
        targets = torch.cat([self.y.expand(len(signs), -1, -1), signs[:, None]], 1)
        return build_problem(subject.statement(self.loss, targets), True, max(len(signs), 2))

    def _table(self, points: Tensor) -> Tensor:
        """`(B, n)` values, in float64 so that rounding cannot lift them past the supremum."""
        if self.wide is not self.subject:
            points = self.precisely_feasible(points.double())
        if self.loss.loss is not None and self.loss.loss.target is Target.LABEL:
            return self.values(off_the_boundary(self.wide, points, self.precisely_feasible)[1])
        return self.values(scores_at(self.wide, points))

    def _refuse_if_unbounded(self) -> None:
        """Any two functions that lie arbitrarily far apart make the complexity infinite."""
        subject, layout = self.subject, self.subject.statement().layout
        held = subject.constrained if subject.constraint and subject.constraint.bounded else ()
        if not (free := [name for name in layout.shapes if name not in held]):
            return

        def amplitude(factor: float) -> float:
            parts = layout.unflatten(self.pool[:64].clone())
            for name in free:
                parts[name] *= factor
            table = self._table(self.feasible(layout.flatten(parts, self.pool.dtype)))
            return float(table.nan_to_num(0.0, torch.inf, torch.inf).abs().max())

        if (far := amplitude(1e9)) > 10 * amplitude(1e6) or far == torch.inf:
            raise infinite(subject, free)

    def __call__(self, signs: Tensor) -> Tensor:
        return torch.cat([self._suprema(part) for part in signs.split(self.size)])

    def _suprema(self, signs: Tensor) -> Tensor:
        problem = self._problem(self.subject, signs)
        self.pool, self.table = self.pool[-self.size :], self.table[-self.size :]
        best, leader = _leaders(signs, self.table)

        def climb(members: Tensor, start: Tensor) -> Tensor:
            """Update every row's leader, and return what these members reached themselves."""
            run = Run(problem.select(members), start)
            run.minimise(AdaptiveSteps(), _STEPS)
            found = self._table(run.outcome.point)
            value, place = _leaders(signs, found)
            leader.copy_(torch.where(value > best, place + len(self.pool), leader))
            best.clamp_(min=value)
            self.pool = torch.cat([self.pool, run.outcome.point])
            self.table = torch.cat([self.table, found])
            return (signs[members] * found).sum(1)

        def restart_pays(members: Tensor) -> bool:
            before = best[members].sum()
            climb(members, random_points(self.subject, len(members) + 1)[1:])
            return bool(best[members].sum() - before > _WORTHWHILE * before.abs())

        everyone = torch.arange(len(signs), device=signs.device)
        reached = torch.full_like(best, -torch.inf)
        for _ in range(_ROUNDS):
            if len(behind := everyone[best - reached > _WORTHWHILE * best.abs()]):
                reached[behind] = best[behind].fmax(climb(behind, self.pool[leader[behind]]))
        # A few rows show whether fresh starts find higher peaks than shared ones do.
        if restart_pays(everyone[:_SCOUTS]):
            for _ in range(_RESTARTS):
                if not restart_pays(everyone):
                    break
        if not best.isfinite().all():
            raise ValueError("the model or the loss gives no finite values on these points")
        return best / self.subject.rows


def _leaders(signs: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's best sum over the hypotheses that have finite values, and who gives it."""
    broken = ~table.sum(1).isfinite()
    sums = signs @ table.T
    best, leader = (sums.masked_fill_(broken, -torch.inf) if broken.any() else sums).max(1)
    return best, leader
