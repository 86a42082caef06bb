"""Indicators of regions with axis-parallel sides: thresholds, intervals, stumps and rectangles.

Each gives 1 inside its region and 0 outside, or -1 outside with `signed=True`. Parameters are
float64, so that a side can fall between any two different rows.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torch_erm.checks import whole_number
from torch_erm.hypotheses.enumerable import Enumerable, Values, check_enumeration, sauer_shelah
from torch_erm.hypotheses.inputs import with_feature_axis

Params = dict[str, Tensor]

_ENTRIES_PER_BLOCK = 2**22


class _Cuts(NamedTuple):
    """The places where a sorted column can be cut: between different values, and at both ends."""

    order: Tensor
    ranks: Tensor
    """How many rows lie below each cut."""
    at: Tensor
    """Rows below a cut are less than this, and the others are not."""

    @classmethod
    def of(cls, column: Tensor) -> "_Cuts":
        column = column.detach().contiguous()
        # NumPy's vectorised sort is several times faster than torch's on a CPU.
        order = torch.from_numpy(column.numpy().argsort()) if column.is_cpu else column.argsort()
        ordered = column.index_select(0, order)
        room = (ordered[-1:] / 2 - ordered[:1] / 2).clamp(min=1)
        past_last = torch.nextafter(ordered[-1:] + room, room * torch.inf)
        below, above = torch.cat([ordered[:1] - room, ordered]), torch.cat([ordered, past_last])
        real = below < above
        real[0] = True
        ranks = real.nonzero()[:, 0]
        below, above = below.index_select(0, ranks), above.index_select(0, ranks)
        middle = below / 2 + above / 2
        return cls(order, ranks, torch.where(middle > below, middle, above))

    @property
    def just_below(self) -> Tensor:
        return torch.nextafter(self.at, self.at.new_tensor(-torch.inf))

    def sums_below(self, gains: Tensor) -> Tensor:
        sums = nn.functional.pad(gains.gather(1, self.order.expand_as(gains)).cumsum_(1), (1, 0))
        return sums.gather(1, self.ranks.expand(len(sums), -1))


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=torch.float64))


class _Regions(Enumerable):
    def __init__(self, in_features: int, signed: bool) -> None:
        super().__init__()
        self.in_features, self.signed = whole_number("in_features", in_features), signed

    def contains(self, params: Params, x: Tensor) -> Tensor:
        """`(hypotheses, n)` flags for rows `(n, in_features)`."""
        raise NotImplementedError

    def heaviest(self, x: Tensor, gains: Tensor) -> tuple[Tensor, Params]:
        """For each row of `(m, n)` gains, the greatest sum over a region, and that region."""
        raise NotImplementedError

    def _rows(self, x: Tensor) -> Tensor:
        return with_feature_axis(self, x, self.in_features).double()

    def _output(self, inside: Tensor) -> Tensor:
        return 2 * inside.double() - 1 if self.signed else inside.double()

    def outputs(self, params: Params, x: Tensor) -> Tensor:
        return self._output(self.contains(params, self._rows(x)))[:, None]

    def forward(self, x: Tensor) -> Tensor:
        own = {name: getattr(self, name)[None] for name in self._parameters}
        return self.outputs(own, x)[0].T

    def maximise(self, x: Tensor, values: Values, coefficients: Tensor) -> tuple[Tensor, Params]:
        flags = torch.tensor([False, True], device=x.device)
        outside, inside = values(self._output(flags[:, None, None].expand(2, 1, len(x))))
        gain, params = self.heaviest(self._rows(x), coefficients * (inside - outside))
        return coefficients @ outside + gain, params

    def extra_repr(self) -> str:
        shown = [
            f"{n}={np.round(p.numpy(force=True), 6).tolist()}" for n, p in self.named_parameters()
        ]
        return ", ".join(shown + ["signed=True"] * self.signed)


class Thresholds(_Regions):
    """`1[x ≥ threshold]` on one feature.

    >>> import torch_erm as erm
    >>> erm.fit(Thresholds(), erm.losses.zero_one, ([1, 2, 4, 8], [0, 0, 1, 1])).model
    Thresholds(threshold=3.0)
    """

    vc_dimension = 1

    def __init__(self, *, signed: bool = False) -> None:
        super().__init__(1, signed)
        self.threshold = _parameter()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.threshold)

    def most_behaviours(self, n: int) -> int:
        return n + 1

    shattering = most_behaviours

    def contains(self, params: Params, x: Tensor) -> Tensor:
        return params["threshold"][:, None] <= x[:, 0]

    def representatives(self, x: Tensor) -> Params:
        cuts = _Cuts.of(self._rows(x)[:, 0])
        check_enumeration(len(cuts.at), len(x))
        return {"threshold": cuts.at}

    def heaviest(self, x: Tensor, gains: Tensor) -> tuple[Tensor, Params]:
        cuts = _Cuts.of(x[:, 0])
        sums = cuts.sums_below(gains)
        left_out, cut = sums.min(1)
        return sums[:, -1] - left_out, {"threshold": cuts.at[cut]}


class Stumps(_Regions):
    """`1[x[feature] ≥ threshold]` for `direction` +1, and its complement for -1."""

    def __init__(self, in_features: int, *, signed: bool = False) -> None:
        super().__init__(in_features, signed)
        self.feature, self.threshold, self.direction = _parameter(), _parameter(), _parameter()
        self.reset_parameters()
        # A feature gives two of the C(n, n // 2) labellings that halve n points, and chains of
        # subsets through those labellings cover all the others.
        too_many = (n for n in itertools.count(2) if math.comb(n, n // 2) > 2 * self.in_features)
        self.vc_dimension = next(too_many) - 1

    def reset_parameters(self) -> None:
        for parameter, value in ((self.feature, 0), (self.threshold, 0), (self.direction, 1)):
            nn.init.constant_(parameter, value)

    def most_behaviours(self, n: int) -> int:
        return 2 + min(2 * self.in_features * (n - 1), (1 << min(n, 128)) - 2)

    def shattering(self, n: int) -> int | None:
        return 2 * n if self.in_features == 1 else super().shattering(n)

    def contains(self, params: Params, x: Tensor) -> Tensor:
        above = x.T[params["feature"].long()] >= params["threshold"][:, None]
        return above == (params["direction"][:, None] > 0)

    def representatives(self, x: Tensor) -> Params:
        places = [_Cuts.of(column).at for column in self._rows(x).T]
        check_enumeration(2 * sum(map(len, places)), len(x))
        feature = torch.cat([torch.full_like(own, j) for j, own in enumerate(places)])
        return {
            "feature": feature.repeat(2),
            "threshold": torch.cat(places * 2),
            "direction": feature.new_tensor([1, -1]).repeat_interleave(len(feature)),
        }

    def heaviest(self, x: Tensor, gains: Tensor) -> tuple[Tensor, Params]:
        best = gains.new_full((4, len(gains)), -torch.inf)
        for feature, column in enumerate(x.T):
            cuts = _Cuts.of(column)
            sums = cuts.sums_below(gains)
            # Either side holds half of the total, plus or minus its lead over the other side.
            leads = sums[:, -1:] / 2 - sums
            lead, cut = leads.abs().max(1)
            direction = torch.where(leads.gather(1, cut[:, None])[:, 0] < 0, -1.0, 1.0).to(lead)
            own = torch.stack([lead, torch.full_like(lead, feature), cuts.at[cut], direction])
            best = torch.where(lead > best[0], own, best)
        params = dict(zip(("feature", "threshold", "direction"), best[1:], strict=True))
        return gains.sum(1) / 2 + best[0], params


class Rectangles(_Regions):
    """`1[low ≤ x ≤ high]`, in every feature. Fitting one lists all of its behaviours."""

    def __init__(self, in_features: int, *, signed: bool = False) -> None:
        super().__init__(in_features, signed)
        self.low, self.high = _parameter(self.in_features), _parameter(self.in_features)
        self.vc_dimension = 2 * self.in_features
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.low, -1)
        nn.init.constant_(self.high, 1)

    def most_behaviours(self, n: int) -> int:
        sides = (n * (n + 1) // 2) ** self.in_features
        return min(sides + 1, sauer_shelah(n, 2 * self.in_features))

    def shattering(self, n: int) -> int | None:
        return self.most_behaviours(n) if self.in_features == 1 else super().shattering(n)

    def contains(self, params: Params, x: Tensor) -> Tensor:
        return ((params["low"][:, None] <= x) & (x <= params["high"][:, None])).all(2)

    def representatives(self, x: Tensor) -> Params:
        """Move one side at a time. The distinct sets so far never outnumber the final ones."""
        x = self._rows(x)
        every = [_Cuts.of(column) for column in x.T.cpu()]
        boxes = math.prod(math.comb(len(cuts.at), 2) for cuts in every) + 1
        check_enumeration(min(boxes, self.most_behaviours(len(x))), len(x))
        sets = np.packbits(np.ones((1, len(x)), dtype=bool), axis=1)
        sides = np.empty((1, 0))
        for column, cuts in zip(x.T.cpu(), every, strict=True):
            above = (column >= cuts.at[:, None]).numpy()
            for kept, places in ((above, cuts.at), (~above, cuts.just_below)):
                sets, origin = _intersections(sets, np.packbits(kept, axis=1))
                before, cut = np.divmod(origin, len(places))
                sides = np.column_stack([sides[before], places.numpy()[cut]])
        found = torch.from_numpy(sides).to(x.device)
        return {"low": found[:, 0::2], "high": found[:, 1::2]}

    def heaviest(self, x: Tensor, gains: Tensor) -> tuple[Tensor, Params]:
        if self.in_features == 1:
            cuts = _Cuts.of(x[:, 0])
            sums = cuts.sums_below(gains)
            least, starts = sums.cummin(1)
            gain, end = (sums - least).max(1)
            first = starts.gather(1, end[:, None])
            return gain, {"low": cuts.at[first], "high": cuts.just_below[end, None]}
        every, leaders = self.representatives(x), []
        size = max(_ENTRIES_PER_BLOCK // max(x.numel(), len(gains)), 1)
        for start in range(0, len(every["low"]), size):
            inside = self.contains({n: v[start : start + size] for n, v in every.items()}, x)
            gain, index = (gains @ inside.T.double()).max(1)
            leaders.append((gain, index + start))
        each, indices = (torch.stack(parts) for parts in zip(*leaders, strict=True))
        gain, block = each.max(0)
        winners = indices.gather(0, block[None])[0]
        return gain, {name: value[winners] for name, value in every.items()}


class Intervals(Rectangles):
    """`1[low ≤ x ≤ high]` on one feature."""

    def __init__(self, *, signed: bool = False) -> None:
        super().__init__(1, signed=signed)


def _intersections(sets: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct intersections of two lists of bit sets, and a pair's flat index for each."""
    as_key = f"V{sets.shape[1]}"
    found, origin = sets[:0], np.empty(0, dtype=np.int64)
    size = max(4 * _ENTRIES_PER_BLOCK // others.size, 1)
    for start in range(0, len(sets), size):
        new = (sets[start : start + size, None] & others).reshape(-1, sets.shape[1])
        found = np.concatenate([found, new])
        origin = np.concatenate([origin, start * len(others) + np.arange(len(new))])
        first = np.unique(found.view(as_key)[:, 0], return_index=True)[1]
        found, origin = found[first], origin[first]
    return found, origin
