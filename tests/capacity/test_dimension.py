import math

import matplotlib.pyplot as plt
import pytest
import torch
from torch import nn

import torch_erm as erm
from tests.capacity.helpers import OpaqueLinear, Step, assert_realised
from torch_erm.capacity import bounds
from torch_erm.capacity.anatomy import Anatomy


@pytest.mark.parametrize(
    ("model", "n", "count"),
    [
        (erm.Thresholds(), 9, 10),
        (erm.Intervals(), 5, 16),
        (erm.Affine(2), 5, 22),
        (nn.Linear(2, 1), 40, 1562),
        (erm.Polynomial(1, 3), 6, 52),
        (erm.Rectangles(2), 4, 16),
        (erm.Affine(99), 100, 2**100),
    ],
)
def test_known_shattering_coefficients(model, n, count):
    found = erm.shattering(model, n)
    assert (found.value, found.kind) == (count, "exact")


@pytest.mark.parametrize(
    ("model", "dimension"),
    [
        (erm.Thresholds(), 1),
        (erm.Intervals(), 2),
        (erm.Rectangles(3), 6),
        (erm.Stumps(1), 2),
        (erm.Stumps(2), 3),
        (erm.Stumps(10), 6),
        (erm.Affine(7), 8),
        (erm.Affine(7, bias=False), 7),
        (erm.Polynomial(2, 3), 10),
        (erm.RandomFourierMachine(3, 20), 21),
    ],
)
def test_known_dimensions(model, dimension):
    assert repr(erm.vc_dimension(model)) == f"{dimension} (exact)"


def test_three_stumps_shatter_four_points():
    crafted = torch.tensor([[0, 1, 2, 3], [2, 0, 3, 1], [1, 2, 3, 0]]).T
    assert erm.behaviours(erm.Stumps(3), crafted).shattered
    assert erm.vc_dimension(erm.Stumps(3)).value == 4


def test_a_search_returns_a_witness(device):
    model = OpaqueLinear(2, bias=True)
    found = erm.vc_dimension(model, in_features=2, tries=2, fits=8, device=device)
    assert (found.value, found.kind, found.high) == (3, "lower", math.inf)
    assert found.witness.shattered
    assert_realised(model, found.witness, found.witness.x.cpu())


def test_a_narrow_fixed_layer_is_not_taken_for_full_rank():
    model = nn.Sequential(nn.Linear(1, 5).requires_grad_(False), nn.Linear(5, 1))
    found = erm.vc_dimension(model)
    assert (found.value, found.kind, found.high) == (2, "lower", 6)


def test_a_finite_class_on_its_own_points():
    digits = [lambda x, k=k: (k >> x.long()) % 2 for k in range(8)]
    found = erm.vc_dimension(erm.FiniteClass(digits), points=[0, 1, 2])
    assert (found.value, found.kind) == (3, "exact")


@pytest.mark.parametrize(
    ("model", "n"),
    [
        (erm.ReLUNet(1, 1, 1), 60),
        (erm.ReLUNet(1, 1, 1, 1, bias=False), 60),
        (erm.Rectangles(1), 20),
        (erm.Stumps(1), 20),
        (erm.Polynomial(1, 2), 20),
    ],
)
def test_upper_counts_lie_above_what_is_found(model, n):
    x = torch.randn(n, 1)
    found = erm.behaviours(model, x, fits=0)
    assert math.log(len(found)) <= Anatomy.of(model, x).log_growth(n) + 1e-12


def test_the_curve_lies_under_sauer_shelah():
    found = erm.shattering(erm.Rectangles(2), 9)
    table = found.to_frame()
    assert (table["behaviours"] <= table["sauer_shelah"]).all()
    assert table["sauer_shelah"].iloc[-1] == 256 == found.high
    ax = erm.vc_dimension(Step(), in_features=1, tries=1).plot()
    assert (2 ** ax.lines[2].get_ydata()).round().tolist() == [2, 3, 4, 5]
    plt.close(ax.figure)


def test_formulas():
    assert bounds.finite_class_gap(100, 1000) == pytest.approx(0.06164780, abs=1e-8)
    assert bounds.expected_vc_gap(3, 1000) == pytest.approx(0.40719788, abs=1e-8)


def test_sample_size_is_the_least_that_meets_its_bound():
    assert erm.sample_size(hypotheses=100, epsilon=0.1).value == math.ceil(math.log(2000) / 0.02)

    def gap(n):
        growth = sum(math.comb(n, i) for i in range(4))
        return math.sqrt(2 * math.log(growth) / n) + math.sqrt(math.log(20) / (2 * n))

    rows = erm.sample_size(vc=3, epsilon=0.1).value
    assert gap(rows) <= 0.1 < gap(rows - 1)
    assert erm.sample_size(erm.Affine(2), 0.1).value <= rows


def test_refusals():
    with pytest.raises(ValueError, match="in_features="):
        erm.vc_dimension(Step())
    with pytest.raises(ValueError, match="2\\^30 labellings"):
        erm.vc_dimension(Step(), in_features=1, most=30)
    with pytest.raises(ValueError, match="upper bound on the VC dimension"):
        erm.sample_size(Step(), in_features=1)
    with pytest.raises(ValueError, match="centres of RBFMachine"):
        erm.sample_size(erm.RBFMachine(torch.randn(5, 2)))
    with pytest.raises(ValueError, match="delta"):
        erm.sample_size(vc=3, delta=1)
    with pytest.raises(ValueError, match="exactly one"):
        erm.sample_size(erm.Affine(2), vc=3)
