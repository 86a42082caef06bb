"""The folds that a user asks for, and the fits on them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_erm.checks import whole_number
from torch_erm.estimates import Estimate
from torch_erm.studies.outcomes import Outcomes
from torch_erm.studies.resampling import fit_splits
from torch_erm.studies.sources import seeds_for
from torch_erm.studies.splits import Kinds, Scheme, Splits, given_splits, read_strata
from torch_erm.studies.study import mean_of
from torch_erm.studies.trainer import Trainer

_WORTH_A_PILOT = 50
_FITS_PER_WAVE = 40


def read_folds(
    trainer: Trainer, folds: Any, stratify: Any, groups: Any, ordered: bool, gap: int
) -> tuple[Splits, Scheme]:
    data, rows = trainer.example, trainer.example.size
    if whole_number("gap", gap, 0) and not ordered:
        raise ValueError("gap= separates earlier rows from later ones, so it needs ordered=True")
    if ordered and stratify is not None and stratify is not False:
        raise ValueError("ordered folds follow the rows, so they cannot be stratified")
    strata = None if ordered else read_strata(stratify, data.y, trainer.coding is not None)
    kinds = None if groups is None else Kinds.read("groups", groups, rows)
    scheme = Scheme(rows, strata, kinds, ordered, gap)
    if isinstance(folds, str) or not (hasattr(folds, "split") or hasattr(folds, "__iter__")):
        splits = scheme.split(folds, seeds_for(trainer.seed, "folds", 1)[0])
    else:
        if not isinstance(folds, Tensor) and hasattr(folds, "split"):
            y = data.y.cpu().numpy() if isinstance(data.y, Tensor) else data.y
            folds = folds.split(np.zeros((rows, 1)), y, groups)
        splits = given_splits(folds, rows)
        scheme.check(splits)
    if data.weights is not None and not data.weights.all():
        for fold in range(len(splits)):
            if not data.weights[splits[fold][0]].any():
                raise ValueError(f"the training rows of fold {fold} all have weight zero")
    return splits, scheme


def fit_folds(trainer: Trainer, splits: Splits, settings: Tensor | None = None) -> Outcomes:
    """`(folds,)` fits, each at its own one of the grid's `settings` if those are given."""
    seeds, pilot = seeds_for(trainer.seed, "start", len(splits)), None
    if trainer.takes_warm_starts and len(splits) >= _WORTH_A_PILOT and settings is None:
        pilot = trainer.fit(trainer.example, None, seeds[:1])
    return fit_splits(trainer, splits, seeds, settings=settings, near=pilot)


def fit_grid(trainer: Trainer, splits: Splits) -> Outcomes:
    """`(settings, folds)` fits. On a convex path, each wave starts where its fold's last ended."""
    count, folds = trainer.settings or 1, len(splits)
    order, width = torch.arange(count), count
    if trainer.takes_warm_starts and trainer.options.penalty is not None:
        order = trainer.options.penalty.strength[:, 0].argsort(descending=True, stable=True)
        width = max(_FITS_PER_WAVE // folds, 1)
    seeds, waves = seeds_for(trainer.seed, "start", folds), list[Outcomes]()
    for wave in order.split(width):
        members = torch.arange(folds).repeat(len(wave))
        found = fit_splits(
            trainer,
            splits,
            seeds,
            members=members,
            settings=wave.repeat_interleave(folds),
            near=waves[-1][members - folds] if waves else None,
        )
        waves.append(found)
    joined = Outcomes.combined(waves).map(lambda values: values.unflatten(0, (count, folds)))
    return joined[order.argsort()]


@dataclass(frozen=True)
class Pooling:
    """How the risks of several splits make one estimate."""

    shares: Tensor
    widening: float = 1.0

    @classmethod
    def of(cls, splits: Splits, weights: Tensor | None) -> "Pooling":
        sizes = splits.test_sizes.double()
        mass = sizes if weights is None else torch.stack([weights[t].sum() for t in splits.tests])
        # Folds share training rows, so they vary less than fresh samples: Nadeau and Bengio's fix.
        overlap = float(sizes.sum() / splits.train_sizes.sum())
        return cls(mass / mass.sum(), (1 + len(splits) * overlap) ** 0.5)

    def means(self, risks: Tensor) -> Tensor:
        return risks @ self.shares.to(risks)

    def estimate(self, risks: Tensor) -> Estimate:
        return mean_of(risks, self.widening, self.shares)
