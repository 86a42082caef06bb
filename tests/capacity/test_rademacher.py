import math

import pandas as pd
import pytest
import torch
from torch import nn

import torch_erm as erm
from tests.capacity.helpers import OpaqueLinear, Step, all_signs
from torch_erm import losses
from torch_erm.penalties import Box, L1Ball, L2Ball, Simplex

POINTS = [[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]


@pytest.mark.parametrize(
    ("model", "x", "constraint", "expected"),
    [
        (erm.Thresholds(), [1, 2, 3, 4], None, 19 / 64),
        (erm.Thresholds(signed=True), [1, 2, 3, 4], None, 19 / 32),
        (erm.Affine(2, bias=False), POINTS, L2Ball(1), (2 + math.sqrt(2)) / 6),
        (nn.Linear(2, 1, bias=False), pd.DataFrame(POINTS), L1Ball(1), 1 / 2),
    ],
)
def test_known_values(model, x, constraint, expected, device):
    found = erm.rademacher(model, x, constraint=constraint, device=device)
    assert found.kind == "exact"
    assert found.low == found.value == found.high == pytest.approx(expected, rel=1e-14)


def test_kernels_polynomials_and_biases():
    x, signs = torch.randn(7, 1, dtype=torch.float64) + 2, all_signs(7)
    gram = (-0.5 * (x - x.T) ** 2).exp()
    found = erm.rademacher(erm.RBFMachine(x, 0.5, bias=False), x, constraint=L2Ball(3))
    assert found.value == pytest.approx(3 * ((signs @ gram) * signs).sum(1).sqrt().mean() / 7)

    high = torch.tensor([1.0, 2.0, 3.0]).double()
    pulls = signs @ x ** torch.arange(3) / 7
    box = Box(0, high, on=["weight", "bias"])
    expected = (pulls.relu() @ high).mean()
    assert erm.rademacher(erm.Polynomial(1, 2), x, constraint=box).value == pytest.approx(expected)
    found = erm.rademacher(erm.Affine(2), x ** torch.arange(1, 3), constraint=L2Ball(1, on=box.on))
    assert found.value == pytest.approx(pulls.norm(dim=1).mean())


def test_a_convex_hull_is_as_complex_as_its_corners():
    rules = erm.FiniteClass([lambda x, a=a: (x - a).sign() for a in (-1.0, 0.0, 0.5)])
    x = torch.randn(40, 1)
    found = erm.rademacher(erm.ConvexHull(rules), x)
    torch.testing.assert_close(found.suprema, erm.rademacher(rules, x).suprema)


@pytest.mark.parametrize("constraint", [L2Ball(50), L1Ball(2), Box(-1, 2), Simplex()], ids=repr)
def test_the_search_meets_the_closed_form(constraint, device):
    x = torch.randn(60, 12) * torch.logspace(-1, 1, 12)
    exact, found = (
        erm.rademacher(model, x, constraint=constraint, draws=100, device=device)
        for model in (erm.Affine(12, bias=False), OpaqueLinear(12))
    )
    assert (exact.kind, found.kind) == ("unbiased", "lower")
    assert (found.suprema <= exact.suprema + 1e-12).all()
    assert found.value >= 0.999 * exact.value


def test_the_search_needs_no_gradient():
    found = erm.rademacher(Step(), [1, 2, 3, 4])
    assert (found.value, found.kind) == (19 / 64, "lower")


def test_a_relu_net_lies_between_its_search_and_its_norm_bound(device):
    x, angles = torch.randn(9, 2).double(), torch.linspace(0, 2 * math.pi, 4000).double()
    units = (x @ torch.stack([angles.cos(), angles.sin()])).relu()
    # The best net spends its whole norm on one unit.
    exact = 2**2 / 2 * (all_signs(9) @ units).abs().amax(1).mean() / 9
    found = erm.rademacher(erm.ReLUNet(2, 3, 1, bias=False), x, constraint=L2Ball(2), device=device)
    assert 0.995 * exact <= found.value <= 1.0001 * exact <= found.high
    assert found.high == pytest.approx(2 * 2 * x.norm() / 9)


@pytest.mark.parametrize("widths", [(2, 3, 1), (2, 3, 2, 1)])
@pytest.mark.parametrize("scale", [0.01, 3.0])
def test_norm_bounds_cover_biases(widths, scale):
    net = erm.ReLUNet(*widths)
    ball = L2Ball(3, on=[name for name, _ in net.named_parameters()])
    found = erm.rademacher(net, scale * torch.randn(5, 2), constraint=ball)
    assert 0 < found.value < found.high < math.inf


def test_classes_composed_with_a_loss():
    x, y = torch.randn(9, 2), ["no", "yes", "yes"] * 3
    labels = erm.behaviours(erm.Affine(2), x).labels.double()
    exact = erm.rademacher(erm.Affine(2), (x, y), loss=losses.zero_one)
    assert exact.value == pytest.approx((all_signs(9) @ labels.T).amax(1).mean() / 18)
    found = erm.rademacher(OpaqueLinear(2, bias=True), (x, y), loss=losses.zero_one)
    assert 0.95 * exact.value <= found.value <= exact.value + 1e-12 <= found.high + 1e-12

    model = erm.Affine(2, bias=False)
    hinge = erm.rademacher(model, (x, y), loss=losses.hinge, constraint=L2Ball(0.1))
    # In so small a ball the hinge is linear, and contraction loses nothing.
    assert hinge.value == pytest.approx(
        erm.rademacher(model, x, constraint=L2Ball(0.1)).value, 1e-4
    )
    assert hinge.value <= hinge.high < math.inf


def test_expected_complexity():
    source = erm.data.LinearGaussian([1.0])
    found = erm.rademacher(
        erm.Affine(1, bias=False), source, n=50, constraint=L2Ball(1), delta=0.01
    )
    assert found.kind == "unbiased"
    assert found.low < math.sqrt(2 / math.pi / 50) < found.high < 1.3 * found.low


def test_seeds():
    x, state = torch.randn(30), torch.get_rng_state()
    first, again, other = (erm.rademacher(erm.Intervals(), x, seed=seed) for seed in (0, 0, 1))
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("model", "constraint", "free"),
    [
        (erm.Affine(2, bias=False), None, "weight"),
        (erm.Affine(2), L2Ball(1), "bias"),
        (erm.Affine(2, bias=False), Box(0), "weight"),
        (OpaqueLinear(2), None, "slopes"),
        (erm.ReLUNet(2, 2, 1), L2Ball(1), "layers.0.bias"),
    ],
)
def test_infinite_complexity_is_refused(model, constraint, free):
    with pytest.raises(ValueError, match=f"infinite.*{free}"):
        erm.rademacher(model, POINTS, constraint=constraint)


def test_bounded_outputs_need_no_constraint():
    found = erm.rademacher(nn.Sequential(nn.Linear(2, 1), nn.Tanh()), POINTS)
    assert 0.99 < found.value <= 1


def test_other_refusals():
    x, y = torch.randn(20, 2), torch.randn(20)
    with pytest.raises(ValueError, match="infinite"):
        erm.rademacher(erm.Affine(2), (x, y), loss=losses.squared)
    with pytest.raises(TypeError, match="pass loss="):
        erm.rademacher(erm.Stumps(2), (x, y))
    with pytest.raises(ValueError, match="needs n="):
        erm.rademacher(erm.Stumps(2), erm.data.GaussianClasses([1, 1]))
    with pytest.raises(ValueError, match="draws must be at least 1"):
        erm.rademacher(erm.Stumps(2), x, draws=0)
