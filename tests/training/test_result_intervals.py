import numpy as np
import pytest
import torch
from torch import nn

import torch_erm as erm
from torch_erm import Each, losses, penalties
from torch_erm.estimates import mean_estimate


def ends(estimate):
    return estimate.value, estimate.low, estimate.high


def test_there_is_none_without_test_data(fit, line):
    result = fit(erm.Affine(4), losses.squared, line)
    assert (result.test_interval, result.gap_interval) == (None, None)
    assert "interval" not in repr(result)


@pytest.mark.parametrize("loss", [losses.squared, nn.MSELoss(), lambda u, y: (u - y) ** 2])
@pytest.mark.parametrize("weights", [None, np.arange(60) % 3])
def test_it_summarises_the_losses_of_the_test_rows(loss, weights, fit, line):
    x, y = line
    result = fit(erm.Affine(4), loss, (x[:60], y[:60]), test=(x[60:], y[60:]), test_weights=weights)
    expected = mean_estimate((result.predict(x[60:]).cpu() - y[60:]) ** 2, weights=weights)
    assert ends(result.test_interval) == pytest.approx(ends(expected))
    assert ends(result.gap_interval) == pytest.approx(np.array(ends(expected)) - result.train_risk)
    assert (result.test_interval.value, result.gap_interval.value) == (result.test_risk, result.gap)
    assert f"gap {result.gap_interval.low:.4g} to " in repr(result)
    assert result.gap_interval.kind == "approximate"


def test_a_bounded_loss_has_a_guarantee_even_if_a_class_is_absent(fit, signs):
    x, y = signs[0], np.where(signs[1] > 0, "yes", "no")
    test = x[y == "no"], y[y == "no"]
    interval = fit(erm.Affine(4), losses.ramp, (x, y), test=test, max_steps=5).test_interval
    assert interval.kind == "unbiased"
    assert 0 <= interval.low < interval.value < interval.high < 1


def test_the_intervals_of_many_fits_cover_the_population_risk(fit_many):
    x, noise = torch.randn(2, 100, 220, 1, dtype=torch.float64)
    y = 2 * x + noise
    train, test = ((Each(x[:, rows]), Each(y[:, rows])) for rows in (slice(20), slice(20, None)))
    fits = fit_many(erm.Affine(1), losses.squared, train, test=test, penalty=penalties.L2(0.1))
    risks = 1 + (fits.params["weight"].flatten() - 2) ** 2 + fits.params["bias"].flatten() ** 2
    intervals = [own.test_interval for own in fits]
    assert (
        90 <= sum(i.low <= risk <= i.high for i, risk in zip(intervals, risks, strict=True)) < 100
    )


def test_changed_test_data_give_no_false_interval(fit_many, line, tmp_path):
    test = line[0].clone(), line[1].clone()
    result = fit_many(erm.Affine(4), losses.squared, line, test=test, seed=Each([0, 1]))[0]
    test[1].add_(5)
    with pytest.raises(ValueError, match="changed after the fit"):
        _ = result.test_interval
    assert "interval" not in repr(result)
    result.save(tmp_path / "kept")
