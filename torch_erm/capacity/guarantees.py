"""Every bound on a fitted predictor's risk whose assumptions hold."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_erm import losses
from torch_erm.capacity import bounds
from torch_erm.capacity.anatomy import Anatomy, KernelMachine
from torch_erm.capacity.certificate import Bound, Certificate
from torch_erm.capacity.evidence import Evidence, Inapplicable
from torch_erm.capacity.leaks import copied_rows, standardised
from torch_erm.capacity.margins import Ladder, Rung
from torch_erm.capacity.norms import norm_bounds
from torch_erm.capacity.signs import sign_blocks
from torch_erm.checks import whole_number
from torch_erm.estimates import clopper_pearson, mean_estimate
from torch_erm.hypotheses import FiniteClass, Polynomial
from torch_erm.hypotheses.enumerable import Enumerable
from torch_erm.losses import LossLike
from torch_erm.problem.modules import input_of
from torch_erm.training.environment import isolated, resolve_device
from torch_erm.training.predictor import Predictor
from torch_erm.training.result import Result

_DRAWS = 64
_FIXED_CLASS = "i.i.d. rows, and a class, fixed layers and preprocessing chosen without them"


def certify(
    result: Result,
    delta: float = 0.05,
    *,
    loss: LossLike | None = None,
    loss_range: tuple[float, float] | None = None,
    data: Any = None,
    test: Any = None,
    candidates: int | None = None,
    test_used: bool = False,
) -> Certificate:
    """Upper bounds on the risk of `result.model` that hold with probability `1 - delta`.

    Args:
        loss: the loss whose risk to bound. By default 0-1 loss for a classifier, else the fit's.
        loss_range: the least and greatest possible loss of a row, for a loss of your own.
        data, test: the training and test rows, if not those of the fit. A loaded result needs them.
        candidates: how many fits, all planned beforehand, this one was chosen from. By default
            the size of its `fit_many` call, or 1.
        test_used: whether the test rows guided any other choice, which voids their bound.

    >>> import torch_erm as erm
    >>> x = torch.linspace(0, 1, 1000)
    >>> certificate = certify(erm.fit(erm.Thresholds(), losses.zero_one, (x, x > 0.3)))
    >>> certificate.best.name, round(certificate.value, 3)
    ('VC', 0.014)
    """
    if not isinstance(result, Result):
        raise TypeError(f"result must be that of one fit, not {type(result).__name__}")
    delta, call = bounds.failure_chance(delta), result.call
    among = getattr(call, "among", 1) if candidates is None else candidates
    among = whole_number("candidates", among)
    if loss_range is not None:
        loss_range = (float(loss_range[0]), float(loss_range[1]))
        if not loss_range[0] < loss_range[1]:
            raise ValueError(f"loss_range must be (low, high) with low < high, not {loss_range}")
    if loss is None:
        classifies = result.classes is not None or "zero_one" in result.train_metrics
        loss = losses.zero_one if classifies else call.loss
    if loss is None:
        raise ValueError("this result no longer has its loss; pass a bounded loss=")

    def read(name: str, given: Any, own: Any, weights: Any) -> Evidence | None:
        if given is None and own is None:
            return None
        rows, weights = (own, weights) if given is None or _same(given, own) else (given, None)
        return Evidence.of(name, rows, weights, result._predictor, loss, loss_range)

    with isolated(0, resolve_device(None, result.model)):
        train = read("data", data, call.data, call.weights)
        held_out = read("test", test, call.test, call.test_weights)
        if (some := train or held_out) is None:
            raise ValueError("this result no longer has its rows; pass data=, test= or both")
        replaced = None if data is None or _same(data, call.data) else call.data
        case = _Case(result._predictor, train, held_out, replaced, call.validation, test_used)
        outcomes = {name: _attempt(method, case) for name, method in _METHODS.items()}
        # Shares must not depend on the rows, so a test set keeps its own even if it proves void.
        shares = sum(
            isinstance(own, _Claim) for name, own in outcomes.items() if name != "hold-out"
        )
        shares += held_out is not None and not test_used
        rows = [_row(name, own, delta / among, shares) for name, own in outcomes.items()]
    return Certificate(some.loss.name, some.loss_range, delta, tuple(rows))


def _same(given: Any, own: Any) -> bool:
    pairs = isinstance(given, tuple | list) and isinstance(own, tuple)
    return pairs and all(a is b for a, b in zip(given, own, strict=False))


class _Claim(NamedTuple):
    evidence: Evidence
    risk: Callable[[float], float]
    """The bound for a given δ, on the scale where losses lie in [0, 1]."""
    note: str
    assumptions: str = _FIXED_CLASS


@dataclass
class _Case:
    predictor: Predictor
    train: Evidence | None
    test: Evidence | None
    replaced: Any
    """The fit's own training data, if `data=` took their place."""
    validation: Any
    test_used: bool

    @functools.cached_property
    def sample(self) -> Evidence:
        if self.train is None:
            raise Inapplicable("it needs the training rows; pass data=")
        self.train.require_independence(self.predictor, "weights")
        return self.train

    @functools.cached_property
    def empirical(self) -> float:
        return float(self.sample.unit_losses(self.sample.scores).mean())

    @functools.cached_property
    def anatomy(self) -> Anatomy:
        return Anatomy.of(self.predictor.module, self.sample.x)

    def require_fixed(self, harmless: list[Any]) -> None:
        for layer in self.anatomy.learned:
            if not any(layer is other for other in harmless):
                part = "centres" if isinstance(layer, KernelMachine) else "statistics"
                raise Inapplicable(
                    f"the class is not fixed in advance: the {part} of {type(layer).__name__} "
                    "come from data"
                )

    @functools.cached_property
    def prescaled(self) -> bool:
        return standardised(self.sample.x)

    def require_raw_inputs(self) -> None:
        if self.prescaled:
            raise Inapplicable(
                "the class is not fixed in advance: x was standardised with its own statistics"
            )

    def ladder(self) -> Ladder:
        anatomy = self.anatomy
        if not anatomy.layers:
            raise Inapplicable("norm bounds are known only for linear classes and ReLU nets")
        if anatomy.outputs != 1:
            raise Inapplicable("norm bounds here need a model with one output")
        self.require_raw_inputs()
        # These two are measured by monomials and by the kernel, which no data change.
        self.require_fixed([f for f in anatomy.layers if isinstance(f, Polynomial | KernelMachine)])
        norms, bias = norm_bounds(anatomy, self.sample.x), anatomy.coefficients()[-1][1]
        if not all(math.isfinite(bound.norm * bound.rate) for bound in norms):
            raise Inapplicable("the norm of the weights or of the features overflows")
        return Ladder(norms, None if bias is None else float(bias.abs()), self.sample.rows)


