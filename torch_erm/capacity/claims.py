"""Each kind of bound: when it applies to a fitted predictor, and what it then claims."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torch_erm import losses
from torch_erm.capacity import bounds
from torch_erm.capacity.anatomy import Anatomy, KernelMachine
from torch_erm.capacity.evidence import Evidence, Inapplicable, Inputs
from torch_erm.capacity.leaks import copied_rows, fingerprints, standardised
from torch_erm.capacity.margins import Ladder, Rung
from torch_erm.capacity.norms import norm_bounds
from torch_erm.capacity.signs import sign_blocks
from torch_erm.data.streams import Stream
from torch_erm.estimates import clopper_pearson, mean_estimate
from torch_erm.hypotheses import FiniteClass
from torch_erm.hypotheses.enumerable import Enumerable
from torch_erm.problem.modules import input_of

_DRAWS = 16


class Claim(NamedTuple):
    evidence: Evidence
    risk: Callable[[float], float]
    """The bound for a given δ, on the scale where losses lie in [0, 1]."""
    note: str
    assumptions: str = "i.i.d. rows, and a class and preprocessing chosen without them"


@dataclass
class Case:
    train: Evidence | None
    test: Evidence | None
    seen: list[tuple[str, tuple[Any, Any] | Stream]]
    """The rows that shaped the model, by role."""
    test_objection: str | None
    fixed_in_advance: bool
    """Whether the user vouches for the module's frozen tensors."""

    @functools.cached_property
    def sample(self) -> Evidence:
        if self.train is None:
            raise Inapplicable("it needs the training rows in memory; pass data=(x, y)")
        if not self.train.inputs.dense:
            raise Inapplicable("it needs training inputs that are one dense tensor")
        self.train.require_independence()
        return self.train

    @functools.cached_property
    def anatomy(self) -> Anatomy:
        return Anatomy.of(self.sample.inputs.module, self.sample.x)

    @functools.cached_property
    def prescaled(self) -> bool:
        others = [self.test.x] if self.test else []
        return standardised(self.sample.x) or standardised(self.sample.x, *others)

    def require_fixed(self, harmless: list[nn.Module], absorbs_scaling: bool = False) -> None:
        if reason := self.anatomy.dependence(harmless):
            raise Inapplicable(reason)
        if not self.fixed_in_advance and (stored := self.anatomy.stored):
            raise Inapplicable(
                f"the frozen {stored[0]!r} may come from these rows; if nothing that the module "
                "stores does, pass fixed_in_advance=True"
            )
        if not absorbs_scaling and self.prescaled:
            raise Inapplicable(
                "the class is not fixed in advance: x was standardised with its own statistics"
            )

    def ladder(self) -> Ladder:
        anatomy = self.anatomy
        if not anatomy.layers:
            raise Inapplicable("norm bounds are known only for linear classes and ReLU nets")
        if anatomy.outputs != 1:
            raise Inapplicable("norm bounds here need a model with one output")
        self.require_fixed(anatomy.harmless_to_norms)
        norms, bias = norm_bounds(anatomy, self.sample.x), anatomy.coefficients()[-1][1]
        if not all(math.isfinite(bound.norm * bound.rate) for bound in norms):
            raise Inapplicable("the norm of the weights or of the features overflows")
        return Ladder(norms, None if bias is None else float(bias.abs()), self.sample.rows)


def hold_out(case: Case) -> Claim:
    if (test := case.test) is None:
        raise Inapplicable("it needs test rows in memory; pass test=(x, y)")
    if case.test_objection:
        raise Inapplicable(case.test_objection)
    test.require_independence()
    _refuse_leaks(case, test)

    def risk(delta: float) -> float:
        return mean_estimate(
            test.losses, (0, 1), None, delta, binary=test.binary, side="upper"
        ).high

    note = f"hedged capital on {test.rows:,} test rows"
    if test.binary:
        note = f"Clopper-Pearson, with {int(test.losses.sum()):,} of {test.rows:,} test rows wrong"
    return Claim(test, risk, note, "i.i.d. test rows that guided no choice, preprocessing included")


