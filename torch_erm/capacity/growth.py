"""What is known, or can be found, about how many labellings a class gives to n points."""

import bisect
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_erm.capacity.anatomy import KernelMachine
from torch_erm.capacity.arrangement import cover
from torch_erm.capacity.labellings import Behaviours, behaviours_of
from torch_erm.capacity.subject import Subject
from torch_erm.checks import whole_number
from torch_erm.data.tables import as_numbers
from torch_erm.hypotheses import ReLUNet
from torch_erm.hypotheses.enumerable import Enumerable
from torch_erm.problem.modules import snapshot
from torch_erm.training.environment import Device, isolated, resolve_device
from torch_erm.training.task import check_module

MAX_SEARCHED_POINTS = 1000
_LARGEST_RANK = 2000


def input_width(model: nn.Module, given: int | None) -> int:
    if given is not None:
        return whole_number("in_features", given)
    first = model
    while isinstance(first, nn.Sequential) and len(first):
        first = first[0]
    width = first.widths[0] if isinstance(first, ReLUNet) else getattr(first, "in_features", None)
    if not isinstance(width, int):
        raise ValueError(
            f"cannot tell what inputs {type(model).__name__} takes; pass in_features=, or "
            "points= to choose from"
        )
    return width


class Growth:
    """`points`, if given, are the rows from which searches choose."""

    def __init__(
        self,
        model: nn.Module,
        in_features: int | None,
        points: Any = None,
        tries: int = 1,
        fits: int = 0,
        seed: int = 0,
        device: Device = None,
    ) -> None:
        check_module(model)
        self.model, self.device = snapshot(model), resolve_device(device, model)
        self.tries, self.fits = whole_number("tries", tries), whole_number("fits", fits, 0)
        self.seed = whole_number("seed", seed, 0)
        self.pool = None if points is None else as_numbers("points", points).detach()
        self.width = input_width(model, in_features) if points is None else 0
        with isolated(self.seed, self.device):
            probe = Subject.of(self.model, next(self._point_sets(2)), self.device)
        self.anatomy, self.unconstrained = probe.anatomy, probe.constraint is None
        self.shattered = 0
        """The size of the largest set that a search has shattered."""

    def _point_sets(self, n: int) -> Iterator[Tensor]:
        """Clouds at several scales, and spheres, on which every point is extreme."""
        for number in range(self.tries):
            if self.pool is not None:
                yield self.pool[torch.randperm(len(self.pool))[:n]]
                continue
            cloud = torch.randn(n, self.width, dtype=torch.float64)
            if number % 2 == 0 and self.width > 1:
                cloud /= cloud.norm(dim=1, keepdim=True)
            elif number % 2 == 0:
                cloud = torch.linspace(-1, 1, n).double()[:, None] + cloud / (4 * n)
            yield cloud * (1.0, 3.0, 0.3)[number // 2 % 3]

    def known(self, n: int) -> int | None:
        """The shattering coefficient, where a formula or an earlier search gives it."""
        if n <= self.shattered:
            return 1 << n
        if isinstance(module := self.anatomy.module, Enumerable):
            return module.shattering(n)
        if self.anatomy.polynomial:
            return cover(n, self.anatomy.dimension)
        return 1 << n if n <= self.rank else None

    def most(self, n: int) -> float:
        """At least the shattering coefficient."""
        bits = self.anatomy.log_growth(n) / math.log(2)
        return math.floor(2**bits * (1 + 1e-9)) if bits < 1000 else math.inf

    def search(self, n: int, shattered: Tensor | None = None) -> Behaviours:
        """The richest of a few sets of n points. Half of them extend a `shattered` set."""
        if n > (limit := MAX_SEARCHED_POINTS if self.pool is None else len(self.pool)):
            raise ValueError(f"this class needs a search, which takes {limit:,} points, not {n:,}")
        best = None
        with isolated(self.seed + n, self.device):
            for number, x in enumerate(self._point_sets(n)):
                if shattered is not None and number % 4 > 1:
                    x = torch.cat([shattered.to(x).reshape(-1, *x.shape[1:]), x[-1:]])
                found = behaviours_of(Subject.of(self.model, x, self.device), self.fits)
                best = max(best or found, found, key=len)
                if len(best) >= self.most(n):
                    break
        assert best is not None
        self.shattered = max(self.shattered, n * best.shattered)
        return best

    @functools.cached_property
    def rank(self) -> int:
        """A linear class shatters any points whose features are independent."""
        anatomy = self.anatomy
        if not (anatomy.structure.linear and self.unconstrained):
            return 0
        if anatomy.polynomial:
            return anatomy.dimension
        with isolated(self.seed, self.device):
            x = next(self._point_sets(2 * min(anatomy.dimension, _LARGEST_RANK // 2) + 8))
            if isinstance(anatomy.module, KernelMachine):
                x = torch.cat([anatomy.module.centres[:_LARGEST_RANK].to(x), x.reshape(len(x), -1)])
            features = Subject.of(self.model, x, self.device).features()
        if anatomy.layers[0].bias is not None:
            features = nn.functional.pad(features, (0, 1), value=1.0)
        unit = nn.functional.normalize(features, dim=0)
        return int(torch.linalg.matrix_rank(unit, rtol=1e-6))

    @functools.cached_property
    def vc_bounds(self) -> tuple[int, float]:
        """What is known of the VC dimension without a search."""
        anatomy = self.anatomy
        if isinstance(anatomy.module, Enumerable) and anatomy.module.vc_dimension is not None:
            return anatomy.module.vc_dimension, anatomy.module.vc_dimension
        if anatomy.structure.linear:
            return self.rank, anatomy.dimension
        if not anatomy.countable:
            return 0, math.inf

        def too_many(n: int) -> bool:
            return anatomy.log_growth(n) < n * math.log(2) * (1 - 1e-12)

        top = 1
        while not too_many(top):
            top *= 2
        return 0, bisect.bisect_left(range(top), True, lo=1, key=too_many) - 1
