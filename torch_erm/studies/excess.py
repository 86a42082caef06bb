"""Excess risk as approximation, estimation and optimisation error."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torch_erm.checks import whole_number
from torch_erm.estimates import Estimate
from torch_erm.losses import Loss, LossLike
from torch_erm.problem.layout import Params
from torch_erm.reporting.plots import axes, literal
from torch_erm.studies.bands import draw_parts
from torch_erm.studies.outcomes import Outcomes
from torch_erm.studies.resampling import draw_samples
from torch_erm.studies.sources import Rows, Sampler, read_distribution, seeds_for
from torch_erm.studies.study import LogDir, Study, interval_text, open_log, table
from torch_erm.studies.tally import Tally
from torch_erm.studies.trainer import STEERING, Trainer
from torch_erm.training.choice import default_restarts

_TEST_SIZE = 20_000
_PARTS = ("approximation", "estimation", "optimisation")


class ExcessRisk(Study):
    """`total = approximation + estimation + optimisation`, each an `Estimate` of a mean.

    `train_risk`, `test_risk` and `excess` are `(repeats,)`.
    """

    def __init__(
        self,
        title: str,
        loss: Loss,
        outcomes: list[Outcomes],
        bayes_risk: float,
        tallies: dict[str, Tally],
    ) -> None:
        super().__init__(title, loss, *outcomes)
        self.bayes_risk, self.excess = bayes_risk, self.test_risk - bayes_risk
        self.total = tallies["total"].estimate()
        self.approximation = replace(tallies["approximation"].estimate(), low=0.0, kind="upper")
        """R(h*) - R(h₀): what the best member loses. It is `"upper"`: a fit stands for h*."""
        self.estimation = tallies["estimation"].estimate()
        """What the minimiser on a sample loses against h*. A penalty's bias counts here."""
        self.optimisation = tallies["optimisation"].estimate()
        """What the solver's answer loses against that minimiser. Stopping early can gain."""
        self._by_fit = {name: torch.cat(tallies[name].by_fit) for name in _PARTS}

    def plot(self, ax: Any = None) -> Any:
        ax = axes(ax, title=self._heading(), xlabel=f"{literal(self.loss)} risk above that of h₀")
        draw_parts(ax, self._scalars(), "excess risk")
        return ax

    def _scalars(self) -> dict[str, float]:
        return {name: getattr(self, name).value for name in _PARTS}

    def _further_columns(self) -> dict[str, Any]:
        return {"excess": self.excess} | self._by_fit

    def _lines(self) -> list[str]:
        parts: list[Estimate] = [getattr(self, name) for name in (*_PARTS, "total")]
        columns: dict[str, list[Any]] = {"error": [*_PARTS, "total"]}
        intervals = [f"at most {parts[0].high:.4g}", *map(interval_text, parts[1:])]
        columns |= {"mean": [e.value for e in parts], "about 95%": intervals}
        return [*table(columns), f"Bayes risk: {self.bayes_risk:.6g}"]


class _Excess:
    """Calling it gives `(B, 1, rows)` losses above those of h₀, or one column of exact risks."""

    def __init__(self, trainer: Trainer, sampler: Sampler, test_size: int | None) -> None:
        self.trainer, known = trainer, sampler.bayes_risk(trainer.loss)
        self.exact = test_size is None and known is not None and trainer.has_exact_risks
        self.rows = 1 if self.exact else whole_number("test_size", test_size or _TEST_SIZE)
        self.test = None
        if not self.exact:
            self.test = sampler.draw(self.rows, seeds_for(trainer.seed, "test", 1)[0])
            self.y = trainer.targets(self.test.y)
            self.best = _best_scores(trainer, sampler, self.test.x)
            self.least = trainer.loss.values(self.best, self.y)
        self.bayes_risk = float(self.least.mean()) if known is None else known

    def __call__(self, params: Params) -> Tensor:
        trainer, loss = self.trainer, self.trainer.loss
        if self.test is None:
            return ((trainer.exact_risks(params) or {})[loss.name] - self.bayes_risk)[:, None, None]
        scores = trainer.scores(params, self.test.x)
        # Squared loss exceeds that of h₀ by the distance to it, whatever the noise in y.
        if loss.quadratic:
            return loss.values(scores, self.best)[:, None]
        return (loss.values(scores, self.y) - self.least)[:, None]


