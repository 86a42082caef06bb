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
_PADDING = 4e6
_PADDING_FOR_FIXED_STEPS = 2e5
"""Idle rows times parameters. A net's default solver spends many steps on its last few fits."""
_LEAST_SHARE = 0.75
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
            test
            or _test_rows(data, [splits.tests[split] for split in own], trainer.can_share_rows),
            [seeds[split] for split in own],
            settings=None if settings is None else settings[group],
            near=near if near is None or len(near.codes) == 1 else near[group],
        )
        parts.append(found if keep else found.without_params())
        order.append(group)
    return parts[0] if len(parts) == 1 else Outcomes.combined(parts)[torch.cat(order).argsort()]


def _groups(trainer: Trainer, sizes: Tensor, test_rows: int) -> Iterator[tuple[Tensor, bool]]:
    """Fits to make together, and whether they weight the same rows or have their own."""
    data = trainer.example
    shared = trainer.can_share_rows & (sizes >= _LEAST_SHARE * data.size)
    if len(fits := shared.nonzero()[:, 0]):
        yield from ((fits[group], True) for group in trainer.groups(len(fits), 0, 4 * data.size))
    rest = (~shared).nonzero()[:, 0]
    for bucket in buckets(trainer, sizes[rest]):
        rows = int(sizes[rest[bucket]].max()) + test_rows
        yield from ((rest[bucket[group]], False) for group in trainer.groups(len(bucket), rows))


def buckets(trainer: Trainer, sizes: Tensor) -> Iterator[Tensor]:
    """Sets of fits for which padding to one size costs less than another call's steps would."""
    s, solver = trainer.task.statement, trainer.options.solver
    # Padding would change what a minibatch or BatchNorm sees.
    rigid = s.structure.stochastic or (solver is not None and "batch_size" in solver.settings)
    few_steps = s.structure.linear or trainer.budget_was_asked
    allowed = _PADDING_FOR_FIXED_STEPS if few_steps else _PADDING
    order = sizes.argsort(descending=True, stable=True)
    while len(order):
        short = sizes[order[0]] - sizes[order]
        cheap = (short.cumsum(0) * s.layout.size <= allowed) | (short <= sizes[order[0]] // 5)
        # Fits of one size stay together, in the next set if they do not all fit in this one.
        first_left_out = short[~cheap][0] if not cheap.all() else math.inf
        count = int((short < (1 if rigid else first_left_out)).sum())
        yield order[:count].sort().values
        order = order[count:]


def _gathered(data: Rows, rows: list[Tensor]) -> Rows:
    """Each fit's own rows. A shorter list is padded with its first row, at weight zero."""
    lengths = torch.tensor([part.shape[0] for part in rows])
    if (lengths == lengths[0]).all():
        return data.take(torch.stack(rows)).each()
    index = pad_sequence(rows, batch_first=True)
    real = torch.arange(index.shape[1]) < lengths[:, None]
    taken = data.take(index.where(real, index[:, :1]))
    return taken._replace(weights=real * (1.0 if taken.weights is None else taken.weights)).each()


def _test_rows(data: Rows, rows: list[Tensor], can_share: bool) -> Rows:
    if data.weights is not None and not all(data.weights[part].any() for part in rows):
        # Such a fold counts for nothing in the mean, but still has a risk to report.
        weightless = torch.cat([part for part in rows if not data.weights[part].any()])
        data = data._replace(weights=data.weights.index_fill(0, weightless, 1e-300))
    if not can_share or max(part.shape[0] for part in rows) * data.row_bytes < 32 * data.size:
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
    together = max(len(some) for some in waves(trainer, sizes, repeats))
    for group in trainer.groups(repeats, together * (max(sizes) + held * (not exact))):
        own_test = test
        if test is None and not exact:
            own_test = sampler.draws(held, [test_seeds[repeat] for repeat in group.tolist()])
        by_size, found = dict[int, Outcomes](), None
        for some in waves(trainer, sizes, len(group)):
            drawn = [draw_samples(trainer, n, group) for n in some]
            train, tests, seeds = drawn[0][0], own_test, [seed for _, own in drawn for seed in own]
            if len(some) > 1:
                train = Rows(*(Each([v for d, _ in drawn for v in d[i].values]) for i in (0, 1)))
                tests = tests and tests.of_fits(torch.arange(len(group)).repeat(len(some)))
            found = trainer.fit(train, tests, seeds, near=found)
            if exact:
                found = replace(found, test=trainer.exact_risks(found.params) or {})
            by_size |= split_by_size(found, some)
        parts.append(Outcomes.combined([by_size[n] for n in sizes], torch.stack))
    return Outcomes.combined(parts, lambda each: torch.cat(each, 1)), exact


def waves(trainer: Trainer, sizes: list[int], repeats: int) -> list[list[int]]:
    """The sizes to fit together, largest first: a fit to more rows is the better start."""
    distinct = torch.tensor(sizes).unique()
    if trainer.task.statement.structure.linear:
        return [[n] for n in distinct.flip(0).tolist()]
    each = distinct.repeat_interleave(repeats)
    return [each[bucket].unique().tolist() for bucket in buckets(trainer, each)]


def split_by_size(found: Outcomes, sizes: list[int]) -> dict[int, Outcomes]:
    rows = found.without_params().map(lambda values: values.unflatten(0, (len(sizes), -1)))
    return {n: rows[index] for index, n in enumerate(sizes)}


def draw_samples(trainer: Trainer, n: int, repeats: Tensor) -> tuple[Rows, list[int]]:
    """The training samples of these consecutive repeats, and the seeds of their fits."""
    assert isinstance(trainer.source, Sampler)
    first, end = int(repeats[0]), int(repeats[-1]) + 1
    train = trainer.source.draws(n, seeds_for(trainer.seed, f"sample of {n}", end)[first:])
    return train, seeds_for(trainer.seed, f"start at {n}", end)[first:]
