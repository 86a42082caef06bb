"""Describing a study's fits: on splits of a data set, or on samples of a distribution."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torch_erm.checks import whole_number
from torch_erm.each import Each
from torch_erm.studies.outcomes import Outcomes
from torch_erm.studies.sources import Rows, Sampler, seeds_for
from torch_erm.studies.splits import Splits
from torch_erm.studies.trainer import Trainer

TEST_SIZE = 2000
_MOST_PADDING = 1.25
_LEAST_SHARE = 0.2
"""Below this share of the rows, a copy of its own costs a fit less than weights on all of them."""


def fit_splits(
    trainer: Trainer,
    splits: Splits,
    seeds: list[int],
    *,
    members: Tensor | None = None,
    settings: Tensor | None = None,
    near: Outcomes | None = None,
    test: Rows | None = None,
) -> Outcomes:
    """One fit for each of `members`, which are numbers of splits, and by default all of them.

    `settings` and `near` have one entry for each member. `test` replaces the splits' test rows.
    """
    data = trainer.example
    members = torch.arange(len(splits)) if members is None else members
    sizes, test_rows = splits.train_sizes[members], int(splits.test_sizes.max())
    keep = 16 * len(members) * trainer.task.statement.layout.size <= trainer.memory / 4
    parts, order = [], []
    for group, shared in _groups(trainer, sizes, test_rows):
        own = members[group].tolist()
        if shared:
            counts = splits.counts(own)
            train = data._replace(
                weights=Each(counts if data.weights is None else counts * data.weights)
            )
        else:
            train = _gathered(data, [splits[split][0] for split in own])
        found = trainer.fit(
            train,
            test or _test_rows(data, [splits.tests[split] for split in own], shared),
            [seeds[split] for split in own],
            settings=None if settings is None else settings[group],
            near=near if near is None or len(near.codes) == 1 else near[group],
        )
        parts.append(found if keep else found.without_params())
        order.append(group)
    return parts[0] if len(parts) == 1 else Outcomes.combined(parts)[torch.cat(order).argsort()]


def _groups(trainer: Trainer, sizes: Tensor, test_rows: int) -> Iterator[tuple[Tensor, bool]]:
    """Fits to make together, and whether they weight the same rows or have their own."""
    s, data = trainer.task.statement, trainer.example
    # A row of weight zero must not be able to overflow the loss, or to reach any statistic.
    tame = s.loss.quadratic or math.isfinite(s.loss.lipschitz)
    can_share = trainer.start_is_immaterial and tame and not s.structure.learners
    # Padding would change what a minibatch or BatchNorm sees.
    slack = 1 if s.structure.stochastic or "solver" in trainer.keywords else _MOST_PADDING
    left = torch.ones_like(sizes, dtype=torch.bool)
    while left.any():
        largest = int(sizes[left].max())
        shared = can_share and largest >= _LEAST_SHARE * data.size
        similar = left & (sizes >= (_LEAST_SHARE * data.size if shared else largest / slack))
        own_rows = math.ceil(32 * data.size / data.row_bytes) if shared else largest + test_rows
        fits = similar.nonzero()[:, 0]
        yield from ((fits[group], shared) for group in trainer.groups(len(fits), own_rows))
        left &= ~similar


def _gathered(data: Rows, rows: list[Tensor]) -> Rows:
    """Each fit's own rows. A shorter list is padded with its first row, at weight zero."""
    lengths = torch.tensor([part.shape[0] for part in rows])
    if (lengths == lengths[0]).all():
        return data.take(torch.stack(rows)).each()
    index = pad_sequence(rows, batch_first=True)
    real = torch.arange(index.shape[1]) < lengths[:, None]
    taken = data.take(index.where(real, index[:, :1]))
    return taken._replace(weights=real * (1.0 if taken.weights is None else taken.weights)).each()


def _test_rows(data: Rows, rows: list[Tensor], shared: bool) -> Rows:
    if data.weights is not None and not all(data.weights[part].any() for part in rows):
        # Such a fold counts for nothing in the mean, but still has a risk to report.
        weightless = torch.cat([part for part in rows if not data.weights[part].any()])
        data = data._replace(weights=data.weights.index_fill(0, weightless, 1e-300))
    if not shared or max(part.shape[0] for part in rows) * data.row_bytes < 32 * data.size:
        return _gathered(data, rows)
    counts = Splits(data.size, rows, rows).counts(list(range(len(rows))))
    return data._replace(weights=Each(counts if data.weights is None else counts * data.weights))


def fit_samples(
    trainer: Trainer, sizes: list[int], repeats: int, test_size: Any, test: Rows | None = None
) -> tuple[Outcomes, bool]:
    """`(sizes, repeats)` fits to fresh samples, and whether their test risks are exact.

    Otherwise each repeat has a test sample of its own, so that repeats are independent.
    """
    sampler = trainer.source
    assert isinstance(sampler, Sampler)
    exact = test is None and test_size is None and trainer.has_exact_risks
    held = whole_number("test_size", TEST_SIZE if test_size is None else test_size)
    test_seeds, parts = seeds_for(trainer.seed, "test", repeats), []
    for group in trainer.groups(repeats, max(sizes) + held * (not exact)):
        own_test = test
        if test is None and not exact:
            own_test = sampler.draws(held, [test_seeds[repeat] for repeat in group.tolist()])
        by_size, found = [], None
        for n in sizes:
            train, seeds = draw_samples(trainer, n, group)
            found = trainer.fit(train, own_test, seeds, near=found)
            if exact:
                found = replace(found, test=trainer.exact_risks(found.params) or {})
            by_size.append(found.without_params())
        parts.append(Outcomes.combined(by_size, torch.stack))
    return Outcomes.combined(parts, lambda each: torch.cat(each, 1)), exact


def draw_samples(trainer: Trainer, n: int, repeats: Tensor) -> tuple[Rows, list[int]]:
    """The training samples of these consecutive repeats, and the seeds of their fits."""
    assert isinstance(trainer.source, Sampler)
    first, end = int(repeats[0]), int(repeats[-1]) + 1
    train = trainer.source.draws(n, seeds_for(trainer.seed, f"sample of {n}", end)[first:])
    return train, seeds_for(trainer.seed, f"start at {n}", end)[first:]