def _best_scores(trainer: Trainer, sampler: Sampler, x: Any) -> Tensor:
    if sampler.is_recoded(trainer.coding):
        raise ValueError("h₀ scores the distribution's classes in sorted order; leave out classes=")
    best = sampler.best_scores(x, trainer.loss, trainer.task.statement.outputs)
    if best is None:
        raise ValueError(
            f"excess_risk needs the best predictor h₀ for {trainer.loss.name} loss, and "
            f"{type(sampler.distribution).__name__} has none. Give it a method best_predictor(x), "
            "or use learning_curve, which needs no h₀."
        )
    return best.to(trainer.device)


def excess_risk(
    model: nn.Module,
    loss: LossLike,
    distribution: Any,
    n: int,
    repeats: int = 100,
    test_size: int | None = None,
    *,
    reference_size: int | None = None,
    log_dir: LogDir = None,
    **keywords: Any,
) -> ExcessRisk:
    """Split R(ĥ) - R(h₀), for fits to `n` rows, by its three causes.

    The best member h* of the class is fitted, under the constraint but without the penalty, to
    `reference_size` rows. If `solver=`, `max_steps=` or the like is given, the default solver goes
    on from each ĥ to find the sample's minimiser. Otherwise ĥ counts as that minimiser.

    >>> import torch_erm as erm
    >>> source = erm.data.LinearGaussian([1.0], bias=2.0)
    >>> parts = erm.excess_risk(erm.Affine(1, bias=False), erm.losses.squared, source, n=50)
    >>> round(parts.approximation.value, 2), round(parts.estimation.value, 1)
    (4.0, 0.1)
    """
    sampler = read_distribution(
        "excess_risk", distribution, keywords, " that knows its best predictor h₀"
    )
    n, repeats = whole_number("n", n), whole_number("repeats", repeats)
    trainer = Trainer(model, loss, sampler, keywords, n=n)
    _best_scores(trainer, sampler, trainer.example.x)
    free = {name: value for name, value in trainer.arguments.items() if name not in STEERING}
    ideal = (
        Trainer(model, loss, sampler, free, n=n)
        if free.keys() != trainer.arguments.keys()
        else None
    )
    if reference_size is None:
        reference_size = max(20 * n, 100_000 if trainer.task.statement.structure.linear else 5000)
    reference_size = whole_number("reference_size", reference_size)
    excess = _Excess(trainer, sampler, test_size)
    with open_log(log_dir) as log:
        unpenalised = Trainer(model, loss, sampler, free | {"penalty": None, "metrics": None}, n=n)
        reference = _best_in_class(unpenalised, sampler, reference_size)
        floor = excess(reference.params)
        tallies, parts, auxiliary = {name: Tally() for name in (*_PARTS, "total")}, [], [reference]
        for group in trainer.groups(repeats, n, 4 * excess.rows):
            train, seeds = draw_samples(trainer, n, group)
            found = trainer.fit(train, excess.test if trainer.task.metrics else None, seeds)
            reached = minimal = excess(found.params)
            least = found.objective
            for solved in _better_fits(ideal, train, seeds, found) if ideal else ():
                better = ~(least <= solved.objective)
                least = solved.objective.where(better, least)
                minimal = excess(solved.params).where(better[:, None, None], minimal)
                auxiliary.append(solved.without_params())
            tallies["approximation"].add(floor.expand_as(reached))
            tallies["estimation"].add(minimal - floor)
            tallies["optimisation"].add(reached - minimal)
            risks = found.test or trainer.exact_risks(found.params) or {}
            risks[trainer.loss.name] = tallies["total"].add(reached) + excess.bayes_risk
            parts.append(replace(found, test=risks, params={}))
        title = f"Excess risk of {type(model).__name__} at n = {n:,}"
        study = ExcessRisk(
            title, trainer.loss, [Outcomes.combined(parts), *auxiliary], excess.bayes_risk, tallies
        )
        return study.finish(log, trainer.budget_was_asked)


def _better_fits(ideal: Trainer, train: Rows, seeds: list[int], found: Outcomes) -> list[Outcomes]:
    """The default solver's answers: onward from ĥ and, where it would restart, from afresh."""
    fits = [ideal.fit(train, None, seeds, start=found.params)]
    if default_restarts(ideal.task.statement) > 1:
        fits.append(ideal.fit(train, None, seeds))
    return fits


def _best_in_class(trainer: Trainer, sampler: Sampler, size: int) -> Outcomes:
    size = min(size, max(int(trainer.memory / 4 / trainer.example.row_bytes), 1000))
    rows = sampler.draw(size, seeds_for(trainer.seed, "reference", 1)[0])
    if trainer.loss.quadratic:
        # The member nearest to h₀ is the same, and is found without the noise.
        rows = rows._replace(y=_best_scores(trainer, sampler, rows.x).T.reshape(rows.y.shape))
    return trainer.fit(rows, None, [trainer.seed])
