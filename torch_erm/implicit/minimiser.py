"""The minimiser as a differentiable function."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_erm.data.tables import as_numbers
from torch_erm.each import Each, count_fits
from torch_erm.implicit.autograd import carries_derivative, depends_on_more_than, noise, sensitivity
from torch_erm.implicit.errors import DerivativeError
from torch_erm.implicit.fits import check_supported, is_whitened, solve_in_chunks
from torch_erm.implicit.hypothesis import Hypothesis, Linear, Network, learn_statistics, linked_copy
from torch_erm.implicit.objective import Bound, Objective
from torch_erm.implicit.optimum import Optimum, refine
from torch_erm.implicit.system import System
from torch_erm.losses import LossLike
from torch_erm.penalties.base import Regulariser
from torch_erm.problem.layout import Params
from torch_erm.problem.problem import Problem
from torch_erm.problem.statement import Sample, Statement
from torch_erm.solvers import Solver
from torch_erm.stacked import pick
from torch_erm.status import STATUSES, Status
from torch_erm.training import verdict
from torch_erm.training.environment import Device, isolated, resolve_device
from torch_erm.training.lookup import needs_lookup
from torch_erm.training.options import Init, Options
from torch_erm.training.rows import Stack, first_of, read_stack, read_weights
from torch_erm.training.task import Task, bind, check_module, prepare


def argmin(
    model: nn.Module,
    loss: LossLike,
    data: Any,
    *,
    weights: Any = None,
    penalty: Any = None,
    constraint: Any = None,
    solver: Solver[Any] | None = None,
    restarts: int | None = None,
    init: Init = None,
    classes: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    device: Device = None,
    seed: int | Each = 0,
    compile: bool | None = None,
) -> dict[str, Tensor]:
    """The parameters and learned buffers that `fit` would find, by name. `model` is only read.

    Autograd differentiates them in x, y, `weights`, strengths, radii, bounds, and any tensor that
    the loss holds or closes over. With `Each`, every tensor has a first axis of fits.

    A fit that is not a strict local minimiser raises `DerivativeError`, as do second derivatives.

    >>> import torch_erm as erm
    >>> strength = torch.tensor(2 / 3, dtype=torch.float64, requires_grad=True)
    >>> model, ridge = erm.Affine(1, bias=False), erm.penalties.L2(strength)
    >>> params = erm.argmin(model, erm.losses.squared, ([1, 2, 3], [1, 2, 2]), penalty=ridge)
    >>> params["weight"].sum().backward()
    >>> round(strength.grad.item(), 6)
    -0.073333
    """
    options = Options(
        data,
        weights=weights,
        penalty=penalty,
        constraint=constraint,
        solver=solver,
        restarts=restarts,
        init=init,
        classes=classes,
        tol=tol,
        max_steps=max_steps,
        seed=seed,
        compile=compile,
    )
    check_module(model)
    fits, where = count_fits(options.per_fit_arguments()), resolve_device(device, model)
    with isolated(options.seeds[0], where):
        task = prepare(model, loss, options, where)
        check_differentiable("argmin", task)
        with torch.enable_grad():
            s = task.statement
            parts = [
                bound(given, task) if isinstance(given, Regulariser) else own
                for given, own in (
                    (penalty, (s.penalty, s.penalised)),
                    (constraint, (s.constraint, s.constrained)),
                )
            ]
            found = minimisers(model, task, options, fits, _sample_with_graph(task, options), parts)
    each = [own.params() for own in found]
    return each[0] if fits is None else {n: torch.stack([p[n] for p in each]) for n in each[0]}


class Minimiser(NamedTuple):
    hypothesis: Hypothesis
    theta: Tensor
    statistics: Params
    dtypes: dict[str, torch.dtype]

    def params(self) -> Params:
        """In the module's precision. They have a graph only where autograd is on."""
        named = self.hypothesis.named(self.theta) | self.statistics
        return {n: t.to(self.dtypes.get(n, t.dtype), copy=True) for n, t in named.items()}


def check_differentiable(function: str, task: Task) -> None:
    check_supported(function, task)
    if task.statement.structure.stochastic:
        raise DerivativeError(
            "the model trains differently from how it is evaluated, as with dropout or "
            "BatchNorm, so its fit minimises no fixed objective. Put those layers in eval mode."
        )


def bound(part: Regulariser | None, task: Task) -> Bound:
    """A penalty or constraint with a graph to its settings, even where its strength is zero."""
    return bind(part and part.current(), task.statement.module, task.statement.structure)


def minimisers(
    model: nn.Module,
    task: Task,
    options: Options,
    fits: int | None,
    train: Sample,
    parts: list[Bound],
    derivatives: bool = True,
) -> list[Minimiser]:
    """Each fit of `task`, with a graph to `train` and `parts`, which stand for the task's own."""
    found, dtype = {}, task.predictor.form.dtype
    for members, batch in solve_in_chunks(task, options, fits or 1):
        with torch.no_grad():
            codes = batch.solution().status.tolist()
            fitted = batch.problem.parameters(batch.run.outcome.point[batch.run.winners()])
        s = batch.task.statement
        starts = s.layout.flatten(fitted, torch.float64)
        for index, fit in enumerate(members.tolist()):
            one, problem, theta = torch.tensor([fit]), batch.problem, starts[index]
            if len(members) > 1:
                problem = problem.select(torch.tensor([index]))
            rows = pick(train, one)
            hypothesis, statistics = _hypothesis(model, s, rows, dtype)
            with _naming(None if fits is None else fit):
                _check_converged(STATUSES[codes[index]])
                if derivatives:
                    own = [(part and part.select(one), names) for part, names in parts]
                    data = rows.x[0], rows.y[0], rows.weights[0]
                    objective = Objective.of(s, hypothesis, data, own)
                    lender = problem if _spans(problem, s) else None
                    theta = _attached(refine(objective, theta, lender, rough=True))
            found[fit] = Minimiser(hypothesis, theta, statistics, s.layout.dtypes)
    return [found[fit] for fit in range(len(found))]


