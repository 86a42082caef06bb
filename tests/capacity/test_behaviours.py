import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from torch import nn

import torch_erm as erm
from tests.capacity.helpers import (
    OpaqueLinear,
    Step,
    all_signs,
    as_set,
    assert_realised,
    boxes,
    half_lines,
)


def grids(width, most):
    row = st.lists(st.integers(-2, 2), min_size=width, max_size=width)
    return st.lists(row, min_size=1, max_size=most).map(lambda rows: torch.tensor(rows).double())


def cover(n, dimension):
    return 2 * sum(math.comb(n - 1, i) for i in range(dimension))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("model", "n", "width", "dimension"),
    [
        (erm.Affine(2), 40, 2, 3),
        (erm.Affine(5), 11, 5, 6),
        (erm.Affine(6), 4, 6, 7),
        (nn.Linear(3, 1, bias=False), 12, 3, 3),
        (erm.Polynomial(1, 3), 6, 1, 4),
        (erm.Polynomial(2, 2), 10, 2, 6),
        (nn.Sequential(erm.Standardize(1), erm.PolynomialFeatures(1, 4), nn.Linear(4, 1)), 9, 1, 5),
    ],
)
def test_covers_count_on_random_points(model, n, width, dimension, dtype, device):
    x = torch.randn(n, width, dtype=dtype)
    found = erm.behaviours(model, x, device=device)
    assert (len(found), found.count.kind) == (cover(n, dimension), "exact")
    assert_realised(model, found, x.to(found.x.dtype))


@settings(max_examples=12)
@given(st.one_of(grids(2, 6), grids(3, 6)))
def test_degenerate_points_agree_with_linear_programs(x):
    design = np.column_stack([x, np.ones(len(x))])

    def separable(signs):
        rows = -signs.numpy()[:, None] * design
        return linprog(0 * design[0], rows, -np.ones(len(x)), bounds=(None, None)).success

    half = [signs for signs in all_signs(len(x)) if signs[0] > 0 and separable(signs)]
    found = erm.behaviours(erm.Affine(x.shape[1]), x)
    assert as_set(found.labels) == as_set(torch.cat([torch.stack(half), -torch.stack(half)]))
    assert_realised(erm.Affine(x.shape[1]), found, x)


@pytest.mark.parametrize(("width", "count"), [(2, 14), (3, 104), (4, 1882)])
def test_threshold_functions_of_boolean_variables(width, count):
    cube = list(itertools.product([0, 1], repeat=width))
    assert len(erm.behaviours(erm.Affine(width), cube)) == count


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_points_that_are_collinear_to_rounding(dtype):
    t = torch.linspace(0, 1, 7, dtype=dtype)
    assert len(erm.behaviours(erm.Affine(2), torch.stack([t, 0.3 * t + 0.1], 1))) == 14
    whole = erm.behaviours(erm.Affine(2), torch.cartesian_prod(torch.arange(7), torch.arange(7)))
    rounded = erm.behaviours(erm.Affine(2), torch.cartesian_prod(t, t))
    assert torch.equal(rounded.labels, whole.labels)


def test_years_and_repeated_points():
    x = torch.tensor([1990.0, 1991, 1991, 2003, 2010, 2024, 2025, 2025]).double()
    found = erm.behaviours(erm.Polynomial(1, 3), x)
    assert len(found) == 52
    assert_realised(erm.Polynomial(1, 3), found, x)


def test_labellings_lost_to_rounding_are_not_called_exact():
    assert erm.behaviours(erm.Affine(1), [0.0, 1e-30, 1.0]).count.kind == "lower"


@given(grids(3, 6))
def test_regions_agree_with_brute_force(x):
    for model, rows, expected in [
        (erm.Thresholds(), x[:, :1], half_lines(x[:, :1], False)),
        (erm.Intervals(), x[:, :1], boxes(x[:, :1])),
        (erm.Stumps(3, signed=True), x, half_lines(x, True)),
        (erm.Rectangles(3), x, boxes(x)),
    ]:
        found = erm.behaviours(model, rows)
        assert as_set(found.labels) == expected
        assert_realised(model, found, rows)


def test_search_finds_what_enumeration_does(device):
    x, model = torch.randn(7, 2), OpaqueLinear(2, bias=True)
    before, state = model.slopes.clone(), torch.get_rng_state()
    found = erm.behaviours(model, x, fits=100, device=device)
    assert torch.equal(model.slopes, before)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(found.labels.cpu(), erm.behaviours(erm.Affine(2), x).labels)
    assert found.count.kind == "lower"
    assert_realised(model, found, x)


def test_search_needs_no_gradient():
    assert len(erm.behaviours(Step(), torch.arange(20.0) + 1000)) == 21


def test_fits_find_more_than_draws_alone():
    x, net = torch.randn(8, 3), erm.ReLUNet(3, 3, 1, bias=False)
    found = erm.behaviours(net, x, fits=200)
    assert len(found) > len(erm.behaviours(net, x, fits=0))
    assert_realised(net, found, x)


def test_refusals():
    with pytest.raises(ValueError, match=f"{cover(100, 11):,} behaviours"):
        erm.behaviours(erm.Affine(10), torch.randn(100, 10))
    with pytest.raises(ValueError, match="up to 500,501 behaviours"):
        erm.behaviours(erm.Intervals(), torch.arange(1000))
    with pytest.raises(ValueError, match="one output"):
        erm.behaviours(erm.Affine(2, 3), torch.randn(4, 2))
    with pytest.raises(ValueError, match="NaN in row 1"):
        erm.behaviours(erm.Thresholds(), [0, math.nan])


@pytest.mark.parametrize("x", [[[1.0], [-1.0]], [[1.0, 0.0], [0.0, 1.0], [-1.0, -1.0]]])
def test_zero_weights_do_not_lift_a_search_above_the_exact_answer(x):
    x, y = torch.tensor(x), torch.tensor([1, -1, 1])[: len(x)]
    opaque, known = OpaqueLinear(x.shape[1]), erm.Affine(x.shape[1], bias=False)
    nn.init.zeros_(opaque.slopes)
    assert as_set(erm.behaviours(opaque, x).labels) == as_set(erm.behaviours(known, x).labels)
    lower, exact = (erm.rademacher(m, (x, y), loss=erm.losses.zero_one) for m in (opaque, known))
    assert lower.value <= exact.value
