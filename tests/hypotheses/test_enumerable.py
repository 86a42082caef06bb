import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from torch import nn

import torch_erm as erm
from tests.capacity.helpers import boxes, half_lines
from torch_erm import Each, losses

ROWS = st.tuples(st.integers(0, 3), st.integers(0, 3), st.sampled_from([-1, 1]), st.integers(0, 3))


@settings(max_examples=15)
@given(st.lists(ROWS, min_size=1, max_size=7))
def test_fits_are_exact(fit, rows):
    table = torch.tensor(rows).double()
    x, y, weights = table[:, :2], table[:, 2], table[:, 3] + (torch.arange(len(rows)) == 0)
    for model, own, labellings in [
        (erm.Thresholds(), x[:, :1], half_lines(x[:, :1], False)),
        (erm.Intervals(signed=True), x[:, :1], boxes(x[:, :1])),
        (erm.Stumps(2), x, half_lines(x, True)),
        (erm.Rectangles(2), x, boxes(x)),
    ]:
        result = fit(model, losses.zero_one, (own, y), weights=weights, classes=[-1, 1])
        least = ((torch.tensor(list(labellings)) != y).double() @ weights).min() / weights.sum()
        assert result.status is erm.Status.OPTIMAL
        assert result.train_risk == pytest.approx(least)
        wrong = (model(own)[:, 0] > 0) != (y > 0)
        assert wrong.double() @ weights / weights.sum() == pytest.approx(least)


@pytest.mark.parametrize("start", [torch.tensor(1.0), torch.tensor(1.7e18, dtype=torch.float64)])
def test_neighbouring_floats_are_separated(fit, start):
    x = [start]
    for _ in range(2):
        x.append(torch.nextafter(x[-1], 2 * start))
    for model, y in [(erm.Thresholds(), [0, 1, 1]), (erm.Intervals(), [0, 1, 0])]:
        assert fit(model, losses.zero_one, (torch.stack(x), y)).train_risk == 0


def test_a_finite_class_of_modules_with_three_classes(fit):
    members, x = (
        [nn.Sequential(nn.Linear(2, 3), nn.Dropout()) for _ in range(6)],
        torch.randn(50, 2),
    )
    y = members[4][0](x).argmax(1)
    result = fit(erm.FiniteClass(members), losses.zero_one, (x, y), classes=[0, 1, 2])
    assert (int(result.model.index.detach()), result.train_risk) == (4, 0)
    assert members[0].training
    assert members[0][0].weight.requires_grad


def test_a_finite_class_under_a_regression_loss(fit):
    x = torch.randn(20)
    lines = erm.FiniteClass([lambda x, slope=slope: slope * x for slope in range(5)])
    assert fit(lines, losses.squared, (x, 2.8 * x)).predict([1.0]).item() == 3


def test_many_fits_equal_each_alone(fit_many):
    x, y = torch.randn(30, 2), torch.randn(4, 30).sign()
    fits = fit_many(erm.Stumps(2), losses.zero_one, (x, Each(y)), init="fresh")
    alone = [erm.fit(erm.Stumps(2), losses.zero_one, (x, own)).train_risk for own in y]
    assert fits.train_risk.tolist() == pytest.approx(alone)


def test_a_convex_hull_agrees_with_a_linear_program(fit):
    rules = [lambda x, j=j: x[:, j].sign() for j in range(4)]
    x = torch.randn(60, 4).double()
    y = (x.sum(1) + torch.randn(60)).sign()
    result = fit(erm.ConvexHull(rules), losses.hinge, (x, y), constraint=erm.penalties.Simplex(2.5))
    rows = torch.cat([-y[:, None] * x.sign(), -torch.eye(60)], 1).numpy()
    best = linprog([0] * 4 + [1 / 60] * 60, rows, [-1] * 60, [[1] * 4 + [0] * 60], [2.5])
    assert result.train_risk == pytest.approx(best.fun, abs=1e-7)
    weight = fit(erm.ConvexHull(rules), losses.exponential, (x, y)).model.weight.detach()
    assert (weight.min() >= 0, float(weight.sum())) == (True, pytest.approx(1))


def test_bad_members():
    with pytest.raises(ValueError, match="at least one"):
        erm.FiniteClass([])
    with pytest.raises(TypeError, match="function 1 is 3"):
        erm.FiniteClass([abs, 3])
    with pytest.raises(ValueError, match="function 1 has no finite value in row 0"):
        erm.fit(erm.FiniteClass([abs, torch.log]), losses.squared, ([-1.0, 1.0], [0, 1]))
