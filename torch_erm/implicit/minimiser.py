"""The minimiser as a differentiable function."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_erm.data.tables import as_numbers
from torch_erm.each import Each, count_fits
from torch_erm.implicit.autograd import carries_derivative, depends_on_more_than
from torch_erm.implicit.errors import DerivativeError
from torch_erm.implicit.fits import is_whitened, require_tensors, solve_in_chunks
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
from torch_erm.status import Status
from torch_erm.training import verdict
from torch_erm.training.driver import STATUSES
from torch_erm.training.environment import Device, isolated, resolve_device
from torch_erm.training.options import Init, Options
from torch_erm.training.rows import Stack, read_stack, read_weights
from torch_erm.training.task import Task, _bind, check_module, prepare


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
    return Minimiser(model, task, options, fits)(penalty, constraint)


class Minimiser:
    """`argmin` of a prepared task."""

    def __init__(self, model: nn.Module, task: Task, options: Options, fits: int | None) -> None:
        require_tensors("argmin", task)
        if task.statement.structure.stochastic:
            raise DerivativeError(
                "the model trains differently from how it is evaluated, as with dropout or "
                "BatchNorm, so its fit minimises no fixed objective. Put those layers in eval mode."
            )
        self.model, self.task, self.options, self.fits = model, task, options, fits

    def __call__(self, penalty: Any, constraint: Any) -> Params:
        """`penalty` and `constraint` are the task's, as the user gave them."""
        s, options, recording = self.task.statement, self.options, torch.is_grad_enabled()
        with isolated(options.seeds[0], s.train.y.device), torch.enable_grad():
            parts = [
                _bind(
                    given.current() if isinstance(given, Regulariser) else own,
                    s.module,
                    s.structure,
                )
                for given, own in ((penalty, options.penalty), (constraint, options.constraint))
            ]
            found = dict(self._each(_sample_with_graph(self.task, options), parts))
            params = found[0]
            if self.fits is not None:
                params = {
                    n: torch.stack([found[fit][n] for fit in range(self.fits)]) for n in params
                }
        return params if recording else {name: value.detach() for name, value in params.items()}

    def _each(self, train: Sample, parts: list[Bound]) -> Iterator[tuple[int, Params]]:
        for members, batch in solve_in_chunks(self.task, self.options, self.fits or 1):
            with torch.no_grad():
                solution = batch.solution()
                fitted = batch.problem.parameters(batch.run.outcome.point[batch.run.winners()])
            s = batch.task.statement
            starts = s.layout.flatten(fitted, torch.float64)
            for index, fit in enumerate(members.tolist()):
                one, problem = torch.tensor([fit]), batch.problem
                if len(members) > 1:
                    problem = problem.select(torch.tensor([index]))
                own = [(part and part.select(one), names) for part, names in parts]
                try:
                    _check_converged(STATUSES[int(solution.status[index])])
                    yield fit, self._one(s, pick(train, one), own, starts[index], problem)
                except DerivativeError as error:
                    if self.fits is None:
                        raise
                    raise DerivativeError(f"in fit {fit}, {error}") from None

    def _one(
        self, s: Statement, train: Sample, parts: list[Bound], start: Tensor, problem: Problem
    ) -> Params:
        x, weights, dtype = train.x[0], train.weights[0], self.task.predictor.form.dtype
        module, statistics = s.module, {}
        if s.structure.learners or not s.structure.linear:
            module = linked_copy(module, self.model)
            statistics = learn_statistics(module, s.structure.learners, x.to(dtype), weights)
        hypothesis: Hypothesis = (
            Linear(s, module, dtype) if s.structure.linear else Network(s, module, dtype, x, True)
        )
        objective = Objective.of(s, hypothesis, (x, train.y[0], weights), parts)
        theta = _attached(refine(objective, start, problem if _spans(problem, s) else None))
        params = hypothesis.named(theta).items()
        return {name: value.to(s.layout.dtypes[name]) for name, value in params} | statistics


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