@contextlib.contextmanager
def _naming(fit: int | None) -> Iterator[None]:
    try:
        yield
    except DerivativeError as error:
        if fit is not None:
            error.args = (f"in fit {fit}, {error}",)
        raise


def _hypothesis(
    model: nn.Module, s: Statement, rows: Sample, dtype: torch.dtype
) -> tuple[Hypothesis, Params]:
    if s.structure.linear and not s.structure.learners:
        return Linear(s, s.module, dtype), {}
    module, x = linked_copy(s.module, model), rows.x[0]
    statistics = learn_statistics(module, s.structure.learners, x.to(dtype), rows.weights[0])
    if s.structure.linear:
        return Linear(s, module, dtype), statistics
    return Network(s, module, dtype, x, widen=True), statistics


def _spans(problem: Problem, s: Statement) -> bool:
    """Whether the forward solve's coordinates reach every parameter."""
    if not is_whitened(problem, s):
        return False
    assert problem.linear is not None
    assert problem.linear.whitened is not None
    return int(problem.linear.whitened.rank) * s.outputs == s.layout.size


def _check_converged(status: Status) -> None:
    if not status.converged:
        advice = verdict.ADVICE.get(status, "")
        raise DerivativeError(f"the fit did not converge, and ended {status}: {advice}")


def _sample_with_graph(task: Task, options: Options) -> Sample:
    """The training rows again, where the user's tensors have a graph that `prepare` cut."""
    train, form, (x, y) = task.statement.train, task.predictor.form, options.data
    device = train.y.device
    for name, values in (("x", x), ("y", y)):
        own = first_of(values)
        if carries_derivative(values) and (not isinstance(own, Tensor) or needs_lookup(own)):
            raise DerivativeError(
                f"argmin has derivatives in {name} only if it is one dense tensor; join its parts "
                "into one, or detach them"
            )
    if carries_derivative(x):
        values = read_stack("x", x, lambda _, own: form.read("x", own, device)).values
        train = train.replace(x=values)
    if carries_derivative(y):
        if task.predictor.coding is not None:
            raise DerivativeError("y holds class labels, which have no derivative; detach it")
        values = read_stack("y", y, as_numbers).values
        train = train.replace(y=values.reshape(*values.shape[:2], -1).mT.to(device))
    if carries_derivative(options.weights):
        lengths = read_stack("weights", options.weights, as_numbers).lengths
        shares = read_weights("weights", options.weights, "x", Stack(train.x, lengths))
        train = train.replace(weights=shares.to(device))
    return train


def _attached(optimum: Optimum) -> Tensor:
    """The minimiser, which moves so as to keep the residual at zero when anything else does."""
    residual = optimum.residual
    parts = (residual.of_risk, residual.of_rest, residual.held)
    varying = [depends_on_more_than(part, residual.at) for part in parts]
    if not any(varying):
        return optimum.theta.detach()
    if optimum.system.redundant and varying[2]:
        mix = noise(residual.held, len(residual.held))
        apart, in_all = (
            sensitivity(own @ residual.held, residual.at)
            for own in (optimum.system.forceless(mix), mix)
        )
        if apart > 1e-5 * in_all:
            raise DerivativeError(
                "tied rows lie on a kink of the loss, so the minimiser has no derivative in their "
                "x or y. Merge them into one weighted row, detach x and y, or use a smooth loss."
            )
    # A part that depends on the parameters alone would cost a pass over the data for nothing.
    of_risk, of_rest, held = (p if v else p.detach() for p, v in zip(parts, varying, strict=True))
    response = _Response.apply(torch.cat([of_risk + of_rest, held]), optimum.system)
    return optimum.theta.detach() + response[: len(optimum.theta)]


class _Response(torch.autograd.Function):
    """Zero, with the derivative `-system⁻¹`."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, system: System) -> Tensor:
        ctx.system = system
        ctx.save_for_backward(residual)
        return torch.zeros_like(residual)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return _respond(ctx, tangents[0], [])

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor, None]:
        return _respond(ctx, slopes[0], ctx.saved_tensors), None


def _respond(ctx: Any, force: Tensor, sources: Any) -> Tensor:
    with torch.no_grad(), torch.autocast(force.device.type, enabled=False):
        response = -ctx.system.solve(force.detach())
    return _Final.apply(response, force, *sources)


class _Final(torch.autograd.Function):
    """A first derivative, which refuses to be differentiated in anything that it came from."""

    @staticmethod
    def forward(ctx: Any, derivative: Tensor, *_: Tensor) -> Tensor:
        return derivative.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise DerivativeError(
            "argmin has first derivatives only; for second ones, take finite differences of them"
        )

    jvp = backward
