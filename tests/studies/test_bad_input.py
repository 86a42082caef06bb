import numpy as np
import pytest
import torch
from torch import nn

import torch_erm as erm
from tests.studies.helpers import Own
from torch_erm import Each, data, losses, penalties

MODEL, LINE = erm.Affine(3), data.LinearGaussian([1.0, 0.0, 0.0])
X, Y = LINE.sample(30, torch.Generator().manual_seed(0))
RARE = X, ["common"] * 29 + ["rare"]
GROUPS, CLASSES = np.arange(30) % 4, data.GaussianClasses([1.0, 0.0, 0.0])


def call(study, source=(X, Y), *arguments, model=MODEL, loss=losses.squared, **keywords):
    return lambda: getattr(erm, study)(model, loss, source, *arguments, **keywords)


def curve(source=(X, Y), sizes=(10,), **keywords):
    return call("learning_curve", source, sizes, **keywords)


def folds(count=3, source=(X, Y), **keywords):
    return call("cross_validate", source, count, **keywords)


class Stubborn(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return (x @ self.weight).tanh()


CASES = [
    (curve(sizes=[10, 25]), "sizes go up to 25, but only 24 rows"),
    (curve(weights=np.arange(30) < 10), "only 8 rows"),
    (curve(sizes=[]), "sizes is empty"),
    (curve(sizes=10), "sizes must be a list"),
    (curve(sizes=[0]), "at least 1"),
    (curve(LINE, [10, 1.0]), "a distribution has no fractions"),
    (curve(test_size=30), "leaves none"),
    (curve(test=(X, Y), test_size=5), "not both"),
    (curve(RARE, loss=losses.logistic), "'rare' is too rare"),
    (curve((X, Y > 0), [1], loss=losses.logistic), "too few to stratify"),
    (curve(LINE, stratify=True), "stratify= needs a data set"),
    (curve(LINE, weights=Y), "weights= needs a data set"),
    (curve(data.NoisyCurve), "pass an instance"),
    (curve(Own(lambda x, y: (x, y[1:]))), r"Own.sample\(10\) returned .* \(10, 3\) and \(9,\)"),
    (curve(Own(lambda x, y: (x.T, y))), "one row per example"),
    (curve(Own(lambda x, y: x)), "result of Own.sample must be a pair"),
    (curve(Own(lambda x, y: (x, y / 0))), "infinite value in row 0"),
    (curve(penalty=penalties.L2(Each([1, 2]))), "is an Each"),
    (curve(epochs=3), "unexpected keyword 'epochs'"),
    (curve(checkpoint=__file__), "is a file"),
    (folds(31), "folds=31 needs that many rows; there are 30"),
    (folds(5, groups=GROUPS), "that many groups; there are 4"),
    (folds(30, ordered=True), "one more block"),
    (folds(2, ordered=True, gap=10), "no rows to train on"),
    (folds(1), "at least 2"),
    (folds(3, RARE, loss=losses.logistic), "'rare' is too rare to stratify: it has 1 row"),
    (folds(3, (X, ["a"] * 30), loss=losses.logistic), "only one class, 'a'"),
    (folds(3, (X, Y[1:])), "y has 29 rows, but x has 30"),
    (folds(3, (X.index_fill(0, torch.tensor(17), torch.nan), Y)), "x has NaN in row 17, column 0"),
    (folds(3, (X, Y.index_fill(0, torch.tensor(17), torch.nan))), "y has NaN in row 17"),
    (folds(3, (X[:0], Y[:0])), "no rows"),
    (folds(groups=GROUPS[1:]), "groups has 29 rows"),
    (folds([([0, 1], [1, 2])]), "row 1 in both"),
    (folds([([0, 1], [30])]), "from 0 to 29"),
    (folds(np.arange(30) % 3, groups=GROUPS), "group 0 in both"),
    (folds(GROUPS, ordered=True), "do not come before"),
    (folds(inner=3), "need a choice"),
    (folds(inner=21, penalty=penalties.L2(Each([1, 2]))), "inner=21 needs that many rows"),
    (folds(3, LINE), "needs a data set"),
    (call("compare", model=[MODEL]), "map names to modules"),
    (call("compare", model={1: MODEL, 2: erm.Affine(2)}), "in_features=2"),
    (call("compare", model={1: (MODEL, penalties.L2(1))}), "in a dict"),
    (call("compare", model={1: (MODEL, {"seed": 1})}), "the same for all models"),
    (call("compare", model={1: MODEL}, n=10), "n= needs a distribution"),
    (call("bias_variance", LINE), "needs n="),
    (call("bias_variance", n=25), "only 24 rows"),
    (call("bias_variance", loss=losses.absolute), "only squared risk"),
    (call("excess_risk", n=10), "needs a distribution that knows its best predictor h₀"),
    (call("excess_risk", Own(), 10), "needs the best predictor h₀ .* Own has none"),
    (call("excess_risk", CLASSES, 10, loss=losses.absolute), "h₀ for absolute loss"),
    (call("excess_risk", CLASSES, 10, loss=losses.logistic, classes=[1, -1]), "sorted order"),
    (call("uniform_deviation", LINE, 10), "Pass a constraint"),
    (
        call("uniform_deviation", LINE, 10, constraint=penalties.L2Ball(1)),
        r"leaves \['bias'\] free",
    ),
    (call("population_risk", n=10), "n= needs a distribution"),
]


@pytest.mark.parametrize(("study", "message"), CASES, ids=[message for _, message in CASES])
def test_the_cause_is_named_before_any_fit(study, message, no_fits):
    with pytest.raises((ValueError, TypeError), match=message):
        study()


def test_weights_that_cannot_be_redrawn_are_not_carried_over():
    with pytest.raises(ValueError, match="cannot redraw"):
        folds(model=Stubborn())()
