import numpy as np
import pytest
import torch

import torch_erm as erm
from tests.helpers import close
from tests.studies.helpers import Own, near_mean
from torch_erm import data, losses, penalties


def test_gaussian_design_on_both_sides_of_d_equals_n(learning_curve):
    source = data.LinearGaussian(torch.ones(20) / 20**0.5)
    curve = learning_curve(erm.Affine(20, bias=False), losses.squared, source, [5, 12, 30, 60], 400)
    assert curve.exact
    assert curve.test_risk.shape == curve.train_risk.shape == (4, 400)
    for risks, excess in zip(
        curve.test_risk, [31 / 28, 0.4 + 12 / 7, 20 / 9, 20 / 39], strict=True
    ):
        near_mean(risks - 1, excess)
    close(curve.train_risk[:2], 0 * curve.train_risk[:2])
    near_mean(curve.train_risk[3], 1 - 20 / 60)


@pytest.mark.parametrize("d", [5, 30])
def test_fixed_design_on_both_sides_of_d_equals_n(d, learning_curve):
    source = data.FixedDesign(torch.randn(20, d), lambda x: x.sum(1), noise=2.0)
    curve = learning_curve(erm.Affine(d, bias=False), losses.squared, source, [20], 400)
    near_mean(curve.test_risk[0] - 4, 4 * min(d, 20) / 20)
    near_mean(curve.gap[0], 8 * min(d, 20) / 20)


@pytest.mark.parametrize("source", [Own(), Own().sample(20_000, torch.Generator().manual_seed(0))])
def test_sampled_test_risk_matches_the_closed_form(source, learning_curve):
    model = erm.Affine(3, bias=False)
    curve = learning_curve(model, losses.squared, source, [30, 12], 150, test_size=200)
    assert not curve.exact
    near_mean(curve.test_risk[0], 1 + 3 / 26)
    near_mean(curve.test_risk[1], 1 + 3 / 8)


def test_all_the_rows_give_what_fit_gives(learning_curve, fit, signs):
    x, y = signs
    train, keywords = (x[:80], y[:80]), {"test": (x[80:], y[80:]), "penalty": penalties.L2(0.1)}
    keywords |= {"weights": np.arange(80) % 3, "test_weights": np.arange(40) % 4}
    curve = learning_curve(erm.Affine(4), losses.logistic, train, [0.1, 1.0], 2, **keywords)
    result = fit(erm.Affine(4), losses.logistic, train, **keywords)
    assert curve.sizes == [5, 53]
    close(curve.train_risk[1], [result.train_risk] * 2, 1e-6)
    close(curve.test_risk[1], [result.test_risk] * 2, 1e-6)


def test_sorted_rows_and_a_rare_class_reach_every_subset(learning_curve):
    y = np.repeat(["a", "b", "rare"], [100, 97, 3])
    x = (y[:, None] == np.unique(y)).astype(float)
    keywords = {"penalty": penalties.L2(1e-3), "metrics": [losses.zero_one]}
    curve = learning_curve(erm.Affine(3, 3), losses.cross_entropy, (x, y), [3, 40], 10, **keywords)
    assert curve.converged.all()
    assert not curve.test_metrics["zero_one"].any()


@pytest.mark.parametrize("on_rows", [False, True])
def test_only_the_seed_decides(on_rows, learning_curve, line):
    source = line if on_rows else Own()
    model = erm.Affine(4 if on_rows else 3)
    state = torch.get_rng_state()

    def risks(repeats=4, **keywords):
        return learning_curve(
            model, losses.squared, source, [10, 50], repeats, **keywords
        ).test_risk

    close(risks(6)[:, :4], risks())
    close(risks(memory=1e5), risks())
    assert not torch.allclose(risks(seed=1), risks())
    assert torch.equal(state, torch.get_rng_state())
