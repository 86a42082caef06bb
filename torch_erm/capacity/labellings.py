"""The distinct labellings that a class gives to some points."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_erm.capacity.arrangement import cover, separations
from torch_erm.capacity.exploration import explore
from torch_erm.capacity.subject import Subject
from torch_erm.checks import whole_number
from torch_erm.estimates import Estimate
from torch_erm.hypotheses import Polynomial, PolynomialFeatures
from torch_erm.hypotheses.enumerable import Enumerable
from torch_erm.problem.layout import Params
from torch_erm.reporting.plots import frame
from torch_erm.training.environment import Device, isolated, resolve_device
from torch_erm.training.task import check_module

_ENTRIES_PER_BLOCK = 2**22


@dataclass(frozen=True, repr=False, eq=False)
class Behaviours:
    """`functional_call(model, {name: params[name][i]}, x) > 0` where `labels[i]` is +1."""

    x: Tensor
    labels: Tensor
    """`(behaviours, n)`, of -1 and +1, in lexicographic order."""
    params: Params
    """Parameters and learned buffers by name, with a first axis of behaviours."""
    exact: bool
    """Whether there are known to be no others."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shattered(self) -> bool:
        return len(self) == 2 ** len(self.x)

    @property
    def count(self) -> Estimate:
        if self.exact:
            return Estimate.exact(len(self))
        return Estimate(len(self), len(self), 2 ** min(len(self.x), 1000), "lower")

    def to_frame(self) -> Any:
        """One row for each behaviour, and one column for each point."""
        return frame({f"point {number}": own for number, own in enumerate(self.labels.T)})

    def __repr__(self) -> str:
        amount = f"{len(self):,}" if self.exact else f"at least {len(self):,}"
        points = f"{len(self.x):,} point{'s' * (len(self.x) != 1)}" + ", shattered" * self.shattered
        return f"{amount} behaviour{'s' * (len(self) != 1)} on {points}"


def behaviours(
    model: nn.Module, x: Any, *, fits: int = 5000, seed: int = 0, device: Device = None
) -> Behaviours:
    """The labellings `sign(h(x))` of the points `x` by the class. The module is only read.

    They are listed exactly for the built-in classes of regions, for finite classes, and for classes
    that are linear in their parameters. Any other module is searched, with at most `fits` fits.

    >>> import torch_erm as erm
    >>> behaviours(erm.Affine(2), [[0, 0], [0, 1], [1, 0], [1, 1]])
    14 behaviours on 4 points
    """
    check_module(model)
    fits, where = whole_number("fits", fits, 0), resolve_device(device, model)
    with isolated(whole_number("seed", seed, 0), where):
        return behaviours_of(Subject.of(model, x, where), fits)


def behaviours_of(subject: Subject, fits: int) -> Behaviours:
    subject.require_one_output()
    listable = subject.anatomy.structure.linear and subject.constraint is None
    if listable or isinstance(subject.module, Enumerable):
        return enumerated(subject)
    params = subject.with_statistics(explore(subject, fits))
    return _distinct(subject, subject.plain_scores(params) > 0, params, False)


def enumerated(subject: Subject) -> Behaviours:
    module = subject.module
    if not isinstance(module, Enumerable):
        return _half_spaces(subject)
    params = module.representatives(subject.x)
    blocks = zip(*(in_blocks(value, subject.x.numel()) for value in params.values()), strict=True)
    each = (module.outputs(dict(zip(params, block, strict=True)), subject.x) for block in blocks)
    return _distinct(subject, torch.cat([outputs[:, 0] > 0 for outputs in each]), params, True)


def in_blocks(rows: Tensor, entries_per_row: int) -> tuple[Tensor, ...]:
    return rows.split(max(_ENTRIES_PER_BLOCK // entries_per_row, 1))


def _half_spaces(subject: Subject) -> Behaviours:
    anatomy, statement = subject.anatomy, subject.statement()
    features = statement.features(statement.train.x, torch.float64)[0].double()
    ((weight, bias),) = statement.layers
    layers = [*anatomy.preamble, *anatomy.layers]
    degree = max(e.degree if isinstance(e, Polynomial | PolynomialFeatures) else 1 for e in layers)
    # Rounding in x is rounding in the features only if they are x itself.
    given = subject.given_dtype if anatomy.polynomial and degree == 1 else torch.float64
    found = separations(features.numpy(force=True), bias is not None, torch.finfo(given).eps)
    weights, margins = (torch.from_numpy(part).to(features.device) for part in found)

    design = torch.cat([features, features.new_ones(subject.rows, int(bias is not None))], 1)
    positive = torch.cat([block @ design.T > 0 for block in in_blocks(weights, subject.rows)])
    params = {weight: weights[:, None, : features.shape[1]]} | (
        {bias: weights[:, -1:]} if bias else {}
    )
    params = subject.with_statistics(params)
    if margins.min() > 4 * degree**2 * torch.finfo(subject.dtype).eps:
        narrow = {name: value.to(subject.dtype) for name, value in params.items()}
        params = narrow if all(value.isfinite().all() for value in narrow.values()) else params
    listed = _distinct(subject, positive, params, True)
    if anatomy.polynomial and subject.x[0].numel() == 1 and bias:
        # On a line the count is known, which shows if float64 was too coarse for some labelling.
        complete = len(listed) == cover(len(subject.x.unique()), anatomy.dimension)
        return Behaviours(listed.x, listed.labels, listed.params, complete)
    return listed


def _distinct(subject: Subject, positive: Tensor, params: Params, exact: bool) -> Behaviours:
    packed = np.packbits(positive.numpy(force=True), axis=1)
    keys = np.ascontiguousarray(packed).view(f"V{packed.shape[1]}")[:, 0]
    first = torch.from_numpy(np.unique(keys, return_index=True)[1]).to(positive.device)
    labels, exact = positive[first].long().mul_(2).sub_(1), exact or len(first) == 2**subject.rows
    params = {name: value[first] for name, value in params.items()}
    dtype = next(iter(params.values())).dtype if subject.x.is_floating_point() else subject.x.dtype
    return Behaviours(subject.x.to(dtype, copy=True), labels, params, exact)
