"""Train and test risk against the number of training rows."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from torch_erm.checks import whole_number
from torch_erm.estimates import Estimate
from torch_erm.losses import LossLike
from torch_erm.reporting.plots import axes, literal, log_x
from torch_erm.studies.bands import draw_band, draw_risks
from torch_erm.studies.outcomes import Outcomes
from torch_erm.studies.resampling import fit_samples, fit_splits, split_by_size, waves
from torch_erm.studies.sources import Rows, Sampler, read_source, seeds_for
from torch_erm.studies.splits import (
    Kinds,
    Splits,
    count_of,
    holdout_size,
    read_strata,
    shuffled,
)
from torch_erm.studies.study import LogDir, Study, interval_text, mean_of, open_log, table, within
from torch_erm.studies.trainer import Trainer

_SIZES = 8
_LARGEST_SAMPLE = 1000


class LearningCurve(Study):
    """`train_risk`, `test_risk`, `gap` and `converged` are `(sizes, repeats)`."""

    def __init__(
        self, trainer: Trainer, outcomes: Outcomes, sizes: list[int], exact: bool, overlap: float
    ) -> None:
        title = f"Learning curve of {type(trainer.model).__name__}"
        super().__init__(title, trainer.loss, outcomes)
        self.sizes, self.exact = sizes, exact
        """`exact` says that test risks are true risks, from a closed form."""
        self._widening = (1 + overlap * self.test_risk.shape[1]) ** 0.5

    @property
    def estimates(self) -> list[Estimate]:
        """The expected test risk at each size."""
        return [within(mean_of(risks, self._widening), self._loss) for risks in self.test_risk]

    def plot(self, ax: Any = None, metric: str | None = None) -> Any:
        """Means, with bands for the middle 80% of the repeats. `metric` names one of `metrics=`."""
        train, test = self._risks(metric)
        ax = axes(ax, title=self._heading(), xlabel="training rows")
        order = np.argsort(self.sizes).tolist()
        sizes = sorted(self.sizes)
        draw_risks(ax, sizes, train[order], test[order], self.converged[order])
        draw_band(ax, sizes, (test - train)[order], "gap", linestyle="--")
        log_x(ax, sizes)
        ax.set_ylabel(f"{literal(metric or self.loss)} risk")
        ax.legend()
        return ax

    def _axes(self) -> dict[str, Sequence[Any]]:
        return {"n": self.sizes, "repeat": range(self.test_risk.shape[1])}

    def _curve(self) -> tuple[str, Sequence[int]]:
        return "n", self.sizes

    def _lines(self) -> list[str]:
        intervals = {"test risk, about 95%": [interval_text(e) for e in self.estimates]}
        return table({"n": self.sizes} | self._mean_columns() | intervals)


def learning_curve(
    model: nn.Module,
    loss: LossLike,
    source: Any,
    sizes: Iterable[int | float] | None = None,
    repeats: int = 20,
    test_size: int | float | None = None,
    *,
    stratify: Any = None,
    log_dir: LogDir = None,
    **keywords: Any,
) -> LearningCurve:
    """Fit `model` afresh to `repeats` samples of each size, and measure train and test risk.

    On a data set, each repeat holds out `test_size` random rows, by default a fifth, and trains
    on nested subsets of the rest; sizes may be fractions of that rest. On a distribution, test
    risk is exact where it can be, unless `test_size` is given. `test=` fixes the test rows.

    >>> import torch_erm as erm
    >>> source = erm.data.LinearGaussian([1.0, 2.0])
    >>> curve = erm.learning_curve(erm.Affine(2), erm.losses.squared, source, sizes=[10, 100])
    >>> curve.gap.shape, bool(curve.gap[0].mean() > curve.gap[1].mean())
    (torch.Size([2, 20]), True)
    """
    rows, test = read_source(source, keywords)
    repeats = whole_number("repeats", repeats)
    if test is not None and test_size is not None:
        raise ValueError("give test= or test_size=, not both")
    if isinstance(rows, Sampler):
        if stratify is not None and stratify is not False:
            raise ValueError("stratify= needs a data set; a distribution's samples are independent")
        counts = _read_sizes(sizes, None)
        trainer = Trainer(model, loss, rows, keywords, n=max(counts))
        with open_log(log_dir) as log:
            outcomes, exact = fit_samples(trainer, counts, repeats, test_size, test)
            overlap = 0.0 if test is None else 1.0
            curve = LearningCurve(trainer, outcomes, counts, exact, overlap)
            return curve.finish(log, trainer.budget_was_asked)
    trainer, pool = Trainer(model, loss, rows, keywords), rows.counted
    total = len(pool)
    held = 0 if test is not None else holdout_size(test_size, total)
    counts = _read_sizes(sizes, total - held)
    strata = read_strata(stratify, rows.y, trainer.coding is not None)
    if strata is not None:
        strata = strata.among(pool)
        strata.check_each_has(1 + bool(held), "training and testing")
        if min(counts) < len(strata.names):
            raise ValueError(
                f"{min(counts)} rows are too few to stratify {len(strata.names)} classes; use "
                "larger sizes, or pass stratify=False"
            )
    with open_log(log_dir) as log:
        outcomes = _fit_subsets(trainer, counts, repeats, held, strata, test)
        overlap = held / (total - held) if held else 1.0
        curve = LearningCurve(trainer, outcomes, counts, False, overlap)
        return curve.finish(log, trainer.budget_was_asked)


def _read_sizes(sizes: Any, available: int | None) -> list[int]:
    if sizes is None:
        most = available or _LARGEST_SAMPLE
        least = min(max(most // 30, 20), -(-most // 2))
        return sorted(set(np.geomspace(least, most, _SIZES).round().astype(int).tolist()))
    if isinstance(sizes, str) or not isinstance(sizes, Iterable):
        raise TypeError(f"sizes must be a list of numbers of rows, not {sizes!r}")
    sizes = list(sizes)
    if not sizes:
        raise ValueError("sizes is empty")
    if available is None and any(isinstance(size, float) and 0 < size <= 1 for size in sizes):
        raise ValueError("sizes must be numbers of rows: a distribution has no fractions")
    counts = [count_of("each size", size, available or 1) for size in sizes]
    if available is not None and max(counts) > available:
        raise ValueError(
            f"sizes go up to {max(counts):,}, but only {available:,} rows are left to train on "
            "beside the test rows"
        )
    return counts


def _fit_subsets(
    trainer: Trainer,
    sizes: list[int],
    repeats: int,
    held: int,
    strata: Kinds | None,
    test: Rows | None,
) -> Outcomes:
    total, pool, parts = trainer.example.size, trainer.example.counted, []
    shuffles, starts = (seeds_for(trainer.seed, use, repeats) for use in ("order", "start"))
    for group in trainer.groups(repeats, 32 * total // trainer.example.row_bytes):
        orders = [pool[shuffled(len(pool), strata, shuffles[repeat])] for repeat in group.tolist()]
        tests = [order[len(pool) - held :] for order in orders]
        seeds = [starts[repeat] for repeat in group.tolist()]
        by_size, found = dict[int, Outcomes](), None
        # A repeat's subsets all avoid its test rows, so a start from one of them leaks nothing.
        for some in waves(trainer, sizes, len(group)):
            splits = Splits(total, tests * len(some), [order[:n] for n in some for order in orders])
            found = fit_splits(trainer, splits, seeds * len(some), near=found, test=test)
            by_size |= split_by_size(found, some)
        parts.append(Outcomes.combined([by_size[n] for n in sizes], torch.stack))
    return Outcomes.combined(parts, lambda each: torch.cat(each, 1))