def _refuse_leaks(case: Case, test: Evidence) -> None:
    def compare(role: str, ours: np.ndarray, theirs: np.ndarray) -> None:
        if count := copied_rows(ours, theirs):
            raise Inapplicable(f"{count:,} of the {test.rows:,} test rows are among the {role}")

    predictor, module, own = test.inputs.predictor, test.inputs.module, test.inputs.fingerprints
    others = []
    for role, source in case.seen:
        parts = (batch.x for batch in source.chunks()) if isinstance(source, Stream) else source[:1]
        prints = []
        for part in parts:
            rows = Inputs.of(predictor, part)
            prints.append(rows.fingerprints)
        compare(f"{role} rows", np.concatenate(prints), own)
        others += [rows.x] * (len(prints) == 1)
    for layer in module.modules():
        if isinstance(layer, KernelMachine):
            # Centres are kept in the precision in which they came, or in the module's.
            inputs = input_of(module, layer, test.x).float()
            compare("kernel's centres", fingerprints(layer.centres.float()), fingerprints(inputs))
    pools = [[], *([x] for x in others), others]
    if test.inputs.dense and any(standardised(test.x, *pool) for pool in pools):
        raise Inapplicable("x was standardised with statistics that include the test rows")


def finite_class(case: Case) -> Claim:
    sample, module = case.sample, case.anatomy.module
    if not isinstance(module, FiniteClass):
        raise Inapplicable("the class is not a FiniteClass")
    case.require_fixed([])
    n, size = sample.rows, module.size

    def risk(delta: float) -> float:
        if sample.binary:
            return clopper_pearson(int(sample.losses.sum()), n, delta / size, "upper")[1]
        return sample.mean + bounds.finite_class_gap(size, n, delta)

    tail = "the binomial tail" if sample.binary else "Hoeffding's inequality"
    return Claim(sample, risk, f"{tail}, with a union over {size:,} hypotheses")


def vc(case: Case) -> Claim:
    sample, anatomy = case.sample, case.anatomy
    if not sample.binary:
        raise Inapplicable("it needs 0-1 loss, and one label per row")
    if isinstance(anatomy.module, FiniteClass):
        raise Inapplicable("only the size of this class is known, and its own bound is sharper")
    if not anatomy.countable:
        raise Inapplicable("no upper bound on the VC dimension of this module is known")
    case.require_fixed(anatomy.harmless_to_counts, anatomy.absorbs_scaling)
    n, errors = sample.rows, int(sample.losses.sum())
    growth = functools.partial(anatomy.log_growth, shifted=anatomy.standardised or case.prescaled)
    bits = growth(n) / math.log(2)
    note = f"{errors:,} errors in {n:,} rows, on which there are at most 2^{bits:.1f} behaviours"
    return Claim(sample, functools.partial(bounds.growth_risk, errors, n, growth), note)


def rademacher(case: Case) -> Claim:
    sample, module = case.sample, case.anatomy.module
    if isinstance(module, Enumerable):
        case.require_fixed([], case.anatomy.absorbs_scaling)

        def centred(scores: Tensor) -> Tensor:
            return sample.unit_losses(scores) - 0.5

        blocks = sign_blocks(sample.rows, _DRAWS, 0, sample.x.device)
        suprema = torch.cat([module.maximise(sample.x, centred, signs)[0] for signs in blocks])
        complexity = max(float(suprema.mean()) / sample.rows, 0.0)

        def risk(delta: float) -> float:
            return sample.mean + bounds.rademacher_gap(complexity, sample.rows, delta, _DRAWS)

        note = f"complexity {complexity:.3g}, from exact suprema for {_DRAWS} sign draws"
        return Claim(sample, risk, note)
    if math.isinf(sample.loss.lipschitz):
        raise Inapplicable(
            f"{sample.loss.name} is not known to be Lipschitz, and a search for the complexity "
            "gives only a lower value"
        )
    low, high = sample.loss.range
    if math.isinf(high - low):
        raise Inapplicable(f"{sample.loss.name} is not bounded on every hypothesis of the class")
    low, high = sample.loss_range
    rungs = case.ladder().for_loss(sample.mean, sample.loss.lipschitz / (high - low))
    return _lowest(sample, rungs, "contraction, with a union over the {0.norm}")


def margin(case: Case) -> Claim:
    sample = case.sample
    if not sample.binary or len(sample.scores) != 1:
        raise Inapplicable("it needs 0-1 loss, two classes and one score")

    def ramp_risk(width: float) -> Tensor:
        return losses.ramp.values(sample.scores / width, sample.y).mean()

    note = "ramp risk {0.empirical:.3g} at margin {0.margin:.3g}, with a union over the {0.norm}"
    return _lowest(sample, list(case.ladder().for_margins(ramp_risk)), note)


def _lowest(sample: Evidence, rungs: list[Rung], note: str) -> Claim:
    typical = min(rungs, key=lambda rung: rung.risk(0.05))
    return Claim(sample, lambda delta: min(r.risk(delta) for r in rungs), note.format(typical))
