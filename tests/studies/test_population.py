import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn

import torch_erm as erm
from tests.studies.helpers import Own
from torch_erm import data, losses
from torch_erm.estimates import mean_estimate
from torch_erm.training.holdout import holdout_estimate

CLASSES = data.GaussianClasses([1.0, 0.0])


@pytest.fixture
def model():
    return erm.fit(erm.Affine(2), losses.logistic, CLASSES.sample(60)).model.requires_grad_(False)


@pytest.mark.parametrize("loss", [losses.zero_one, losses.ramp], ids=str)
def test_guaranteed_intervals_cover_in_2000_repeats(loss, model):
    truth = erm.population_risk(model, loss, CLASSES).value
    x, y = CLASSES.sample(2000 * 40)
    found = [holdout_estimate(loss, own) for own in loss(model(x), y.double()).view(2000, 40)]
    assert {own.kind for own in found} == {"unbiased"}
    assert np.mean([own.low <= truth <= own.high for own in found]) >= 0.95


def test_the_interval_suits_the_loss(model, device):
    x, y = CLASSES.sample(50)
    errors, ramp, logistic = (
        erm.population_risk(model, loss, (x, y), delta=0.1, device=device)
        for loss in (losses.zero_one, losses.ramp, losses.logistic)
    )
    exact = stats.binomtest(int((model(x)[:, 0] * y < 0).sum()), 50).proportion_ci(0.9)
    assert (errors.low, errors.high) == pytest.approx(tuple(exact))
    betting = mean_estimate(losses.ramp(model(x), y.double()), (0, 1), delta=0.1)
    assert (ramp.low, ramp.high) == pytest.approx((betting.low, betting.high))
    assert (errors.kind, ramp.kind, logistic.kind) == ("unbiased", "unbiased", "approximate")


def test_a_users_distribution_is_sampled_in_eval_mode():
    model = nn.Sequential(nn.Linear(3, 1, bias=False), nn.Dropout())
    model[0].weight.data = torch.tensor([[1.0, 2.0, 0.0]])
    risk = erm.population_risk(model, nn.MSELoss(), Own(), n=25_000, delta=1e-3)
    assert risk.low < 5 < risk.high < risk.low + 0.4
    assert model.training


def test_a_hook_rules_out_the_closed_form(model):
    plain = erm.population_risk(model, losses.zero_one, CLASSES)
    model.register_forward_hook(lambda module, x, output: -output.tanh())
    hooked = erm.population_risk(model, losses.zero_one, CLASSES)
    assert (hooked.kind, hooked.value) == ("unbiased", pytest.approx(1 - plain.value, abs=0.01))


@pytest.mark.parametrize("loss", [losses.zero_one, losses.squared], ids=str)
def test_a_result_brings_its_labels_and_columns(loss, signs):
    x, y = pd.DataFrame(signs[0], columns=list("abcd")), np.where(signs[1] > 0, "yes", "no")
    test = x[y == "yes"][list("dcba")], y[y == "yes"]
    result = erm.fit(erm.Affine(4), losses.logistic, (x, y), test=test, metrics=[loss])
    risk = erm.population_risk(result, loss, test)
    assert risk.value == pytest.approx(result.test_metrics[loss.name])
