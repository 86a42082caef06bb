"""Squared risk as noise, squared bias and variance."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torch_erm.checks import whole_number
from torch_erm.estimates import Estimate
from torch_erm.losses import Loss, LossLike
from torch_erm.reporting.plots import axes
from torch_erm.studies.bands import draw_parts
from torch_erm.studies.outcomes import Outcomes
from torch_erm.studies.resampling import TEST_SIZE, draw_samples
from torch_erm.studies.sources import Rows, Sampler, read_source, seeds_for
from torch_erm.studies.splits import count_of, holdout_size, shuffled
from torch_erm.studies.study import LogDir, Study, interval_text, open_log, table, within
from torch_erm.studies.tally import Tally
from torch_erm.studies.trainer import Trainer


class BiasVariance(Study):
    """`risk = noise + squared_bias + variance`. `train_risk` and `test_risk` are `(repeats,)`.

    Without h₀, noise cannot be told from bias: both are `None`, and `noise_and_bias` is their sum.
    """

    def __init__(
        self,
        title: str,
        loss: Loss,
        outcomes: Outcomes,
        estimate: Estimate,
        noise: float | None,
        variance: float,
        mean_prediction: Tensor,
        x: Any,
    ) -> None:
        super().__init__(title, loss, outcomes)
        self.estimate, self.risk = within(estimate, loss), estimate.value
        self.noise, self.variance, self.noise_and_bias = noise, variance, self.risk - variance
        self.squared_bias = None if noise is None else max(self.noise_and_bias - noise, 0.0)
        self.x, self.mean_prediction = x, mean_prediction
        """The test inputs, and the mean over the repeats of the prediction at each."""

    def plot(self, ax: Any = None) -> Any:
        ax = axes(ax, title=self._heading(), xlabel="squared risk")
        draw_parts(ax, self._scalars(), "risk")
        return ax

    def _scalars(self) -> dict[str, float]:
        if self.noise is None or self.squared_bias is None:
            return {"noise_and_bias": self.noise_and_bias, "variance": self.variance}
        return {"noise": self.noise, "squared_bias": self.squared_bias, "variance": self.variance}

    def _further_columns(self) -> dict[str, Any]:
        return dict(self._scalars())

    def _lines(self) -> list[str]:
        parts = {name.replace("_", " "): [value] for name, value in self._scalars().items()}
        lines = table(parts | {"risk": [self.risk], "about 95%": [interval_text(self.estimate)]})
        lacking = "the source has no best predictor h₀, so noise cannot be told from bias"
        return lines + [lacking] * (self.noise is None)


def bias_variance(
    model: nn.Module,
    loss: LossLike,
    source: Any,
    n: int | float | None = None,
    repeats: int = 200,
    test_size: int | float | None = None,
    *,
    log_dir: LogDir = None,
    **keywords: Any,
) -> BiasVariance:
    """Split the expected squared risk of a fit to `n` rows into noise, squared bias and variance.

    A distribution gives fresh samples. From a data set, `test_size` rows are held out, or `test=`
    is used, and samples are drawn from the rest with replacement; `n` is by default all of it.

    >>> import torch_erm as erm
    >>> curve = erm.data.NoisyCurve(noise=0.5)
    >>> parts = erm.bias_variance(erm.Polynomial(1, 0), erm.losses.squared, curve, n=100)
    >>> parts.noise, round(parts.squared_bias, 1)
    (0.25, 0.5)
    """
    rows, test = read_source(source, keywords)
    repeats = whole_number("repeats", repeats, 2)
    if test is not None and test_size is not None:
        raise ValueError("give test= or test_size=, not both")
    if isinstance(rows, Sampler):
        if n is None:
            raise TypeError("on a distribution, bias_variance needs n=, the size of each sample")
        size = whole_number("n", n)
        trainer = Trainer(model, loss, rows, keywords, n=size)
        held = whole_number("test_size", 2 * TEST_SIZE if test_size is None else test_size)
        test = test or rows.draw(held, seeds_for(trainer.seed, "test", 1)[0])
        best = rows.best_scores(test.x, trainer.loss, trainer.task.statement.outputs)
    else:
        trainer, best = Trainer(model, loss, rows, keywords), None
        order = rows.counted
        order = order[shuffled(len(order), None, seeds_for(trainer.seed, "order", 1)[0])]
        held = 0 if test is not None else holdout_size(test_size, len(order))
        test, pool = test or rows.take(order[:held]), order[held:]
        size = len(pool) if n is None else count_of("n", n, len(pool))
        if size > len(pool):
            raise ValueError(f"n is {size:,}, but only {len(pool):,} rows are left to train on")
    if not trainer.loss.quadratic:
        raise ValueError(
            f"only squared risk splits into bias and variance, not {trainer.loss.name}; "
            "excess_risk splits any risk"
        )
    y = trainer.targets(test.y)
    aim, noise, tally = y, None, Tally(test.weights)
    if best is not None and isinstance(rows, Sampler):
        aim, noise = best.to(y), rows.bayes_risk(trainer.loss)
        noise = float(tally.mean((y - aim).square().sum(0))) if noise is None else noise
    with open_log(log_dir) as log:
        parts, total = [], torch.zeros_like(y)
        for group in trainer.groups(repeats, size, test.size):
            if isinstance(rows, Sampler):
                train, seeds = draw_samples(trainer, size, group)
            else:
                train, seeds = _bootstrap(trainer, rows, pool, size, group)
            found = trainer.fit(train, test if trainer.task.metrics else None, seeds)
            errors = trainer.scores(found.params, test.x).sub_(aim)
            total += errors.sum(0)
            risks = tally.add(errors.square_()) + (noise or 0.0)
            parts.append(replace(found, test=found.test | {trainer.loss.name: risks}, params={}))
        mean_error = total / repeats
        offset = float(tally.mean(mean_error.square().sum(0)))
        spread = max(tally.estimate().value - offset, 0.0)
        # The mean of a few fits is itself noisy, and that noise is variance, not bias.
        variance = spread + min(spread / (repeats - 1), offset)
        title = f"Bias and variance of {type(model).__name__} at n = {size:,}"
        mean, estimate = (aim + mean_error).T.squeeze(1), tally.estimate(noise or 0.0)
        study = BiasVariance(
            title, trainer.loss, Outcomes.combined(parts), estimate, noise, variance, mean, test.x
        )
        return study.finish(log, trainer.budget_was_asked)


def _bootstrap(
    trainer: Trainer, data: Rows, pool: Tensor, n: int, repeats: Tensor
) -> tuple[Rows, list[int]]:
    first, end, generator = int(repeats[0]), int(repeats[-1]) + 1, torch.Generator()
    draws = [
        torch.randint(len(pool), (n,), generator=generator.manual_seed(seed))
        for seed in seeds_for(trainer.seed, "bootstrap", end)[first:]
    ]
    return data.take(pool[torch.stack(draws)]).each(), seeds_for(trainer.seed, "start", end)[first:]
