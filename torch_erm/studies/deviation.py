"""The largest gap between risk and empirical risk over a class."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torch_erm import losses
from torch_erm.checks import whole_number
from torch_erm.estimates import Estimate
from torch_erm.hypotheses.enumerable import Enumerable
from torch_erm.losses import Loss, LossLike
from torch_erm.problem.layout import Params
from torch_erm.reporting.plots import axes, literal, plain
from torch_erm.studies.outcomes import Outcomes
from torch_erm.studies.resampling import draw_samples
from torch_erm.studies.search import extreme_members
from torch_erm.studies.sources import Rows, Sampler, read_distribution, seeds_for
from torch_erm.studies.study import LogDir, Study, interval_text, mean_of, open_log, table
from torch_erm.studies.tally import Tally
from torch_erm.studies.trainer import Trainer
from torch_erm.training.inputs import PROBE_ROWS, output_shape, read_inputs
from torch_erm.training.task import check_module

_TEST_SIZE = 50_000
_SAMPLES_PER_SEARCH = 10


class UniformDeviation(Study):
    """`deviations`, and ĥ's `train_risk`, `test_risk` and `gap`, are `(repeats,)`."""

    def __init__(
        self, title: str, loss: Loss, outcomes: Outcomes, extremes: Tensor, tally: Tally
    ) -> None:
        super().__init__(title, loss, outcomes)
        self.extreme_train_risk, self.extreme_risk = extremes
        """The two risks of the member that misled most on each sample."""
        self.deviations = (self.extreme_risk - self.extreme_train_risk).abs()
        mean = tally.estimate()
        self.value, self.kind = float(self.deviations.mean()), "lower"
        self.estimate = Estimate(self.value, max(mean.low, 0.0), math.inf, "lower")
        """The expected supremum. A search can miss it, so nothing is known from above."""

    def __float__(self) -> float:
        return self.value

    def plot(self, ax: Any = None) -> Any:
        name = literal(self.loss)
        ax = axes(ax, title=self._heading(), xlabel=f"{name} risk on the sample")
        ax.plot(plain(self.train_risk), plain(self.test_risk), "o", markersize=4, label="ĥ")
        extremes = plain(self.extreme_train_risk), plain(self.extreme_risk)
        ax.plot(*extremes, "o", markersize=4, label="most misleading member found")
        middle = float(self.train_risk.mean())
        ax.axline((middle, middle), slope=1, color="0.3", linewidth=1, label="no deviation")
        for offset, label in ((self.value, "mean largest deviation"), (-self.value, None)):
            ax.axline((middle, middle + offset), slope=1, color="C1", linestyle=":", label=label)
        ax.set_ylabel(f"true {name} risk")
        ax.legend()
        return ax

    def _scalars(self) -> dict[str, float]:
        return {"uniform_deviation": self.value, "gap": float(self.gap.mean())}

    def _further_columns(self) -> dict[str, Any]:
        return {"deviation": self.deviations}

    def _lines(self) -> list[str]:
        gap = mean_of(self.gap)
        columns: dict[str, list[Any]] = {
            "mean of": ["largest deviation", "gap of the fit"],
            "value": [self.value, gap.value],
            "about 95%": [f"at least {self.estimate.low:.4g}", interval_text(gap)],
        }
        return [*table(columns), "the supremum was found by search, so it is a lower estimate"]


def uniform_deviation(
    model: nn.Module,
    loss: LossLike,
    distribution: Any,
    n: int,
    repeats: int = 10,
    *,
    starts: int = 8,
    surrogate: LossLike | None = None,
    reference_size: int | None = None,
    test_size: int | None = None,
    log_dir: LogDir = None,
    **keywords: Any,
) -> UniformDeviation:
    """The largest |R(h) - R̂(h)| over the class and its `constraint=`, beside the gap of ĥ.

    For each sample of `n` rows, `starts` searches in each direction take `reference_size` other
    rows for the distribution. The best find is then measured exactly or on `test_size` new rows.
    Under 0-1 loss, ĥ minimises `surrogate`: by default the logistic loss or cross-entropy.

    >>> import torch_erm as erm
    >>> source, ball = erm.data.GaussianClasses([1.0, 0.0]), erm.penalties.L2Ball(2)
    >>> model = erm.Affine(2, bias=False)
    >>> study = erm.uniform_deviation(model, erm.losses.logistic, source, 30, 2, constraint=ball)
    >>> study.estimate.kind, bool((study.deviations >= study.gap.abs()).all())
    ('lower', True)
    """
    sampler = read_distribution("uniform_deviation", distribution, keywords)
    n, repeats, starts = map(whole_number, ("n", "repeats", "starts"), (n, repeats, starts))
    trainer, subject = _trainer(model, loss, surrogate, sampler, keywords, n)
    _check_bounded(trainer, subject)
    size = max(20 * n, 1000) if reference_size is None else reference_size
    draws = seeds_for(trainer.seed, "reference and test", 2)
    reference, test = sampler.draw(whole_number("reference_size", size), draws[0]), None
    if not isinstance(reference.x, Tensor):
        raise TypeError("uniform_deviation needs samples whose x is one dense array")
    if test_size is not None or not trainer.has_exact_risks:
        test = sampler.draw(whole_number("test_size", test_size or _TEST_SIZE), draws[1])
    parts, extremes, tally = [], [], Tally()
    with open_log(log_dir) as log:
        rows = reference.size + _SAMPLES_PER_SEARCH * n
        width = min(trainer.group_size(n, 16 * starts * rows), _SAMPLES_PER_SEARCH)
        for group in torch.arange(repeats).split(width):
            train, seeds = draw_samples(trainer, n, group)
            found = trainer.fit(train, test, seeds)
            if test is None:
                found = replace(found, test=trainer.exact_risks(found.params) or {})
            params, on_sample = _most_misleading(trainer, subject, train, reference, starts, test)
            true = _true_losses(trainer, subject, params, test)
            # ĥ is a member too, and stands wherever the search found no worse.
            own = (found.test[subject.name] - found.train[subject.name]).abs()
            keeps = ~((true.mean(1) - on_sample).abs() >= own)
            true = _true_losses(trainer, subject, found.params, test).where(keeps[:, None], true)
            on_sample = found.train[subject.name].where(keeps, on_sample)
            risks = found.test[subject.name].where(keeps, true.mean(1))
            tally.add(((true - on_sample[:, None]) * (risks - on_sample).sign()[:, None])[:, None])
            extremes.append(torch.stack([on_sample, risks]))
            parts.append(found.without_params())
        title = f"Uniform deviation of {type(model).__name__} at n = {n:,}"
        outcomes = Outcomes.combined(parts)
        study = UniformDeviation(title, subject, outcomes, torch.cat(extremes, 1), tally)
        return study.finish(log, trainer.budget_was_asked)


