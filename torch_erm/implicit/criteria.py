"""What `tune` minimises: a risk on held-out rows, as a differentiable function of the penalty."""

import copy
import warnings

import torch
from torch import Tensor, nn

from torch_erm.implicit.autograd import gradient, leaf
from torch_erm.implicit.deletion import Deletions
from torch_erm.implicit.errors import DerivativeError
from torch_erm.implicit.expansion import expand
from torch_erm.implicit.fitted import Fitted
from torch_erm.implicit.left_out import left_out_losses
from torch_erm.implicit.minimiser import Minimiser, bound, minimisers
from torch_erm.penalties import Penalty
from torch_erm.problem.layout import Params
from torch_erm.problem.statement import Sample
from torch_erm.status import ConvergenceWarning
from torch_erm.studies.splits import Splits
from torch_erm.training.options import Options
from torch_erm.training.task import Task


class Criterion:
    """Each evaluation starts from the fits of the one before."""

    name: str
    fits: int | None = None

    def __init__(self, model: nn.Module, task: Task, options: Options) -> None:
        self.model, self.task, self.options = model, task, options

    def __call__(self, penalty: Penalty, derivatives: bool) -> Tensor:
        raise NotImplementedError

    @property
    def weights_found(self) -> Params:
        return {name: values[0] for name, values in self.task.current.items()}

    def _fit(self, penalty: Penalty, derivatives: bool) -> list[Minimiser]:
        s = self.task.statement
        self.task = self.task.replace(
            statement=s.replace(penalty=bound(penalty.frozen(), self.task)[0])
        )
        parts = [bound(penalty, self.task), (s.constraint, s.constrained)]
        found = minimisers(
            self.model, self.task, self.options, self.fits, s.train, parts, derivatives
        )
        thetas = torch.stack([own.theta.detach() for own in found])
        self.task = self.task.replace(current=s.layout.unflatten(thetas))
        self.options = copy.copy(self.options)
        self.options.init, self.options.restarts = "current", 1
        return found


class HeldOut(Criterion):
    """The risk on a validation set, or on the held-out rows of all folds."""

    def __init__(
        self, model: nn.Module, task: Task, options: Options, splits: Splits | None
    ) -> None:
        train, self.name = task.statement.train, "validation"
        self.samples: list[Sample] = [task.validation] if task.validation else []
        if splits is not None:
            self.name, self.fits = f"{len(splits)}-fold", len(splits)
            mass = sum(train.weights[0, rows].sum() for rows in splits.tests)
            self.samples = [
                Sample(train.x[:, rows], train.y[..., rows], train.weights[:, rows] / mass)
                for rows in splits.tests
            ]
            weights = splits.counts(list(range(len(splits)))).to(train.weights) * train.weights
            if not weights.any(1).all():
                raise ValueError("the training rows of some fold all have weight zero")
            train = train.replace(weights=weights / weights.sum(1, keepdim=True))
        statement = task.statement.replace(train=train)
        super().__init__(model, task.replace(statement=statement, validation=None), options)

    def __call__(self, penalty: Penalty, derivatives: bool) -> Tensor:
        risks = []
        for (hypothesis, theta, *_), sample in zip(
            self._fit(penalty, derivatives), self.samples, strict=True
        ):
            scores = hypothesis.outputs(theta, hypothesis.read(sample.x[0]))
            risks.append(sample.mean(self.task.statement.loss, scores[None]))
        return torch.cat(risks).sum()


class LeftOut(Criterion):
    """The mean of `leave_one_out`. Its gradient is exact for ridge, and otherwise approximate."""

    name = "leave-one-out"

    def __call__(self, penalty: Penalty, derivatives: bool) -> Tensor:
        self._fit(penalty, derivatives=False)
        fitted = Fitted(self.task, self.options, converged=True)
        expansion = expand(fitted, None)
        with warnings.catch_warnings():
            warnings.simplefilter("error", ConvergenceWarning)
            try:
                risk = left_out_losses(fitted, expansion, None) @ fitted.weights
            except ConvergenceWarning as warning:
                raise DerivativeError(str(warning)) from None
        if not derivatives:
            return risk
        objective, deletions = expansion.objective, Deletions(expansion)
        term, total = objective.terms[0].replace(regulariser=bound(penalty, self.task)[0]), 0 * risk
        # Each row's own fit is differentiated, by the same low-rank update that found it.
        for step in deletions:
            slopes = objective.loss.slopes(step.scores + step.change, objective.y[:, step.rows])
            responses = step.responses(slopes.detach())
            thetas = leaf(expansion.theta + step.moves() @ deletions.basis)
            pulls = gradient(term.value(thetas).sum(), thetas, create_graph=True)
            shares = step.weights * (1 - step.weights)
            total = total - shares @ (pulls * (responses @ deletions.basis)).sum(1)
        return risk + (total - total.detach())
