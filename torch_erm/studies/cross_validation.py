"""Cross-validation: of one model, of a grid of penalties, and of the choice among them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_erm.each import Each
from torch_erm.estimates import Estimate
from torch_erm.losses import LossLike
from torch_erm.reporting.plots import axes, literal, log_x, plain
from torch_erm.studies.bands import draw_risks, mark_unconverged
from torch_erm.studies.folds import Pooling, fit_folds, fit_grid, read_folds
from torch_erm.studies.outcomes import Outcomes
from torch_erm.studies.sources import Rows, read_source, seeds_for
from torch_erm.studies.splits import Scheme, Splits
from torch_erm.studies.study import LogDir, Study, interval_text, open_log, table, within
from torch_erm.studies.trainer import Trainer


class _OnFolds(Study):
    def __init__(
        self, trainer: Trainer, splits: Splits, outcomes: Outcomes, *inner: Outcomes
    ) -> None:
        kind = "Nested cross-validation" if inner else "Cross-validation"
        title = f"{kind} of {type(trainer.model).__name__} on {len(splits):,} folds"
        super().__init__(title, trainer.loss, outcomes, *inner)
        self.splits = splits
        """`splits[i]` holds the training rows and the test rows of fold i."""
        self.params = outcomes.params
        """Each fit's parameters and learned buffers; empty if they would exceed `memory`."""
        self._pooling = Pooling.of(splits, trainer.example.weights)

    def _means(self, values: Tensor) -> Tensor:
        return self._pooling.means(values)


class CrossValidation(_OnFolds):
    """`train_risk`, `test_risk`, `gap` and `converged` are `(folds,)`."""

    chosen: list[Any] | None = None
    """With `inner=`, the penalty or constraint that each fold chose."""

    @property
    def estimate(self) -> Estimate:
        """The risk over all held-out rows, as an estimate of that of a fit of the folds' size."""
        return within(self._pooling.estimate(self.test_risk), self._loss)

    def plot(self, ax: Any = None) -> Any:
        ax = axes(ax, title=self._heading(), xlabel="fold", ylabel=f"{literal(self.loss)} risk")
        folds, estimate = range(len(self.splits)), self.estimate
        ax.plot(folds, plain(self.train_risk), "o", markersize=4, label="train")
        ax.plot(folds, plain(self.test_risk), "o", markersize=4, label="test")
        ax.axhline(estimate.value, color="C1", label="mean test risk")
        if np.isfinite([estimate.low, estimate.high]).all():
            ax.axhspan(estimate.low, estimate.high, color="C1", alpha=0.15, linewidth=0)
        mark_unconverged(ax, folds, self.test_risk, self.converged)
        ax.locator_params(axis="x", integer=True)
        ax.legend()
        return ax

    def _axes(self) -> dict[str, Sequence[Any]]:
        return {"fold": range(len(self.splits))}

    def _further_columns(self) -> dict[str, Any]:
        return {} if self.chosen is None else {"chosen": list(map(repr, self.chosen))}

    def _scalars(self) -> dict[str, float]:
        return {"test_risk": self.estimate.value}

    def _lines(self) -> list[str]:
        columns = {name: [value] for name, value in self._mean_columns().items()}
        lines = table(columns | {"test risk, about 95%": [interval_text(self.estimate)]})
        if self.chosen is not None:
            lines.append(f"chosen: {', '.join(dict.fromkeys(map(repr, self.chosen)))}")
        return lines


class GridValidation(_OnFolds):
    """`train_risk`, `test_risk`, `gap` and `converged` are `(settings, folds)`."""

    def __init__(self, trainer: Trainer, splits: Splits, outcomes: Outcomes, by: str) -> None:
        super().__init__(trainer, splits, outcomes)
        self.settings = _settings(trainer)
        """The penalty or constraint of each row or, if both vary, the pair."""
        self.best_index = int(_least(self._means(self.test_metrics[by])))
        self.best = self.settings[self.best_index]
        """The setting of least test risk. That risk is optimistic; `inner=` gives a fair one."""
        each = trainer.options.per_fit_arguments().items()
        self._varied, self._values = next((n, v.values) for n, v in each if isinstance(v, Each))

    @property
    def estimates(self) -> list[Estimate]:
        return [within(self._pooling.estimate(risks), self._loss) for risks in self.test_risk]

    def plot(self, ax: Any = None) -> Any:
        places = np.array([plain(value) for value in self._values], dtype=float)
        ax = axes(ax, title=self._heading(), ylabel=f"{literal(self.loss)} risk")
        scalar = places.ndim == 1 and places.min() >= 0
        places = places if scalar else np.arange(len(places))
        ax.set_xlabel(self._varied if scalar else "setting")
        order = places.argsort().tolist()
        risks = (self.train_risk[order], self.test_risk[order], self.converged[order])
        draw_risks(ax, places[order].tolist(), *risks)
        if scalar:
            log_x(ax, places.tolist())
        ax.axvline(places[self.best_index], color="0.5", linestyle=":", label="best")
        ax.legend()
        return ax

    def _axes(self) -> dict[str, Sequence[Any]]:
        return {"setting": list(map(repr, self.settings)), "fold": range(len(self.splits))}

    def _lines(self) -> list[str]:
        lines = table({"setting": self.settings} | self._mean_columns())
        return [*lines, f"best: {self.best}, whose risk is optimistic; inner= gives a fair one"]