def _trainer(
    model: nn.Module,
    loss: LossLike,
    surrogate: LossLike | None,
    sampler: Sampler,
    keywords: dict[str, Any],
    n: int,
) -> tuple[Trainer, Loss]:
    """What fits ĥ, and the loss whose deviation is wanted."""
    check_module(model)
    minimisable = getattr(loss, "minimisable", True) or isinstance(model, Enumerable)
    if surrogate is None and minimisable:
        trainer = Trainer(model, loss, sampler, keywords, n=n)
        return trainer, trainer.loss
    if surrogate is None:
        device = next((p.device for p in model.parameters()), torch.device("cpu"))
        _, _, output = read_inputs(model, sampler.draw(n, 0).x, device)
        one_score = math.prod(output_shape(output, min(n, PROBE_ROWS))) == 1
        surrogate = losses.logistic if one_score else losses.cross_entropy
    metrics = [loss, *(own for own in keywords.get("metrics") or () if own is not loss)]
    trainer = Trainer(model, surrogate, sampler, keywords | {"metrics": metrics}, n=n)
    return trainer, next(iter(trainer.task.metrics.values()))


def _check_bounded(trainer: Trainer, loss: Loss) -> None:
    s = trainer.task.statement
    if math.isfinite(loss.range[1] - loss.range[0]) or not s.structure.rectified_only().chain:
        return
    free = [name for name in s.layout.trainable if name not in s.constrained]
    if s.constraint is None or not s.constraint.bounded:
        raise ValueError(
            f"{loss.name} loss is unbounded, so over the whole class the deviation is infinite. "
            "Pass a constraint, such as constraint=penalties.L2Ball(1)."
        )
    if free:
        raise ValueError(
            f"{loss.name} loss is unbounded and the constraint leaves {free} free, so the "
            f"deviation is infinite. Use bias=False, or constrain on={s.layout.trainable}."
        )


def _most_misleading(
    trainer: Trainer, loss: Loss, train: Rows, reference: Rows, starts: int, test: Rows | None
) -> tuple[Params, Tensor]:
    """For each sample, the best member that the search found, and its risk on that sample."""
    samples, n = train.x.values.shape[:2]
    x = torch.cat([train.x.values.flatten(0, 1), reference.x])
    y = torch.cat([*map(trainer.targets, train.y.values), trainer.targets(reference.y)], 1)
    own = torch.eye(samples, dtype=torch.float64).repeat_interleave(n, 1) / n
    shares = torch.cat([own, own.new_full((samples, reference.size), -1 / reference.size)], 1)
    params = extreme_members(trainer, loss, x, y, shares, starts)
    values = loss.values(trainer.scores(params, x), y).unflatten(0, (samples, -1))
    on_sample = (values[..., : samples * n] @ own.to(values)[..., None])[..., 0]
    true = values[..., samples * n :].mean(2)
    if test is None:
        true = _true_losses(trainer, loss, params, None).view_as(true)
    best = (true - on_sample).abs().nan_to_num(0.0).argmax(1)
    best += torch.arange(samples, device=best.device) * true.shape[1]
    return {name: value[best] for name, value in params.items()}, on_sample.flatten()[best]


def _true_losses(trainer: Trainer, loss: Loss, params: Params, test: Rows | None) -> Tensor:
    """`(B, rows)` losses on the test rows, or one column of exact risks."""
    if test is None:
        return (trainer.exact_risks(params) or {})[loss.name][:, None]
    return loss.values(trainer.scores(params, test.x), trainer.targets(test.y))
