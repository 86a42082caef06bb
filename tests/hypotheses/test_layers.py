import numpy as np
import pytest
import torch
from torch import nn

import torch_erm as erm
from tests.helpers import close
from torch_erm import losses


def test_relu_net_is_a_sum_of_units():
    net, x = erm.ReLUNet(3, 4, 1, bias=False), torch.randn(5, 3)
    inner, outer = net.parameters()
    close(net(x), (x @ inner.T).relu() @ outer.T, 1e-6)


def test_standardize_learns_weighted_statistics_from_training_rows_only(fit, line):
    (x, y), weights = line, torch.rand(120)
    x[:, 3] = 0.1
    model = nn.Sequential(erm.Standardize(4), erm.Affine(4))
    fit(model, losses.squared, (x, y), weights=weights, test=(100 * x, y))
    mean = np.average(x, 0, weights)
    close(model[0].mean, mean)
    close(model[0].scale, [*np.average((x.numpy() - mean) ** 2, 0, weights)[:3] ** 0.5, 1])


def test_standardize_centres_timestamps_before_narrowing(fit):
    seconds = torch.arange(100, dtype=torch.float64)
    model = nn.Sequential(erm.Standardize(1), erm.ReLUNet(1, 2, 1))
    result = fit(model, losses.squared, (1.7e9 + seconds, (seconds - 30).abs()))
    assert model[1].layers[0].weight.dtype == torch.float32
    assert result.train_risk < 1e-6


@pytest.mark.parametrize(
    "build",
    [
        lambda: erm.Affine(0),
        lambda: erm.Affine(2.5),
        lambda: erm.Polynomial(1, -1),
        lambda: erm.ReLUNet(3),
        lambda: erm.ReLUNet(3, 0, 1),
        lambda: erm.ReLUNet(10**6, 10**6, 1),
    ],
)
def test_bad_sizes_raise(build):
    with pytest.raises((ValueError, TypeError), match=r"in_features|degree|width|limit"):
        build()
