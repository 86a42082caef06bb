"""Penalties on the size of the weights.

`on` names the parameters, or submodules, that make up `w`. By default that is every trainable
parameter but the biases. On a `Polynomial`, `w` holds monomial coefficients.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from torch_erm.checks import whole_number
from torch_erm.each import Each
from torch_erm.penalties.base import On, Penalty


class ElasticNet(Penalty):
    """`l1 · ‖w‖₁ + l2 / 2 · ‖w‖²`.

    >>> ElasticNet(1.0, 1.0).prox(torch.tensor([3.0, 0.5]))
    tensor([1., 0.])
    """

    separable = True

    def __init__(self, l1: float | Each, l2: float | Each, *, on: On = None) -> None:
        super().__init__(on, l1=l1, l2=l2)
        self._set(self._number("l1 strength", l1), self._number("l2 strength", l2))

    def _set(self, l1: Tensor, l2: Tensor) -> None:
        self.l1, self.l2, self.strength = l1, l2, l1 + l2
        self.quadratic = not l1.any()

    def cost(self, w: Tensor) -> Tensor:
        return (w.abs() * self.l1.to(w) + w.square() * (self.l2.to(w) / 2)).sum(-1)

    def nearest(self, w: Tensor, step: Tensor) -> Tensor:
        threshold = step * self.l1.to(w)
        return (w - w.clamp(-threshold, threshold)) / (1 + step * self.l2.to(w))

    def jacobian(self, w: Tensor, step: Tensor) -> Tensor:
        return (w.abs() >= step * self.l1.to(w)) / (1 + step * self.l2.to(w))


class L1(ElasticNet):
    """`strength · ‖w‖₁`."""

    def __init__(self, strength: float | Each, *, on: On = None) -> None:
        Penalty.__init__(self, on, strength=strength)
        self._set(self._number("strength", strength), torch.zeros(1, 1, dtype=torch.float64))


class L2(ElasticNet):
    """`strength / 2 · ‖w‖²`."""

    def __init__(self, strength: float | Each, *, on: On = None) -> None:
        Penalty.__init__(self, on, strength=strength)
        self._set(torch.zeros(1, 1, dtype=torch.float64), self._number("strength", strength))


class GroupLasso(Penalty):
    """`strength · Σ ‖w[group]‖₂`, over groups that do not overlap.

    `groups` holds lists of indices, or one group label per index. In a linear model an index is a
    feature, across all outputs; otherwise it is a position in `w`. Indices in no group are free.
    """

    def __init__(self, strength: float | Each, groups: Sequence[Any], *, on: On = None) -> None:
        given = groups.tolist() if hasattr(groups, "tolist") else list(groups)
        super().__init__(on, strength=strength, groups=given)
        self.strength = self._number("strength", strength)
        self.labelled = not all(isinstance(g, Iterable) and not isinstance(g, str) for g in given)
        if self.labelled:
            numbers = {label: number for number, label in enumerate(dict.fromkeys(given))}
            pairs = [(index, numbers[label]) for index, label in enumerate(given)]
        else:
            pairs = [
                (whole_number("each index in groups", index, minimum=0), number)
                for number, group in enumerate(given)
                for index in group
            ]
        if not pairs or len(dict(pairs)) != len(pairs):
            raise ValueError("groups must name at least one index, and none twice")
        self.pairs, self.count = tuple(pairs), 1 + max(number for _, number in pairs)

    def bound_to(self, size: int, columns: int | None) -> Self:
        indices, numbers = torch.tensor(self.pairs).T
        width, needed = columns or size, int(indices.max()) + 1
        if needed > width or (self.labelled and needed != width):
            raise ValueError(f"groups covers {needed} indices, but there are {width}")
        # The free indices form one more group, whose strength is zero.
        group = torch.full((width,), self.count).index_copy(0, indices, numbers)
        return self.replace(group=group.repeat(size // width)[None])

    group: Tensor

    def _squared_norms(self, w: Tensor) -> Tensor:
        return w.new_zeros(len(w), self.count + 1).index_add(
            1, self.group[0].to(w.device), w.square()
        )

    def _norms_and_shrinkage(self, w: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        group = self.group[0].to(w.device)
        norms = self._squared_norms(w).sqrt()[:, group].clamp(min=torch.finfo(w.dtype).tiny)
        return norms, step * self.strength.to(w) * (group < self.count) / norms

    def cost(self, w: Tensor) -> Tensor:
        squares = self._squared_norms(w)[:, :-1]
        # Masking keeps the subgradient at zero finite.
        norms = squares.masked_fill(squares == 0, 1).sqrt() * (squares > 0)
        return (self.strength.to(w) * norms).sum(1)

    def nearest(self, w: Tensor, step: Tensor) -> Tensor:
        return w * (1 - self._norms_and_shrinkage(w, step)[1]).clamp(min=0)

    def jacobian(self, w: Tensor, step: Tensor) -> Tensor:
        norms, shrinkage = self._norms_and_shrinkage(w, step)
        unit = w / norms * torch.where(shrinkage < 1, shrinkage, 0.0).sqrt()
        together = (self.group[:, :, None] == self.group[:, None]).to(w.device)
        return (
            torch.diag_embed((1 - shrinkage).clamp(min=0))
            + unit[..., None] * unit[:, None] * together
        )
