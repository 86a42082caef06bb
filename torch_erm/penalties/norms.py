"""Penalties on the size of the weights.

`on` names the parameters, or submodules, that make up `w`. By default that is every trainable
parameter but the biases. On a `Polynomial`, `w` holds monomial coefficients.

A strength is a number or a tensor. `L1`, `L2` and `ElasticNet` also take one for each feature of a
linear model, or one for each coefficient.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from torch_erm.checks import whole_number
from torch_erm.penalties.base import Face, On, Penalty
from torch_erm.penalties.settings import per_coefficient, read_strengths


class ElasticNet(Penalty):
    """`l1 · ‖w‖₁ + l2 / 2 · ‖w‖²`.

    >>> ElasticNet(1.0, 1.0).prox(torch.tensor([3.0, 0.5]))
    tensor([1., 0.])
    """

    separable = True

    def __init__(self, l1: Any, l2: Any, *, on: On = None) -> None:
        super().__init__(on, l1=l1, l2=l2)

    def _read(self, *settings: Any) -> None:
        self._set(*map(self._strengths, ("l1 strength", "l2 strength"), settings))

    def _strengths(self, name: str, value: Any) -> Tensor:
        return read_strengths(f"the {name} of {type(self).__name__}", value)

    def _set(self, l1: Tensor, l2: Tensor) -> None:
        self.l1, self.l2 = l1, l2
        self.strength = l1.detach().amax(1, keepdim=True) + l2.detach().amax(1, keepdim=True)
        self.quadratic = not l1.any()

    def bound_to(self, size: int, columns: int | None) -> Self:
        if self.l1.shape[1] == self.l2.shape[1] == 1:
            return self
        what = f"{type(self).__name__} has strengths"
        l1, l2 = (per_coefficient(what, own, size, columns) for own in (self.l1, self.l2))
        bound, by_output = self.replace(l1=l1, l2=l2), l2.detach().unflatten(1, (-1, columns or 1))
        if not self.quadratic or (l2 == l2[:, :1]).all():
            return bound
        # The smooth solvers give all outputs of a linear model the same coordinates.
        if columns is None or (by_output != by_output[:, :1]).any():
            return bound.replace(quadratic=False)
        return bound.replace(shares=(by_output[:, 0] / self.strength).nan_to_num(1.0))

    def cost(self, w: Tensor) -> Tensor:
        # The second derivative of abs() takes a slow path through torch's meta kernels.
        return (w * (w.detach().sign() * self.l1.to(w) + w * (self.l2.to(w) / 2))).sum(-1)

    def nearest(self, w: Tensor, step: Tensor) -> Tensor:
        threshold = step * self.l1.to(w)
        return (w - w.clamp(-threshold, threshold)) / (1 + step * self.l2.to(w))

    def jacobian(self, w: Tensor, step: Tensor) -> Tensor:
        return (w.abs() >= step * self.l1.to(w)) / (1 + step * self.l2.to(w))

    def face(self, w: Tensor, step: Tensor, slack: Tensor) -> Face:
        l1, l2 = self.l1[0].to(w), self.l2[0].to(w)
        pinned = ((self.nearest(w, step).abs() <= slack) & (l1 > 0))[0]
        signs = w[0].sign() * ~pinned
        return Face(signs * (l1 > 0), lambda v: (l1 * signs + l2 / 2 * v) @ v, pinned)


class L1(ElasticNet):
    """`strength · ‖w‖₁`."""

    def __init__(self, strength: Any, *, on: On = None) -> None:
        Penalty.__init__(self, on, strength=strength)

    def _read(self, *settings: Any) -> None:
        self._set(self._strengths("strength", *settings), torch.zeros(1, 1, dtype=torch.float64))


class L2(ElasticNet):
    """`strength / 2 · ‖w‖²`."""

    def __init__(self, strength: Any, *, on: On = None) -> None:
        Penalty.__init__(self, on, strength=strength)

    def _read(self, *settings: Any) -> None:
        self._set(torch.zeros(1, 1, dtype=torch.float64), self._strengths("strength", *settings))


class GroupLasso(Penalty):
    """`strength · Σ ‖w[group]‖₂`, over groups that do not overlap.

    `groups` holds lists of indices, or one group label per index. In a linear model an index is a
    feature, across all outputs; otherwise it is a position in `w`. Indices in no group are free.
    """

    def __init__(self, strength: Any, groups: Sequence[Any], *, on: On = None) -> None:
        given = groups.tolist() if hasattr(groups, "tolist") else list(groups)
        super().__init__(on, strength=strength, groups=given)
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

    def _read(self, *settings: Any) -> None:
        self.strength = self._number("strength", settings[0])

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

    def face(self, w: Tensor, step: Tensor, slack: Tensor) -> Face:
        group = self.group[0].to(w.device)
        small = self._squared_norms(self.nearest(w, step)) <= self._squared_norms(slack)
        pinned = small[0, group] & (group < self.count) & bool(self.strength > 0)
        return Face(pinned, lambda v: self.cost((v * ~pinned)[None])[0], pinned)