def _hold_out(case: _Case) -> _Claim:
    test = case.test
    if test is None:
        raise Inapplicable("there are no test rows; pass test=")
    if case.test_used:
        raise Inapplicable("the test rows were used to choose something")
    test.require_independence(case.predictor, "test_weights")
    for role, ours, theirs in _rows_that_shaped_the_model(case, test):
        if count := copied_rows(ours, theirs):
            raise Inapplicable(f"{count:,} of the {test.rows:,} test rows are among the {role}")
    others = [] if case.train is None else [case.train.x]
    if standardised(test.x, *others) or standardised(test.x):
        raise Inapplicable("x was standardised with statistics that include the test rows")
    values = test.unit_losses(test.scores)

    def risk(delta: float) -> float:
        return mean_estimate(values, (0, 1), delta=delta, binary=test.binary, side="upper").high

    note = f"hedged capital on {test.rows:,} test rows"
    if test.binary:
        note = f"Clopper-Pearson, for {int(values.sum()):,} errors in {test.rows:,} test rows"
    return _Claim(
        test, risk, note, "i.i.d. test rows that guided no choice, preprocessing included"
    )


def _rows_that_shaped_the_model(case: _Case, test: Evidence) -> list[tuple[str, Tensor, Tensor]]:
    """Each set of rows, beside the test rows in the same form."""
    module, found = case.predictor.module, []
    if case.train is not None:
        found.append(("training rows", case.train.x, test.x))
    if case.replaced is not None:
        found.append(("training rows", case.predictor.read(case.replaced[0]), test.x))
    if isinstance(case.validation, tuple | list):
        found.append(("validation rows", case.predictor.read(case.validation[0]), test.x))
    for layer in module.modules():
        if isinstance(layer, KernelMachine):
            inputs = input_of(module, layer, test.x)
            found.append(("kernel's centres", layer.centres.to(inputs.dtype), inputs))
    return found


