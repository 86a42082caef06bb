"""A model, a loss and `fit`'s keywords, ready to be fitted to many samples."""

import functools
import inspect
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_erm.checks import real_number, whole_number
from torch_erm.data.exact import Predictors
from torch_erm.each import Each, count_fits
from torch_erm.losses import Loss, LossLike, Target
from torch_erm.losses.base import examples_last
from torch_erm.problem.build import scores_of
from torch_erm.problem.layout import Params
from torch_erm.status import ConvergenceWarning
from torch_erm.studies.degrees import polynomial_degree
from torch_erm.studies.outcomes import Outcomes
from torch_erm.studies.sources import Rows, Sampler, seeds_for
from torch_erm.training.environment import isolated, resolve_device
from torch_erm.training.fit_many import fit_many
from torch_erm.training.options import Options
from torch_erm.training.task import check_module, prepare

_DEFAULTS = {name: p.default for name, p in inspect.signature(fit_many).parameters.items()}
_ROWS_TO_FIND_CLASSES = 2000
_REGULARISERS = ("penalty", "constraint")
_FAR = 1e5
_ROWS_FOR_SPREAD = 128
STEERING = ("solver", "max_steps", "max_seconds", "tol", "restarts", "validation")
"""The keywords that decide how well a problem is solved, rather than which."""


