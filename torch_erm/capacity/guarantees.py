"""Every bound on a fitted predictor's risk whose assumptions hold, and the best of them."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch_erm import losses
from torch_erm.capacity import claims
from torch_erm.capacity.bounds import failure_chance
from torch_erm.capacity.certificate import Bound, Certificate
from torch_erm.capacity.claims import Case, Claim
from torch_erm.capacity.evidence import Evidence, Inapplicable, in_memory
from torch_erm.checks import whole_number
from torch_erm.data.streams import is_pair, open_data
from torch_erm.losses import LossLike
from torch_erm.status import Status
from torch_erm.training.environment import isolated, resolve_device
from torch_erm.training.result import Result

_ON_TRAINING_ROWS = {
    "finite class": claims.finite_class,
    "VC": claims.vc,
    "Rademacher": claims.rademacher,
    "margin": claims.margin,
}


def certify(
    result: Result,
    delta: float = 0.05,
    *,
    loss: LossLike | None = None,
    loss_range: tuple[float, float] | None = None,
    data: Any = None,
    test: Any = None,
    validation: Any = None,
    candidates: int | None = None,
    test_used: bool | None = None,
    fixed_in_advance: bool = False,
) -> Certificate:
    """Upper bounds on the risk of `result.model` that hold with probability `1 - delta`.

    Args:
        loss: the loss whose risk to bound. By default 0-1 loss for a classifier, else the fit's.
        loss_range: the least and greatest possible loss of a row, for a loss of your own.
        data, test, validation: the rows, if not those that the result refers to. A loaded result
            refers to none.
        candidates: how many fits, all planned beforehand, this one was chosen from. By default
            the size of its `fit_many` call, or 1.
        test_used: whether the test rows guided any other choice, which voids their bound. By
            default that is assumed only if a callback, which sees their risk, stopped the fit.
        fixed_in_advance: whether the module's frozen parameters, buffers and other stored data were
            made without the training rows, as pretrained ones are. Their bounds need that.

    >>> import torch, torch_erm as erm
    >>> x = torch.rand(1000)
    >>> certificate = certify(erm.fit(erm.Thresholds(), losses.zero_one, (x, x > 0.3)))
    >>> certificate.best.name, round(certificate.value, 3)
    ('VC', 0.014)
    """
    if not isinstance(result, Result):
        raise TypeError(f"result must be that of one fit, not {type(result).__name__}")
    delta, call, predictor = failure_chance(delta), result.call, result._predictor
    among = whole_number("candidates", call.among if candidates is None else candidates)
    if loss_range is not None:
        loss_range = (float(loss_range[0]), float(loss_range[1]))
        if not loss_range[0] < loss_range[1]:
            raise ValueError(f"loss_range must be (low, high) with low < high, not {loss_range}")
    if loss is None:
        classifies = result.classes is not None or "zero_one" in result.train_metrics
        loss = losses.zero_one if classifies and loss_range is None else call.loss
    if loss is None:
        raise ValueError("this result no longer has its loss; pass a bounded loss=")

    def read(name: str, given: Any, argument: str) -> Evidence | None:
        own = getattr(call, name)
        if (rows := in_memory(name, own if given is None else given)) is None:
            return None
        evidence = Evidence.of(name, rows, predictor, loss, loss_range)
        if (weights := getattr(call, argument)) is None:
            return evidence
        if given is None or _same(given, own):
            return evidence.weighted(argument, weights)
        objection = f"the fit had {argument}=, so these rows may not be draws from one distribution"
        return replace(evidence, objection=objection)

    with isolated(0, resolve_device(None, result.model)):
        train, held_out = read("data", data, "weights"), read("test", test, "test_weights")
        if (some := train or held_out) is None:
            raise ValueError(
                "this result refers to no rows that can be read whole, each once; pass data=, "
                "test= or both as pairs (x, y)"
            )
        objection = _test_objection(result, test, validation, test_used)
        seen = [("training", call.data), ("training", None if _same(data, call.data) else data)]
        seen += [("validation", validation)]
        seen += [("validation", None if call.data is None else call.validation)]
        sources = [(role, open_data(role, rows)) for role, rows in seen if rows is not None]
        case = Case(train, held_out, sources, objection, fixed_in_advance)
        found = {name: _attempt(method, case) for name, method in _ON_TRAINING_ROWS.items()}
        # Shares must not depend on the rows, so test rows keep theirs even if they prove copied.
        shares = sum(isinstance(own, Claim) for own in found.values())
        shares += held_out is not None and objection is None
        found = {"hold-out": _attempt(claims.hold_out, case)} | found
        rows = [_row(name, own, delta / among, shares) for name, own in found.items()]
    return Certificate(some.loss.name, some.loss_range, delta, among, tuple(rows))


def _test_objection(result: Result, test: Any, validation: Any, used: bool | None) -> str | None:
    """Why the test rows may have shaped the model, short of being among its other rows."""
    call, loaded = result.call, result.call.data is None
    if used:
        return "the test rows were used to choose something"
    # A loaded result remembers that it had validation rows, but not what they were.
    if loaded and call.validation is not None and validation is None:
        return "the test rows may be the fit's validation rows; pass validation= to check"
    watched = result.test_risk is not None and (test is None or loaded or _same(test, call.test))
    stopped = result.status is Status.EARLY_STOPPED and call.validation is None
    if used is None and watched and stopped:
        return "a callback stopped the fit; if it ignored the test risk, pass test_used=False"
    return None


def _same(given: Any, own: Any) -> bool:
    return given is own or (is_pair(given) and is_pair(own) and all(map(operator.is_, given, own)))


def _attempt(method: Callable[[Case], Claim], case: Case) -> Claim | str:
    try:
        return method(case)
    except Inapplicable as reason:
        return str(reason)


def _row(name: str, claim: Claim | str, delta: float, shares: int) -> Bound:
    if isinstance(claim, str):
        return Bound(name, claim)
    low, high = claim.evidence.loss_range
    units = (claim.risk(delta), claim.risk(delta / shares), claim.evidence.mean)
    value, joint, empirical = (float(low + (high - low) * unit) for unit in units)
    rows, vacuous = claim.evidence.rows, value >= high
    assumptions = claim.assumptions
    # Chance and oversampling leave the same trace, so only the user can tell them apart.
    if repeats := claim.evidence.repeats:
        assumptions += f"; {repeats:,} rows repeat by chance, not by resampling"
    return Bound(name, claim.note, assumptions, value, joint, empirical, rows, vacuous)