def _finite_class(case: _Case) -> _Claim:
    module = case.predictor.module
    if not isinstance(module, FiniteClass):
        raise Inapplicable("the class is not a FiniteClass")
    case.require_raw_inputs()
    n, empirical, size = case.sample.rows, case.empirical, module.size

    def risk(delta: float) -> float:
        if case.sample.binary:
            return clopper_pearson(round(empirical * n), n, delta / size, "upper")[1]
        return empirical + bounds.finite_class_gap(size, n, delta)

    tail = "the binomial tail" if case.sample.binary else "Hoeffding's inequality"
    return _Claim(case.sample, risk, f"{tail}, with a union over {size:,} hypotheses")


def _vc(case: _Case) -> _Claim:
    sample, anatomy = case.sample, case.anatomy
    if not sample.binary:
        raise Inapplicable("it needs 0-1 loss, and one label per row")
    if isinstance(anatomy.module, FiniteClass):
        raise Inapplicable("only the size of this class is known, which the row above uses")
    if not anatomy.countable:
        raise Inapplicable("no upper bound on the VC dimension of this module is known")
    # Shifting or scaling the inputs of polynomials leaves the same set of functions.
    case.require_fixed(
        [*anatomy.preamble, *(f for f in anatomy.layers if isinstance(f, Polynomial))]
    )
    if not anatomy.absorbs_scaling:
        case.require_raw_inputs()
    n, errors = sample.rows, round(case.empirical * sample.rows)
    growth = functools.partial(anatomy.log_growth, shifted=anatomy.standardised or case.prescaled)
    bits = growth(n) / math.log(2)
    note = f"{errors:,} errors in {n:,} rows, on which there are at most 2^{bits:.1f} behaviours"
    return _Claim(sample, functools.partial(bounds.growth_risk, errors, n, growth), note)


def _rademacher(case: _Case) -> _Claim:
    sample, module = case.sample, case.predictor.module
    if isinstance(module, Enumerable):
        if not case.anatomy.absorbs_scaling:
            case.require_raw_inputs()

        def centred(scores: Tensor) -> Tensor:
            return sample.unit_losses(scores) - 0.5

        blocks = sign_blocks(sample.rows, _DRAWS, 0, sample.x.device)
        suprema = torch.cat([module.maximise(sample.x, centred, signs)[0] for signs in blocks])
        complexity = max(float(suprema.mean()) / sample.rows, 0.0)
        return _Claim(
            sample,
            lambda delta: (
                case.empirical + bounds.rademacher_gap(complexity, sample.rows, delta, _DRAWS)
            ),
            f"complexity {complexity:.3g}, from exact suprema for {_DRAWS} sign draws",
        )
    if math.isinf(sample.loss.lipschitz):
        raise Inapplicable(
            f"{sample.loss.name} is not known to be Lipschitz, and a search for the complexity "
            "gives only a lower value"
        )
    low, high = sample.loss_range
    rungs = case.ladder().for_loss(case.empirical, sample.loss.lipschitz / (high - low))
    return _lowest(sample, rungs, "contraction, with a union over the {0.norm}")


def _margin(case: _Case) -> _Claim:
    sample = case.sample
    if not sample.binary or len(sample.scores) != 1:
        raise Inapplicable("it needs 0-1 loss, two classes and one score")
    ladder = case.ladder()
    rungs = ladder.for_margins(
        lambda margin: losses.ramp.values(sample.scores / margin, sample.y).mean()
    )
    note = "ramp risk {0.empirical:.3g} at margin {0.margin:.3g}, with a union over the {0.norm}"
    return _lowest(sample, list(rungs), note)


def _lowest(sample: Evidence, rungs: list[Rung], note: str) -> _Claim:
    typical = min(rungs, key=lambda rung: rung.risk(0.05))
    return _Claim(sample, lambda delta: min(r.risk(delta) for r in rungs), note.format(typical))


_METHODS = {
    "hold-out": _hold_out,
    "finite class": _finite_class,
    "VC": _vc,
    "Rademacher": _rademacher,
    "margin": _margin,
}


def _attempt(method: Callable[[_Case], _Claim], case: _Case) -> _Claim | str:
    try:
        return method(case)
    except Inapplicable as reason:
        return str(reason)


def _row(name: str, claim: _Claim | str, delta: float, shares: int) -> Bound:
    if isinstance(claim, str):
        return Bound(name, claim)
    evidence = claim.evidence
    mean = float(evidence.unit_losses(evidence.scores).mean())
    low, high = evidence.loss_range
    value, joint, empirical = (
        low + (high - low) * unit for unit in (claim.risk(delta), claim.risk(delta / shares), mean)
    )
    return Bound(
        name, claim.note, claim.assumptions, value, joint, empirical, evidence.rows, value >= high
    )
