"""Searching any module for parameters that label some points in new ways."""

import numpy as np
import torch
from torch import Tensor

from torch_erm import losses
from torch_erm.capacity.sampling import batch_size, off_the_boundary, random_points
from torch_erm.capacity.subject import Subject
from torch_erm.hypotheses.enumerable import check_enumeration
from torch_erm.problem.build import build_problem
from torch_erm.problem.layout import Params
from torch_erm.training.choice import choose_solver
from torch_erm.training.driver import Run

_BATCH = 2048
_FITS_PER_BATCH = 512
_MOST_BLENDS = 24
_IDLE_BLENDS = 4
_STEPS = 30
_TRIES = 4
_MOST_TRIES = 64


def explore(subject: Subject, fits: int) -> Params:
    """Parameters for as many labellings as random draws, blends of them, and `fits` fits reach."""
    found = _Collection(subject)
    found.blend()
    with torch.enable_grad():
        differentiable = subject.module(subject.x[:2]).requires_grad
    while differentiable and fits > 0 and (spent := found.fit_neighbours(fits)):
        fits -= spent
    return subject.statement().layout.unflatten(torch.cat(found.points))


def _names(positive: np.ndarray) -> list[bytes]:
    return [row.tobytes() for row in np.packbits(positive, axis=1)]


class _Collection:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.size = subject, batch_size(subject, _BATCH)
        self.feasible = build_problem(subject.statement(), True, 1).feasible
        self.known: set[bytes] = set()
        self.tries: dict[bytes, int] = {}
        self.points: list[Tensor] = []
        self.scores: list[Tensor] = []
        if not self.add(random_points(subject, self.size)):
            raise ValueError("the model gives no finite outputs on these points")

    @property
    def complete(self) -> bool:
        return len(self.known) == 2**self.subject.rows

    def add(self, points: Tensor) -> int:
        """Keep the points that give new labellings, and count them."""
        points, outputs = off_the_boundary(self.subject, self.feasible(points), self.feasible)
        scores = outputs[:, 0]
        # A label that rounding could flip is no witness.
        noise = 16 * torch.finfo(scores.dtype).eps * scores.abs().amax(1, keepdim=True)
        clear = (((scores.abs() > noise) | (scores == 0)) & scores.isfinite()).all(1)
        points, scores = points[clear], scores[clear]
        places = {name: place for place, name in enumerate(_names((scores > 0).numpy(force=True)))}
        new = [place for name, place in places.items() if name not in self.known]
        self.known.update(places)
        check_enumeration(len(self.known), self.subject.rows, "at least")
        self.points.append(points[new])
        self.scores.append(scores[new])
        return len(new)

    def blend(self) -> None:
        """Thin cells lie between known ones, and finding them this way needs no gradient."""
        idle = 0
        for _ in range(_MOST_BLENDS):
            if self.complete or idle == _IDLE_BLENDS:
                return
            known = torch.cat(self.points)
            ends = known[torch.randint(len(known), (2, self.size))]
            shares = torch.randn(self.size, 1) * torch.rand(self.size, 1) ** 2
            points = torch.lerp(ends[0], ends[1], shares.to(known))
            points[::4] = random_points(self.subject, len(points[::4]))
            idle = 0 if self.add(points) else idle + 1

    def fit_neighbours(self, most: int) -> int:
        """Fit missing labellings that differ from a known one at one point; say how many."""
        if self.complete:
            return 0
        labels, origins, again = self._targets(min(most, self.size, _FITS_PER_BATCH))
        if not len(labels):
            return 0
        statement = self.subject.statement(losses.squared_hinge, labels[:, None])
        problem, known = build_problem(statement, False, len(labels)), torch.cat(self.points)
        start = problem.model.encode(statement.layout.unflatten(known[origins]))
        fresh = statement.layout.unflatten(random_points(self.subject, len(labels)))
        start = torch.where(again[:, None], problem.model.encode_draw(fresh), start)
        run = Run(problem, start)
        run.minimise(choose_solver(problem), _STEPS)
        self.add(statement.layout.flatten(problem.parameters(run.outcome.point), known.dtype))
        return len(labels)

    def _targets(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Labels, the neighbour of each, and whether to start afresh. Near misses come first."""
        scores = torch.cat(self.scores)
        nearness = scores.abs() / scores.abs().mean(1, keepdim=True)
        order = nearness.flatten().argsort().numpy(force=True)
        positive, n = (scores > 0).numpy(force=True), self.subject.rows
        # The last few labellings decide whether the points are shattered, and get more tries.
        missing = 2**n - len(self.known)
        allowed = min(max(_FITS_PER_BATCH // missing, _TRIES), _MOST_TRIES)
        chosen: dict[bytes, tuple[np.ndarray, int]] = {}
        for block in np.array_split(order, len(order) // _BATCH + 1):
            origins, flips = np.divmod(block, n)
            wanted = positive[origins] ^ (np.arange(n) == flips[:, None])
            for name, labels, origin in zip(_names(wanted), wanted, origins, strict=True):
                if name not in self.known and self.tries.get(name, 0) < allowed:
                    chosen.setdefault(name, (labels, origin))
            if sum(name not in self.tries for name in chosen) >= count:
                break
        names = sorted(chosen, key=lambda name: self.tries.get(name, 0))
        # Spare places in the batch go to further tries.
        names = [
            name
            for turn in range(allowed)
            for name in names
            if self.tries.get(name, 0) + turn < allowed
        ][:count]
        again = []
        for name in names:
            again.append(name in self.tries)
            self.tries[name] = self.tries.get(name, 0) + 1
        labels = np.array([chosen[name][0] for name in names], dtype=np.float64)
        return (
            torch.from_numpy(2 * labels - 1).to(scores.device),
            torch.tensor([chosen[name][1] for name in names], dtype=torch.long),
            torch.tensor(again, device=scores.device),
        )