def cross_validate(
    model: nn.Module,
    loss: LossLike,
    data: Any,
    folds: Any = 10,
    *,
    stratify: Any = None,
    groups: Any = None,
    ordered: bool = False,
    gap: int = 0,
    inner: int | str | None = None,
    by: str | None = None,
    log_dir: LogDir = None,
    **keywords: Any,
) -> CrossValidation | GridValidation:
    """Fit `model` afresh without each fold of `data = (x, y)`, and test it on that fold.

    With a penalty or constraint that holds an `Each`, every setting is tried on every fold.

    Args:
        folds: their number, `"loo"`, a label for each row, pairs of training and test rows, or a
            scikit-learn splitter.
        stratify: whether each fold gets its share of each class, as it does for a classifier.
            Labels of your own may be given.
        groups: a label for each row. Rows of one group stay in one fold.
        ordered: train only on earlier rows, or groups, than those tested, `gap` apart.
        inner: the folds of a nested cross-validation, by which each fold picks its own setting.
        by: the name of the metric that picks the best setting. By default, the loss.

    >>> import torch_erm as erm
    >>> line, ridge = erm.Affine(1, bias=False), erm.penalties.L2(1.0)
    >>> data = [1.0, 2.0, 3.0], [1.0, 2.0, 2.0]
    >>> study = erm.cross_validate(line, erm.losses.squared, data, "loo", penalty=ridge)
    >>> study.test_risk.sqrt().round(decimals=3).tolist()
    [0.286, 0.727, 0.5]
    """
    rows, test = read_source(data, keywords)
    if not isinstance(rows, Rows):
        raise TypeError("cross_validate needs a data set; draw one with the source's sample(n)")
    if test is not None:
        raise TypeError("cross_validate takes no test=: its folds are the test rows")
    trainer = Trainer(model, loss, rows, keywords, grid=True)
    splits, scheme = read_folds(trainer, folds, stratify, groups, ordered, gap)
    if trainer.settings is None and (inner is not None or by is not None):
        raise ValueError("inner= and by= need a choice, such as penalty=L2(Each([0.01, 0.1]))")
    by = by or trainer.loss.name
    if by not in trainer.losses:
        raise ValueError(f"by={by!r} must name the loss or a metric: {list(trainer.losses)}")
    nested = None if inner is None else _inner_splits(trainer, splits, scheme, inner)
    with open_log(log_dir) as log:
        study: CrossValidation | GridValidation
        if nested is not None:
            study = _nested(trainer, splits, nested, by)
        elif trainer.settings is None:
            study = CrossValidation(trainer, splits, fit_folds(trainer, splits))
        else:
            study = GridValidation(trainer, splits, fit_grid(trainer, splits), by)
        return study.finish(log, trainer.budget_was_asked)


def _inner_splits(trainer: Trainer, outer: Splits, scheme: Scheme, inner: Any) -> list[Splits]:
    """Each outer fold's training rows, split again by the same rules."""
    nested = []
    for fold, seed in enumerate(seeds_for(trainer.seed, "inner folds", len(outer))):
        rows = outer[fold][0].unique()
        own = scheme.among(rows).split(inner, seed, "inner")
        trains = [rows[own[split][0]] for split in range(len(own))]
        nested.append(Splits(outer.rows, [rows[test] for test in own.tests], trains))
    return nested


def _nested(trainer: Trainer, outer: Splits, nested: list[Splits], by: str) -> CrossValidation:
    tests = [test for splits in nested for test in splits.tests]
    trains = [train for splits in nested for train in splits.trains or ()]
    inner = fit_grid(trainer, Splits(outer.rows, tests, trains)).without_params()
    risks = inner.test[by].split([len(splits) for splits in nested], 1)
    means = [
        Pooling.of(splits, trainer.example.weights).means(own)
        for splits, own in zip(nested, risks, strict=True)
    ]
    picks = _least(torch.stack(means)).cpu()
    study = CrossValidation(trainer, outer, fit_folds(trainer, outer, picks), inner)
    settings = _settings(trainer)
    study.chosen = [settings[pick] for pick in picks.tolist()]
    return study


def _least(risks: Tensor) -> Tensor:
    return risks.nan_to_num(torch.inf).argmin(-1)


def _settings(trainer: Trainer) -> list[Any]:
    parts = (trainer.options.penalty, trainer.options.constraint)
    varied = [p for p in parts if p is not None and p.of_fit(0) is not p]
    each = [tuple(p.of_fit(setting) for p in varied) for setting in range(trainer.settings or 0)]
    return [own[0] if len(own) == 1 else own for own in each]
