"""Several classes on the same splits."""

import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_erm.checks import whole_number
from torch_erm.estimates import Estimate
from torch_erm.losses import Loss, LossLike
from torch_erm.reporting.plots import axes, literal, log_x, plain
from torch_erm.studies.bands import draw_risks, mark_unconverged
from torch_erm.studies.folds import Pooling, fit_folds, read_folds
from torch_erm.studies.outcomes import Outcomes
from torch_erm.studies.resampling import TEST_SIZE, fit_samples
from torch_erm.studies.sources import Rows, opened, read_source, read_validation
from torch_erm.studies.study import LogDir, Study, interval_text, open_log, table, within
from torch_erm.studies.trainer import Trainer

_SHARED = {"seed", "weights", "test", "test_weights", "metrics", "classes", "device", "checkpoint"}


class Comparison(Study):
    """`train_risk`, `test_risk`, `gap` and `converged` are `(models, splits)`."""

    def __init__(
        self, names: list[Any], axis: str, loss: Loss, outcomes: Outcomes, pooling: Pooling
    ) -> None:
        title = f"Comparison on {len(pooling.shares):,} shared splits"
        super().__init__(title, loss, outcomes)
        self.names, self.axis, self._pooling = names, axis, pooling
        self.best = names[int(self._means(self.test_risk).nan_to_num(torch.inf).argmin())]
        """The name with the least mean test risk."""

    @property
    def estimates(self) -> dict[Any, Estimate]:
        """Each model's expected test risk."""
        each = (within(self._pooling.estimate(risks), self._loss) for risks in self.test_risk)
        return dict(zip(self.names, each, strict=True))

    @property
    def differences(self) -> dict[Any, Estimate]:
        """Each model's test risk less that of the best."""
        return {name: self.difference(name, self.best) for name in self.names}

    def difference(self, first: Hashable, second: Hashable, metric: str | None = None) -> Estimate:
        """The first model's test risk less the second's, split by split."""
        if unknown := [name for name in (first, second) if name not in self.names]:
            raise KeyError(f"{unknown[0]!r} is not among the models, {self.names}")
        _, risks = self._risks(metric)
        one, other = (risks[self.names.index(name)] for name in (first, second))
        return self._pooling.estimate(one - other)

    def plot(self, ax: Any = None, metric: str | None = None) -> Any:
        """The complexity curve if the names are numbers, and otherwise each model's splits."""
        train, test = self._risks(metric)
        ax = axes(ax, title=self._heading(), ylabel=f"{literal(metric or self.loss)} risk")
        if all(isinstance(name, numbers.Real) for name in self.names):
            order = np.argsort(self.names).tolist()
            draw_risks(ax, sorted(self.names), train[order], test[order], self.converged[order])
            if 0 < 100 * min(self.names) <= max(self.names):
                log_x(ax, self.names)
            ax.set_xlabel(literal(self.axis))
        else:
            places = range(len(self.names))
            ax.plot(places, plain(test), color="C1", alpha=0.15, linewidth=0.8, marker=".")
            ax.plot(places, plain(self._means(train)), "o", label="train")
            ax.plot(places, plain(self._means(test)), "o", label="test, with each split")
            mark_unconverged(ax, places, test, self.converged)
            ax.set_xticks(places, [literal(name) for name in self.names])
        ax.legend()
        return ax

    def _means(self, values: Tensor) -> Tensor:
        return self._pooling.means(values)

    def _axes(self) -> dict[str, Sequence[Any]]:
        return {self.axis: self.names, "split": range(self.test_risk.shape[1])}

    def _curve(self) -> tuple[str, Sequence[int]]:
        whole = all(isinstance(name, numbers.Integral) for name in self.names)
        return self.axis, self.names if whole else range(len(self.names))

    def _lines(self) -> list[str]:
        above = [
            "best" if name == self.best else f"{own.value:.4g} ({interval_text(own)})"
            for name, own in self.differences.items()
        ]
        last = {"above the best, about 95%": above}
        return table({self.axis: self.names} | self._mean_columns() | last)


def compare(
    models: Mapping[Any, Any],
    loss: LossLike,
    source: Any,
    folds: Any = None,
    *,
    n: int | None = None,
    repeats: int | None = None,
    test_size: int | None = None,
    stratify: Any = None,
    groups: Any = None,
    ordered: bool = False,
    gap: int = 0,
    axis: str = "model",
    log_dir: LogDir = None,
    **keywords: Any,
) -> Comparison:
    """Fit each of `models` afresh on the same splits, so that their differences are paired.

    A data set is split as in `cross_validate`, by default into 10 folds. From a distribution,
    `repeats` samples (20) of `n` rows (100) are drawn. A value of `models` is a module, or a pair
    `(module, keywords)` with, say, a penalty of its own. If the names are numbers, such as degrees
    or widths, the plot is the complexity curve, and `axis` says what they count.

    >>> import torch_erm as erm
    >>> models = {degree: erm.Polynomial(1, degree) for degree in (1, 3, 12)}
    >>> erm.compare(models, erm.losses.squared, erm.data.NoisyCurve(), n=20).best
    3
    """
    if not isinstance(models, Mapping) or not models:
        raise TypeError("models must map names to modules, as in {'affine': erm.Affine(3)}")
    source = opened(source)
    rows, test = read_source(source, keywords)
    on_folds = {"folds": folds, "stratify": stratify, "groups": groups}
    on_folds |= {"ordered": ordered or None, "gap": gap or None}
    on_samples = {"n": n, "repeats": repeats, "test_size": test_size, "test": test}
    unfit, kind = (on_samples, "distribution") if isinstance(rows, Rows) else (on_folds, "data set")
    if misplaced := [name for name, value in unfit.items() if value is not None]:
        raise ValueError(f"in compare, {misplaced[0]}= needs a {kind} as the source")
    if test is not None and test_size is not None:
        raise ValueError("give test= or test_size=, not both")
    n = whole_number("n", 100 if n is None else n)
    repeats = whole_number("repeats", 20 if repeats is None else repeats)
    trainers = []
    for name, entry in models.items():
        model, own = entry if isinstance(entry, tuple) else (entry, {})
        if not isinstance(own, Mapping):
            raise TypeError(f"{name!r} needs its keywords in a dict, as in {{'penalty': {own!r}}}")
        read_validation(source, own := dict(own))
        if clash := _SHARED & own.keys():
            raise ValueError(f"{min(clash)}= must be the same for all models; {name!r} has its own")
        trainers.append(Trainer(model, loss, rows, keywords | own, n=n))
    if isinstance(rows, Rows):
        folds = 10 if folds is None else folds
        splits, _ = read_folds(trainers[0], folds, stratify, groups, ordered, gap)
    with open_log(log_dir) as log:
        if isinstance(rows, Rows):
            pooling = Pooling.of(splits, rows.weights)
            parts = [fit_folds(trainer, splits).without_params() for trainer in trainers]
        else:
            pooling = Pooling(torch.ones(repeats).double() / repeats)
            if test_size is None and not all(trainer.has_exact_risks for trainer in trainers):
                test_size = TEST_SIZE  # Errors of sampling cancel only if all models share them.
            parts = [fit_samples(t, [n], repeats, test_size, test)[0][0] for t in trainers]
        outcomes = Outcomes.combined(parts, torch.stack)
        study = Comparison(list(models), axis, trainers[0].loss, outcomes, pooling)
        return study.finish(log, all(trainer.budget_was_asked for trainer in trainers))