class Trainer:
    """Making one checks the source and the keywords, and fixes the coding of labels."""

    def __init__(
        self,
        model: nn.Module,
        loss: LossLike,
        source: Rows | Sampler,
        keywords: dict[str, Any],
        *,
        n: int = 2,
        grid: bool = False,
    ) -> None:
        """`n` is the size of a distribution's trial sample. `grid` allows `Each` regularisers."""
        check_module(model)
        if unknown := [name for name in keywords if name not in _DEFAULTS or name == "data"]:
            raise TypeError(f"unexpected keyword {unknown[0]!r}; a study takes those of fit_many")
        self.model, self.given_loss, self.source = model, loss, source
        self.arguments: dict[str, Any] = {
            name: list(value) if isinstance(value, Iterator) else value
            for name, value in keywords.items()
            if value is not None
        }
        self.keywords = dict(self.arguments)
        self.seed = whole_number("seed", self.keywords.pop("seed", 0), 0)
        memory = self.keywords.pop("memory", _DEFAULTS["memory"])
        self.memory = real_number("memory", memory, positive=True)
        self.device = resolve_device(self.keywords.get("device"), model)
        with isolated(self.seed, self.device):
            self.example = self._example(n)
            given = {"data": self.example[:2], "weights": self.example.weights}
            options = Options.among(_DEFAULTS | self.keywords | given)
            self.task = prepare(model, loss, options, self.device)
        self.options, self.loss = options, self.task.statement.loss
        self.coding = self.task.predictor.coding
        if self.coding is not None:
            self.keywords["classes"] = self.coding.classes
        self.settings = self._count_settings(grid)
        self.losses = {self.loss.name: self.loss} | self.task.metrics

    def _example(self, n: int) -> Rows:
        """The whole data set, or a sample that shows a distribution's shapes and classes."""
        if isinstance(self.source, Rows):
            return self.source
        seed = seeds_for(self.seed, "trial", 1)[0]
        sample = self.source.draw(n, seed)
        labelled = not (isinstance(sample.y, Tensor) and sample.y.is_floating_point())
        if isinstance(self.given_loss, Loss):
            labelled = self.given_loss.target not in (Target.REAL, Target.COUNT)
        if labelled and "classes" not in self.keywords and n < _ROWS_TO_FIND_CLASSES:
            return self.source.draw(_ROWS_TO_FIND_CLASSES, seed)
        return sample

    def _count_settings(self, grid: bool) -> int | None:
        varying = {n: v for n, v in self.options.per_fit_arguments().items() if isinstance(v, Each)}
        for name in varying:
            if not (grid and name.startswith(tuple(f"the {role}" for role in _REGULARISERS))):
                raise TypeError(
                    f"{name} is an Each, but a study decides what differs between its fits. "
                    "cross_validate takes an Each of penalties, and compare any other choice."
                )
        return count_fits(varying)

    @property
    def start_is_immaterial(self) -> bool:
        """Whether this is a convex problem that will be solved to the end."""
        s = self.task.statement
        steered = ({*STEERING, "init"} - {"tol"}) & self.keywords.keys()
        return s.convex_in_weights and s.structure.linear and not steered

    @functools.cached_property
    def can_share_rows(self) -> bool:
        """Whether a row of weight zero is as good as absent, so that fits may weight one copy.

        It must reach no statistic, not overflow the loss, and not drown other rows in rounding.
        """
        s = self.task.statement
        tame = s.loss.quadratic or math.isfinite(s.loss.lipschitz)
        if not (self.start_is_immaterial and tame) or s.structure.learners:
            return False
        with isolated(self.seed, self.device):
            features = s.features(s.train.x, torch.float64)[0]
        return not (_has_far_rows(features) or _has_far_rows(s.train.y[0].T))

    @property
    def takes_warm_starts(self) -> bool:
        """Whether a start saves steps, and leaves no trace: the minimiser must be unique."""
        s = self.task.statement
        ridge = s.penalty is not None and s.penalty.quadratic and bool(s.penalty.strength.all())
        unique = (ridge or not s.loss.attains_minimum) and not s.proximal
        iterative = s.loss.smooth and not s.loss.quadratic
        return self.start_is_immaterial and unique and iterative and "tol" not in self.keywords

    @property
    def budget_was_asked(self) -> bool:
        return self.options.budget_was_asked

    def group_size(self, rows: int, scored: int = 0) -> int:
        """How many fits may each hold `rows` rows, and their outputs on `scored` shared ones."""
        s = self.task.statement
        needed = rows * self.example.row_bytes + 16 * s.layout.size + 8 * scored * s.outputs
        # Fits with statistics of their own also have their own features.
        needed += 8 * scored * s.layout.size * bool(s.structure.learners)
        return max(int(self.memory / 6 / needed), 1)

    def groups(self, fits: int, rows: int, scored: int = 0) -> list[Tensor]:
        return list(torch.arange(fits).tensor_split(-(-fits // self.group_size(rows, scored))))

    def fit(
        self,
        train: Rows,
        test: Rows | None,
        seeds: list[int],
        *,
        settings: Tensor | None = None,
        near: Outcomes | None = None,
        start: Params | None = None,
    ) -> Outcomes:
        """One fit for each seed, with the regularisers at these `settings` of the grid.

        `near` holds solutions of similar problems. It only saves time: a fit that does not reach
        the minimiser from there is made again from a fresh start. `start` is taken as it is.
        """
        seed = self.seed if self.start_is_immaterial and len(seeds) > 1 else Each(seeds)
        keywords: dict[str, Any] = {"init": "fresh", "seed": seed} | self.keywords
        if start is not None:
            keywords["init"] = {name: Each(values) for name, values in start.items()}
            keywords["restarts"] = 1
        if not any(isinstance(part, Each) for part in train) and settings is None:
            keywords["seed"] = Each(seeds)
        for role in _REGULARISERS if settings is not None else ():
            keywords[role] = _at_settings(getattr(self.options, role), settings)
        warm = self.takes_warm_starts and bool(near and near.params and near.converged.any())
        if warm and near is not None:
            keywords["init"] = _as_start(near, self.task.statement.layout.trainable)
        if test is not None:
            keywords |= {"test": test[:2], "test_weights": test.weights}
        if "checkpoint" in keywords:
            keywords["checkpoint"] = keywords["checkpoint"].next_path()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # The study counts them all.
            keywords |= {"weights": train.weights, "memory": self.memory / 2}
            found = Outcomes.of(fit_many(self.model, self.given_loss, train[:2], **keywords))
        if not warm or not len(again := (~found.converged).nonzero()[:, 0].cpu()):
            return found
        cold = self.fit(
            train.of_fits(again),
            test and test.of_fits(again),
            [seeds[fit] for fit in again.tolist()],
            settings=None if settings is None else settings[again],
        )
        index = again.to(self.device)
        return Outcomes.combined([found, cold], lambda both: both[0].index_copy(0, index, both[1]))

    def scores(self, params: Params, x: Any) -> Tensor:
        """`(B, k, n)` float64 outputs on shared rows."""
        s = self.task.statement
        statistics = {name: value for name, value in params.items() if name not in s.layout.shapes}
        with isolated(self.seed, self.device):
            rows = self.task.predictor.form.read("x", x, self.device)[None]
            return scores_of(s.replace(statistics=statistics), params, rows).double()

    def targets(self, y: Any) -> Tensor:
        """`(k, n)` targets, coded as the loss takes them."""
        form = self.task.targets
        coded = examples_last(form.read("test y", y)).to(self.device)
        return form.loss.as_targets(coded, torch.float64)

    def exact_risks(self, params: Params) -> dict[str, Tensor] | None:
        """The true risk under the loss and each metric, if the distribution knows them all."""
        if not isinstance(self.source, Sampler):
            return None
        degree = polynomial_degree(self.task.statement.module)
        predictors = Predictors(lambda x: self.scores(params, x).cpu(), degree)
        risks = {}
        for name, loss in self.losses.items():
            if (risk := self.source.exact_risk(loss, predictors, self.coding)) is None:
                return None
            risks[name] = risk.to(self.device)
        return risks

    @property
    def has_exact_risks(self) -> bool:
        return self.exact_risks(self.task.current) is not None


def _has_far_rows(table: Tensor) -> bool:
    """Whether a column reaches far beyond its usual values, as a code for "missing" may."""
    some = table[:: len(table) // _ROWS_FOR_SPREAD + 1].double()
    centre = some.median(0).values
    distances = (some - centre).abs()
    usual = distances.masked_fill(distances == 0, math.nan).nanquantile(0.25, 0).nan_to_num(1.0)
    reach = (table.amax(0) - centre).maximum(centre - table.amin(0))
    return bool((reach > _FAR * usual).any())


def _at_settings(regulariser: Any, settings: Tensor | None) -> Any:
    """The regulariser whose `Each` values are those at these places of the grid."""
    if regulariser is None or settings is None:
        return regulariser
    values = tuple(
        (name, Each([own.values[i] for i in settings.tolist()]) if isinstance(own, Each) else own)
        for name, own in regulariser.settings
    )
    return regulariser.select(settings).replace(settings=values)


def _as_start(near: Outcomes, names: list[str]) -> dict[str, Any]:
    """Zero stands in for the weights of a fit that did not converge."""
    start = {name: near.params[name].movedim(0, -1).where(near.converged, 0) for name in names}
    shared = len(near.codes) == 1
    return {name: v[..., 0] if shared else Each(v.movedim(-1, 0)) for name, v in start.items()}
